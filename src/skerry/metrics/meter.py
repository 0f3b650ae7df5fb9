"""Adds up the steps between two lines of metrics, and makes the line."""

import math
import time
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

import torch

from skerry.batch import StepBatches
from skerry.metrics.fields import Progress, Scores, Utilisation
from skerry.models.spec import ModelSpec

_PACE_LINES = 20
"""The time that remains is estimated from so many recent lines."""
_LARGEST_EXPONENT = 700
"""Not far above this, `math.exp` overflows."""


class Interval(NamedTuple):
    """The steps that one line covers."""

    seconds: float
    steps: int
    tokens: int
    targets: int
    """Both of the whole island."""
    attended: int
    """Of this rank. Summing them only when a line is due spares each step a collective."""


class _Milestone(NamedTuple):
    time: float
    step: int


class Meter:
    """Belongs to the training thread. Losses stay on the device until `take`, the only method that waits for it."""

    def __init__(self, spec: ModelSpec, peak_tflops: float | None, step: int) -> None:
        self._spec = spec
        self._peak_tflops = peak_tflops
        self._begin_interval(time.perf_counter())
        self._recent = deque([_Milestone(self._since, step)], maxlen=_PACE_LINES)
        self._first = True

    def _begin_interval(self, now: float) -> None:
        self._since = now
        self._losses: list[torch.Tensor] = []
        self._grad_norms: list[torch.Tensor] = []
        self._tokens = 0
        self._targets = 0
        self._attended = 0

    def add(self, loss: torch.Tensor, grad_norm: torch.Tensor, batches: StepBatches) -> None:
        self._losses.append(loss.detach())
        self._grad_norms.append(grad_norm.detach())
        self._tokens += batches.tokens
        self._targets += batches.targets
        self._attended += batches.attended

    def take(self, step: int, steps: int) -> tuple[Progress, Interval]:
        """Ends the interval, and begins the next."""
        count = len(self._losses)
        scalars = torch.stack(self._losses + self._grad_norms).tolist()  # One copy from the device.
        losses, norms = scalars[:count], scalars[count:]
        now = time.perf_counter()
        interval = Interval(now - self._since, count, self._tokens, self._targets, self._attended)
        self._recent.append(_Milestone(now, step))
        oldest = self._recent[0]
        remaining = (steps - step) * (now - oldest.time) / max(1, step - oldest.step)
        progress = Progress(
            loss=losses[-1],
            loss_max=max(filter(math.isfinite, losses), default=None),
            perplexity=perplexity(losses[-1]),
            grad_norm=norms[-1],
            tokens_per_s=_six_figures(interval.tokens / interval.seconds),
            targets_per_s=_six_figures(interval.targets / interval.seconds),
            remaining_s=round(remaining, 1),
        )
        skipped = sum(not math.isfinite(loss + norm) for loss, norm in zip(losses, norms, strict=True))
        if skipped:
            progress["skipped"] = skipped
        if self._first:  # The first step compiles and warms caches, so it says little about the rest.
            self._first = False
            self._recent.popleft()
        self._begin_interval(now)
        return progress, interval

    def utilisation(self, interval: Interval, attended: int) -> Utilisation:
        """`attended` counts the whole island's."""
        tflops = self._spec.counts.flops(interval.tokens, attended, interval.targets) / interval.seconds / 1e12
        fields = Utilisation(tflops=_six_figures(tflops))
        if self._peak_tflops:
            fields["mfu"] = _six_figures(tflops / self._peak_tflops)
        return fields


def scores(sums: Mapping[str, tuple[float, int]], text_bytes: int) -> Scores:
    """The fields of a validation, from each source's summed loss and count of targets.

    Bits per byte need the length of the text, which token files do not give.
    """
    loss_sum = sum(total for total, _ in sums.values())
    targets = sum(count for _, count in sums.values())
    sets = {name: total / count if count else math.nan for name, (total, count) in sums.items()}
    loss = loss_sum / targets if targets else math.nan
    fields = Scores(val_loss=loss, val_perplexity=perplexity(loss), targets=targets, sets=sets)
    if text_bytes:
        fields["bits_per_byte"] = loss_sum / math.log(2) / text_bytes
    return fields


def perplexity(loss: float) -> float | None:
    return _six_figures(math.exp(loss)) if loss < _LARGEST_EXPONENT else None


def _six_figures(value: float) -> float:
    return float(f"{value:.6g}")
