"""The native kernels against float64, at every kind of edge."""

import os
import platform

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from skerry import kernels
from skerry.models.attention import Math, Slices
from skerry.parallel.matmul import bmm
from skerry.parallel.world import open_world
from tests.command import TINY, flags, hashes, skerry
from tests.ranks import assembled, assert_close, configure, on_ranks

pytestmark = pytest.mark.skipif((platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="x86 Linux only")
EPSILON = torch.finfo(torch.float32).eps
# Large enough for every projection and the head to go to the native matmul.
WIDE = {"model.dim": 256, "model.ffn_dim": 512, "model.vocab_size": 1001, "data.seq_len": 300, "model.layers": 1}
NATIVE = {"compute.matmul": "native"}


@pytest.fixture(autouse=True)
def enabled():
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    kernels.enable(True)
    yield
    kernels.enable(False)
    torch.set_num_threads(threads)


def product(a, b):
    return kernels.matmul(a, b, torch.full((len(a), b.shape[1]), torch.nan))


def laid_out(matrix, layout):
    """The same values in other strides, with NaN all around them."""
    if layout == "columns":
        return laid_out(matrix.T, "rows").T
    step = 2 if layout == "gaps" else 1
    frame = torch.full((len(matrix) + 2, matrix.shape[1] * step + 3), torch.nan)
    return frame[1:-1, 1:-2:step].copy_(matrix)


def sizes(*edges):
    return st.integers(1, 40) | st.sampled_from([edge + more for edge in edges for more in (-1, 0, 1)])


layouts = st.sampled_from(["rows", "columns", "gaps"])


@given(sizes(160, 320), sizes(512, 1024), sizes(64, 1024, 2048), layouts, layouts, st.booleans(), st.integers(1, 3))
def test_matmul_at_any_size_and_layout(rows, terms, columns, a_layout, b_layout, add, threads):
    torch.set_num_threads(threads)
    a, b, before = torch.randn(rows, terms), torch.randn(terms, columns), torch.randn(rows + 2, columns)
    after = before.clone()
    kernels.matmul(laid_out(a, a_layout), laid_out(b, b_layout), after[1:-1], add)
    expected = before.double()
    expected[1:-1] = a.double() @ b.double() + add * before[1:-1]
    torch.testing.assert_close(after.double(), expected, rtol=0, atol=2e-5 * terms**0.5)


@given(sizes(160, 512, 1024), sizes(512), st.booleans(), st.booleans(), st.integers(1, 3))
def test_a_symmetric_product_from_its_lower_half(size, terms, adds, is_native, threads):
    torch.set_num_threads(threads)
    kernels.enable(is_native)
    x, added = torch.randn(1, size, terms), torch.randn(1, size, size)
    added = added + added.mT
    found = bmm(x, x.mT, added if adds else None, alpha=2, beta=-3, symmetric=True)
    expected = 2 * x.double() @ x.double().mT - 3 * adds * added
    torch.testing.assert_close(found.double(), expected, rtol=1e-5, atol=4e-5 * terms**0.5)
    direct = kernels.matmul(x[0], x[0].T, torch.full((size, size), torch.nan), symmetric=True)
    assert torch.equal(direct, direct.T)
    assert torch.equal(direct.tril(), product(x[0], x[0].T).tril())


@pytest.mark.parametrize("kind", ["normal", "positive", "spikes", "softmax"])
def test_matmul_is_about_as_exact_as_blas_in_every_row_and_column_whatever_their_scales(kind):
    a, b = torch.randn(200, 1500), torch.randn(1500, 200)
    a = {"normal": a, "positive": a.abs(), "spikes": a**9, "softmax": (3 * a).softmax(1) - torch.eye(*a.shape)}[kind]
    rows, columns = 10 ** torch.linspace(-20, 10, 200)[:, None], 10 ** torch.linspace(10, -10, 200)
    a, b = a * rows, b * columns
    exact = a.double() @ b.double()
    errors = [(found - exact) / rows / columns for found in (product(a, b), a @ b)]
    for dim in (0, 1):
        size = (exact / rows / columns).norm(dim=dim)
        own, blas = (error.norm(dim=dim) / size for error in errors)
        assert own.max() < 12 * EPSILON
        assert own.mean() < 4 * blas.mean()


def test_an_output_depends_on_its_own_row_and_column_alone():
    a, b = torch.randn(170, 600), torch.randn(600, 70)
    torch.set_num_threads(1)
    clean = product(a, b)
    a[3], a[4, 550], a[5, 1], a[6], b[7, 9] = 0, torch.nan, torch.inf, 1e20, -torch.inf
    torch.set_num_threads(3)
    found = product(a, b)
    assert not found[4:6].isfinite().any()
    assert not found[:, 9].isfinite().any()
    assert not found[3, 10:].any()
    assert torch.equal(found[7:, 10:], clean[7:, 10:])
    assert torch.equal(found[:3, :9], clean[:3, :9])


@pytest.mark.parametrize("columns", [1, 8, 515, 32000])
def test_exponentiate(columns):
    logits = torch.linspace(-100, 0, 3 * columns)[torch.randperm(3 * columns)].view(3, -1)
    logits[1, 0], logits[2, -1] = -torch.inf, torch.nan
    expected = logits.double().exp()
    sums = kernels.exponentiate(logits, torch.zeros(3))
    torch.testing.assert_close(logits.double(), expected, rtol=2 * EPSILON, atol=2e-38, equal_nan=True)
    torch.testing.assert_close(sums.double(), expected.sum(1), rtol=4 * EPSILON, atol=2e-38, equal_nan=True)


def attended(kernel, documents, tensors, grad):
    tensors = [tensor.detach().requires_grad_() for tensor in tensors]
    out = kernel(*tensors, documents)
    return [out, *torch.autograd.grad(out, tensors, grad)]


@given(
    st.lists(sizes(32, 96, 200), min_size=1, max_size=4),
    st.sampled_from([(1, 1), (4, 2), (3, 1)]),
    st.sampled_from([2, 8, 20, 64, 128]),
    st.sampled_from([1, 6]),
)
def test_attention_and_its_gradients(lengths, heads, width, sharpness):
    check_attention(lengths, heads, width, sharpness)


def test_torchs_attention_in_strips_of_keys():
    kernels.enable(False)
    check_attention([256, 257, 600, 600], (4, 2), 20, 1)


@pytest.mark.slow
@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("window", [1, 2, 31, 97, 300])
def test_attention_in_a_window(native, window):
    kernels.enable(native)
    check_attention([1, window + 1, 130, 333, 333], (4, 2), 20, 1, window)


def check_attention(lengths, heads, width, sharpness, window=None):
    torch.set_num_threads(2)
    positions = torch.cat([torch.arange(length) for length in lengths])
    q, k, v = torch.randn(len(positions), heads[0] + 2 * heads[1], width).split([*heads, heads[1]], dim=1)
    q, grad, behind = q * sharpness, torch.randn(q.shape), torch.arange(len(q))[:, None] - torch.arange(len(q))
    visible = (behind >= 0) & (behind <= positions[:, None]) & (behind < (window or len(q)))
    expected = attended(Math(len(q), True), visible, [t.double() for t in (q, k, v)], grad.double())
    for own, exact in zip(attended(Slices(len(q), True, window), positions, (q, k, v), grad), expected, strict=True):
        torch.testing.assert_close(own.double(), exact, rtol=0, atol=1e-5 * sharpness**2)


def test_a_later_token_changes_no_bit_of_an_earlier_ones_attention():
    tensors, kernel = torch.randn(3, 150, 2, 16), Slices(150, False)
    before = kernel(*tensors, torch.arange(150))
    tensors[:, 101:] *= 50
    assert torch.equal(kernel(*tensors, torch.arange(150))[:101], before[:101])


def gradients(world_for, settings):
    config = configure(WIDE, settings)
    with world_for(config) as world, assembled(config, world) as run:
        return run.stepper.gradients(run.data.batches(np.arange(4)))[1]


@pytest.mark.parametrize(
    "settings",
    [
        {"compute.loss_chunk": 500},
        {"compute.activation_checkpoint": "selective", "model.tie_embeddings": True},
        pytest.param({"compute.compile": True}, marks=pytest.mark.slow),
    ],
)
def test_a_model_has_the_gradients_that_torchs_own_kernels_give(corpus, settings, monkeypatch):
    used, settings = set(), settings | {"data.train": corpus}
    for name in ("matmul", "attention", "exponentiate"):
        kernel = getattr(kernels, name)
        monkeypatch.setattr(kernels, name, lambda *args, run=kernel, **more: used.add(run) or run(*args, **more))
    expected = gradients(open_world, settings | {"compute.compile": False})
    assert not used
    assert_close(gradients(open_world, settings | NATIVE), expected, 1e-5)
    assert len(used) == 3


@pytest.mark.slow
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(tmp_path):
    run = ["train", *flags(TINY | WIDE | NATIVE | {"run.steps": 3, "compute.threads": 2})]
    skerry(*run, "--run.dir", tmp_path / "whole")
    skerry(*run, "--run.dir", tmp_path / "parts", "--run.stop_after", 1)
    skerry(*run, "--run.dir", tmp_path / "parts")
    assert hashes(tmp_path / "parts") == hashes(tmp_path / "whole")


@pytest.mark.slow
def test_without_a_compiler_auto_trains_and_native_is_refused(tmp_path):
    run = ["train", *flags(TINY | {"run.steps": 1, "run.dir": tmp_path / "run", "compute.matmul": None})]
    env = os.environ | {"CXX": str(tmp_path / "missing")}
    assert "Install g++" in skerry(*run, *flags(NATIVE), env=env, status=2).stderr
    skerry(*run, env=env)


def churn(world_for):
    """Where the arena puts tensors that come and go, and whether each kept its values."""
    with world_for(configure()):
        generator, held, intact = np.random.default_rng(0), {}, True
        first = torch.empty(1 << 26).data_ptr()
        for value in range(2000):
            slot = generator.integers(20)
            if slot in held:
                intact &= bool((held[slot][1] == held[slot][0]).all())
            held[slot] = value, torch.full((int(2 ** generator.uniform(0, 19)),), value)
        inside = sum(0 <= tensor.data_ptr() - first < 1 << 26 for _, tensor in held.values())
        held.clear()
        return intact, inside, torch.empty(1 << 26).data_ptr() == first


@pytest.mark.slow
def test_the_arena_never_overlaps_tensors_and_joins_all_its_gaps():
    ((intact, inside, joined),) = on_ranks(1, churn)
    assert intact
    assert 0 < inside < 20
    assert joined
