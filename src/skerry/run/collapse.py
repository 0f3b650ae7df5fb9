"""Telling that a policy has collapsed, from its rewards and its entropy. It is plain arithmetic.

Rewards have any scale, so they are measured against the range that single answers have had.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from skerry.answers import Outcome

WINDOW = 8
"""A run is judged by the means of so many steps."""
_DEVIATIONS = 4
_ENTROPY_LEFT = 0.01


class Level(NamedTuple):
    """Means over the answers to some prompts."""

    reward: float
    entropy: float
    prompts: int

    @classmethod
    def of(cls, outcome: Outcome) -> "Level":
        return cls(outcome.reward, outcome.entropy, outcome.prompts)


def pooled(levels: Sequence[Level]) -> Level:
    rewards, entropies, prompts = zip(*levels, strict=True)
    return Level(fmean(rewards), fmean(entropies), sum(prompts))


@dataclass
class Record:
    """What a model's answers have been like."""

    first_reward: float
    first_entropy: float
    best: float
    """Of the means."""
    lowest: float
    highest: float
    """Both of single answers."""

    @classmethod
    def beginning_at(cls, level: Level) -> "Record":
        return cls(level.reward, level.entropy, level.reward, level.reward, level.reward)

    def widen(self, outcome: Outcome) -> None:
        if outcome.worst and outcome.best:
            self.lowest = min(self.lowest, outcome.worst["reward"])
            self.highest = max(self.highest, outcome.best["reward"])

    def symptom(self, now: Level, vocab_size: int) -> str | None:
        """What is wrong with a model that has this level, if anything."""
        # No mean within that range has a larger standard deviation.
        margin = _DEVIATIONS * (self.highest - self.lowest) / 2 / math.sqrt(now.prompts)
        if now.reward < min((self.best + self.lowest) / 2, self.best - margin):
            return f"the mean reward has fallen from {self.best:.3g} to {now.reward:.3g}"
        gain = now.reward - self.first_reward
        entropy = f"the entropy of a token has gone from {self.first_entropy:.3g} to {now.entropy:.3g}"
        is_noise = now.entropy > max(self.first_entropy + 1, (self.first_entropy + math.log(vocab_size)) / 2)
        if is_noise and gain <= margin:  # Noise too earns a reward now and then.
            return f"{entropy}, so the answers are noise"
        if now.entropy < _ENTROPY_LEFT * self.first_entropy and gain <= 0 and now.reward < self.highest - margin:
            return f"{entropy} with no gain in reward, so the model tries nothing new"
        return None


@dataclass
class PolicyHealth:
    rewards: str
    """Their fingerprint."""
    sound_until: int
    record: Record | None = None
    recent: list[tuple[float, float, int]] = field(default_factory=list)
    """The `Level` of each of the last steps."""
    steps: int = 0
    """Since the record began."""
    symptom: str | None = None
    sick_steps: int = 0
    """In a row."""
    is_shaken: bool = False
    """The last step alone looks like a collapse."""

    def judge(self, step: int, outcome: Outcome, vocab_size: int) -> None:
        """Takes what the weights of `step` gave."""
        level = Level.of(outcome)
        self.recent = [*self.recent, level][-WINDOW:]
        self.steps += 1
        now = pooled([Level(*own) for own in self.recent])
        record = self.record = self.record or Record.beginning_at(level)
        record.widen(outcome)
        if self.steps <= WINDOW:  # One step's reward is too noisy to be the mark for all others.
            record.first_reward = record.best = now.reward
        record.best = max(record.best, now.reward)
        self.symptom = record.symptom(now, vocab_size)
        self.sick_steps = self.sick_steps + 1 if self.symptom else 0
        self.is_shaken = record.symptom(level, vocab_size) is not None
        if not self.symptom and not self.is_shaken:  # A collapse takes up to a window to show.
            self.sound_until = max(self.sound_until, step - WINDOW)
