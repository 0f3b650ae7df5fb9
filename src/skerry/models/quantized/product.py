"""Multiplying by a quantised weight. It is decoded in each pass, inside an operator, so that nothing keeps it."""

from typing import Any

import torch

from skerry.models.quantized.codes import decoded
from skerry.models.quantized.formats import Packing
from skerry.parallel import grouped
from skerry.parallel.experts import has_grouped_kernels
from skerry.parallel.matmul import mm


def _product(
    x: torch.Tensor, blocks: torch.Tensor, bounds: torch.Tensor | None, format: str, sizes: list[int], is_forward: bool
) -> torch.Tensor:
    block, matrices, outputs, inputs = sizes
    packing = Packing(format, block, matrices, outputs, inputs)

    def factors(own: torch.Tensor) -> torch.Tensor:
        stack = decoded(own, packing, x.dtype)
        return stack.mT if is_forward else stack

    if bounds is None:
        return mm(x, factors(blocks)[0])
    if has_grouped_kernels(x.device, x.dtype):
        return grouped.product_at_once(x, factors(blocks), bounds)
    by_expert = blocks.chunk(matrices)
    width = outputs if is_forward else inputs
    return grouped.product_in_turn(x, lambda expert: factors(by_expert[expert])[0], bounds, width)


def _empty_product(x: torch.Tensor, *rest: Any) -> torch.Tensor:
    *_, (_, _, outputs, inputs), is_forward = rest
    return x.new_empty(len(x), outputs if is_forward else inputs)


_library = torch.library.Library("skerry", "FRAGMENT")
_library.define("decoded_product(Tensor x, Tensor blocks, Tensor? bounds, str format, int[] sizes, bool fwd) -> Tensor")
_library.impl("decoded_product", _product, "CompositeExplicitAutograd")
_library.impl("decoded_product", _empty_product, "Meta")


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    _, blocks, bounds, ctx.format, ctx.sizes, _ = inputs
    ctx.save_for_backward(blocks, bounds)


def _gradient(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    grad_x = torch.ops.skerry.decoded_product(grad, *ctx.saved_tensors, ctx.format, ctx.sizes, False)
    return grad_x, None, None, None, None, None


torch.library.register_autograd("skerry::decoded_product", _gradient, setup_context=_save, lib=_library)


def decoded_product(
    x: torch.Tensor, blocks: torch.Tensor, packing: Packing, bounds: torch.Tensor | None = None
) -> torch.Tensor:
    """From [..., inputs] to [..., outputs]. A stack takes rows that are sorted by expert, with their `bounds`."""
    sizes = [packing.block, packing.matrices, packing.outputs, packing.inputs]
    rows = torch.ops.skerry.decoded_product(x.reshape(-1, packing.inputs), blocks, bounds, packing.format, sizes, True)
    return rows.view(*x.shape[:-1], packing.outputs)
