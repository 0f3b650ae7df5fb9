"""LoRA's arithmetic: a linear layer's output gains scale * (x @ A.T) @ B.T.

Under tensor parallelism each rank adapts its own slice of the layer, before the ranks' outputs are joined or summed.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F


def _matrix(rows: int, columns: int) -> nn.Module:
    holder = nn.Module()
    holder.weight = nn.Parameter(torch.empty(rows, columns, device="meta"))
    return holder


@functools.cache
def _adapting(kind: Any) -> type:
    """One class serves all layers of a kind, so that the blocks share their compiled code."""

    class Adapted(kind):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return adapted(self, x, super().forward(x))

    return Adapted


def attach(linear: Any, rank: int, scale: float, is_transposed: bool) -> None:
    """Gives a layer, or a rank's slice of one, an adapter on the meta device."""
    outputs, inputs = linear.weight.T.shape if is_transposed else linear.weight.shape
    linear.lora_A = _matrix(rank, inputs)
    linear.lora_B = _matrix(outputs, rank)
    linear.lora_scale = scale
    linear.__class__ = _adapting(linear.__class__)


def _has_adapter(linear: Any) -> bool:
    return hasattr(linear, "lora_A")


def _plus_update(linear: Any, y: torch.Tensor, narrow: torch.Tensor) -> torch.Tensor:
    return y + F.linear(narrow * linear.lora_scale, linear.lora_B.weight)


def adapted(linear: Any, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """`y` is what the layer's own weight makes of `x`."""
    return _plus_update(linear, y, F.linear(x, linear.lora_A.weight)) if _has_adapter(linear) else y


def through(product: Callable[..., Sequence[torch.Tensor]], linears: Sequence[Any]) -> list[torch.Tensor]:
    """The outputs of layers that share an input. `product` multiplies that by each of some weights, all at once."""
    down = [linear.lora_A.weight for linear in linears if _has_adapter(linear)]
    products = product(*[linear.weight for linear in linears], *down)
    narrow = iter(products[len(linears) :])
    outputs = []
    for linear, y in zip(linears, products, strict=False):
        if linear.bias is not None:
            y = y + linear.bias
        outputs.append(_plus_update(linear, y, next(narrow)) if _has_adapter(linear) else y)
    return outputs
