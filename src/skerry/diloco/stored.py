"""An island's DiLoCo state in a checkpoint. Lanes are stored as boxes of canonical tensors, for any layout."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from skerry.diloco.book import Book
from skerry.diloco.bridge import Bridge, pieces
from skerry.diloco.courier import Flight, lane_digests
from skerry.diloco.join import Station
from skerry.diloco.shared import Offer, Shared, from_json, to_json
from skerry.diloco.terms import STRUCTURE
from skerry.hashing import digest
from skerry.parallel.parts import Part
from skerry.parallel.world import World

if TYPE_CHECKING:
    from skerry.checkpoint.store import Saved

log = logging.getLogger(__name__)
_ROWS = ("global", "moment", "second_moment")


@dataclass
class Own:
    """Where an island stands, as its training thread sees it."""

    shared: Shared
    """As of the last landing."""
    progress: float
    turn: int
    """The next to send."""
    tokens: int
    rows: int = 0
    """Since the last sending."""
    since: list[list[int]] = field(default_factory=list)
    """Each fragment's targets and steps since it was last sent."""
    flights: deque[Flight] = field(default_factory=deque)

    @classmethod
    def at(cls, shared: Shared, tokens: int) -> Own:
        return cls(shared, shared.step, shared.turn, tokens, since=[[0, 0] for _ in shared.merged_at])


def _parts(station: Station, kind: str, values: Mapping[int, np.ndarray]) -> dict[str, Part]:
    return {
        f"diloco/{kind}/{name}@{box.offset[0] if box.offset else 0}": Part(view, box, station.shapes[name])
        for index, own in values.items()
        for (name, box), view in zip(station.lanes[index].pieces, pieces(station.lanes[index], own), strict=True)
    }


def _lane_parts(station: Station, errors: bool) -> dict[str, Part]:
    keeper = station.keeper
    parts = _parts(station, "error", keeper.errors) if errors else {}
    for index, state in keeper.states.items():
        for kind, row in zip(_ROWS, state.values, strict=False):
            parts |= _parts(station, kind, {index: row})
    return parts


def _flight_parts(station: Station, flight: Flight) -> dict[str, Part]:
    separate = station.terms["diloco.delay_rule"] == "zeroband"
    return _parts(station, "sent", flight.weights) | (_parts(station, "base", flight.base) if separate else {})


def snapshot(own: Own, latest: Shared, station: Station, data: str) -> tuple[dict[str, Part], dict[str, Any]]:
    """The courier must be idle. `latest` is its state, which may be ahead of the last landing."""
    parts, flights = _lane_parts(station, errors=True), []
    for flight in own.flights:
        assert flight.offer
        parts |= _flight_parts(station, flight)
        shared = flight.shared and to_json(flight.shared)
        flights.append([asdict(flight.offer), flight.fragment, flight.lands, shared, flight.round])
    return parts, {
        "step": int(own.progress),
        "position": latest.book.cursors.get(data, 0),
        "run_tokens": latest.tokens,
        "tokens": own.tokens,
        "diloco": {
            "island": station.name,
            "data": data,
            "errors": bool(station.keeper.codec.memory),
            "landed": to_json(own.shared),
            "latest": to_json(latest),
            "own": [own.progress, own.turn, own.rows, own.since],
            "flights": flights,
        },
    }


def restore(saved: Saved | None, station: Station, bridge: Bridge, world: World, data: str) -> tuple[Own, Shared]:
    """Fills the keeper. Returns where the island stands, and the state that the keeper holds. Collective."""
    meta = saved.meta["sync"] if saved else {}
    diloco, keeper = meta.get("diloco", {}), station.keeper
    latest = from_json(Shared, diloco["latest"]) if diloco else None
    if not saved or not latest or not _same_structure(latest, station):
        return _afresh(saved, latest, station, bridge, world, data)
    saved.fill(_lane_parts(station, diloco["errors"]))
    for index, state in keeper.states.items():
        state.version = int(latest.lanes[index].partition(":")[0])
        state.seal()
    if (diloco["island"], diloco["data"]) != (station.name, data):
        # The work since the last merge is another island's, or is on rows that this one does not have.
        bridge.write({index: state.values[0] for index, state in keeper.states.items()})
        return Own.at(latest, meta["tokens"]), latest

    progress, turn, rows, since = diloco["own"]
    own = Own(from_json(Shared, diloco["landed"]), progress, turn, meta["tokens"], rows, since)
    for offer, fragment, lands, shared, round in diloco["flights"]:
        weights = base = {
            lane.index: np.zeros(lane.length, np.float32) for lane in keeper.fragment(fragment, len(since))
        }
        if station.terms["diloco.delay_rule"] == "zeroband":
            base = {index: np.zeros_like(values) for index, values in weights.items()}
        flight = Flight(Offer(**offer), fragment, lands, weights, base, round=round)
        saved.fill(_flight_parts(station, flight))
        if shared:
            flight.shared = from_json(Shared, shared)
            flight.settled.set()
        own.flights.append(flight)
    return own, latest


def _same_structure(shared: Shared, station: Station) -> bool:
    before = shared.terms | {"diloco.fragments": len(shared.merged_at)}
    return shared.founded and all(station.terms.get(key, before[key]) == before[key] for key in STRUCTURE)


def _afresh(
    saved: Saved | None, before: Shared | None, station: Station, bridge: Bridge, world: World, data: str
) -> tuple[Own, Shared]:
    """A state that is yet to be founded: new weights, a plain island's, or another schedule's global ones."""
    keeper, meta = (
        station.keeper,
        saved.meta["sync"] if saved else {"step": 0, "position": 0, "run_tokens": 0},
    )
    weights = {index: state.values[0] for index, state in keeper.states.items()}
    if saved and before:
        log.warning(
            "the rounds' settings have changed, so they start afresh from the global weights of step %d.",
            before.step,
        )
        saved.fill(_parts(station, "global", weights))
        bridge.write(weights)
    else:
        for index, own in bridge.read().items():
            weights[index][:] = own
    for state in keeper.states.values():
        state.seal()
    lanes = lane_digests(world.host.gather(keeper.digests()))
    if before:
        rounds = before.round_of(before.turn - 1) if before.founded and before.turn else before.first_round
        shared = Shared(lanes, before.run, before.tokens, before.book.dealt({}, {}), before.step, rounds)
    elif saved:
        shared = Shared(lanes, digest(lanes)[:16], meta["run_tokens"], Book({data: meta["position"]}), meta["step"])
    else:
        shared = Shared(lanes)
    return Own.at(shared, meta.get("tokens", 0)), shared
