"""Matrix products through the library that suits the device, and a CPU's projections, fused at compute time.

Weights stay apart, in their canonical form, and are joined only for the length of one product, when a model passes
several to `project`. A GPU joins none: there the copies cost more than they save.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch.nn import functional as F

from skerry import kernels
from skerry.arithmetic import ceil_div, round_up
from skerry.parallel.device import is_ampere_or_later, is_nvidia

ROWS_MULTIPLE = 32
"""Matmul libraries make a plan for each new shape, so a count of rows that varies is rounded up to this."""
# For each of a CPU's threads: so many, in fp32, stay in its cache from one operation to the next.
_CACHED_ELEMENTS = 1 << 17
# More strips would leave out more of a symmetric product, but narrow ones make slow matmuls.
_STRIPS = 4
_FEWEST_ROWS_A_STRIP = 128

_onednn = False


def use_onednn(wanted: bool) -> None:
    global _onednn
    _onednn = wanted


def library_in_use() -> str:
    """For fp32 on a CPU, by its name in `compute.matmul`."""
    if _onednn:
        return "onednn"
    return "native" if kernels.enabled() else "blas"


def _by_onednn(a: torch.Tensor) -> bool:
    return _onednn and a.dtype == torch.float32 and a.numel() > 0


def _by_kernels(a: torch.Tensor, b: torch.Tensor, symmetric: bool = False) -> bool:
    if _onednn or not kernels.take(a, b):
        return False
    # On a thin or a small product, packing the operands costs too much. A symmetric one gains more.
    shortest_side = min(*a.shape, b.shape[1])
    multiplications = a.numel() * b.shape[1]
    return shortest_side >= 128 and multiplications >= (1 << 24 if symmetric else 1 << 25)


def in_slices(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Along its first dimension, for work that goes through a copy in fp32, so that the copy is small."""
    if not tensor.is_cpu:
        return tensor.chunk(8)
    return tensor.chunk(max(1, tensor.numel() // (_CACHED_ELEMENTS * torch.get_num_threads())))


def mm(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    """a @ b, outside autograd. `out` is a buffer that may be used for the result."""
    if _by_kernels(a, b):
        return kernels.matmul(a, b, a.new_empty(len(a), b.shape[1]) if out is None else out)
    if _by_onednn(a) and b.numel():
        return torch.ops.mkldnn._linear_pointwise(a, b.T, None, "none", [], "")
    return torch.mm(a, b, out=out)


def add_mm(total: torch.Tensor, a: torch.Tensor, b: torch.Tensor, first: bool) -> None:
    """total += a @ b, where `total` is fp32. With `first`, what it held is ignored."""
    if _by_kernels(a, b):
        kernels.matmul(a, b, total, add=not first)
    elif a.dtype == total.dtype and not _by_onednn(a):
        total.addmm_(a, b, beta=0 if first else 1)
    elif is_ampere_or_later(a.device) or (is_nvidia(a.device) and a.dtype == torch.float16):
        torch.addmm(total, a, b, torch.float32, beta=0 if first else 1, out=total)
    elif first:
        total.copy_(mm(a, b))
    else:  # Adding another dtype makes a copy in this one.
        for own, product in zip(in_slices(total), in_slices(mm(a, b)), strict=True):
            own.add_(product)


def bmm(
    a: torch.Tensor,
    b: torch.Tensor,
    added: torch.Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    symmetric: bool = False,
) -> torch.Tensor:
    """alpha * a @ b + beta * added, for stacks of matrices and outside autograd.

    If the caller knows the result to be `symmetric`, a CPU computes little more than half of it.
    """
    # Given any but a contiguous stack to fill in 16 bits, oneDNN takes a kernel that is thousands of times slower.
    out = a.new_empty(len(a), a.shape[1], b.shape[2])
    if a.is_cpu and _by_kernels(a[0], b[0], symmetric):
        if added is not None:
            torch.mul(added, beta / alpha, out=out)
        for left, right, own in zip(a, b, out, strict=True):
            kernels.matmul(left, right, own, add=added is not None, symmetric=symmetric)
        return out if alpha == 1 else out.mul_(alpha)

    size = a.shape[1]
    if a.is_cpu and symmetric and size >= _STRIPS * _FEWEST_ROWS_A_STRIP:
        height = round_up(ceil_div(size, _STRIPS), 16)
        for first in range(0, size, height):  # Each strip of rows as far as the diagonal, and its mirror image.
            stop = first + height
            own_added = None if added is None else added[:, first:stop, :stop]
            strip = bmm(a[:, first:stop], b[:, :, :stop], own_added, alpha, beta)
            out[:, first:stop, :stop] = strip
            out[:, :first, first:stop] = strip[:, :, :first].mT
        return out

    if added is None:
        return out.baddbmm_(a, b, alpha=alpha, beta=0)
    return torch.baddbmm(added, a, b, alpha=alpha, beta=beta, out=out)


def _joined(weights: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat(weights) if len(weights) > 1 else weights[0]


def _forward(x: torch.Tensor, weights: list[torch.Tensor]) -> torch.Tensor:
    return mm(x, _joined(weights).T)


def _backward(
    grad: torch.Tensor, x: torch.Tensor, weights: list[torch.Tensor], first: int, stop: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The gradients of `x`, and of the joined weights' rows from `first` to `stop`."""
    return mm(grad, _joined(weights)), mm(grad[:, first:stop].contiguous().T, x)


def _trained_rows(weights: Sequence[torch.Tensor], trained: Sequence[bool]) -> tuple[int, int]:
    """The shortest range of the joined weights' rows that has all those of the trained ones."""
    starts = [0, *accumulate(len(weight) for weight in weights)]
    numbers = [number for number, is_trained in enumerate(trained) if is_trained]
    return (starts[numbers[0]], starts[numbers[-1] + 1]) if numbers else (0, 0)


def _by_weight(
    rows: torch.Tensor, first: int, weights: Sequence[torch.Tensor], trained: Sequence[bool]
) -> list[torch.Tensor | None]:
    """Cuts a gradient of the joined weights' rows, from `first` on. A frozen weight gets None."""
    starts = accumulate((len(weight) for weight in weights), initial=-first)
    return [
        rows[start : start + len(weight)] if is_trained else None
        for start, weight, is_trained in zip(starts, weights, trained, strict=False)
    ]


# The compiler sees these as opaque operators. Otherwise it would keep the joined weights for the backward
# pass, which under FSDP is the whole model on every rank.
_library = torch.library.Library("skerry", "FRAGMENT")
_library.define("project(Tensor x, Tensor[] weights) -> Tensor")
_library.define("project_backward(Tensor grad, Tensor x, Tensor[] weights, int first, int stop) -> (Tensor, Tensor)")
_library.impl("project", _forward, "CompositeExplicitAutograd")
_library.impl("project_backward", _backward, "CompositeExplicitAutograd")
_library.impl("project", lambda x, weights: x.new_empty(len(x), sum(map(len, weights))), "Meta")
_library.impl(
    "project_backward",
    lambda grad, x, weights, first, stop: (x.new_empty(x.shape), x.new_empty(stop - first, x.shape[1])),
    "Meta",
)


def _save(ctx: Any, inputs: tuple[torch.Tensor, list[torch.Tensor]], output: torch.Tensor) -> None:
    x, weights = inputs
    ctx.save_for_backward(x, *weights)
    ctx.trained = [weight.requires_grad for weight in weights]


def _gradients(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, list[torch.Tensor | None]]:
    x, *weights = ctx.saved_tensors
    first, stop = _trained_rows(weights, ctx.trained)
    grad_x, grad_rows = torch.ops.skerry.project_backward(grad, x, weights, first, stop)
    return grad_x, _by_weight(grad_rows, first, weights, ctx.trained)


torch.library.register_autograd("skerry::project", _gradients, setup_context=_save, lib=_library)


def project(x: torch.Tensor, *weights: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """x @ weight.T for each weight, in one product. `x` is [tokens, dim]."""
    if len(weights) == 1 and not (_onednn or kernels.enabled()):
        return (x @ weights[0].T,)
    return torch.ops.skerry.project(x, list(weights)).split([weight.shape[0] for weight in weights], dim=1)


class _ProjectGated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: torch.Tensor, up: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(gate, up, *weights)
        return torch.ops.skerry.project(F.silu(gate).mul_(up), list(weights))

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gate, up, *weights = ctx.saved_tensors
        trained = ctx.needs_input_grad[2:]
        first, stop = _trained_rows(weights, trained)
        opened = F.silu(gate)
        grad, grad_rows = _backward(grads[0], opened * up, weights, first, stop)
        grad_up = opened.mul_(grad)
        grad_gate = torch.ops.aten.silu_backward(grad.mul_(up), gate)
        return grad_gate, grad_up, *_by_weight(grad_rows, first, weights, trained)


def project_gated(gate: torch.Tensor, up: torch.Tensor, *weights: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """`project` of silu(gate) * up. It forms that again in the backward pass, and does not keep it."""
    if torch.compiler.is_compiling():  # The compiler does so unasked.
        return project(F.silu(gate) * up, *weights)
    joined = _ProjectGated.apply(gate, up, *weights)
    return joined.split([len(weight) for weight in weights], dim=1) if len(weights) > 1 else (joined,)
