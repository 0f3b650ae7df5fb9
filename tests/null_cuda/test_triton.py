"""The values of Skerry's Triton kernels, from Triton's interpreter on the CPU. It has fp16, but no bf16."""

import multiprocessing
import os
from unittest import mock

import pytest
import torch

from skerry.models.quantized import codes
from skerry.models.quantized.formats import Packing
from skerry.optim.newton_schulz import orthogonalise
from skerry.parallel import experts, grouped
from tests.models.references import check_experts
from tests.optim.references import plain_newton_schulz


@pytest.fixture(scope="module")
def interpreted():
    """Runs a check in a new Python, since Triton decides when it is imported."""
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
        pool = multiprocessing.get_context("spawn").Pool(1)
    with pool:
        yield lambda check, *arguments: pool.apply(with_kernels, (check, *arguments))


def with_kernels(check, *arguments):
    from triton.runtime import interpreter

    from skerry.kernels import gpu

    def patch_tensor(tensor, scope, own=interpreter._patch_lang_tensor):
        """Triton 3.6 turns a loop's bounds into integers in a way that NumPy no longer allows."""
        own(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = patch_tensor
    torch.manual_seed(0)
    check(gpu, *arguments)


def check_symmetric_product(gpu, size, depth, transposed):
    x = torch.randn(2, depth, size).mT if transposed else torch.randn(2, size, depth)
    x = (x / depth**0.5).half()
    gram = gpu.symmetric_product(x, x.mT)
    expected = (x.double() @ x.double().mT).half()
    torch.testing.assert_close(gram, expected)
    gram, exact = expected, expected.double()
    found = gpu.symmetric_product(gram, gram, gram, alpha=2, beta=-0.5)
    torch.testing.assert_close(found, (2 * exact @ exact - 0.5 * exact).half())


@pytest.mark.parametrize(("size", "depth", "transposed"), [(3, 1, False), (128, 64, True), (385, 70, False)])
def test_a_symmetric_product_at_any_size_and_layout(interpreted, size, depth, transposed):
    interpreted(check_symmetric_product, size, depth, transposed)


def check_orthogonalise(gpu):
    stack = torch.randn(1, 400, 130) * torch.logspace(0, -2, 130)
    found = orthogonalise(stack, 5, 2.0, torch.float16, gpu.symmetric_product)[0]
    expected = 2 * plain_newton_schulz(stack[0], 5)
    assert (found - expected).norm() / expected.norm() < 0.01


def test_newton_schulz_with_half_of_each_product(interpreted):
    interpreted(check_orthogonalise)


def check_exponentiate(gpu):
    logits = (4 * torch.randn(3, 9001)).half()
    top = logits.amax(1).float()
    expected = (logits.double() - top[:, None]).exp()
    sums = gpu.exponentiate(logits, top)
    torch.testing.assert_close(logits, expected.half())
    torch.testing.assert_close(sums, expected.sum(1).float())


def test_exponentiating_in_place(interpreted):
    interpreted(check_exponentiate)


def check_grouped(_, *arguments):
    experts.has_grouped_kernels = lambda device, dtype: True
    check_experts(*arguments)


@pytest.mark.parametrize(
    ("dtype", "tokens", "dim", "width", "keeps_hidden"),
    [(torch.float32, 170, 70, 33, True), (torch.float16, 330, 130, 260, False), (torch.float32, 1, 8, 8, False)],
)
def test_tokens_through_experts(interpreted, dtype, tokens, dim, width, keeps_hidden):
    interpreted(check_grouped, dtype, tokens, dim, width, keeps_hidden)


def check_decode(gpu, format, block):
    packing = Packing(format, block, 1, 70, block)
    blocks = codes.rounded(torch.randn(70, block), format)
    found = torch.full((70, block), torch.nan)
    gpu.decode(blocks, codes.levels_of(format, blocks.device), found)
    assert torch.equal(found, codes.decoded(blocks, packing, torch.float32)[0])


@pytest.mark.parametrize(("format", "block"), [("nf4", 64), ("mxfp4", 32), ("int8", 333), ("fp8", 16)])
def test_decoding_gives_the_cpus_bits(interpreted, format, block):
    interpreted(check_decode, format, block)


def check_grouped_linear(_, is_transposed):
    grouped.has_grouped_kernels = lambda device, dtype: True
    x, stack = torch.randn(150, 33, requires_grad=True), torch.randn(3, 33, 33, requires_grad=True)
    found = grouped.grouped_linear(x, stack, torch.tensor([0, 140, 140, 147], dtype=torch.int32), is_transposed)
    matrices = stack if is_transposed else stack.mT
    expected = torch.cat([x[:140] @ matrices[0], x[140:147] @ matrices[2], 0 * x[147:]])
    grad = torch.randn(150, 33)
    results = ([out, *torch.autograd.grad(out, (x, stack), grad)] for out in (found, expected))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_product_with_a_stack(interpreted, is_transposed):
    interpreted(check_grouped_linear, is_transposed)
