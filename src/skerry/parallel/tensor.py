"""Tensor parallelism's collectives, each with its gradient.

A rank holds its slice of each weight as a plain tensor, and the model calls these where the slices meet.
All of them are collective over the tensor-parallel group, and do nothing in a group of one.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from skerry.parallel.mesh import Box

_Kind = Literal["same", "own", "gather", "scatter", "sum", "max"]


class Span(NamedTuple):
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
class TensorParallel:
    rank: int = 0
    size: int = 1
    group: str = ""

    def _run(self, x: torch.Tensor, there: _Kind, back: _Kind) -> torch.Tensor:
        return x if self.size == 1 else _Collective.apply(x, there, back, self.rank, self.size, self.group)

    def gather_tokens(self, x: torch.Tensor) -> torch.Tensor:
        """From this rank's tokens to all of them, for use with a slice of a weight."""
        return self._run(x, "gather", "scatter")

    def scatter_tokens(self, x: torch.Tensor) -> torch.Tensor:
        """From partial sums for all tokens to whole sums for this rank's."""
        return self._run(x, "scatter", "gather")

    def share(self, x: torch.Tensor) -> torch.Tensor:
        """Marks a tensor that all ranks have as used with a slice of a weight."""
        return self._run(x, "same", "sum")

    def sum(self, x: torch.Tensor) -> torch.Tensor:
        """From partial sums to whole ones, which all ranks then use alike."""
        return self._run(x, "sum", "same")

    def max(self, x: torch.Tensor) -> torch.Tensor:
        return self._run(x.detach(), "max", "same")

    def gather_features(self, x: torch.Tensor) -> torch.Tensor:
        return self._run(x.movedim(-1, 0), "gather", "own").movedim(0, -1).contiguous()

    def own_features(self, x: torch.Tensor) -> torch.Tensor:
        return self._run(x.movedim(-1, 0), "own", "gather").movedim(0, -1)

    def span(self, total: int) -> Span:
        """This rank's slice of `total`."""
        box = Box.whole((total,)).chunk(0, self.rank, self.size)
        return Span(first=box.offset[0], length=box.shape[0])

    def local_ids(self, ids: torch.Tensor, vocab_size: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Ids as rows of this rank's slice of the vocabulary, and which of them really lie in it."""
        first, length = self.span(vocab_size)
        local = ids - first
        return local.clamp(0, length - 1), (local >= 0) & (local < length)
