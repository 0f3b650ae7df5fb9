import pytest
import torch
from torch.nn import functional as F

from skerry.models.head import Head
from skerry.objectives.likelihood import choose_loss
from skerry.parallel.tensor import TensorParallel
from tests.ranks import assert_close, configure, on_ranks

CASES = [(name, None) for name in ("plain", "vocab-parallel", "auto")]
CASES += [(name, chunk) for name in ("chunked", "chunked-backward", "fused-linear") for chunk in (1, 7, 1000)]


def problem(dtype=torch.float32, tokens=23):
    generator = torch.Generator().manual_seed(0)
    tensors = {"hidden": (tokens, 16), "weight": (37, 16), "bias": (37,)}
    targets = torch.randint(37, (tokens,), generator=generator)
    targets[7:14] = -100
    return {
        k: torch.randn(shape, generator=generator).to(dtype).requires_grad_() for k, shape in tensors.items()
    }, targets


def reference(z, cap, dtype=torch.float32, tokens=23):
    given, targets = problem(dtype, tokens)
    tensors = {name: tensor.detach().double().requires_grad_() for name, tensor in given.items()}
    logits = F.linear(*tensors.values())
    logits = cap * torch.tanh(logits / cap) if cap else logits
    total = F.cross_entropy(logits, targets, reduction="sum")
    ((total + z * logits.logsumexp(1)[targets >= 0].square().sum()) * 0.37).backward()
    return total.item(), {name: tensor.grad.float() for name, tensor in tensors.items()}


def computed(name, chunk, z, cap, tp=None, dtype=torch.float32, tokens=23, padding=0):
    tp, (tensors, targets) = tp or TensorParallel(), problem(dtype, tokens)
    config = configure({"compute.loss": name, "compute.loss_chunk": chunk, "optim.z_loss": z})
    weight, bias = (tensors[key].narrow(0, *tp.span(37)) for key in ("weight", "bias"))
    head = Head(weight, 37, tp, bias, cap)
    loss = choose_loss(config, 37, torch.device("cpu"), False)
    objective, total = loss(tp.share(tensors["hidden"]), head.padded(padding) if padding else head, targets)
    (objective * 0.37).backward()
    return total.item(), {k: (t.grad if k == "hidden" else tp.sum(t.grad)).float() for k, t in tensors.items()}


def check(found, expected, tolerance=1e-5):
    assert found[0] == pytest.approx(expected[0], rel=tolerance)
    assert_close(found[1], expected[1], tolerance)


@pytest.mark.parametrize(("z", "cap"), [(0, None), (0.01, 3.0)])
@pytest.mark.parametrize(("name", "chunk"), [*CASES, pytest.param("compiled", None, marks=pytest.mark.slow)])
def test_every_loss_is_plain_cross_entropy(name, chunk, z, cap):
    check(computed(name, chunk, z, cap), reference(z, cap))


@pytest.mark.parametrize(("z", "cap"), [(0, None), (0.01, 3.0)])
@pytest.mark.parametrize(("name", "chunk"), [("plain", None), ("chunked", 7), ("fused-linear", 7)])
def test_the_rows_that_a_gpu_pads_the_head_with_change_nothing(name, chunk, z, cap):
    check(computed(name, chunk, z, cap, padding=27), reference(z, cap))


def split_vocabulary(world_for):
    with world_for(configure({"parallel.tp": 2})) as world:
        return [computed(name, chunk, 0.01, 3.0, world.tp, padding=rows) for name, chunk in CASES for rows in (0, 5)]


@pytest.mark.slow
def test_every_loss_works_on_an_unevenly_split_vocabulary():
    for rank in on_ranks(2, split_vocabulary):
        for found in rank:
            check(found, reference(0.01, 3.0))


def test_many_bf16_chunks_are_summed_in_fp32():
    """Summed in bf16, two thousand terms would be off by several percent."""
    options = {"dtype": torch.bfloat16, "tokens": 2000}
    check(computed("auto", 1, 0, None, **options), reference(0, None, **options), 1e-2)


@pytest.mark.parametrize("name", ["plain", "chunked", "auto"])
def test_no_targets_add_zero(name):
    tensors, targets = problem()
    loss = choose_loss(configure({"compute.loss": name}), 37, torch.device("cpu"), False)
    objective, total = loss(tensors["hidden"], Head(tensors["weight"], 37, TensorParallel()), targets.fill_(-100))
    objective.backward()
    assert total == 0
    assert not tensors["hidden"].grad.any()
    assert not tensors["weight"].grad.any()
