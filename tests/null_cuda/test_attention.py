"""Tuning FlexAttention, and turning on a newer FlashAttention. A stand-in plays that, since it needs a real card."""

import logging.handlers
import sys
from collections import Counter
from types import ModuleType

import pytest
import torch

from skerry.parallel import compiler
from tests.null_cuda.device import first_rank_of, on_card, steady_step, take_step

SMALL = {"model.dim": 128, "model.ffn_dim": 256, "data.seq_len": 128, "compute.compile": True, "optim.name": "adamw"}


def kernels_timed(_, settings):
    """The FlexAttention kernels that the compiler has to choose among, forward and backward."""
    from torch._inductor.kernel.flex import flex_attention

    select, counts = flex_attention.autotune_select_algorithm, {}

    def select_among_two(name, choices, *arguments, **options):
        counts[name] = len(choices)
        return select(name, choices[-2:], *arguments, **options)  # Compiling them all takes minutes.

    flex_attention.autotune_select_algorithm = select_among_two
    compiler._FLOPS_THAT_REPAY_TUNING = 0
    torch._inductor.config.fx_graph_cache = torch._functorch.config.enable_autograd_cache = False
    with first_rank_of(1, settings) as run:
        return counts, steady_step(run)


def test_a_long_run_tunes_flex_attention_and_leaves_matmuls_to_cublas(corpus):
    counts, record = on_card("h100", kernels_timed, SMALL | {"data.train": corpus})
    assert counts["flex_attention"] > 3
    assert counts["flex_attention_backward"] > 10
    assert len(record.of("matmul")) == 3 * (2 * 7 + 1)


def flash_4(calls, broken):
    """The two functions that torch calls in the flash-attn-4 package."""

    def forward(q, k, v, **options):
        if broken:
            raise TypeError("unexpected keyword argument")
        calls["forward", q.dim()] += 1
        lse_shape = (q.shape[1], len(q)) if q.dim() == 3 else (len(q), q.shape[2], q.shape[1])
        return torch.empty_like(q), q.new_empty(lse_shape, dtype=torch.float32)

    def backward(q, k, v, *rest, **options):
        calls["backward", q.dim()] += 1
        return torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)

    module = ModuleType("flash_attn.cute.interface")
    module._flash_attn_fwd, module._flash_attn_bwd = forward, backward
    return module


def step_with_flash_4(_, settings, broken):
    calls, warnings = Counter(), logging.handlers.BufferingHandler(100)
    logging.getLogger("skerry").addHandler(warnings)
    sys.modules["flash_attn.cute.interface"] = flash_4(calls, broken)
    with first_rank_of(1, settings) as run:
        calls.clear()
        take_step(run, 0)
        return type(run.model.network.attention).__name__, calls, [record.getMessage() for record in warnings.buffer]


def test_a_newer_flash_attention_takes_flexs_place(corpus):
    kernel, calls, warnings = on_card("h100", step_with_flash_4, SMALL | {"data.train": corpus}, False)
    if torch.__version__ < "2.12":  # Its bridge to version 4 has no backward pass for causal documents.
        assert kernel == "Flex"
        assert "windowed attention not supported" in warnings[0]
    else:
        assert kernel == "Varlen"
        assert calls == {("forward", 3): 2, ("backward", 3): 2}


def test_it_serves_whole_rows_too():
    _, calls, _ = on_card("b200", step_with_flash_4, SMALL | {"compute.compile": False}, False)
    assert calls == {("forward", 4): 2, ("backward", 4): 2}


@pytest.mark.parametrize(("card", "broken"), [("h100", True), ("a100", False)])
def test_one_that_fails_its_trial_or_is_for_another_card_is_not_used(corpus, card, broken):
    settings = SMALL | {"data.train": corpus, "compute.compile": False}
    _, calls, warnings = on_card(card, step_with_flash_4, settings, broken)
    assert not calls
    assert any("FA4 does not work" in warning for warning in warnings) == broken
