"""Working out a run's shared state from its store alone: to check every digest, or to get the weights."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import accumulate, count, groupby
from typing import NamedTuple

from skerry.diloco.log.effects import Read, Refused
from skerry.diloco.log.header import Header
from skerry.diloco.log.reading import Reader
from skerry.diloco.log.records import Record, Run
from skerry.diloco.log.settings import merging_of
from skerry.diloco.merge.lanes import Lane
from skerry.diloco.merge.outer import LaneState
from skerry.diloco.merge.state import GlobalState
from skerry.diloco.transport.lane_files import read_lane
from skerry.diloco.transport.peers import Sources
from skerry.diloco.transport.store import Store
from skerry.diloco.transport.transfer import Transfer
from skerry.errors import InputError, RunError

_VALUES_AT_A_TIME = 1 << 28
"""Lanes are independent, so a large model is replayed a few at a time: 2 GB of state."""
_RECORDS_AT_A_TIME = 64


class Replayed(NamedTuple):
    start: Header
    header: Header
    records: int


def records_from(store: Store, run: Run, first: int) -> Iterator[Record]:
    """To the log's end."""
    for start in count(first, _RECORDS_AT_A_TIME):
        keys = [run.keys.record(number) for number in range(start, start + _RECORDS_AT_A_TIME)]
        for key, record in zip(keys, store.run_steps(Reader().insist(Read(keys, Record))), strict=True):
            if record is None:
                return
            if isinstance(record, Refused):
                raise RunError(f"the store's {key} is refused: {record.reason}.")
            yield record


def _groups(lanes: list[Lane]) -> list[list[Lane]]:
    starts = list(accumulate((lane.length for lane in lanes), initial=0))
    return [list(group) for _, group in groupby(lanes, lambda lane: starts[lane.index] // _VALUES_AT_A_TIME)]


def replay(
    store: Store, run: Run, lanes: list[Lane], cores: int, whole: bool, take: Callable[[GlobalState], None]
) -> Replayed:
    """From the newest snapshot, or if `whole` from the oldest, checking the others on the way.

    `take` gets the final state, a group of lanes at a time. Raises RunError at anything that is not as the log says.
    """
    snapshots = store.run_steps(Reader().snapshots(run))
    start = snapshots[-1 if whole else 0].header
    later = {own.header.records: own.header for own in snapshots if own.header.records > start.records}
    records = list(records_from(store, run, start.records))
    digests = [list(start.lanes) for _ in records]  # After each record.
    config = merging_of(run.settings)

    for group in _groups(lanes):
        state = GlobalState(group, config, cores)
        transfer = Transfer(store, Sources(config, store, 0), None, state, config)
        for index, empty in state.states.items():
            state.states[index] = _read_lane(store, run, start, index, empty).copy()
        for record, after in zip(records, digests, strict=True):
            _apply(store, run, transfer, record)
            for index, own in state.states.items():
                after[index] = own.digest
                if snapshot := later.get(record.number + 1):
                    _read_lane(store, run, snapshot, index, own)
        take(state)
        state.close()

    header = start
    for record, after in zip(records, digests, strict=True):
        if record.before != header.digest:
            raise RunError(
                f"record {record.number} expects the digest {record.before}, and replay gives {header.digest}."
            )
        header = replace(record.after, lanes=after)
        if later.get(header.records, header).digest != header.digest:
            raise RunError(f"the snapshot of step {header.step} is not the state that the log leads to.")
    return Replayed(start, header, len(records))


def _read_lane(store: Store, run: Run, header: Header, index: int, like: LaneState) -> LaneState:
    try:
        return store.retried(lambda: read_lane(store, run.keys, header, index, like))
    except InputError:
        raise
    except ValueError as error:
        raise RunError(f"the snapshot of step {header.step} is refused: {error}.") from None


def _apply(store: Store, run: Run, transfer: Transfer, record: Record) -> None:
    merge = record.merge
    if merge is None:
        return
    number = record.merge_number
    lanes = transfer.lanes_of(number, record.after.fragments)
    if merge.shares:
        if problem := store.retried(lambda: transfer.fetch_means(run.keys, record, list(lanes))):
            raise RunError(f"{problem}.")
    else:
        failures = store.retried(lambda: transfer.fetch_updates(run.keys, number, merge.updates, [], lanes))
        for island, reason in failures.items():
            raise RunError(f"{island}'s update in record {record.number} is refused: {reason}.")
    transfer.apply(record)
