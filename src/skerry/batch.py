"""What the data hands to the model."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Batch:
    """One micro-batch. `inputs`, `targets` and `positions` are [B, T] int64."""

    inputs: torch.Tensor
    targets: torch.Tensor
    """-100 on padding, and nowhere else."""
    positions: torch.Tensor
    """From 0 in each document, or in each row without `data.doc_mask`."""
    bounds: torch.Tensor | None
    """On the CPU, int32: 0, then the end of each segment of the B x T tokens. None if each row is one."""

    def to(self, device: torch.device) -> Batch:
        moved = (t.to(device, non_blocking=True) for t in (self.inputs, self.targets, self.positions))
        inputs, targets, positions = moved
        return Batch(inputs, targets, positions, self.bounds)


@dataclass(frozen=True)
class StepBatches:
    """This rank's micro-batches for one step. `targets` and `tokens` count the whole island's."""

    batches: list[Batch]
    targets: int
    tokens: int
    attended: int
    """Keys attended, summed over this rank's tokens."""

    def __iter__(self) -> Iterator[Batch]:
        return iter(self.batches)

    def __len__(self) -> int:
        return len(self.batches)
