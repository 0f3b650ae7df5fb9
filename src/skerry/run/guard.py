"""Watches the loss for the loop: it warns of a spike, and stops a run that has diverged."""

import logging
import math
from collections import deque
from typing import NamedTuple

import numpy as np
from pydantic import JsonValue

from skerry import ranges
from skerry.checkpoint.load.checkpoint import Checkpoint
from skerry.config import Config
from skerry.config.diloco import USUAL_ROUND
from skerry.data.sampling.loader import Data
from skerry.errors import Diverged
from skerry.metrics.observer import Observer
from skerry.parallel.device import LaterValue
from skerry.ranges import Ranges
from skerry.run.health import Health
from skerry.run.step import Stepper, StepResult
from skerry.typed_json import from_plain, to_plain

log = logging.getLogger(__name__)
_BLOWN_STEPS = 20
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


def _saved_health(config: Config, data: Data, untrained: float, saved: Checkpoint | None) -> Health:
    if saved is None or saved.manifest.health is None:
        return Health(untrained, sound_until=saved.step - 1 if saved else 0)
    health = from_plain(Health, saved.manifest.health)
    same_batch = saved.manifest.settings.data.batch_size == config.data.batch_size
    if saved.manifest.data != data.fingerprint or not same_batch:  # The anchor means other rows, or may not fit.
        health.baseline = None
    return health


class Guard:
    """Every rank sees the same losses, and so all decide alike. Its methods are collective, as they may probe.

    It reads each loss a step late, which lets the host run ahead of the device.
    """

    def __init__(
        self,
        config: Config,
        data: Data,
        stepper: Stepper,
        observer: Observer,
        saved: Checkpoint | None,
        skipped: Ranges,
    ) -> None:
        self._optim = config.optim
        self._data = data
        self._stepper = stepper
        self._observer = observer
        self._skipped = skipped
        self._health = _saved_health(config, data, stepper.untrained_loss, saved)
        # Among islands, a merge mends one that has gone wrong alone.
        self._least_patience = 2 * (config.diloco.inner_steps or USUAL_ROUND) if config.diloco.has_islands else 0
        self._unread: _Unread | None = None
        self._not_finite = 0  # Steps in a row.
        self._leading_up: deque[Ranges] = deque(maxlen=_REMEMBERED)  # The rows up to a spike's first step.
        self._following: list[Ranges] = []

    @property
    def sound_until(self) -> int:
        return self._health.sound_until

    def state(self) -> JsonValue:
        return to_plain(self._health)

    def allows(self, rows: np.ndarray) -> bool:
        """False for a batch that a rollback has set down to be skipped."""
        return not self._skipped or not ranges.overlap(ranges.of_rows(rows.tolist()), self._skipped)

    def watch(self, step: int, result: StepResult, rows: np.ndarray) -> None:
        """Call with what the weights of `step` gave. Raises Diverged."""
        earlier = self._unread
        self._unread = None
        if self.allows(rows):
            self._unread = _Unread(step, LaterValue(result.loss_if_finite), ranges.of_rows(rows.tolist()))
        else:
            log.info("Step %d is skipped, as its batch may have caused a divergence.", step + 1)
            self._observer.event("skip", step=step + 1, rows=ranges.of_rows(rows.tolist()))
        if earlier:
            self._judge(earlier)

    def is_calm(self) -> bool:
        return self._health.spike is None and not self.has_collapsed()

    def has_collapsed(self) -> bool:
        return self._health.may_have_collapsed

    def excuse(self) -> None:
        """The next loss is the ordinary one from then on."""
        self.forget()
        self._health.baseline = None

    def forget(self) -> None:
        """Call when the weights have been replaced."""
        self._unread = None
        self._not_finite = 0
        self._health.spike = None
        self._health.may_have_collapsed = False

    def _probe(self, rows: Ranges) -> float:
        return self._stepper.evaluate(self._data.batches(np.array(ranges.rows_in(rows), np.int64))).mean

    def _judge(self, unread: _Unread) -> None:
        health = self._health
        if health.spike is None and not self._not_finite:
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

        before = health.spike
        health.judge(unread.step, loss, unread.rows, self._probe)
        if health.spike and not before:
            usual = health.baseline.best if health.baseline else health.untrained
            log.warning("the loss has spiked to %.4g at step %d, from %.4g.", loss, unread.step + 1, usual)
            self._observer.event("spike", step=unread.step + 1, loss=loss, usual=usual)
        elif before and not health.spike:
            log.info("The loss is back at %.4g, at step %d.", loss, unread.step + 1)
        self._check_spike(unread.rows)

    def _check_spike(self, rows: Ranges) -> None:
        health = self._health
        spike = health.spike
        if spike is None:
            return
        is_overdue = spike.steps >= max(self._optim.spike_steps, self._least_patience)
        is_lost = health.is_blown or (spike.is_severe and health.is_halfway_gone)
        if is_overdue and not is_lost:
            health.accept(rows)
        elif is_overdue or spike.blown_steps >= max(_BLOWN_STEPS, self._least_patience):
            self._give_up()

    def _give_up(self) -> None:
        health = self._health
        assert health.spike
        if self._optim.on_divergence != "warn":
            raise Diverged(
                f"the loss is {health.latest:.4g}, where an untrained model's is {health.untrained:.3g}, "
                f"and has been far too high since step {health.spike.step + 1}"
            )

    def _catch_up(self) -> None:
        """Waits for the device."""
        unread = self._unread
        self._unread = None
        if unread:
            self._judge(unread)

    def is_worth_saving(self) -> bool:
        """Waits for the device, and raises Diverged."""
        self._catch_up()
        is_blown = self._health.is_blown and self._optim.on_divergence != "warn"
        return not self._not_finite and not is_blown

    def examine(self, step: int) -> None:
        """Finds out now whether the weights of `step` are sound, which the next loss would otherwise show."""
        health = self._health
        if self.is_calm() and health.baseline and health.harm(self._probe) <= health.baseline.margin:
            health.sound_until = step

    def conclude(self, step: int, done: bool) -> None:
        """Before the last save. Raises Diverged if that would be of a ruined model."""
        self._catch_up()
        health = self._health
        if health.spike is None:
            if done and not self._not_finite:
                health.sound_until = step
            return
        if health.baseline:  # A merge may have mended it since the last loss.
            health.latest = min(health.latest, self._probe(health.baseline.anchor))
        if health.is_blown or (done and health.spike.is_severe and health.is_halfway_gone):
            self._give_up()

    def suspects(self, rollbacks: Rollbacks) -> Ranges:
        """After Diverged, the rows to skip on another try. None if there is to be no other."""
        if self._optim.on_divergence != "rollback" or not (extent := rollbacks.next_try(self.sound_until)):
            return []
        up_to, after = extent
        after = max(after, self._not_finite - 1)
        steps = [*list(self._leading_up)[-up_to:], *self._following[:after]]
        return ranges.joined([span for rows in steps for span in rows])
