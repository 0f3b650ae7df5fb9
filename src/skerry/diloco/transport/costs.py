"""The requests and the traffic that a store charges for."""

from collections.abc import Mapping
from typing import NamedTuple, TypedDict

from skerry.arithmetic import ceil_div
from skerry.config.diloco import DilocoConfig
from skerry.diloco.log import shares
from skerry.diloco.log.defaults import small_objects_bytes
from skerry.diloco.log.header import Chosen
from skerry.diloco.log.reading import LONGEST_PAUSE
from skerry.diloco.log.snapshots import UPDATE_BYTES_A_SNAPSHOT_BYTE
from skerry.diloco.transport.heartbeats import BEATS_A_TIMEOUT, LOOKS_A_BEAT
from skerry.diloco.transport.transfer import OBJECT_BYTES

_SECONDS_A_MONTH = 30 * 24 * 3600


class Requests(TypedDict):
    writes: int
    reads: int
    """Both in a round, by an island that finds the others' offers at once."""
    writes_a_minute: int
    reads_a_minute: int
    """For heartbeats, and polling."""


def requests_a_round(config: DilocoConfig, update_bytes: int, means: int, islands: int, ranks: int) -> Requests:
    """`means` is 0 without shares."""
    merges = config.fragments or 1
    others = islands - 1
    objects = ranks * ceil_div(update_bytes, merges * ranks * OBJECT_BYTES)
    writes = merges * (objects + (3 if others else 2))  # With that the merge is due, the offer, and the record.
    reads = merges * (others + (6 if others else 5))  # The offers, and the log and two runs before and after.
    if means:
        summed = ceil_div(means, islands)
        writes += summed + merges  # A listing costs as much as a write.
        reads += summed * others + means + merges
    else:
        reads += merges * others * objects

    beats = 60 * BEATS_A_TIMEOUT / config.stall_timeout
    polls = 60 / min(LONGEST_PAUSE, config.stall_timeout / BEATS_A_TIMEOUT) if others else 0
    return Requests(
        writes=writes,
        reads=reads,
        writes_a_minute=round(beats),
        reads_a_minute=round(beats * (1 + min(others, LOOKS_A_BEAT)) + polls),
    )


class Totals(NamedTuple):
    rounds: int
    uploaded: float
    """By each island, with its offers, its records and its part of the snapshots."""
    from_store: float
    """To all the islands."""


def totals(chosen: Chosen, update_bytes: Mapping[str, int], steps: int) -> Totals:
    """Over so many steps."""
    islands = chosen.islands
    rounds = ceil_div(steps, chosen.inner_steps)
    sent, received, _ = shares.traffic(update_bytes, chosen.codec, islands)
    small_objects = chosen.fragments * small_objects_bytes(islands)
    snapshots = update_bytes[chosen.codec] / UPDATE_BYTES_A_SNAPSHOT_BYTE
    return Totals(rounds, rounds * (sent + small_objects + snapshots), rounds * islands * (received + small_objects))


def terabytes_a_month(bytes_a_round: float, round_seconds: float) -> float:
    """To three figures."""
    return float(f"{bytes_a_round * _SECONDS_A_MONTH / round_seconds / 1e12:.3g}")
