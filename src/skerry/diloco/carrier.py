"""Carrying out the protocol's effects that reach the store, on all of an island's ranks.

Every rank runs the same protocol in step. Rank 0 makes the requests for small objects and hands on the answers, and
each rank moves its own lanes.
"""

import time
from collections.abc import Callable
from dataclasses import astuple
from typing import Any

from skerry.diloco.invitation import invitation_to
from skerry.diloco.island import Island
from skerry.diloco.log import effects
from skerry.diloco.log.effects import Probed, Refused, Trouble
from skerry.diloco.log.header import Header
from skerry.diloco.log.keys import RunKeys
from skerry.diloco.log.liveness import Sighting
from skerry.diloco.log.records import Link, Member, Record, StoredLane, StoredUpdate
from skerry.diloco.transport.heartbeats import Heartbeats
from skerry.diloco.transport.lane_files import SnapshotTransfer
from skerry.diloco.transport.peers import Serving, Sources
from skerry.diloco.transport.probe import probe, revised
from skerry.diloco.transport.store import Store
from skerry.diloco.transport.transfer import Transfer
from skerry.storage.bucket import Unavailable
from skerry.typed_json import from_json, to_json


class Carrier:
    """Its methods are collective, and answer with Trouble if any rank's request has failed."""

    def __init__(
        self, island: Island, store: Store, serving: Serving | None, update_bytes: int, gives_up: Callable[[], bool]
    ) -> None:
        config = island.config
        scratch = config.checkpoint.stage_dir or config.run.dir
        self.sources = Sources(config.diloco, store, update_bytes)
        self.transfer = Transfer(store, self.sources, serving, island.state, config.diloco, gives_up)
        self.link = island.member.speed.link
        """The whole island's, as last measured."""
        self._island = island
        self._store = store
        self._update_bytes = update_bytes
        self._gives_up = gives_up
        self._snapshots = SnapshotTransfer(store, island.state, scratch, gives_up)

    def _on_all_ranks(self, action: Callable[[], Any]) -> list[Any] | Trouble:
        """Each rank's answer, which must be JSON."""
        try:
            outcome = {"answer": action()}
        except Unavailable as error:
            outcome = {"trouble": [str(error), error.denied]}
        outcomes = self._island.channel.gather(outcome)
        troubles = [Trouble(*own["trouble"]) for own in outcomes if "trouble" in own]
        return troubles[0] if troubles else [own["answer"] for own in outcomes]

    def _on_rank_zero(self, action: Callable[[], Any]) -> Any:
        answers = self._on_all_ranks(lambda: action() if self._island.rank == 0 else None)
        return answers if isinstance(answers, Trouble) else answers[0]

    # ---- Small objects

    def request(self, request: effects.Request) -> Any:
        if self._island.member.speed.ranks == 1:
            return self._store.carry_out(request, self._gives_up)

        def as_json() -> Any:
            answer = self._store.carry_out(request, self._gives_up)
            if isinstance(answer, Trouble):
                raise Unavailable(answer.reason, answer.denied)
            if isinstance(request, effects.Read):
                return [own and [isinstance(own, Refused), to_json(own)] for own in answer]
            return answer

        answer = self._on_rank_zero(as_json)
        if isinstance(request, effects.Read) and not isinstance(answer, Trouble):
            return [own and from_json(Refused if own[0] else request.kind, own[1]) for own in answer]
        return answer

    def look(self, heartbeats: Heartbeats, keys: RunKeys, members: list[Member]) -> list[Sighting] | Trouble:
        seen = self._on_rank_zero(lambda: [astuple(own) for own in heartbeats.look(keys, members, self._gives_up)])
        return seen if isinstance(seen, Trouble) else [Sighting(*own) for own in seen]

    def probe(self) -> Probed | Trouble:
        coordinator = self._store.coordinator

        def try_store() -> tuple[Link, float]:
            timeout = coordinator.heartbeat_timeout() if coordinator else self._island.config.diloco.stall_timeout
            return probe(self._store.bucket, self._update_bytes), timeout

        found = self._on_rank_zero(try_store)
        if isinstance(found, Trouble):
            return found
        self.link = self.sources.store_link = Link(*found[0])
        return Probed(self.link, found[1])

    # ---- Snapshots

    def save_origin(self, keys: RunKeys, header: Header) -> int | Trouble:
        def save() -> int:
            if self._island.rank == 0:
                self._store.write(keys.invitation, invitation_to(self._island))
            return self._snapshots.save(keys, header)

        sizes = self._on_all_ranks(save)
        return sizes if isinstance(sizes, Trouble) else sum(sizes)

    def load_snapshot(self, keys: RunKeys, header: Header) -> Refused | Trouble | None:
        reasons = self._on_all_ranks(lambda: self._snapshots.download(keys, header))
        if isinstance(reasons, Trouble):
            return reasons
        if any(reasons):
            return Refused(next(filter(None, reasons)))
        self._snapshots.adopt()
        self.transfer.offer("", {})
        return None

    # ---- Updates and means

    def _revised(self, rate: float, size: int, started: float) -> float:
        """After a transfer of this rank's."""
        sizes, times = zip(*self._island.channel.gather([size, time.monotonic() - started]), strict=True)
        return revised(rate, sum(sizes), max(times), self.link.round_trip)

    def upload(self, keys: RunKeys, merge: int) -> list[list[StoredLane]] | Trouble:
        started = time.monotonic()
        sent_before = self._store.bytes.sent
        by_rank = self._on_all_ranks(lambda: self.transfer.upload(keys, merge))
        if isinstance(by_rank, Trouble):
            return by_rank
        self.link = self.link._replace(up=self._revised(self.link.up, self._store.bytes.sent - sent_before, started))
        return [[StoredLane(*lane) for lane in lanes] for objects in by_rank for lanes in objects]

    def _download(self, action: Callable[[], Any]) -> list[Any] | Trouble:
        started = time.monotonic()
        received_before = self._store.bytes.received
        by_rank = self._on_all_ranks(action)
        if not isinstance(by_rank, Trouble):
            down = self._revised(self.link.down, self._store.bytes.received - received_before, started)
            self.link = self.link._replace(down=down)
        return by_rank

    def fetch_updates(
        self, keys: RunKeys, merge: int, fragments: int, updates: dict[str, StoredUpdate], members: list[Member]
    ) -> dict[str, str] | Trouble:
        lanes = self.transfer.lanes_of(merge, fragments)
        return _joined(self._download(lambda: self.transfer.fetch_updates(keys, merge, updates, members, lanes)))

    def store_means(self, order: effects.StoreMeans) -> dict[str, str] | Trouble:
        run, record, lanes, left_out = order
        return _joined(self._on_all_ranks(lambda: self.transfer.store_means(run.keys, record, lanes, left_out)))

    def fetch_means(self, keys: RunKeys, record: Record, lanes: list[int]) -> str | Trouble | None:
        problems = self._download(lambda: self.transfer.fetch_means(keys, record, lanes))
        return problems if isinstance(problems, Trouble) else next(filter(None, problems), None)


def _joined(by_rank: list[dict[str, str]] | Trouble) -> dict[str, str] | Trouble:
    if isinstance(by_rank, Trouble):
        return by_rank
    return {island: reason for failures in by_rank for island, reason in failures.items()}
