"""What the protocol asks to have done, and the answers that it gets."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

from skerry.diloco.direct.decision import Decision, decide
from skerry.diloco.plan.messages import Plan, Status


@dataclass(frozen=True)
class Quorum:
    statuses: list[Status]
    time: float
    """On this island's own clock."""
    disturbed: bool = False
    """Since the last quorum the coordinator restarted, or may have lost sight of this island."""

    @functools.cached_property
    def decision(self) -> Decision:
        return decide(self.statuses)


class Failure(NamedTuple):
    silent: list[str]
    """Ids of the members that did not answer, or answered with nonsense."""
    lacking: list[str]
    """Ids of those that did not have what was asked for."""


class JoinQuorum(NamedTuple):
    """Join the next quorum. The answer is a Quorum."""

    status: Status


class AllReduce(NamedTuple):
    """Work out the plan's result with these members, and hold it. The answer is None, or a Failure."""

    plan: Plan
    peers: list[Status]


class FetchResult(NamedTuple):
    """Get a result from those who hold it. The answer is its Plan, or a Failure."""

    result: str
    holders: list[Status]


class Commit(NamedTuple):
    """Apply the result that is held. The answer is the new Header."""

    plan: Plan


class CatchUp(NamedTuple):
    """Go on fetching the donors' state. The answer is its Header once it is all here, a Failure, or None."""

    donors: list[Status]


class MeasureLinks(NamedTuple):
    """Measure the links from these members. The answer is None, or a Failure."""

    peers: list[Status]


class Pause(NamedTuple):
    waiting_for: str


Effect = JoinQuorum | AllReduce | FetchResult | Commit | CatchUp | MeasureLinks | Pause
