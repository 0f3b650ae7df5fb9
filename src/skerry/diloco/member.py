"""One island's side of the protocol, with no sockets, threads or tensors.

Its methods are generators: they yield what has to be done, and are sent the answer. `courier.py` does those
things for real, and the tests' simulation does them in a model of a bad network.
"""

import functools
from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from skerry.diloco import book
from skerry.diloco.planner import Size, lease_rows, plan_turn
from skerry.diloco.shared import Card, Offer, Plan, Shared
from skerry.diloco.verdict import Verdict, decide
from skerry.errors import InputError

PATIENCE = 3
"""Stall timeouts for which an island that has been out of touch waits for absent ones."""


class Meet(NamedTuple):
    """Join the next quorum. The answer is a Meeting."""

    card: Card


@dataclass
class Meeting:
    cards: list[Card]
    time: float
    disturbed: bool = False
    """Since the last meeting the coordinator restarted, or may have lost sight of this island."""

    @functools.cached_property
    def verdict(self) -> Verdict:
        return decide(self.cards)

    def plan(self, shared: Shared, size: Size) -> Plan:
        return plan_turn(shared, self.verdict.active, size)


class Exchange(NamedTuple):
    """Get the plan's result. The answer is None, or a Failure."""

    plan: Plan
    peers: list[Card]


class Failure(NamedTuple):
    silent: list[str]
    """Ids of the members that did not answer, or answered with nonsense."""
    lacking: list[str]
    """Ids of those that did not have what was asked for."""


class Fetch(NamedTuple):
    """Get a result from those who hold it. The answer is its Plan, or a Failure."""

    result: str
    holders: list[Card]


class Commit(NamedTuple):
    """Apply the result that is held. The answer is the new Shared."""

    plan: Plan


class Heal(NamedTuple):
    """Go on fetching the donors' state. The answer is a Shared once it is all here, a Failure, or None."""

    donors: list[Card]


class Measure(NamedTuple):
    """Measure the links from these members. The answer is None, or a Failure."""

    peers: list[Card]


class Pause(NamedTuple):
    why: str


Steps = Generator[Any, Any, None]


class Member:
    def __init__(self, identity: Card, shared: Shared, size: Size, stall_timeout: float) -> None:
        """Of `identity`, only what never changes is used. Its owner keeps the measurements in it fresh."""
        self.identity, self.shared, self._size, self._timeout = identity, shared, size, stall_timeout
        self.live = False
        self.outdated = False
        """The island's own weights do not follow from the shared state. Its owner resets them, and this."""
        self._cards = 0
        self._result: Plan | None = None
        self._missed: list[str] = []
        self._failures = self._clashes = self._exclusions = 0
        self._in_doubt, self._doubt_ends = True, 0.0
        self._now = self._rest_ends = 0.0
        self._excluded = False
        self._stragglers: set[str] = set()

    def _in_force(self) -> bool:
        return self.shared.founded and self.shared.terms == self.shared.terms | self.identity.terms

    @property
    def done(self) -> bool:
        return self.shared.done and self._in_force()

    def _ready(self) -> bool:
        shared, me = self.shared, self.identity
        if not self._in_force() or me.name not in shared.book.leases:
            return False
        needed = lease_rows(shared.inner_steps, shared.steps - shared.step, me.batch)
        return book.count(shared.book.lease(me.name, me.data)) >= needed

    def _doubt(self) -> None:
        self._in_doubt, self._doubt_ends = True, 0.0

    def _meet(self, offer: Offer | None) -> Generator[Any, Any, Meeting]:
        while True:
            shared, self._cards = self.shared, self._cards + 1
            roster = sorted(self._stragglers if self.done else shared.book.leases)
            card = replace(
                self.identity,
                number=self._cards,
                chosen={f"diloco.{key}": value for key, value in shared.chosen.items()},
                run=shared.run,
                digest=shared.digest,
                tokens=shared.tokens,
                commits=shared.commits,
                via=shared.via,
                founded=shared.founded,
                done=self.done,
                live=self.live,
                ready=self._ready(),
                awaits=roster if self._in_doubt else None,
                resting=self._now < self._rest_ends,
                offer=offer,
                result=self._result.id if self._result else None,
                missed=self._missed,
            )
            meeting: Meeting = yield Meet(card)
            self._now = meeting.time
            if meeting.disturbed:
                self._doubt()
                # The card claimed a certainty that it did not have. Alone, that is how a history splits.
                if card.awaits is None and set(roster) - {other.name for other in meeting.cards}:
                    continue
            self._doubt_ends = self._doubt_ends or self._now + PATIENCE * self._timeout
            self._in_doubt = self._in_doubt and self._now < self._doubt_ends
            if reason := meeting.verdict.refused.get(card.id):
                raise InputError(reason)
            # A predecessor's last request outlives it for one quorum, so one clash means nothing.
            self._clashes = self._clashes + 1 if card.id in meeting.verdict.twins else 0
            if self._clashes > 2:
                raise InputError(f"another island is called {card.name!r}. Give this one its own diloco.island.")
            if not self._clashes:
                return meeting

    def settle(self, offer: Offer | None) -> Steps:
        """Runs until the offer is merged, or until the island may train on from the shared state."""
        me = self.identity
        while True:
            meeting = yield from self._meet(offer)
            verdict, result = meeting.verdict, self._result
            holds = (self.shared.run, self.shared.digest) == verdict.winner.state
            taking_part = holds and any(card.id == me.id for card in verdict.active)
            voted_in = taking_part and verdict.action == "commit"
            if result and (voted_in or (not holds and result.id == verdict.winner.via)):
                self.shared = yield Commit(result)
                self._note_stragglers(verdict)
                self._result, self._missed, self._failures = None, [], 0
                self._in_doubt, self.live = False, True
                if offer and me.name in result.entries and result.entries[me.name].offer == offer.id:
                    self._exclusions = 0
                    return
                if offer or result.fragment is not None or me.name not in result.members:
                    offer, self.outdated = None, True
                if self._ready() or self.done:
                    return
            elif not holds:
                offer = None
                yield from self._heal(verdict.holders)
            elif verdict.action == "finished" or (taking_part and verdict.action == "go"):
                self._in_doubt, self.live = False, True
                self._note_stragglers(verdict)
                return
            elif verdict.action == "wait" or not taking_part:
                yield from self._stand_by(verdict)
            elif verdict.action == "exchange":
                plan = meeting.plan(self.shared, self._size)
                self._took((yield Exchange(plan, verdict.active)) or plan)
            elif not result or result.id != verdict.result:
                assert verdict.result
                self._result = None
                self._took((yield Fetch(verdict.result, [c for c in verdict.active if c.result == verdict.result])))

    def _note_stragglers(self, verdict: Verdict) -> None:
        known = {*self.shared.lost, *self.shared.book.leases, *(c.name for c in verdict.holders + verdict.behind)}
        self._stragglers = known - {card.name for card in verdict.active}

    def _took(self, outcome: Plan | Failure) -> None:
        if isinstance(outcome, Plan):
            self._result = outcome
            return
        # A peer lacks its share when someone else has failed it, so it is blamed only if that goes on.
        self._failures += 1
        self._missed = sorted({*self._missed, *outcome.silent, *(outcome.lacking if self._failures > 2 else ())})

    def _heal(self, donors: list[Card]) -> Steps:
        if self._excluded:
            # An island that the others cannot reach would cost them a timeout each time it came back.
            self._exclusions += 1
            self._rest_ends = self._now + self._timeout * (2 ** min(self._exclusions, 7) - 2)
        self._result, self._failures, self._excluded, self.outdated = None, 0, False, True
        self._doubt()
        outcome = yield Heal(donors)
        self._missed = outcome.silent if isinstance(outcome, Failure) else []
        if isinstance(outcome, Shared):
            self.shared = outcome

    def _stand_by(self, verdict: Verdict) -> Steps:
        me = self.identity
        if verdict.action != "wait":
            self._excluded = self._now >= self._rest_ends
            yield Pause("")
            return
        self._missed = []
        unmeasured = [card for card in verdict.holders if card.id != me.id and card.name not in me.links]
        if unmeasured and not self.shared.founded:
            failure = yield Measure(unmeasured)
            self._missed = failure.silent if failure else []
        else:
            yield Pause(verdict.why)

    def linger(self) -> Steps:
        """After the last turn: stays for as long as a slow or lately lost island may need the final weights."""
        if not self._stragglers:
            return
        self._doubt()
        while True:
            verdict = (yield from self._meet(None)).verdict
            self._stragglers -= {card.name for card in verdict.holders}
            awaited = any(set(card.awaits or ()) & self._stragglers for card in verdict.holders)
            if not awaited and all(card.missed for card in verdict.behind):
                return
            yield Pause("a late island to fetch the final weights")
