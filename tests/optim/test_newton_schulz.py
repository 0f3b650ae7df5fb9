import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from skerry.optim.newton_schulz import flops, orthogonalise
from tests.optim.references import plain_newton_schulz

SIDES = st.integers(1, 40)
RANKS = torch.arange(1.0, 97)
SPECTRA = {
    "flat": RANKS**0,
    "power": 1 / RANKS,
    "steep": 1 / RANKS**2,
    "exponential": (-RANKS / 6).exp(),
    "rank one": (RANKS == 1).float(),
    "low rank": (RANKS <= 12).float(),
}


def error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


@given(rows=SIDES, columns=SIDES, steps=st.integers(1, 10), seed=st.integers(0, 99))
def test_any_shape_and_number_of_steps_gives_the_plain_iteration_in_the_stated_flops(rows, columns, steps, seed):
    stack = torch.randn(2, rows, columns, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    in_place = {torch.ops.aten.baddbmm_: lambda out, a, b, **_: 2 * a.numel() * b[-1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        found = orthogonalise(stack, steps, 3.0, torch.float64)
    assert found.is_contiguous()
    assert counter.get_total_flops() == flops(stack.shape, steps, torch.float64)
    for own, matrix in zip(found, stack, strict=True):
        assert error(own, 3 * plain_newton_schulz(matrix, steps)) < 1e-8


@pytest.mark.parametrize("size", [1e-6, 1e6])
@pytest.mark.parametrize("spectrum", SPECTRA)
def test_gram_iterations_in_fp16_are_closer_than_plain_ones_in_bf16(spectrum, size):
    generator = torch.Generator().manual_seed(0)
    left, right = (torch.linalg.qr(torch.randn(side, 96, generator=generator)).Q for side in (96, 336))
    stack = (size * left * SPECTRA[spectrum] @ right.T).bfloat16()[None]
    expected = plain_newton_schulz(stack[0], 5)
    fine, coarse = (orthogonalise(stack, 5, 1.0, dtype)[0] for dtype in (torch.float16, torch.bfloat16))
    assert error(fine, expected) < error(coarse, expected) / 2
    assert torch.linalg.matrix_norm(fine.float(), 2) < 1.25


def test_a_matrix_of_zeros_stays_zero():
    assert not orthogonalise(torch.zeros(1, 4, 16), 5, 1.0, torch.float16).any()
