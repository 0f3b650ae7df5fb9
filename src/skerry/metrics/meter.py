"""Adds up the steps between two lines of metrics, and makes the line."""

import math
import time
from collections import deque
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

if TYPE_CHECKING:
    from skerry.batch import StepBatches


class Interval(NamedTuple):
    """The steps that one line covers."""

    seconds: float
    steps: int
    tokens: int
    """Of the whole island."""
    attended: int
    """Of this rank. Summing them only when a line is due spares each step a collective."""


class Meter:
    """Losses stay on the device until `take`, the only method that waits for it."""

    def __init__(self, spec: Any, peak_tflops: float | None, step: int) -> None:
        self._spec, self._peak = spec, peak_tflops
        self._since = time.perf_counter()
        self._recent = deque([(self._since, step)], maxlen=20)
        self._first = True
        self._scalars: list[torch.Tensor] = []
        self._tokens = self._attended = 0

    def add(self, loss: torch.Tensor, grad_norm: torch.Tensor, batches: "StepBatches") -> None:
        self._scalars += (loss.detach(), grad_norm.detach())
        self._tokens += batches.tokens
        self._attended += batches.attended

    def take(self, step: int, steps: int) -> tuple[dict[str, Any], Interval]:
        """The line's fields, but for those of `utilisation`, and what it covers."""
        scalars = torch.stack(self._scalars).tolist()
        now = time.perf_counter()
        losses, norms = scalars[::2], scalars[1::2]
        wall = now - self._since
        interval = Interval(wall, len(losses), self._tokens, self._attended)
        self._recent.append((now, step))
        then, earlier = self._recent[0]
        fields = {
            "loss": losses[-1],
            "loss_max": max(filter(math.isfinite, losses), default=None),
            "perplexity": perplexity(losses[-1]),
            "grad_norm": norms[-1],
            "tokens_per_s": _figures(self._tokens / wall),
            "remaining_s": round((steps - step) * (now - then) / max(1, step - earlier), 1),
        }
        if skipped := sum(not math.isfinite(a + b) for a, b in zip(losses, norms, strict=True)):
            fields["skipped"] = skipped
        if self._first:  # The first step compiles and warms caches, so it says little about the rest.
            self._first = False
            self._recent.popleft()
        self._since, self._scalars, self._tokens, self._attended = now, [], 0, 0
        return fields, interval

    def utilisation(self, interval: Interval, attended: int) -> dict[str, float]:
        """`attended` counts the whole island's."""
        tflops = self._spec.flops(interval.tokens, attended) / interval.seconds / 1e12
        fields = {"tflops": _figures(tflops)}
        if self._peak:
            fields["mfu"] = _figures(tflops / self._peak)
        return fields


def scores(loss_sum: float, targets: int, text_bytes: int) -> dict[str, Any]:
    """The fields of a validation. Bits per byte need the length of the text, which token files do not give."""
    loss = loss_sum / targets if targets else math.nan
    fields = {"val_loss": loss, "val_perplexity": perplexity(loss), "targets": targets}
    return fields | ({"bits_per_byte": loss_sum / math.log(2) / text_bytes} if text_bytes else {})


def perplexity(loss: float) -> float | None:
    return _figures(math.exp(loss)) if loss < 700 else None


def _figures(value: float) -> float:
    return float(f"{value:.6g}")
