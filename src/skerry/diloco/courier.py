"""The background thread that carries out a member's protocol. Every rank runs it in step, for its own lanes."""

import logging
import math
import queue
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from skerry.diloco import member as protocol
from skerry.diloco.client import FetchError
from skerry.diloco.healer import Healer, probe
from skerry.diloco.keeper import Keeper
from skerry.diloco.ledger import Ledger
from skerry.diloco.meeting import Usher
from skerry.diloco.member import Failure, Meeting, Member
from skerry.diloco.shared import Card, Offer, Plan, Shared, from_json
from skerry.errors import InputError, RunError
from skerry.metrics.observer import Observer
from skerry.parallel.world import Channel

log = logging.getLogger(__name__)
_LEAST_TRAFFIC = 1 << 16


@dataclass
class Flight:
    """A fragment from its sending to its landing. One with no `offer` only asks to be let in."""

    offer: Offer | None = None
    fragment: int = 0
    lands: int = 0
    weights: dict[int, np.ndarray] = field(default_factory=dict)
    """The island's weights when it was sent, by lane. Landing adds the global weights minus `base`."""
    base: dict[int, np.ndarray] = field(default_factory=dict)
    step_seconds: float | None = None
    epoch: int = 0
    """Counts the island's resets. A flight from before one is void."""

    settled: threading.Event = field(default_factory=threading.Event)
    shared: Shared | None = None
    """The state that it led to. None if it was void, or the courier ended first."""
    outdated: bool = False
    """It was not merged, and the island has to go on from the shared state."""
    round: dict[str, Any] | None = None


class _Cancelled(Exception):
    pass


class Courier:
    def __init__(
        self,
        member: Member,
        keeper: Keeper,
        usher: Usher | None,
        channel: Channel,
        observer: Observer,
        limits: tuple[int, float],
    ) -> None:
        """`limits` are the bytes to spend on measuring a link, and the stall timeout."""
        self.member, self._keeper, self._usher, self._channel = member, keeper, usher, channel
        self._observer, self._ledger = observer, Ledger(observer, keeper.name)
        self._probe_bytes, self._timeout = limits
        self.epoch = 0
        self.failure: BaseException | None = None
        self.ended, self.cancelled = threading.Event(), threading.Event()
        self._flights: queue.SimpleQueue[Flight | None] = queue.SimpleQueue()
        self._healer: Healer | None = None
        self._round: dict[str, Any] | None = None
        self._said, self._waiting_since, self._exchange_seconds = "", 0.0, 0.0
        self._handlers: dict[type, Callable[..., Any]] = {
            protocol.Meet: self._meet,
            protocol.Exchange: self._exchange,
            protocol.Fetch: self._fetch,
            protocol.Commit: self._commit,
            protocol.Heal: self._heal,
            protocol.Measure: self._measure,
            protocol.Pause: self._pause,
        }
        threading.Thread(target=self._run, daemon=True, name="skerry-exchange").start()

    def send(self, flight: Flight | None) -> None:
        """None ends the thread, after the flights before it."""
        self._flights.put(flight)

    def _run(self) -> None:
        try:
            while not self.member.done and (flight := self._flights.get()):
                if flight.epoch == self.epoch:
                    self._settle(flight)
                flight.settled.set()
                del flight
            if self.member.done and self.member.live:
                self._drive(self.member.linger())
        except _Cancelled:
            pass
        except BaseException as error:
            self.failure = error
        finally:
            self.ended.set()

    def _settle(self, flight: Flight) -> None:
        member, offer = self.member, flight.offer
        if offer:
            id = self._channel.broadcast(secrets.token_hex(6))
            with self._observer.section("encode"):
                own = self._keeper.offer(id, flight.weights)
            norm = math.sqrt(sum(self._channel.gather(own)))
            offer = replace(offer, id=id, norm=norm if math.isfinite(norm) else None)
            member.identity = replace(member.identity, step_seconds=flight.step_seconds)
        self._round, self._waiting_since = None, 0.0
        self._drive(member.settle(offer))
        self._ledger.state(member.shared)
        flight.shared, flight.outdated, flight.round = member.shared, member.outdated, self._round
        self.epoch += member.outdated

    def _drive(self, steps: protocol.Steps) -> None:
        answer = None
        while True:
            try:
                effect = steps.send(answer)
            except StopIteration:
                return
            with self._observer.section(type(effect).__name__.lower()):
                answer = self._handlers[type(effect)](*effect)

    def _meet(self, card: Card) -> Meeting:
        def give_up(waited: float, answering: bool) -> bool:
            if not answering and waited > 2:
                self._say("the coordinator")
            # A vote is seen through, since the others are about to commit this island's work.
            return self.cancelled.is_set() and waited > (self._timeout if card.result and answering else 1)

        answer: Any = None
        if self._usher:
            shared = self.member.shared
            try:
                answer = self._usher.meet(card, shared.round_of(shared.turn) if shared.founded else 0, give_up)
            except (InputError, RunError) as error:
                answer = {"error": str(error), "input": isinstance(error, InputError)}
        answer = self._channel.broadcast(answer)
        if answer is None:
            raise _Cancelled
        if "error" in answer:
            raise (InputError if answer["input"] else RunError)(answer["error"])
        cards = [from_json(Card, text) for text in answer["cards"]]
        self._keeper.client.keep({address for other in cards for address in other.addresses}.__contains__)
        return Meeting(cards, answer["time"], answer["disturbed"])

    def _agree(self, error: FetchError | None, peers: list[Card]) -> Failure | None:
        """The failure of any rank is the island's."""
        errors = [e for e in self._channel.gather(error and [error.address, error.lacking, str(error)]) if e]
        if not errors:
            return None
        blamed = [[card for card in peers if address in card.addresses] for address, _, _ in errors]
        if not errors[0][1]:
            names = ", ".join(card.name for card in blamed[0])
            self._once(f"cannot fetch from {names} at {errors[0][2]}.", logging.WARNING)
        ids = [(card.id, lacking) for cards, (_, lacking, _) in zip(blamed, errors, strict=True) for card in cards]
        return Failure([id for id, lacking in ids if not lacking], [id for id, lacking in ids if lacking])

    def _exchange(self, plan: Plan, peers: list[Card]) -> Failure | None:
        started, problem = time.monotonic(), None
        self._keeper.traffic = {}
        try:
            self._keeper.exchange(plan, {card.name: card for card in peers})
        except FetchError as error:
            problem = error
        if failure := self._agree(problem, peers):
            return failure
        self._exchange_seconds = time.monotonic() - started
        ranks, links = self._channel.gather(self._keeper.traffic), dict[str, tuple[float, float]]()
        known = self.member.identity.links
        for card in peers:
            flows = [traffic[card.name] for traffic in ranks if card.name in traffic]
            rate, trip = known.get(card.name) or card.links.get(self._keeper.name) or (0.0, 0.0)
            if (size := sum(size for size, _ in flows)) >= _LEAST_TRAFFIC:
                seen = size / max(max(seconds for _, seconds in flows) - trip, 1e-4)
                rate = round(math.sqrt(seen * (rate or seen)))
            links |= {card.name: (rate, trip)} if rate else {}
        self.member.identity = replace(self.member.identity, links=links)
        return None

    def _fetch(self, result: str, holders: list[Card]) -> Plan | Failure:
        try:
            plan = self._keeper.fetch_result(result, holders)
        except FetchError as error:
            return self._agree(error, holders) or Failure([], [])
        return self._agree(None, holders) or plan

    def _commit(self, plan: Plan) -> Shared:
        before = self.member.shared
        ranks = self._channel.gather([self._keeper.commit(plan), self._keeper.digests()])
        shared = replace(plan.after, lanes=lane_digests([digests for _, digests in ranks]))
        self._keeper.publish(shared)
        squared = sum(squared for squared, _ in ranks)
        self._round = self._ledger.turn(before, shared, plan, squared, self._exchange_seconds) or self._round
        if self._keeper.name in plan.left_out:
            for error in self._keeper.errors.values():
                error.fill(0)
        self._healer, self._said = None, ""
        return shared

    def _heal(self, donors: list[Card]) -> Shared | Failure | None:
        before = self.member.shared
        healer = self._healer = self._healer or Healer(self._keeper, len(before.lanes), self._probe_bytes)
        stopped = healer.advance(donors, 0.3)
        shared = healer.reached if stopped else None
        reached = self._channel.gather(shared and shared.digest)
        if shared and len(set(reached)) == 1:
            self._keeper.adopt(healer.states)
            self._keeper.publish(shared)
            self._add_links(healer.links)
            self._ledger.healed(before, shared)
            self._healer = None
            return shared
        failure = self._agree(healer.error, donors)
        self._pause("", 0.1 * stopped)
        return failure

    def _measure(self, peers: list[Card]) -> Failure | None:
        links, problem = {}, None
        try:
            for card in peers if self._usher else ():
                links[card.name] = probe(self._keeper.client, card.addresses[0], self._probe_bytes)
        except FetchError as error:
            problem = error
        self._add_links(links)
        return self._agree(problem, peers)

    def _add_links(self, links: dict[str, tuple[float, float]]) -> None:
        agreed = {name: (rate, trip) for name, (rate, trip) in self._channel.broadcast(links).items()}
        self.member.identity = replace(self.member.identity, links=self.member.identity.links | agreed)

    def _pause(self, why: str, seconds: float = 0.1) -> None:
        self._waiting_since = self._waiting_since or time.monotonic()
        waited = time.monotonic() - self._waiting_since
        if why and waited > 2:
            self._say(why)
        if self._channel.any(self.cancelled.is_set())[0]:
            raise _Cancelled
        time.sleep(seconds * (1 + min(waited / 10, 9)) if why else seconds / 5)

    def _say(self, awaited: str) -> None:
        self._once(f"Waiting for {awaited}.", logging.INFO)

    def _once(self, message: str, level: int) -> None:
        if message != self._said and self._usher:
            self._said = message
            log.log(level, "%s", message)


def lane_digests(ranks: list[list[tuple[int, str]]]) -> list[str]:
    return [digest for _, digest in sorted(pair for pairs in ranks for pair in pairs)]
