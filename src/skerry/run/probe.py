"""What an island checks its training and the merges with: a batch that stays on the device, and a look at its data."""

import math
from contextlib import suppress
from functools import partial

import numpy as np
import zstandard

from skerry.answers import Outcome, Prompt
from skerry.arithmetic import ceil_div, round_up
from skerry.data.sampling.loader import Data
from skerry.diloco.audit import Checks
from skerry.diloco.log.defaults import round_for_the_loss
from skerry.errors import Unscored
from skerry.parallel.world import World
from skerry.run.answering import Answerer, outcome_of
from skerry.run.collapse import Level, Record
from skerry.run.guard import Guard
from skerry.run.step import Stepper

_PART_OF_A_ROUND = 0.02
"""Of its rows, and at most a batch. They are computed twice a round, each time at a third of the cost of training."""
_LEAST_TOKENS = 256
_SAMPLE_TOKENS = 1 << 15
_NOISE_ABOVE = 0.99
_REAL_BELOW = 0.95
_TRIAL_PROMPTS = 32
_STEPS_BETWEEN_TRIALS = 16
"""Two trials sample as many answers as a usual step."""


def is_noise(ids: np.ndarray) -> bool | None:
    """Real tokens pack smaller than the same ones shuffled. None if it is a close call."""
    shuffled = np.random.default_rng(0).permutation(ids)
    in_order, out_of_order = (len(zstandard.compress(own.astype("<u4").data, 9)) for own in (ids, shuffled))
    ratio = in_order / out_of_order
    return None if _REAL_BELOW <= ratio <= _NOISE_ABOVE else ratio > _NOISE_ABOVE


def checks_of(
    data: Data, position: int, steps: int, world: World, stepper: Stepper, guard: Guard, vocab_size: int
) -> Checks:
    """For a run of about so many `steps`. Its rows are those from a `position` on, which a stream has to fetch anyway.

    Collective.
    """
    config = data.config
    seq_len = config.data.seq_len
    inner_steps = config.diloco.inner_steps or round_for_the_loss(steps, config.diloco.min_islands)
    rows = min(1, _PART_OF_A_ROUND * inner_steps) * config.data.batch_size
    rows = round_up(max(round(rows), ceil_div(_LEAST_TOKENS, seq_len)), world.dp_size)
    batches = data.fixed_batches(position + np.arange(rows))

    loss = partial(stepper.cross_entropy, batches)

    sample = position + np.arange(ceil_div(_SAMPLE_TOKENS, seq_len))
    has_noise = world.host.on_rank_zero(lambda: is_noise(data.token_ids(sample)))
    return Checks(loss, math.log(vocab_size), guard.judge.is_calm, guard.judge.has_collapsed, guard.excuse, has_noise)


class _Trial:
    """Has the model answer the same prompts with the same seeds, and says whether it has collapsed."""

    def __init__(self, answerer: Answerer, prompts: list[Prompt], temperature: float, vocab_size: int) -> None:
        self.symptom = ""
        self._groups = partial(answerer.one_each, prompts, temperature)
        self._vocab_size = vocab_size
        self._record: Record | None = None

    def harm(self) -> float:
        """1 or 0."""
        with suppress(Unscored):  # A merge is no place to stop. The steps meet the same prompts and rewards.
            outcome = outcome_of(self._groups())
            if math.isfinite(outcome.reward):
                self._judge(outcome)
        return float(bool(self.symptom))

    def _judge(self, outcome: Outcome) -> None:
        level = Level.of(outcome)
        record = self._record = self._record or Record.beginning_at(level)
        record.widen(outcome)
        record.best = max(record.best, level.reward)
        is_finite = math.isfinite(level.entropy)
        self.symptom = (record.symptom(level, self._vocab_size) or "") if is_finite else "its odds are not finite"


def checks_of_a_policy(data: Data, position: int, answerer: Answerer, guard: Guard, vocab_size: int) -> Checks:
    """Under GRPO. The loss that they go by is 1 for a model that has collapsed, and otherwise 0."""
    prompts = data.prompts(position + np.arange(_TRIAL_PROMPTS), are_trained_on=False)
    trial = _Trial(answerer, prompts, data.config.objective.temperature, vocab_size)
    return Checks(
        trial.harm,
        untrained=0.5,
        is_calm=guard.judge.is_calm,
        has_collapsed=guard.judge.has_collapsed,
        excuse=guard.excuse,
        is_noise=None,
        steps_apart=_STEPS_BETWEEN_TRIALS,
        symptom=lambda: trial.symptom,
    )
