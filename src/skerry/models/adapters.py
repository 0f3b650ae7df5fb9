"""LoRA's arithmetic: a linear layer's output gains scale * (x @ A.T) @ B.T, and a few tokens' rows gain a change.

Under tensor parallelism each rank adapts its own slice of the layer, before the ranks' outputs are joined or summed.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

from skerry.parallel.mesh import Shape
from skerry.parallel.tensor import TensorParallel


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


def attach(module: Any, name: str, down: Shape, up: Shape, scale: float, dropout: float) -> None:
    """Gives a layer's `weight` or a stack of experts, or a rank's slice of either, an adapter on the meta device."""
    if not _has_adapter(module):
        module.lora_A = nn.Module()
        module.lora_B = nn.Module()
    module.lora_A.register_parameter(name, nn.Parameter(torch.empty(down, device="meta")))
    module.lora_B.register_parameter(name, nn.Parameter(torch.empty(up, device="meta")))
    module.lora_scale = scale
    module.lora_dropout = dropout
    if name == "weight":
        module.__class__ = _adapting(module.__class__)


def _has_adapter(linear: Any) -> bool:
    return hasattr(linear, "lora_A")


def _plus_update(linear: Any, y: torch.Tensor, narrow: torch.Tensor) -> torch.Tensor:
    return y + F.linear(narrow * linear.lora_scale, linear.lora_B.weight)


def adapted(linear: Any, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """`y` is what the layer's own weight makes of `x`."""
    if not _has_adapter(linear):
        return y
    if linear.lora_dropout:
        x = F.dropout(x, linear.lora_dropout, linear.training)
    return _plus_update(linear, y, F.linear(x, linear.lora_A.weight))


def through(product: Callable[..., Sequence[torch.Tensor]], linears: Sequence[Any]) -> list[torch.Tensor]:
    """The outputs of layers that share an input. `product` multiplies that by each of some weights, all at once.

    That leaves no place for dropout.
    """
    down = [linear.lora_A.weight for linear in linears if _has_adapter(linear)]
    products = product(*[linear.weight for linear in linears], *down)
    narrow = iter(products[len(linears) :])
    outputs = []
    for linear, y in zip(linears, products, strict=False):
        if linear.bias is not None:
            y = y + linear.bias
        outputs.append(_plus_update(linear, y, next(narrow)) if _has_adapter(linear) else y)
    return outputs


def attach_rows(holder: Any, count: int) -> None:
    """Gives an embedding or a head the changes of so many rows, on the meta device. Every rank has them all."""
    holder.token_rows = _matrix(count, holder.weight.shape[1])


class RowChanges(NamedTuple):
    """Of some rows of this rank's slice of a head."""

    rows: torch.Tensor
    changes: torch.Tensor
    """[rows, dim]. Those of another rank's rows are zero."""

    def added_to(self, logits: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
        return logits.index_add(-1, self.rows, F.linear(hidden, self.changes))


class TokenRows(NamedTuple):
    """The tokens whose rows are trained, and the modules that hold their changes. With tied weights those are one."""

    ids: torch.Tensor
    embedding: Any
    head: Any
    """Either is None if its matrix is trained whole, or not at all."""

    def embedded(self, ids: torch.Tensor, changes: torch.Tensor) -> torch.Tensor:
        return (ids[..., None] == self.ids).to(changes.dtype) @ changes

    def of_head(self, tp: TensorParallel, vocab_size: int) -> RowChanges:
        rows, mine = tp.local_ids(self.ids, vocab_size)
        return RowChanges(rows, tp.share(self.head.token_rows.weight) * mine[:, None])
