"""What the data hands to the model."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from skerry.answers import Outcome

MASKED = -100
"""The target of a token that carries no loss."""


@dataclass(frozen=True)
class Batch:
    """One micro-batch. `inputs`, `targets` and `positions` are [B, T] int64."""

    inputs: torch.Tensor
    targets: torch.Tensor
    """MASKED on padding, and on those tokens of a conversation that carry no loss."""
    positions: torch.Tensor
    """From 0 in each document, or in each row without `data.doc_mask`."""
    bounds: torch.Tensor | None
    """On the CPU, int32: 0, then the end of each segment of the B x T tokens. None if each row is one."""
    scored: torch.Tensor | None = None
    """Which of this rank's share of the B x T tokens the head has to see, where some have no target. None for all."""
    host_inputs: torch.Tensor | None = None
    """`inputs` as they were on the CPU, if they came from there."""
    answers: torch.Tensor | None = None
    """[B, T]: the number of a target's answer, where prompts have several. A pair's chosen one comes first."""
    shared: Shared | None = None
    """Set if each segment is a prompt and its answers. Each answer's positions go on from the prompt's."""
    sampled: Sampled | None = None

    @property
    def all_bounds(self) -> torch.Tensor:
        """`bounds`, even if each row is one segment."""
        rows, length = self.inputs.shape
        return torch.arange(rows + 1, dtype=torch.int32) * length if self.bounds is None else self.bounds

    @property
    def is_real(self) -> torch.Tensor:
        """[B, T]. False after a row's last target, where no token bears on the loss."""
        return (self.targets >= 0).flip(1).cumsum(1).flip(1) > 0

    def to(self, device: torch.device) -> Batch:
        moved = (t.to(device, non_blocking=True) for t in (self.inputs, self.targets, self.positions))
        inputs, targets, positions = moved
        scored = None if self.scored is None else self.scored.to(device, non_blocking=True)
        host_inputs = self.inputs if self.inputs.is_cpu else None
        answers = None if self.answers is None else self.answers.to(device, non_blocking=True)
        shared = self.shared.to(device) if self.shared else None
        sampled = Sampled(*(own.to(device, non_blocking=True) for own in self.sampled)) if self.sampled else None
        return Batch(inputs, targets, positions, self.bounds, scored, host_inputs, answers, shared, sampled)


@dataclass(frozen=True)
class Shared:
    """The way from a micro-batch in which answers share their prompts to a form in which they do not, and back."""

    answers: int
    apart: Batch
    """Several rows for each of its own, in which each answer is one document with its own copy of the prompt."""
    sources: torch.Tensor
    """For each token of `apart`, its number among the micro-batch's B x T."""
    places: torch.Tensor
    """For each of those, its number in `apart`."""

    def to(self, device: torch.device) -> Shared:
        sources, places = (own.to(device, non_blocking=True) for own in (self.sources, self.places))
        return Shared(self.answers, self.apart.to(device), sources, places)


class Sampled(NamedTuple):
    """What GRPO knows of a micro-batch's answers."""

    advantages: torch.Tensor
    """[answers]"""
    log_probs: torch.Tensor
    """What the sampler gave each token of those answers, end to end."""
    offsets: torch.Tensor
    """[answers]: added to a target's position, each gives its place in `log_probs`."""


@dataclass(frozen=True)
class StepBatches:
    """This rank's micro-batches for one step. `targets` and `tokens` count the whole island's."""

    batches: list[Batch]
    targets: int
    tokens: int
    attended: int
    """Keys attended, summed over this rank's tokens."""
    pairs: int = 0
    """Of the whole island too."""
    outcome: Outcome | None = None
    """Under GRPO, where `targets` also counts the answers that teach nothing, and are in no batch."""

    def __iter__(self) -> Iterator[Batch]:
        return iter(self.batches)
