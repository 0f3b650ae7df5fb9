"""An island's DiLoCo state in a checkpoint. Lanes are stored as boxes of canonical tensors, for any layout."""

import logging
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np

from skerry.checkpoint.format.lineage import Abandoned
from skerry.checkpoint.format.manifest import SyncRecord
from skerry.checkpoint.load.checkpoint import Checkpoint
from skerry.checkpoint.save.state import SyncState
from skerry.diloco.exchange_thread import Settled
from skerry.diloco.island import Island
from skerry.diloco.log.header import Header
from skerry.diloco.log.leases import Leases
from skerry.diloco.log.settings import STRUCTURE
from skerry.diloco.merge.gather import LaneValues, LocalWeights, Transit, views_of
from skerry.diloco.merge.outer import version_of
from skerry.diloco.schedule import MergeSchedule
from skerry.hashing import digest
from skerry.parallel.channel import Channel
from skerry.parallel.parts import Part
from skerry.typed_json import from_plain, to_plain

log = logging.getLogger(__name__)
_ROWS = ("global", "moment", "second_moment")


@dataclass
class Flight:
    """The tensors of a fragment in flight, and what has come of them."""

    transit: Transit
    """The exchange thread's until it is settled."""
    settled: Future[Settled] = field(default_factory=Future)

    def so_far(self) -> Settled:
        return self.settled.result() if self.settled.done() else Settled()

    def lead_to(self, header: Header) -> None:
        round = self.so_far().round
        self.settled = Future()
        self.settled.set_result(Settled(header, round))


@dataclass(frozen=True)
class _StoredFlight:
    settled: Settled
    tensors: Literal["change", "sent", "base"]
    """What the checkpoint holds of it: the change to land, or the weights that the change is measured from."""


@dataclass(frozen=True)
class _IslandRecord:
    """`SyncRecord.diloco`."""

    island: str
    data: str
    has_errors: bool
    latest: Header
    """The exchange's, which may be ahead of the last landing."""
    schedule: MergeSchedule
    flights: list[_StoredFlight]


class Restored(NamedTuple):
    schedule: MergeSchedule
    flights: list[Flight]
    header: Header
    """Of the global state."""


def as_plain(sync: SyncRecord) -> SyncRecord:
    """For one island that goes on alone from the global weights. They hold none of the rows that are still leased."""
    record = from_plain(_IslandRecord, sync.diloco)
    owed = record.latest.leases.unmerged(record.data)
    return replace(sync, diloco=None, owed=owed, former_header=to_plain(record.latest))


def latest_header_in(sync: SyncRecord) -> Header:
    return from_plain(_IslandRecord, sync.diloco).latest


def _afresh(before: Header, lanes: list[str]) -> Header:
    """A state that is yet to be founded, and that goes on with the run and the ledger of `before`."""
    rounds = before.first_round
    if before.founded and before.merges > 0:
        rounds = before.round_of(before.merges - 1) - bool(before.ledger)  # A round that is under way goes on.
    return Header(
        lanes,
        run=before.run,
        tokens=before.tokens,
        leases=before.leases.renewed({}),
        pools=before.pools,
        first_step=before.step,
        first_round=rounds,
        ledger=before.ledger,
        merged_time=before.merged_time,
        rolled_back_at=before.rolled_back_at,
        expelled=before.expelled,
        is_encrypted=before.is_encrypted,
    )


class Checkpointing:
    """For the training thread, while the exchange thread is idle."""

    def __init__(self, island: Island, local: LocalWeights, channel: Channel, saved: Checkpoint | None) -> None:
        self.abandoned: Abandoned | None = None
        """What the next save has to say of the checkpoints before it."""
        self._island = island
        self._state = island.state
        self._lanes = {lane.index: lane for lane in island.state.lanes}
        self._shapes = island.spec.shapes()
        self._local = local
        self._channel = channel
        self._saved = saved
        self._newest_step = saved.step if saved else 0

    def abandon(self, now: Abandoned) -> None:
        """A checkpoint of a later step than the island goes on from would pass for the newest."""
        if now.after < self._newest_step:
            self.abandoned = now.together_with(self.abandoned)

    def state(self, schedule: MergeSchedule, flights: list[Flight], latest: Header, done: bool) -> SyncState:
        parts = self._state_parts()
        stored = [_StoredFlight(own.so_far(), "change" if own.so_far().header else "sent") for own in flights]
        for flight, own in zip(flights, stored, strict=True):
            parts |= self._parts(own.tensors, flight.transit.arrays())
        me = self._island.member
        record = _IslandRecord(me.name, me.workload.data, self._state.errors is not None, latest, schedule, stored)
        step = int(schedule.step)
        sync = SyncRecord(
            step=step,
            tokens=schedule.tokens,
            run_tokens=latest.tokens,
            position=latest.leases.cursors.get(me.workload.data, 0),
            done=done,
            diloco=to_plain(record),
            landed_by=max([step, *(sent.lands_at for sent in schedule.in_flight)]),
            rolled_back_at=latest.rolled_back_at,
        )
        state = SyncState(sync, parts, self.abandoned)
        self.abandoned = None
        self._newest_step = step
        return state

    def restore(self) -> Restored:
        """Fills the global state. Collective."""
        saved = self._saved
        if saved is None:
            return _at(Header(self._found_on_local_weights()), tokens=0)
        sync = saved.manifest.sync
        if sync.diloco is None:
            return _at(self._after_plain_training(sync), sync.tokens)

        record = from_plain(_IslandRecord, sync.diloco)
        latest = record.latest
        if not self._has_same_rounds(latest):
            self._log_unlanded_rounds(record)
            return _at(self._with_new_rounds(saved, latest), sync.tokens)

        if record.has_errors:
            self._state.use_error_buffer()
        saved.fill(self._state_parts())
        self._state.each(lambda index: self._state.states[index].seal(version_of(latest.lanes[index])), self._lanes)
        if (record.island, record.data) != (self._island.name, self._island.member.workload.data):
            # The work since the last merge is another island's, or is on rows that this one does not have.
            self._local.write(self._state.weights())
            self._log_unlanded_rounds(record)
            return _at(latest, sync.tokens)
        pairs = zip(record.schedule.in_flight, record.flights, strict=True)
        flights = [self._flight(saved, stored, sent.fragment, latest.fragments) for sent, stored in pairs]
        return Restored(record.schedule, flights, latest)

    def _log_unlanded_rounds(self, record: _IslandRecord) -> None:
        for flight in record.flights:
            if event := flight.settled.round:
                self._island.observer.event("round", **event, bytes_sent=0, bytes_received=0, blocked_s=0.0)

    def _flight(self, saved: Checkpoint, stored: _StoredFlight, fragment: int, fragments: int) -> Flight:
        flight = Flight(self._local.new_transit(fragment, fragments))
        values = flight.transit.arrays()
        saved.fill(self._parts(stored.tensors, values))
        if stored.settled.header:
            flight.settled.set_result(stored.settled)
            for index, measured_from in values.items() if stored.tensors != "change" else ():
                np.subtract(self._state.states[index].weights, measured_from, out=measured_from)
        return flight

    # ---- States that are yet to be founded

    def _has_same_rounds(self, header: Header) -> bool:
        if not header.founded:
            return False
        before = header.settings | {"diloco.fragments": header.fragments}
        return all(self._island.wish.settings.get(key, before[key]) == before[key] for key in STRUCTURE)

    def _found_on_local_weights(self) -> list[str]:
        """Makes the island's weights the global ones, and returns the lanes' digests."""
        self._local.read_into(self._state.weights())
        return self._sealed()

    def _sealed(self) -> list[str]:
        self._state.each(lambda index: self._state.states[index].seal(), self._lanes)
        return self._state.digests(self._channel)

    def _after_plain_training(self, sync: SyncRecord) -> Header:
        lanes = self._found_on_local_weights()
        before = from_plain(Header, sync.former_header) if sync.former_header else Header(lanes)
        header = _afresh(before, lanes)
        data = self._island.member.workload.data
        return replace(
            header,
            run=before.run or digest(lanes)[:16],  # Islands that start from one checkpoint then agree on it.
            tokens=sync.run_tokens,
            leases=Leases(header.leases.cursors | {data: sync.position}, header.leases.returned | {data: sync.owed}),
            first_step=sync.step,
        )

    def _with_new_rounds(self, saved: Checkpoint, before: Header) -> Header:
        """Keeps the global weights, the counts and the rows dealt. The outer momentum and unmerged work are lost."""
        log.warning(
            "the rounds' settings have changed, so they start afresh from the global weights of step %d.", before.step
        )
        saved.fill(self._parts("global", self._state.weights()))
        self._local.write(self._state.weights())
        return _afresh(before, self._sealed())

    # ---- Lanes as a checkpoint's tensors

    def _parts(self, kind: str, values: LaneValues) -> dict[str, Part]:
        parts = {}
        for index, own in values.items():
            lane = self._lanes[index]
            for (name, box), view in zip(lane.pieces, views_of(lane, own), strict=True):
                first_row = box.offset[0] if box.offset else 0
                parts[f"diloco/{kind}/{name}@{first_row}"] = Part(view, box, self._shapes[name])
        return parts

    def _state_parts(self) -> dict[str, Part]:
        parts = self._parts("error", self._state.errors or {})
        for index, state in self._state.states.items():
            for kind, row in zip(_ROWS, state.values, strict=False):
                parts |= self._parts(kind, {index: row})
        return parts


def _at(header: Header, tokens: int) -> Restored:
    return Restored(MergeSchedule.at(header, tokens), [], header)
