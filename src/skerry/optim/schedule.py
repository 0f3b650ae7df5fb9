"""Learning rates as functions of progress, and how they carry on when a run's length changes."""

import logging
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from skerry.config.optim import Decay, OptimConfig

log = logging.getLogger(__name__)

# How far the learning rate has fallen, from 0 to 1, at a fraction `r` of the decay.
_FALLEN = {
    "linear": lambda r: r,
    "cosine": lambda r: (1 - math.cos(math.pi * r)) / 2,
    "sqrt": math.sqrt,
    "quarter_sine": lambda r: math.sin(math.pi * r / 2),
    "none": lambda r: 0.0,
}


def lr_at(peak: float, end: float, done: float, total: float, warmup: float, decay: float, shape: Decay) -> float:
    """The learning rate of the update that follows `done` of `total`. Neither the first nor the last one is zero."""
    rising = min(1.0, (done + 1) / warmup) if warmup else 1.0
    through = min(1.0, max(0.0, (done - (total - decay)) / decay)) if decay else 0.0
    return min(peak * rising, peak - (peak - end) * _FALLEN[shape](through))


def _default_warmup(steps: int) -> int:
    return min(2000, steps // 20)


class _Ramp(NamedTuple):
    """The way back up, for a run that was extended once its learning rate had begun to fall."""

    start: float
    rate: float
    steps: int


@dataclass
class ScheduleRecord:
    """What a `Schedule` remembers, as a checkpoint has it."""

    steps: int
    warmup: int
    """The default one."""
    earliest_decay: int = 0
    ramp: _Ramp | None = None
    rate: float | None = None
    """The latest."""
    decay_start: int | None = None
    """Only for those who choose among checkpoints. None if the learning rate never falls."""


class Schedule:
    """The inner learning rate. What the config leaves unset follows the run's length, but the past stays as it was."""

    def __init__(self, optim: OptimConfig, steps: int, saved: ScheduleRecord | None = None) -> None:
        """`saved` has its own length, which holds until `lr` is given another."""
        self._optim = optim
        self._own = replace(saved) if saved else ScheduleRecord(steps, _default_warmup(steps))
        self._says_change = saved is not None  # Among islands, a length in tokens goes on changing by a little.

    @property
    def _warmup(self) -> int:
        return self._own.warmup if self._optim.warmup_steps is None else self._optim.warmup_steps

    @property
    def _decay_start(self) -> int:
        if self._optim.decay_steps is not None:
            return self._own.steps - self._optim.decay_steps
        return max(self._own.steps - self._own.steps * 2 // 5, self._own.earliest_decay)

    def _planned(self, progress: float) -> float:
        optim = self._optim
        decay = self._own.steps - self._decay_start
        planned = lr_at(optim.lr, optim.end_lr, progress, self._own.steps, self._warmup, decay, optim.decay)
        if ramp := self._own.ramp:
            through = (progress + 1 - ramp.start) / ramp.steps
            if 0 < through < 1:
                return min(planned, ramp.rate + (optim.lr - ramp.rate) * through)
        return planned

    def lr(self, progress: float, steps: int) -> float:
        """For the update that follows `progress`, in a run of `steps`."""
        if steps != self._own.steps:
            self._change_length(progress, steps)
        self._own.rate = self._planned(progress)
        return self._own.rate

    def _change_length(self, progress: float, steps: int) -> None:
        old_steps = self._own.steps
        old_decay_start = self._decay_start
        has_fallen = self.decay_start is not None and progress > old_decay_start
        # A shorter run decays from here, and does not drop into the middle of a decay that never began.
        self._own.earliest_decay = min(old_decay_start, int(progress))
        self._own.steps = steps
        reached = self._own.rate
        rises = reached is not None and has_fallen and self._planned(progress) > reached
        if reached is not None and rises:
            self._own.ramp = _Ramp(progress, reached, max(self._warmup, _default_warmup(steps), 1))
        if self._says_change:
            self._says_change = False
            log.info("The run now lasts %d steps, not %d. %s", steps, old_steps, self._outlook(progress, rises))
        else:
            # Islands have joined. Those that came first saw a longer run, and would warm up for longer than the rest.
            self._own.warmup = min(self._own.warmup, _default_warmup(steps))

    def _outlook(self, progress: float, rises: bool) -> str:
        clauses = []
        if self._own.ramp and rises:
            clauses.append(f"climbs back from {self._own.ramp.rate:.3g} over {self._own.ramp.steps} steps")
        elif progress < self._warmup:
            clauses.append(f"warms up until step {self._warmup}")
        else:
            clauses.append(f"goes on at {self._planned(progress):.3g}")
        if self.decay_start is not None:
            clauses.append(f"decays from step {max(self.decay_start, int(progress))}")
        return f"The learning rate {', and '.join(clauses)}."

    @property
    def decay_start(self) -> int | None:
        decays = self._optim.decay != "none" and self._decay_start < self._own.steps
        return self._decay_start if decays else None

    def state(self) -> ScheduleRecord:
        return replace(self._own, decay_start=self.decay_start)
