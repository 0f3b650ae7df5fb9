"""What the guard goes by: the loss, or under GRPO the rewards and the entropy, as its loss says nothing.

A judge's `take` and `last_word` give the reason if the run has diverged.
"""

import logging
import math
from typing import TypeAlias

import numpy as np

from skerry import ranges
from skerry.answers import Outcome
from skerry.checkpoint.load.checkpoint import Checkpoint
from skerry.config import Config
from skerry.config.diloco import USUAL_ROUND
from skerry.data.sampling.loader import Data
from skerry.metrics.observer import Observer
from skerry.ranges import Ranges
from skerry.run.collapse import PolicyHealth
from skerry.run.health import Health
from skerry.run.step import Stepper
from skerry.typed_json import from_plain

log = logging.getLogger(__name__)
Judge: TypeAlias = "LossJudge | RewardJudge"
_BLOWN_STEPS = 20
_IDLE_STEPS = 10


def _least_patience(config: Config) -> int:
    """In steps. Among islands, a merge mends one that has gone wrong alone."""
    return 2 * (config.diloco.inner_steps or USUAL_ROUND) if config.diloco.has_islands else 0


def _saved_health(config: Config, data: Data, untrained: float, saved: Checkpoint | None) -> Health:
    if saved is None or saved.manifest.health is None:
        return Health(untrained, sound_until=saved.step - 1 if saved else 0)
    health = from_plain(Health, saved.manifest.health)
    same_batch = saved.manifest.settings.data.batch_size == config.data.batch_size
    if saved.manifest.data != data.fingerprint or not same_batch:  # The anchor means other rows, or may not fit.
        health.baseline = None
    return health


class LossJudge:
    def __init__(
        self, config: Config, data: Data, stepper: Stepper, observer: Observer, saved: Checkpoint | None
    ) -> None:
        self.health = _saved_health(config, data, stepper.untrained_loss, saved)
        self._data = data
        self._stepper = stepper
        self._observer = observer
        self._patience = max(config.optim.spike_steps, _least_patience(config))
        self._patience_if_blown = max(_BLOWN_STEPS, _least_patience(config))

    @property
    def is_spiking(self) -> bool:
        return self.health.spike is not None

    @property
    def is_ruined(self) -> bool:
        return self.health.is_blown

    def is_calm(self) -> bool:
        return not self.is_spiking and not self.has_collapsed()

    def has_collapsed(self) -> bool:
        return self.health.may_have_collapsed

    def excuse(self) -> None:
        self.health.baseline = None

    def forget(self) -> None:
        self.health.spike = None
        self.health.may_have_collapsed = False

    def _probe(self, rows: Ranges) -> float:
        return self._stepper.evaluate(self._data.batches(np.array(ranges.rows_in(rows), np.int64))).mean

    def _reason(self) -> str:
        health = self.health
        assert health.spike
        return (
            f"the loss is {health.latest:.4g}, where an untrained model's is {health.untrained:.3g}, "
            f"and has been far too high since step {health.spike.step + 1}"
        )

    def take(self, step: int, loss: float, rows: Ranges, outcome: Outcome | None) -> str | None:
        health = self.health
        before = health.spike
        health.judge(step, loss, rows, self._probe)
        spike = health.spike
        if spike and not before:
            usual = health.baseline.best if health.baseline else health.untrained
            log.warning("the loss has spiked to %.4g at step %d, from %.4g.", loss, step + 1, usual)
            self._observer.event("spike", step=step + 1, loss=loss, usual=usual)
        elif before and not spike:
            log.info("The loss is back at %.4g, at step %d.", loss, step + 1)
        if spike is None:
            return None
        is_overdue = spike.steps >= self._patience
        is_lost = health.is_blown or (spike.is_severe and health.is_halfway_gone)
        if is_overdue and not is_lost:
            health.accept(rows)
            return None
        return self._reason() if is_overdue or spike.blown_steps >= self._patience_if_blown else None

    def examine(self, step: int) -> None:
        """Finds out now whether the weights of `step` are sound, which the next loss would otherwise show."""
        health = self.health
        if self.is_calm() and health.baseline and health.harm(self._probe) <= health.baseline.margin:
            health.sound_until = step

    def last_word(self, done: bool) -> str | None:
        """On a run that stops during a spike."""
        health = self.health
        assert health.spike
        if health.baseline:  # A merge may have mended it since the last loss.
            health.latest = min(health.latest, self._probe(health.baseline.anchor))
        is_lost = health.is_blown or (done and health.spike.is_severe and health.is_halfway_gone)
        return self._reason() if is_lost else None


class RewardJudge:
    is_ruined = False
    """A checkpoint from a collapse is not taken for healthy, and so replaces none that is."""

    def __init__(self, config: Config, data: Data, rewards: str, vocab_size: int, saved: Checkpoint | None) -> None:
        """`rewards` is their fingerprint."""
        self.health = PolicyHealth(rewards, sound_until=saved.step - 1 if saved else 0)
        if saved and saved.manifest.health:
            before = from_plain(PolicyHealth, saved.manifest.health)
            has_same_task = (before.rewards, saved.manifest.data) == (rewards, data.fingerprint)
            self.health = before if has_same_task else PolicyHealth(rewards, before.sound_until)
            if before.rewards != rewards:
                log.info("Changed: the rewards were %s, and are now %s.", before.rewards, rewards)
        self._vocab_size = vocab_size
        self._patience = max(min(config.optim.spike_steps, _BLOWN_STEPS), _least_patience(config))
        self._idle_steps = 0  # In a row.

    @property
    def is_spiking(self) -> bool:
        return self.health.symptom is not None

    def is_calm(self) -> bool:
        return not self.is_spiking and not self.health.is_shaken

    def has_collapsed(self) -> bool:
        return self.is_spiking

    def excuse(self) -> None:
        self.health = PolicyHealth(self.health.rewards, self.health.sound_until)

    def forget(self) -> None:
        self.excuse()  # After a rollback, the rewards of the weights that are gone are no mark.

    def _warn_if_idle(self, outcome: Outcome) -> None:
        record = self.health.record
        has_seen_better = record is not None and record.lowest < record.highest
        self._idle_steps = self._idle_steps + 1 if outcome.flat_groups == 1 and not has_seen_better else 0
        if self._idle_steps == _IDLE_STEPS:
            what = "no reward has applied to any answer" if outcome.best is None else "all answers have had one reward"
            log.warning(
                "%s in %d steps, so the model learns nothing. %d%% of the answers are cut off. Check the rewards and "
                "objective.max_tokens, or add easier prompts.", what, _IDLE_STEPS, 100 * outcome.cut_off,
            )  # fmt: skip

    def take(self, step: int, loss: float, rows: Ranges, outcome: Outcome | None) -> str | None:
        assert outcome
        health = self.health
        before = health.symptom
        if math.isfinite(outcome.reward):
            health.judge(step, outcome, self._vocab_size)
        self._warn_if_idle(outcome)
        if health.symptom and not before:
            log.warning("at step %d, %s.", step + 1, health.symptom)
        elif before and not health.symptom:
            log.info("The answers are ordinary again, at step %d.", step + 1)
        return health.symptom if health.sick_steps >= self._patience else None

    def examine(self, step: int) -> None:
        """Only the steps that follow can show whether these weights are sound."""

    def last_word(self, done: bool) -> str | None:
        return self.health.symptom if done else None
