"""Adds up the steps between two lines of metrics, and makes the line."""

import math
import time
from collections import Counter, deque
from collections.abc import Iterable, Mapping
from typing import NamedTuple, cast

import torch

from skerry.answers import Outcome
from skerry.batch import StepBatches
from skerry.metrics.fields import Preferences, Progress, RewardScores, Rollouts, Scores, Utilisation
from skerry.models.spec import ModelSpec
from skerry.objectives.objective import Sums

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
        self._scalars: list[Mapping[str, torch.Tensor]] = []
        self._outcomes: list[Outcome] = []
        self._tokens = 0
        self._targets = 0
        self._attended = 0

    def add(self, scalars: Mapping[str, torch.Tensor], batches: StepBatches) -> None:
        """`scalars` are a step's `loss`, its `grad_norm`, and any measures of its objective."""
        self._scalars.append(scalars)
        self._outcomes += [batches.outcome] if batches.outcome else []
        self._tokens += batches.tokens
        self._targets += batches.targets
        self._attended += batches.attended

    def take(self, step: int, steps: int) -> tuple[Progress, Interval]:
        """Ends the interval, and begins the next."""
        count = len(self._scalars)
        on_device = torch.stack([scalar for step in self._scalars for scalar in step.values()])
        measures = dict(zip(self._scalars[0], on_device.view(count, -1).T.tolist(), strict=True))
        losses = measures.pop("loss")
        norms = measures.pop("grad_norm")
        now = time.perf_counter()
        interval = Interval(now - self._since, count, self._tokens, self._targets, self._attended)
        self._recent.append(_Milestone(now, step))
        oldest = self._recent[0]
        remaining = (steps - step) * (now - oldest.time) / max(1, step - oldest.step)
        progress = Progress(
            loss=losses[-1],
            loss_max=max(filter(math.isfinite, losses), default=None),
            perplexity=None if measures else perplexity(losses[-1]),
            grad_norm=norms[-1],
            tokens_per_s=_six_figures(interval.tokens / interval.seconds),
            targets_per_s=_six_figures(interval.targets / interval.seconds),
            remaining_s=round(remaining, 1),
        )
        progress |= _means({name: sum(values) for name, values in measures.items()}, count)
        if self._outcomes:
            progress |= _rollouts(self._outcomes, interval.seconds)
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


def _means(sums: Mapping[str, float], count: int) -> Preferences:
    return cast(Preferences, {name: _six_figures(total / max(count, 1)) for name, total in sums.items()})


def _mean_of_known(values: Iterable[float]) -> float:
    known = list(filter(math.isfinite, values))
    return _six_figures(sum(known) / len(known)) if known else math.nan


def _rollouts(outcomes: list[Outcome], seconds: float) -> Rollouts:
    labels = dict.fromkeys(label for own in outcomes for label in own.rewards)
    return Rollouts(
        reward=_mean_of_known(own.reward for own in outcomes),
        rewards={label: _mean_of_known(own.rewards.get(label, math.nan) for own in outcomes) for label in labels},
        answer_tokens=_mean_of_known(own.answer_tokens for own in outcomes),
        cut_off=_mean_of_known(own.cut_off for own in outcomes),
        flat_groups=_mean_of_known(own.flat_groups for own in outcomes),
        entropy=_mean_of_known(own.entropy for own in outcomes),
        answers_per_s=_six_figures(sum(own.answers for own in outcomes) / seconds),
    )


def scores(sums: Mapping[str, Sums], text_bytes: int, rewards: RewardScores | None, by_reward: bool) -> Scores:
    """The fields of a validation. Under GRPO there are no `sums`."""
    if rewards is None:
        return _losses(sums, text_bytes)
    if by_reward:
        rewards = rewards | RewardScores(best_by="reward")
    if sums:
        return {**_losses(sums, text_bytes), **rewards}
    sets = {name: -reward for name, reward in rewards["reward_sets"].items()}
    return {
        "val_loss": -rewards["reward"],
        "val_perplexity": None,
        "targets": rewards["prompts"],
        "sets": sets,
        **rewards,
    }


def _losses(sums: Mapping[str, Sums], text_bytes: int) -> Scores:
    """From each source's sums. Bits per byte need the length of the text, which token files do not give."""
    loss_sum = sum(own.loss for own in sums.values())
    terms = sum(own.terms for own in sums.values())
    measures: Counter[str] = Counter()
    for own in sums.values():
        measures.update(own.measures)
    sets = {name: own.mean if own.terms else math.nan for name, own in sums.items()}
    loss = loss_sum / terms if terms else math.nan
    fields = Scores(val_loss=loss, val_perplexity=None if measures else perplexity(loss), targets=terms, sets=sets)
    fields |= _means(measures, terms)
    if text_bytes:
        fields["bits_per_byte"] = loss_sum / math.log(2) / text_bytes
    return fields


def perplexity(loss: float) -> float | None:
    return _six_figures(math.exp(loss)) if loss < _LARGEST_EXPONENT else None


def _six_figures(value: float) -> float:
    return float(f"{value:.6g}")
