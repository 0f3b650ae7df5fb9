"""Sharing out the averaging, so that an island's traffic does not grow with the number of islands.

A record deals each lane to one island, its summer. That island fetches the lane from every update and stores their
mean. Everyone then applies the mean that is there, whoever stored it, so there is nothing to vote on.
"""

from collections.abc import Mapping
from typing import NamedTuple

from skerry.diloco.log.effects import FetchMeans, List, Pause, Steps, StoreMeans, Warn
from skerry.diloco.log.fragments import LaneSize, lanes_in
from skerry.diloco.log.header import Header
from skerry.diloco.log.reading import Reader, pause_after
from skerry.diloco.log.records import Record, Run

_COARSE_CODECS = ("entropy", "topk")
"""No island can carry a mean's rounding into its next update, so the means of these take `int4`, which rounds less."""
_LEAST_SAVING = 1.5
"""Shares take a second trip through the store, so they have to save this factor of the bytes."""


class RoundBytes(NamedTuple):
    """What one island moves."""

    sent: float
    received: float
    mean_codec: str | None
    """None without shares."""


def traffic(update_bytes: Mapping[str, int], codec: str, islands: int) -> RoundBytes:
    """With shares if they are worth it. `update_bytes` has the whole model's size in each codec."""
    update = update_bytes[codec]
    mean_codec = "int4" if codec in _COARSE_CODECS else codec
    mean = update_bytes[mean_codec]
    others = update * (islands - 1)
    if others > _LEAST_SAVING * (others / islands + mean):
        return RoundBytes(update + mean / islands, (others + mean * (islands - 1)) / islands, mean_codec)
    return RoundBytes(update, others, None)


def deal(lanes: list[LaneSize], header: Header, islands: list[str]) -> dict[int, str]:
    """The summer of each lane of the next merge. Each takes the largest left, and the order moves on every time."""
    due = lanes_in(lanes, header.merges % header.fragments, header.fragments)
    first = header.merges * len(due) % len(islands)
    loads = dict.fromkeys(islands[first:] + islands[:first], 0)
    summers = {}
    for index in sorted(due, key=lambda index: -lanes[index].values):
        summers[index] = min(loads, key=loads.__getitem__)
        loads[summers[index]] += lanes[index].values
    return summers


def _is_past(reader: Reader, run: Run, record: Record) -> Steps[bool]:
    """Whether no mean is wanted any more: an island has written a record after applying them all, or it is undone."""
    number = record.number + 1
    while isinstance(later := (yield from reader.read(run.keys.record(number), Record)), Record):
        if later.before or not later.after.descends_from(record.number + 1):
            return True
        number += 1
    return later is not None


def collect_means(reader: Reader, run: Run, record: Record, island: str, grace: float) -> Steps[str | None]:
    """Sums this island's share, and fetches every mean. Returns why not, if one cannot be had."""
    assert record.merge
    assert record.merge.shares
    summers = record.merge.shares.summers
    keys = {lane: run.keys.mean(record.merge_number, lane) for lane in sorted(summers)}
    names = [member.name for member in record.members]
    place = names.index(island) if island in names else 0

    lacking = list(keys)
    to_sum = [lane for lane in lacking if summers[lane] == island]
    unusable: dict[str, str] = {}
    now = yield Pause(0)
    deadline = now + grace
    polls = 0
    while True:
        # Any mean that has been deleted since must not be made again.
        if (to_sum or polls == 1) and (yield from _is_past(reader, run, record)):
            return (yield from reader.insist(FetchMeans(run, record, lacking)))
        if to_sum and (failures := (yield from reader.insist(StoreMeans(run, record, to_sum, set(unusable))))):
            # The update is at fault only if the run is still there, and has not moved on.
            yield from reader.check_run(run)
            unusable |= failures
            continue
        for name, reason in unusable.items():
            yield Warn(f"a part of {name}'s update is left out of the mean: {reason}.")
        unusable = {}

        stored = yield from reader.insist(List(run.keys.means(record.merge_number)))
        arrived = [lane for lane in lacking if keys[lane] in stored]
        if arrived and (problem := (yield from reader.insist(FetchMeans(run, record, arrived)))):
            return problem
        lacking = [lane for lane in lacking if lane not in arrived]
        if not lacking:
            return None

        polls = 0 if arrived else polls + 1
        now = yield Pause(pause_after(polls), ", ".join(sorted({summers[lane] for lane in lacking})))
        to_sum = []
        if now >= deadline:  # Those who help out begin at different lanes, and take one at a time.
            yield from reader.check_run(run)
            to_sum = [lacking[place % len(lacking)]]
