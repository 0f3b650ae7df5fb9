"""Telling a model that has been damaged from noise, and from harder data. Plain arithmetic on losses.

A loss far above the usual may be the batch's fault or the model's. So some rows with a known loss, the anchor, are
computed again: only a damaged model does worse on those too.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from skerry.ranges import Ranges

Probe = Callable[[Ranges], float]
"""The mean loss of the present weights on some rows."""

_SMOOTHING = 0.05
_LEAST_MARGIN = 0.3
_RELATIVE_MARGIN = 0.1
_NOISE_MARGIN = 8
_BLOWN = 2
"""A loss of this many times an untrained model's is no spike that training recovers from soon."""
_IMPLAUSIBLE = 10
"""A healthy model may be very wrong about new data, but not by so many times an untrained one's loss."""
_CLEARLY = 0.95
_PROBES_A_SPIKE = 3
"""Training on other data makes a model forget the anchor, so only the first few probes say anything."""


@dataclass
class Baseline:
    """What is ordinary."""

    level: float
    """The smoothed loss."""
    best: float
    """The lowest level, so that a slow rise does not become the new ordinary."""
    latest: float
    anchor: Ranges
    anchor_loss: float
    noise: float = 0.0
    """The smoothed change from one step to the next."""

    @property
    def margin(self) -> float:
        return max(_LEAST_MARGIN, _RELATIVE_MARGIN * self.best, _NOISE_MARGIN * self.noise)

    def add(self, loss: float, rows: Ranges) -> None:
        self.noise += _SMOOTHING * (abs(loss - self.latest) - self.noise)
        self.level += _SMOOTHING * (loss - self.level)
        self.best = min(self.best, self.level)
        self.latest = loss
        if loss <= self.best:
            self.anchor = rows
            self.anchor_loss = loss


@dataclass
class Spike:
    """The steps since the loss was last ordinary."""

    step: int
    """Whose weights first gave such a loss."""
    steps: int = 0
    blown_steps: int = 0
    """In a row."""
    probes: int = 0
    is_severe: bool = False
    """The model has been seen to have lost over half of what it had learnt."""


@dataclass
class Health:
    untrained: float
    """The loss of a model that knows nothing."""
    sound_until: int
    """The last step whose weights gave an ordinary loss."""
    baseline: Baseline | None = None
    spike: Spike | None = None
    latest: float = 0.0
    may_have_collapsed: bool = False
    """The loss has blown up, and has not since been clearly below an untrained model's. A ruined model often gives
    every token the same odds, and early in a run that loss passes for ordinary."""

    @property
    def is_blown(self) -> bool:
        return self.spike is not None and self.latest > _BLOWN * self.untrained

    @property
    def is_halfway_gone(self) -> bool:
        """Whether the loss is nearer to an untrained model's than to what it was."""
        best = self.baseline.best if self.baseline else self.untrained
        return self.spike is not None and self.latest > (best + self.untrained) / 2

    def judge(self, step: int, loss: float, rows: Ranges, probe: Probe) -> None:
        """Takes the finite loss that the weights of `step` gave on some rows."""
        self.latest = loss
        baseline = self.baseline
        if baseline is None and step == 0:
            self.untrained = max(self.untrained, loss)
        if baseline and loss <= baseline.best + baseline.margin:
            baseline.add(loss, rows)
            self.spike = None
        elif self._is_damage(loss, probe):
            self._note_spike(step, probe)
        else:
            self.accept(rows)
        self.may_have_collapsed = self.is_blown or (self.may_have_collapsed and loss > _CLEARLY * self.untrained)
        if self.spike is None and not self.may_have_collapsed:
            self.sound_until = step

    def accept(self, rows: Ranges) -> None:
        """Takes the latest loss for the ordinary one from now on."""
        loss = self.latest
        noise = self.baseline.noise if self.baseline else 0.0
        self.baseline = Baseline(level=loss, best=loss, latest=loss, anchor=rows, anchor_loss=loss, noise=noise)
        self.spike = None

    def harm(self, probe: Probe) -> float:
        """How much worse the model now does on the anchor."""
        assert self.baseline
        harm = probe(self.baseline.anchor) - self.baseline.anchor_loss
        return harm if math.isfinite(harm) else math.inf

    def _is_damage(self, loss: float, probe: Probe) -> bool:
        baseline = self.baseline
        if baseline is None:
            return loss > (_BLOWN if self.spike else _IMPLAUSIBLE) * self.untrained
        if self.spike or loss > _IMPLAUSIBLE * self.untrained:
            return True
        # A step on other data costs the anchor a little too, and the more so the stranger that data is.
        rise = min(loss, self.untrained) - baseline.best
        return self.harm(probe) > max(baseline.margin / 2, rise / 4)

    def _note_spike(self, step: int, probe: Probe) -> None:
        spike = self.spike = self.spike or Spike(step)
        spike.steps += 1
        spike.blown_steps = spike.blown_steps + 1 if self.is_blown else 0
        if self.baseline is None or self.is_blown:
            spike.is_severe = True
        elif self.is_halfway_gone and not spike.is_severe and spike.probes < _PROBES_A_SPIKE:
            spike.probes += 1
            spike.is_severe = self.harm(probe) > (self.latest - self.baseline.best) / 2
