"""Carrying out the protocol's effects that reach the store, on all of an island's ranks.

Every rank runs the same protocol in step. Rank 0 makes the requests for small objects and hands on the answers, and
each rank moves its own lanes.
"""

import time
from collections.abc import Callable
from typing import Any

from skerry.diloco.invitation import invitation_to
from skerry.diloco.island import Island
from skerry.diloco.log import effects
from skerry.diloco.log.effects import Refused
from skerry.diloco.log.header import Header
from skerry.diloco.log.keys import RunKeys
from skerry.diloco.log.liveness import Sighting
from skerry.diloco.log.records import Link, Member, Record, StoredLane
from skerry.diloco.transport.heartbeats import Heartbeats
from skerry.diloco.transport.lane_files import SnapshotTransfer
from skerry.diloco.transport.peers import Serving, Sources
from skerry.diloco.transport.probe import probe, revised
from skerry.diloco.transport.store import Store
from skerry.diloco.transport.transfer import Transfer
from skerry.typed_json import from_json, to_json


class Carrier:
    """Its methods are collective, and raise Unavailable if any rank's request has failed."""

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
        self._channel = island.channel
        self._store = store
        self._update_bytes = update_bytes
        self._gives_up = gives_up
        self._snapshots = SnapshotTransfer(store, island.state, scratch, gives_up)

    # ---- Small objects

    def request(self, request: effects.Request) -> Any:
        if self._island.member.speed.ranks == 1:
            return self._store.carry_out(request, self._gives_up)

        def as_json() -> Any:
            answer = self._store.carry_out(request, self._gives_up)
            if isinstance(request, effects.Read):
                return [own and [isinstance(own, Refused), to_json(own)] for own in answer]
            return answer

        answer = self._channel.on_rank_zero(as_json)
        if isinstance(request, effects.Read):
            return [own and from_json(Refused if own[0] else request.kind, own[1]) for own in answer]
        return answer

    def look(self, heartbeats: Heartbeats, keys: RunKeys, members: list[Member]) -> list[Sighting]:
        seen = self._channel.on_rank_zero(lambda: heartbeats.look(keys, members, self._gives_up))
        return [Sighting(*own) for own in seen]

    def probe(self) -> tuple[Link, float]:
        coordinator = self._store.coordinator

        def try_store() -> tuple[Link, float]:
            timeout = coordinator.heartbeat_timeout() if coordinator else self._island.config.diloco.stall_timeout
            return probe(self._store.bucket, self._update_bytes), timeout

        link, heartbeat_timeout = self._channel.on_rank_zero(try_store)
        link = Link(*link)
        link = link._replace(up=min(link.up, self._island.config.diloco.upload_rate(ranks=1) or link.up))
        self.link = self.sources.store_link = link
        return self.link, heartbeat_timeout

    # ---- Snapshots

    def save_origin(self, keys: RunKeys, header: Header) -> int:
        def save() -> int:
            if self._island.rank == 0:
                self._store.write(keys.invitation, invitation_to(self._island))
            return self._snapshots.save(keys, header)

        return sum(self._channel.on_all_ranks(save))

    def load_snapshot(self, keys: RunKeys, header: Header) -> Refused | None:
        reasons = self._channel.on_all_ranks(lambda: self._snapshots.download(keys, header))
        if any(reasons):
            return Refused(next(filter(None, reasons)))
        self._snapshots.adopt()
        self.transfer.offer("", {})
        return None

    # ---- Updates and means

    def _revised(self, rate: float, size: int, started: float) -> float:
        """After a transfer of this rank's."""
        sizes, times = zip(*self._channel.gather([size, time.monotonic() - started]), strict=True)
        return revised(rate, sum(sizes), max(times), self.link.round_trip)

    def upload(self, keys: RunKeys, merge: int) -> list[list[StoredLane]]:
        started = time.monotonic()
        sent_before = self._store.bytes.sent
        by_rank = self._channel.on_all_ranks(lambda: self.transfer.upload(keys, merge))
        self.link = self.link._replace(up=self._revised(self.link.up, self._store.bytes.sent - sent_before, started))
        return [[StoredLane(*lane) for lane in lanes] for objects in by_rank for lanes in objects]

    def _download(self, action: Callable[[], Any]) -> list[Any]:
        started = time.monotonic()
        received_before = self._store.bytes.received
        by_rank = self._channel.on_all_ranks(action)
        down = self._revised(self.link.down, self._store.bytes.received - received_before, started)
        self.link = self.link._replace(down=down)
        return by_rank

    def fetch_updates(self, order: effects.FetchUpdates, fragments: int, members: list[Member]) -> dict[str, str]:
        run, merge, updates, norms = order
        lanes = self.transfer.lanes_of(merge, fragments)

        def fetch() -> dict[str, str]:
            failures = self.transfer.fetch_updates(run.keys, merge, updates, members, lanes)
            return (self.transfer.oversized(updates, norms) if norms else {}) | failures

        return _joined(self._download(fetch))

    def store_means(self, order: effects.StoreMeans) -> dict[str, str]:
        run, record, lanes, left_out = order
        return _joined(self._channel.on_all_ranks(lambda: self.transfer.store_means(run.keys, record, lanes, left_out)))

    def fetch_means(self, keys: RunKeys, record: Record, lanes: list[int]) -> str | None:
        problems = self._download(lambda: self.transfer.fetch_means(keys, record, lanes))
        return next(filter(None, problems), None)


def _joined(by_rank: list[dict[str, str]]) -> dict[str, str]:
    return {island: reason for failures in by_rank for island, reason in failures.items()}
