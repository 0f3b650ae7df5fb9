"""Prompts that the model answers itself, and what comes of its answers."""

from dataclasses import dataclass
from typing import NamedTuple, TypedDict

from pydantic import JsonValue


class Prompt(NamedTuple):
    ids: list[int]
    given: str | list[dict[str, JsonValue]]
    """As its row has it: text, or messages."""
    columns: dict[str, JsonValue]
    place: str
    """Its line or its row, for a message."""

    @property
    def text(self) -> str:
        """Of its last message."""
        return self.given if isinstance(self.given, str) else str(self.given[-1]["content"])


class ShownAnswer(TypedDict):
    prompt: str
    text: str
    reward: float
    notes: dict[str, JsonValue]
    """What rewards have passed to `log_extra`."""


@dataclass(frozen=True)
class Outcome:
    """How the answers to some prompts have fared. The means leave out what no reward applies to."""

    prompts: int
    answers: int
    reward: float
    rewards: dict[str, float]
    """Each one's mean, with no weight, and that of anything that they have passed to `log_metric`."""
    answer_tokens: float
    cut_off: float
    """The share of the answers that the model did not end itself."""
    flat_groups: float
    """The share of the prompts whose answers all got one reward, and so taught nothing."""
    entropy: float
    """Of a token, in nats."""
    best: ShownAnswer | None
    worst: ShownAnswer | None
