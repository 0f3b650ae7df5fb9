"""Collectives among the ranks that share one pass, each with its gradient.

All of them are collective over those peers, and do nothing for a rank that has none.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from skerry.parallel.mesh import Box

_Kind = Literal["same", "own", "gather", "scatter", "swap", "sum", "max"]


class AxisRange(NamedTuple):
    first: int
    length: int


def _apply(kind: _Kind, x: torch.Tensor, rank: int, size: int, group: str) -> torch.Tensor:
    ops = torch.ops._c10d_functional
    if kind == "same":
        return x.view_as(x)
    if kind == "own":
        return x.chunk(size)[rank].clone()
    if kind == "gather":
        return ops.wait_tensor(ops.all_gather_into_tensor(x.contiguous(), size, group))
    if kind == "scatter":
        return ops.wait_tensor(ops.reduce_scatter_tensor(x.contiguous(), "sum", size, group))
    if kind == "swap":
        shares = [len(x) // size] * size
        return ops.wait_tensor(ops.all_to_all_single(x.contiguous(), shares, shares, group))
    return ops.wait_tensor(ops.all_reduce(x.contiguous(), kind, group))


class _Collective(torch.autograd.Function):
    """Applies `there` to a tensor, and `back` to its gradient."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, there: _Kind, back: _Kind, rank: int, size: int, group: str) -> Any:
        ctx.back = (back, rank, size, group)
        return _apply(there, x, rank, size, group)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        back, rank, size, group = ctx.back
        return _apply(back, grads[0], rank, size, group), None, None, None, None, None


@dataclass(frozen=True)
class Peers:
    rank: int = 0
    size: int = 1
    group: str = ""

    def _run(self, x: torch.Tensor, there: _Kind, back: _Kind) -> torch.Tensor:
        return x if self.size == 1 else _Collective.apply(x, there, back, self.rank, self.size, self.group)

    def own_tokens(self, x: torch.Tensor) -> torch.Tensor:
        """This rank's share of ids, positions or targets, which every peer has."""
        return x.chunk(self.size)[self.rank]

    def gather_tokens(self, x: torch.Tensor) -> torch.Tensor:
        """From this rank's tokens to all of them, for use with its share of the weights."""
        return self._run(x, "gather", "scatter")

    def scatter_tokens(self, x: torch.Tensor) -> torch.Tensor:
        """From partial sums for all tokens to whole sums for this rank's."""
        return self._run(x, "scatter", "gather")

    def swap(self, x: torch.Tensor) -> torch.Tensor:
        """Sends an equal share of the first dimension to each peer, and puts theirs in its place."""
        return self._run(x, "swap", "swap")

    def sum(self, x: torch.Tensor) -> torch.Tensor:
        """From partial sums to whole ones, which all ranks then use alike."""
        return self._run(x, "sum", "same")

    def max(self, x: torch.Tensor) -> torch.Tensor:
        return self._run(x.detach(), "max", "same")

    def span(self, total: int) -> AxisRange:
        """This rank's slice of `total`."""
        box = Box.whole((total,)).chunk(0, self.rank, self.size)
        return AxisRange(first=box.offset[0], length=box.shape[0])
