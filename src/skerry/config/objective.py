"""The `objective` section."""

import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt, field_validator

from skerry.config.section import AT_COMMAS, Section, Text
from skerry.errors import InputError

USUAL_BETA = 0.1
WAYS_APART = 4
"""Under GRPO, attention has so many rows for each one in which answers share their prompts."""
PATTERN = "pattern:"
_BUILT_IN = ("exact", "number", "json")
_OF_GRPO = ("group_size", "temperature", "server")
_OF_REWARDS = ("reward_weights", "reward_timeout", "max_tokens", "val_prompts", "best_by", "answers_at_once")
_SITES_OWN = ("server", "answers_at_once")


class RewardName(NamedTuple):
    function: str
    file: str | None = None
    """None for one that is built in."""
    pattern: str | None = None

    @classmethod
    def of(cls, given: str) -> "RewardName":
        if given.startswith(PATTERN):
            return cls("pattern", pattern=given.removeprefix(PATTERN))
        file, _, function = given.rpartition(":")
        return cls(function, file or None)


def _names_a_reward(given: str) -> str:
    function, file, pattern = RewardName.of(given)
    if pattern:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"its regular expression is not valid ({error})") from None
    elif not (function.isidentifier() and file.endswith(".py") if file else function in _BUILT_IN):
        raise ValueError(f"a reward is FILE.py:FUNCTION, {', '.join(_BUILT_IN)} or {PATTERN}REGEX")
    return given


class ObjectiveConfig(Section):
    """What the model learns from its data."""

    name: Literal["likelihood", "dpo", "grpo"] | None = None
    """`likelihood` predicts the data's tokens, `dpo` learns to prefer one answer of a pair, and `grpo` learns from the
    rewards of its own answers. The default is `dpo` for data with `chosen` and `rejected` columns. With `likelihood`,
    only the chosen answers of such data are read."""
    beta: PositiveFloat | None = None
    """DPO's beta. The higher it is, the nearer the model stays to the one that it began as. The default is 0.1."""
    rewards: list[Annotated[Text, AfterValidator(_names_a_reward)]] = Field(default_factory=list)
    """What scores an answer: `FILE.py:FUNCTION` with TRL's signature, or `exact`, `number`, `json` or `pattern:REGEX`.
    GRPO learns from their sum. Any run scores its answers to the validation prompts with them."""
    reward_weights: Annotated[list[float] | None, AT_COMMAS] = None
    """What each reward is multiplied by in the sum. The default is 1."""
    reward_timeout: PositiveFloat = Field(300.0, le=86_400)
    """A reward that takes this many seconds for one call has hung."""
    group_size: int = Field(8, ge=2, le=4096)
    """The number of answers that GRPO samples for each prompt. `data.batch_size` counts the prompts."""
    max_tokens: PositiveInt = Field(256, le=2**20)
    """The most tokens in an answer. It is also cut off where it fills the sequence."""
    temperature: PositiveFloat = 1.0
    """The temperature at which GRPO samples. Answers to validation prompts are greedy."""
    val_prompts: PositiveInt = 256
    """Score answers to at most this many prompts, from the start of each source of validation data."""
    best_by: Literal["loss", "reward"] | None = None
    """What the best checkpoint and `run.patience` go by. Under GRPO it is the reward. The default is the loss."""
    answers_at_once: PositiveInt | None = None
    """The number of answers that a rank samples together. The default is as many as fit, up to 256."""
    server: Annotated[str, Field(pattern="^https?://.")] | None = None
    """The URL of a vLLM server that samples GRPO's answers, in a run with LoRA. It has to see the run folder."""

    @field_validator("rewards", mode="before")
    @classmethod
    def _at_commas(cls, value: object) -> object:
        """A pattern may have commas of its own, so it takes the rest."""
        if not isinstance(value, str):
            return value
        names, *pattern = re.split(rf"(?:^|,)\s*(?={PATTERN})", value, maxsplit=1)
        return [name.strip() for name in names.split(",") if name.strip()] + pattern

    @property
    def goes_by_reward(self) -> bool:
        return self.name == "grpo" or self.best_by == "reward"

    @property
    def shares_prompts(self) -> bool:
        """Whether it trains on several answers to one prompt."""
        return self.name in ("dpo", "grpo")

    def _problems(self) -> Iterator[str]:
        changed = self.changed()
        if self.beta and self.name in ("likelihood", "grpo"):
            yield f"objective.beta is for DPO, and objective.name is {self.name!r}. Remove one of them."
        if self.name != "grpo":
            for key in filter(changed.__contains__, _OF_GRPO):
                yield f"objective.{key} is for GRPO. Set objective.name = 'grpo', or remove it."
        elif not self.rewards:
            yield "GRPO needs something to score its answers. Set objective.rewards, as in 'rewards.py:correct'."
        elif self.best_by == "loss":
            yield "GRPO has no validation loss to go by. Remove objective.best_by."
        if not self.rewards and self.name != "grpo":
            for key in filter(changed.__contains__, _OF_REWARDS):
                yield f"objective.{key} needs objective.rewards. Set that, or remove it."
        elif self.reward_weights is not None and len(self.reward_weights) != len(self.rewards):
            yield f"objective.reward_weights needs one number for each of the {len(self.rewards)} objective.rewards."


def taken_over(stored: Mapping[str, Any], names_rewards: bool) -> dict[str, object]:
    """What a job takes of this section of a checkpoint or a store. Those never choose a file to run, or a server."""
    taken = {"name": "likelihood"} | {key: value for key, value in stored.items() if key not in _SITES_OWN}
    rewards = taken.pop("rewards", [])
    if names_rewards:
        return {**taken}
    if taken["name"] != "grpo":
        return {key: value for key, value in taken.items() if key not in _OF_REWARDS}
    if any(RewardName.of(name).file for name in rewards):
        raise InputError(
            f"the run's rewards are {', '.join(map(repr, rewards))}, and Skerry runs a file only if you name it "
            "yourself. Give the same rewards in --objective.rewards, with the path of your own copy."
        )
    return {**taken, "rewards": rewards}
