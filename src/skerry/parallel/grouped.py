"""A product of rows that are sorted by expert with each one's own matrix, as an operator with a gradient.

`bounds` has 0 and then the end of each expert's rows. Rows past the last bound give zeros.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch.nn import functional as F

from skerry.parallel.experts import has_grouped_kernels
from skerry.parallel.matmul import ROWS_MULTIPLE, mm


def _rows(x: torch.Tensor, first: int, stop: int) -> torch.Tensor:
    """In 16 bits a matmul library makes a plan for each new shape, so zeros round the count of rows up."""
    padding = 0 if x.dtype == torch.float32 else (first - stop) % ROWS_MULTIPLE
    return F.pad(x[first:stop], (0, 0, 0, padding)) if padding else x[first:stop]


def product_in_turn(
    x: torch.Tensor, matrix_of: Callable[[int], torch.Tensor], bounds: torch.Tensor, width: int
) -> torch.Tensor:
    """One expert at a time, outside autograd."""
    out = x.new_zeros(len(x), width)
    for expert, (first, stop) in enumerate(pairwise(bounds.tolist())):
        if first < stop:
            out[first:stop] = mm(_rows(x, first, stop), matrix_of(expert))[: stop - first]
    return out


def product_at_once(x: torch.Tensor, stack: torch.Tensor, bounds: torch.Tensor) -> torch.Tensor:
    """With the grouped kernels, outside autograd."""
    from skerry.kernels import grouped

    return grouped.product(x.contiguous(), stack, bounds, x.new_zeros(len(x), stack.shape[2]))


def _product(x: torch.Tensor, stack: torch.Tensor, bounds: torch.Tensor) -> torch.Tensor:
    if has_grouped_kernels(x.device, x.dtype):
        return product_at_once(x, stack, bounds)
    return product_in_turn(x, stack.__getitem__, bounds, stack.shape[2])


def _empty_outer_product(left: torch.Tensor, right: torch.Tensor, bounds: torch.Tensor) -> torch.Tensor:
    return left.new_empty(len(bounds) - 1, left.shape[1], right.shape[1])


def _outer_product(left: torch.Tensor, right: torch.Tensor, bounds: torch.Tensor) -> torch.Tensor:
    out = _empty_outer_product(left, right, bounds)
    if has_grouped_kernels(left.device, left.dtype):
        from skerry.kernels import grouped

        grouped.outer_product(left.contiguous(), right.contiguous(), bounds, out)
    else:
        for expert, (first, stop) in enumerate(pairwise(bounds.tolist())):
            out[expert] = mm(_rows(left, first, stop).T, _rows(right, first, stop))
    return out


_library = torch.library.Library("skerry", "FRAGMENT")
_library.define("grouped_product(Tensor x, Tensor stack, Tensor bounds) -> Tensor")
_library.define("grouped_outer_product(Tensor left, Tensor right, Tensor bounds) -> Tensor")
_library.impl("grouped_product", _product, "CompositeExplicitAutograd")
_library.impl("grouped_product", lambda x, stack, bounds: x.new_empty(len(x), stack.shape[2]), "Meta")
_library.impl("grouped_outer_product", _outer_product, "CompositeExplicitAutograd")
_library.impl("grouped_outer_product", _empty_outer_product, "Meta")


def _save(ctx: Any, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> None:
    x, stack, bounds = inputs
    ctx.save_for_backward(x if stack.requires_grad else None, stack, bounds)


def _gradient(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    x, stack, bounds = ctx.saved_tensors
    grad_x = torch.ops.skerry.grouped_product(grad, stack.mT, bounds)
    if x is None:
        return grad_x, None, None
    if stack.is_contiguous():
        return grad_x, torch.ops.skerry.grouped_outer_product(x, grad, bounds), None
    return grad_x, torch.ops.skerry.grouped_outer_product(grad, x, bounds).mT, None  # Laid out as the stack is.


# Compiled by torch 2.11, a checkpointed block would keep the outputs of an `autograd.Function`.
torch.library.register_autograd("skerry::grouped_product", _gradient, setup_context=_save, lib=_library)


def grouped_linear(
    x: torch.Tensor, stack: torch.Tensor, bounds: torch.Tensor, is_transposed: bool = False
) -> torch.Tensor:
    """`stack` is [experts, outputs, inputs], unless it `is_transposed`."""
    return torch.ops.skerry.grouped_product(x, stack if is_transposed else stack.mT, bounds)
