"""Watches each step for the loop, and stops a run that has diverged. A `Judge` says what is ordinary."""

import logging
import math
from collections import deque
from typing import NamedTuple

import numpy as np
from pydantic import JsonValue

from skerry import ranges
from skerry.answers import Outcome
from skerry.config import Config
from skerry.errors import Diverged
from skerry.metrics.observer import Observer
from skerry.parallel.device import LaterValue
from skerry.ranges import Ranges
from skerry.run.judges import Judge
from skerry.run.step import StepResult
from skerry.typed_json import to_plain

log = logging.getLogger(__name__)
_SUSPECTS = ((2, 0), (4, 4), (16, 16))
"""For each try at getting past one spike: the steps to skip up to its first, and after that."""
_REMEMBERED = 16


class Rollbacks:
    """Counts the tries at getting past a spike. It outlives each try."""

    def __init__(self) -> None:
        self._tries = 0
        self._furthest = -math.inf

    def next_try(self, sound_until: int) -> tuple[int, int] | None:
        """One of `_SUSPECTS`, or None when skipping has not helped."""
        if sound_until > self._furthest + 2 * _REMEMBERED:  # This is another spike.
            self._furthest = sound_until
            self._tries = 0
        if self._tries == len(_SUSPECTS):
            return None
        self._tries += 1
        return _SUSPECTS[self._tries - 1]


class _Unread(NamedTuple):
    """A step whose loss is on its way from the device."""

    step: int
    loss: LaterValue
    rows: Ranges
    outcome: Outcome | None


class Guard:
    """Every rank sees the same losses, and so all decide alike. Its methods are collective, as they may probe.

    It reads each loss a step late, which lets the host run ahead of the device.
    """

    def __init__(self, config: Config, judge: Judge, observer: Observer, skipped: Ranges) -> None:
        self.judge = judge
        self._optim = config.optim
        self._observer = observer
        self._skipped = skipped
        self._unread: _Unread | None = None
        self._not_finite = 0  # Steps in a row.
        self._leading_up: deque[Ranges] = deque(maxlen=_REMEMBERED)  # The rows up to a spike's first step.
        self._following: list[Ranges] = []

    @property
    def sound_until(self) -> int:
        return self.judge.health.sound_until

    def state(self) -> JsonValue:
        return to_plain(self.judge.health)

    def allows(self, rows: np.ndarray) -> bool:
        """False for a batch that a rollback has set down to be skipped."""
        return not self._skipped or not ranges.overlap(ranges.of_rows(rows.tolist()), self._skipped)

    def watch(self, step: int, result: StepResult, rows: np.ndarray, outcome: Outcome | None = None) -> None:
        """Call with what the weights of `step` gave. Raises Diverged."""
        earlier = self._unread
        self._unread = None
        if self.allows(rows):
            self._unread = _Unread(step, LaterValue(result.loss_if_finite), ranges.of_rows(rows.tolist()), outcome)
        else:
            log.info("Step %d is skipped, as its batch may have caused a divergence.", step + 1)
            self._observer.event("skip", step=step + 1, rows=ranges.of_rows(rows.tolist()))
        if earlier:
            self._judge(earlier)

    def excuse(self) -> None:
        """The next step is the ordinary one from then on."""
        self.forget()
        self.judge.excuse()

    def forget(self) -> None:
        """Call when the weights have been replaced."""
        self._unread = None
        self._not_finite = 0
        self.judge.forget()

    def _judge(self, unread: _Unread) -> None:
        if not self.judge.is_spiking and not self._not_finite:
            self._leading_up.append(unread.rows)
            self._following = []
        elif len(self._following) < _REMEMBERED:
            self._following.append(unread.rows)

        loss = unread.loss.read()
        self._not_finite = 0 if math.isfinite(loss) else self._not_finite + 1
        if self._not_finite >= self._optim.max_skipped:
            raise Diverged(
                f"{self._not_finite} steps in a row had a loss or gradients that are not finite "
                "(add nonfinite to log.diagnostics to find the layer at fault)"
            )
        if self._not_finite:
            return

        self._give_up_if(self.judge.take(unread.step, loss, unread.rows, unread.outcome))

    def _give_up_if(self, reason: str | None) -> None:
        if reason and self._optim.on_divergence != "warn":
            raise Diverged(reason)

    def _catch_up(self) -> None:
        """Waits for the device."""
        unread = self._unread
        self._unread = None
        if unread:
            self._judge(unread)

    def is_worth_saving(self) -> bool:
        """Waits for the device, and raises Diverged."""
        self._catch_up()
        is_blown = self.judge.is_ruined and self._optim.on_divergence != "warn"
        return not self._not_finite and not is_blown

    def conclude(self, step: int, done: bool) -> None:
        """Before the last save. Raises Diverged if that would be of a ruined model."""
        self._catch_up()
        if self.judge.is_spiking:
            self._give_up_if(self.judge.last_word(done))
        elif done and not self._not_finite:
            self.judge.health.sound_until = step

    def suspects(self, rollbacks: Rollbacks) -> Ranges:
        """After Diverged, the rows to skip on another try. None if there is to be no other."""
        if self._optim.on_divergence != "rollback" or not (extent := rollbacks.next_try(self.sound_until)):
            return []
        up_to, after = extent
        after = max(after, self._not_finite - 1)
        steps = [*list(self._leading_up)[-up_to:], *self._following[:after]]
        return ranges.joined([span for rows in steps for span in rows])
