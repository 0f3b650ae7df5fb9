"""One rank's lanes: their shared state, the updates that it offers, and the results that it holds."""

import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from skerry.diloco.client import Client, FetchError, Want
from skerry.diloco.codecs import Codec
from skerry.diloco.lanes import BLOCK, Lane
from skerry.diloco.links import PARTS
from skerry.diloco.outer import LaneState, Result, Term, Update, encode_update, sum_share
from skerry.diloco.server import Shelf
from skerry.diloco.shared import Card, Plan, Shared, from_json, to_json

JSON_LIMIT = 1 << 24
KEPT_RESULTS = 3
"""Rounds of results that a member keeps, for those who catch up."""


def address_of(card: Card, lane: Lane) -> str:
    return card.addresses[lane.owner(len(card.addresses))]


@dataclass
class _Held:
    plan: Plan
    results: dict[int, Result] = field(default_factory=dict)
    lost: dict[int, tuple[int, np.ndarray]] = field(default_factory=dict)
    """What encoding this island's share of the mean lost, and where in the lane it starts."""


class Keeper:
    """Its methods are for one thread. The server reads what it puts on the shelf."""

    def __init__(self, name: str, lanes: list[Lane], codec: Codec, outer: str, client: Client, shelf: Shelf) -> None:
        self.name, self.lanes, self.codec, self.client, self._shelf = name, lanes, codec, client, shelf
        rows = LaneState.rows(outer)
        self.states = {lane.index: LaneState(np.zeros((rows, lane.length), np.float32)) for lane in lanes}
        self.errors = {lane.index: np.zeros(lane.length, np.float32) for lane in lanes if codec.memory}
        self.traffic: dict[str, tuple[int, float]] = {}
        """The bytes of each peer's updates in the last exchange, and the seconds that they took."""
        self._offer, self._updates = "", dict[int, Update]()
        self._held: _Held | None = None
        self._history: deque[str] = deque()

    def fragment(self, number: int | None, count: int) -> list[Lane]:
        return [lane for lane in self.lanes if lane.slot % count == number]

    def publish(self, shared: Shared) -> None:
        """Serves the present state to those who heal."""
        for index, state in self.states.items():
            self._shelf.put(f"state/{index}", state.to_bytes)
        self._shelf.put("state/shared", lambda: to_json(shared).encode())

    def offer(self, id: str, own: Mapping[int, np.ndarray]) -> float:
        """Encodes and serves the updates of some lanes, given the island's weights. Returns their squared norm."""
        self._offer = id
        self._updates = {
            index: encode_update(self.codec, self.states[index].values[0], weights, self.errors.get(index))
            for index, weights in own.items()
        }
        for index, update in self._updates.items():
            self._shelf.put(f"{id}/{index}", update.payload)
        return sum(update.squared_norm for update in self._updates.values())

    def exchange(self, plan: Plan, peers: Mapping[str, Card]) -> None:
        """Sums this island's share of the updates, and fetches the other shares. Raises FetchError."""
        group = f"+{plan.id}"
        self._shelf.expect(group)
        try:
            held = _Held(plan)
            if any(entry.weight for entry in plan.entries.values()):
                self._gather(held, peers, group)
            self._hold(held)
        finally:
            self._shelf.close(group)

    def _gather(self, held: _Held, peers: Mapping[str, Card], group: str) -> None:
        plan, me, size = held.plan, self.name, self.codec.size
        weights = {name: entry.weight * entry.clip for name, entry in plan.entries.items() if entry.weight}
        lanes = self.fragment(plan.fragment, len(plan.after.merged_at))
        updates: dict[int, dict[str, Term]] = {lane.index: {} for lane in lanes}
        shares: dict[int, dict[str, Term]] = {lane.index: {} for lane in lanes}
        wanted_updates, wanted_shares = [], []

        def took_update(index: int, name: str, term: Term) -> None:
            updates[index][name] = term
            if plan.shares and len(updates[index]) == len(weights):
                payload, lost = sum_share(self.codec, [updates[index].pop(name) for name in weights])
                held.lost[index] = term.start, lost
                took_share(index, me, Term.of(self.codec, term.start, term.stop, 1.0, payload))

        def took_share(index: int, name: str, term: Term) -> None:
            shares[index][name] = term
            self._shelf.put(f"{group}/{index}/{term.start}", term.payload)

        for lane in lanes:
            cuts = {
                name: [lane.length // BLOCK * at // PARTS * BLOCK for at in part] for name, part in plan.shares.items()
            }
            start, stop = cuts.get(me, (0, 0)) if plan.shares else (0, lane.length)
            for name, weight in weights.items() if stop > start else ():
                if name == me:
                    payload = self._updates[lane.index].payload[size(start) : size(stop)]
                    took_update(lane.index, me, Term.of(self.codec, start, stop, weight, payload))
                else:
                    key, tag = (
                        f"{plan.entries[name].offer}/{lane.index}",
                        (lane.index, name, start, stop, weight),
                    )
                    place = size(start), size(stop)
                    wanted_updates.append(Want(address_of(peers[name], lane), key, size(stop - start), *place, tag))
            # Direct fetches come first, so that a relayed one never holds up what a relay is waiting for.
            relays = plan.relays.get(me, {})
            for name, (start, stop) in sorted(cuts.items(), key=lambda cut: cut[0] in relays):
                if name != me and stop > start:
                    address, key = (
                        address_of(peers[relays.get(name, name)], lane),
                        f"{group}/{lane.index}/{start}",
                    )
                    wanted_shares.append(
                        Want(address, key, size(stop - start), tag=(lane.index, name, start, stop, 1.0))
                    )

        started, self.traffic = time.monotonic(), {}
        for want, payload in self.client.fetch(wanted_updates, wanted_shares):
            index, name, start, stop, weight = want.tag
            try:
                term = Term.of(self.codec, start, stop, weight, payload)
            except ValueError as error:
                raise FetchError(want.address, f"{want.key} is bad: {error}") from None
            if want.key.startswith(group):
                took_share(index, name, term)
            else:
                self.traffic[name] = (
                    self.traffic.get(name, (0, 0.0))[0] + len(payload),
                    time.monotonic() - started,
                )
                took_update(index, name, term)
        for lane in lanes:
            terms = (shares if plan.shares else updates)[lane.index]
            lr = plan.recipe["lr"] * (plan.recipe["embedding_scale"] if lane.embedding else 1)
            held.results[lane.index] = Result(plan.recipe | {"lr": lr}, [terms[name] for name in sorted(terms)])

    def _hold(self, held: _Held) -> None:
        self._held = held
        for index, result in held.results.items():
            self._shelf.put(f"{held.plan.id}/{index}", result.to_bytes)
        self._shelf.put(f"{held.plan.id}/plan", lambda: to_json(held.plan).encode())

    def result_limit(self, lane: Lane, islands: int) -> int:
        return (1 << 17) + max(2, islands) * self.codec.size(lane.length)

    def fetch_result(self, id: str, holders: list[Card]) -> Plan:
        """Takes a result from the members that hold it. Raises FetchError."""
        address = holders[0].addresses[0]
        try:
            held = _Held(from_json(Plan, self.client.get(address, f"{id}/plan", JSON_LIMIT).tobytes()))
            plan = held.plan
            merging = any(entry.weight for entry in plan.entries.values())
            wants = [
                Want(
                    address_of(holders[lane.index % len(holders)], lane),
                    f"{id}/{lane.index}",
                    limit,
                    tag=lane,
                )
                for lane in self.fragment(plan.fragment, len(plan.after.merged_at))
                if merging and (limit := self.result_limit(lane, len(plan.members)))
            ]
            for want, raw in self.client.fetch(wants):
                address = want.address
                held.results[want.tag.index] = Result.from_bytes(self.codec, raw, want.tag.length)
        except ValueError as error:
            raise FetchError(address, f"its result is bad: {error}") from None
        self._hold(held)
        return plan

    def commit(self, plan: Plan) -> float:
        """Takes the outer step with the result that is held. Returns the mean update's squared norm."""
        held, squared = self._held, 0.0
        assert held
        assert held.plan.id == plan.id
        for index, result in held.results.items():
            state = self.states[index]
            # Served before it is applied, so that no one sees the new version without the way there.
            self._shelf.put(f"from {index} {state.digest}/", result.to_bytes)
            self._history.append(f"from {index} {state.digest}")
            squared += state.apply(result)
        while len(self._history) > KEPT_RESULTS * len(self.lanes):
            self._history.popleft()
        entry = plan.entries.get(self.name)
        if entry and entry.offer == self._offer and entry.weight and self.codec.memory:
            for index, update in self._updates.items():
                assert update.error is not None
                self.errors[index] = error = update.error
                if entry.clip < 1:
                    error *= np.float32(entry.clip)
                if index in held.lost:
                    start, lost = held.lost[index]
                    error[start : start + len(lost)] += lost / np.float32(entry.weight)
        self.forget()
        return squared

    def forget(self) -> None:
        """Lets go of the turn's updates and results."""
        self._held, self._offer, self._updates = None, "", {}
        self._shelf.keep({"state", "probe", *self._history}.__contains__)

    def adopt(self, states: Mapping[int, LaneState]) -> None:
        self.states = dict(states)
        self._history.clear()
        self.forget()

    def digests(self) -> list[tuple[int, str]]:
        return [(index, state.digest) for index, state in self.states.items()]
