"""An island's DiLoCo state in a checkpoint. Lanes are stored as boxes of canonical tensors, for any layout."""

import logging
from collections.abc import Mapping
from dataclasses import asdict, astuple, replace
from typing import Any, NamedTuple, NotRequired, TypedDict, cast

import numpy as np
from pydantic import JsonValue

from skerry.checkpoint.format.manifest import SyncRecord
from skerry.checkpoint.load.checkpoint import Checkpoint
from skerry.diloco.background import Outcome
from skerry.diloco.exchange import Island
from skerry.diloco.merge.gather import LaneValues, LocalWeights, views_of
from skerry.diloco.merge.outer import version_of
from skerry.diloco.plan import eras
from skerry.diloco.plan.leases import Leases
from skerry.diloco.plan.messages import EDITION, Header, Offer, from_json, to_json
from skerry.diloco.plan.settings import STRUCTURE
from skerry.diloco.progress import PendingTurn, Progress, Work
from skerry.diloco.round_log import RoundEvent
from skerry.hashing import digest
from skerry.parallel.mesh import Shape
from skerry.parallel.parts import Part
from skerry.parallel.world import Channel

log = logging.getLogger(__name__)
_ROWS = ("global", "moment", "second_moment")


# In JSON these two are lists, so the order of their fields is part of the format.
class _StoredProgress(NamedTuple):
    step: float
    next_turn: int
    unsent_rows: int
    fragments: list[tuple[Any, ...]]


class _StoredTurn(NamedTuple):
    offer: Mapping[str, Any]
    fragment: int
    lands_at: int
    header: str | None
    """None if the turn was still on its way."""
    round: RoundEvent | None


class _Record(TypedDict):
    """`SyncRecord.diloco`. Headers are JSON text."""

    island: str
    data: str
    errors: bool
    landed: str
    latest: str
    own: _StoredProgress
    flights: list[_StoredTurn]
    warmup_left: NotRequired[int]


def as_plain(sync: SyncRecord) -> SyncRecord:
    """For one island that goes on alone from the global weights. They hold none of the rows that are still leased."""
    record = cast(_Record, sync["diloco"])
    latest = from_json(Header, record["latest"])
    return SyncRecord(
        step=sync["step"],
        tokens=sync["tokens"],
        run_tokens=sync["run_tokens"],
        position=sync["position"],
        done=sync["done"],
        owed=latest.leases.unmerged(record["data"]),
        islands=record["latest"],
    )


def _afresh(before: Header, lanes: list[str]) -> Header:
    """A state that is yet to be founded, and that goes on with the run and the ledger of `before`."""
    rounds = before.first_round
    if before.founded and before.turn > 0:
        rounds = before.round_of(before.turn - 1) - bool(before.ledger)  # A round that is under way goes on.
    return Header(
        lanes,
        run=before.run,
        tokens=before.tokens,
        leases=before.leases.renewed({}, {}),
        first_step=before.step,
        first_round=rounds,
        ledger=before.ledger,
        eras=before.eras,
        merged_time=before.merged_time,
        rolled_back_at=before.rolled_back_at,
        edition=before.edition,
    )


class Checkpointing:
    """For the training thread, while the exchange thread is idle. `restore` is collective."""

    def __init__(self, island: Island, shapes: Mapping[str, Shape], local: LocalWeights, channel: Channel) -> None:
        self._island = island
        self._state = island.state
        self._lanes = {lane.index: lane for lane in island.state.lanes}
        self._shapes = shapes
        self._local = local
        self._channel = channel

    def snapshot(self, own: Progress, latest: Header, done: bool) -> tuple[dict[str, Part], SyncRecord]:
        """`latest` is the exchange's header, which may be ahead of the last landing."""
        parts = self._state_parts()
        turns = []
        for turn in own.pending:
            outcome = turn.outcome.result() if turn.outcome.done() else Outcome(None)
            parts |= self._parts("change" if outcome.header else "sent", turn.transit.arrays())
            header = to_json(outcome.header) if outcome.header else None
            turns.append(_StoredTurn(asdict(turn.offer), turn.fragment, turn.lands_at, header, outcome.round))
        record = _Record(
            island=self._island.name,
            data=self._island.data,
            errors=self._state.errors is not None,
            landed=to_json(own.header),
            latest=to_json(latest),
            own=_StoredProgress(own.step, own.next_turn, own.unsent_rows, [astuple(work) for work in own.fragments]),
            flights=turns,
            warmup_left=own.warmup_left,
        )
        return parts, SyncRecord(
            step=int(own.step),
            position=latest.leases.cursors.get(self._island.data, 0),
            run_tokens=latest.tokens,
            tokens=own.tokens,
            diloco=cast(JsonValue, record),
            done=done,
            landed_by=max([int(own.step), *(turn.lands_at for turn in own.pending)]),
            rolled_back_at=latest.rolled_back_at,
        )

    def restore(self, saved: Checkpoint | None) -> tuple[Progress, Header]:
        """Fills the global state. Returns where the island stands, and that state's header."""
        if saved is None:
            header = Header(self._found_on_local_weights(), edition=EDITION)
            return Progress.at(header, 0), header
        sync = saved.meta["sync"]
        if "diloco" not in sync:
            header = self._after_plain_training(sync)
            return Progress.at(header, sync["tokens"]), header

        record = cast(_Record, sync["diloco"])
        latest = from_json(Header, record["latest"])
        if not self._has_same_rounds(latest):
            header = self._with_new_rounds(saved, latest)
            self._log_unlanded_rounds(record)
            return Progress.at(header, sync["tokens"]), header

        if record["errors"]:
            self._state.use_error_buffer()
        saved.fill(self._state_parts())
        self._state.each(lambda index: self._state.states[index].seal(version_of(latest.lanes[index])), self._lanes)
        if record["island"] != self._island.name or record["data"] != self._island.data:
            # The work since the last merge is another island's, or is on rows that this one does not have.
            self._local.write(self._state.weights())
            self._log_unlanded_rounds(record)
            return Progress.at(latest, sync["tokens"]), latest
        return self._own_progress(saved, record, sync["tokens"]), latest

    def _log_unlanded_rounds(self, record: _Record) -> None:
        for *_, round in record["flights"]:
            if round:
                self._island.observer.event("round", **round, bytes_sent=0, blocked_s=0.0)

    def _own_progress(self, saved: Checkpoint, record: _Record, tokens: int) -> Progress:
        stored = _StoredProgress(*record["own"])
        fragments = [Work(*work) for work in stored.fragments]
        landed = from_json(Header, record["landed"])
        own = Progress(landed, stored.step, stored.next_turn, tokens, stored.unsent_rows, fragments)
        own.warmup_left = record.get("warmup_left", 0)
        for offer, fragment, lands_at, header, round in record["flights"]:
            turn = PendingTurn(Offer(**offer), fragment, lands_at, self._local.new_transit(fragment, len(fragments)))
            if header:
                self._fill_change(saved, turn.transit.arrays())
                turn.outcome.set_result(Outcome(from_json(Header, header), round))
            else:
                saved.fill(self._parts("sent", turn.transit.lanes))
            own.pending.append(turn)
        return own

    def _fill_change(self, saved: Checkpoint, change: dict[int, np.ndarray]) -> None:
        if saved.meta["format"] > 1:
            saved.fill(self._parts("change", change))
            return
        # Format 1 has the weights that the change is measured from.
        saved.fill(self._parts("base" if self._island.config.delay_rule == "zeroband" else "sent", change))
        for index, base in change.items():
            np.subtract(self._state.states[index].weights, base, out=base)

    # ---- States that are yet to be founded

    def _has_same_rounds(self, header: Header) -> bool:
        if not header.founded:
            return False
        before = header.settings | {"diloco.fragments": header.fragments}
        return all(self._island.settings.get(key, before[key]) == before[key] for key in STRUCTURE)

    def _found_on_local_weights(self) -> list[str]:
        """Makes the island's weights the global ones, and returns the lanes' digests."""
        self._local.read_into(self._state.weights())
        return self._sealed()

    def _sealed(self) -> list[str]:
        self._state.each(lambda index: self._state.states[index].seal(), self._lanes)
        return self._state.digests(self._channel)

    def _after_plain_training(self, sync: SyncRecord) -> Header:
        lanes = self._found_on_local_weights()
        id = digest(lanes)[:16]  # Islands that start from one checkpoint then agree on it.
        before = from_json(Header, sync["islands"]) if "islands" in sync else Header(lanes, edition=EDITION)
        header = _afresh(before, lanes)
        data = self._island.data
        return replace(
            header,
            run=before.run or id,
            tokens=sync["run_tokens"],
            leases=Leases(
                cursors=header.leases.cursors | {data: sync["position"]},
                returned=header.leases.returned | {data: [(start, stop) for start, stop in sync.get("owed", [])]},
            ),
            first_step=sync["step"],
            eras=eras.continued(before, id, members=id) if before.run else [],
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
