"""Working out a run's shared state from its store alone: to check every digest, or to get the weights."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import accumulate, groupby
from typing import NamedTuple

from skerry.diloco.log.header import Header
from skerry.diloco.log.reading import Reader, gap_at, on_the_way_to
from skerry.diloco.log.records import Record, Run
from skerry.diloco.log.retention import first_of_recent
from skerry.diloco.log.settings import merging_of
from skerry.diloco.merge.lanes import Lane
from skerry.diloco.merge.outer import LaneState
from skerry.diloco.merge.state import GlobalState
from skerry.diloco.past import latest_header, records_between
from skerry.diloco.transport.lane_files import read_lane
from skerry.diloco.transport.peers import Sources
from skerry.diloco.transport.store import Store
from skerry.diloco.transport.transfer import Transfer
from skerry.errors import InputError, RunError

_VALUES_AT_A_TIME = 1 << 28
"""Lanes are independent, so a large model is replayed a few at a time: 2 GB of state."""


class Replayed(NamedTuple):
    start: Header
    header: Header
    records: int


def _groups(lanes: list[Lane]) -> list[list[Lane]]:
    starts = list(accumulate((lane.length for lane in lanes), initial=0))
    return [list(group) for _, group in groupby(lanes, lambda lane: starts[lane.index] // _VALUES_AT_A_TIME)]


def state_at(
    store: Store, run: Run, goal: Header, lanes: list[Lane], cores: int, take: Callable[[GlobalState], None]
) -> Header:
    """From the newest snapshot that leads there. `take` gets that state, a group of lanes at a time.

    Raises RunError, with what is wrong on the shortest way, if none does.
    """
    failures = []
    for snapshot in on_the_way_to(goal, store.run_steps(Reader().snapshots(run))):
        try:
            return _replay(store, run, snapshot.header, goal, lanes, cores, take, others=None).header
        except RunError as error:
            failures.append(error)
    raise RunError(f"{failures[0]} Restore that object, or choose an earlier state with --step.")


def verify(store: Store, run: Run, lanes: list[Lane], cores: int) -> Replayed:
    """Replays all the recent merges, and reads every record and snapshot. Raises RunError at any fault."""
    snapshots = store.run_steps(Reader().snapshots(run))
    goal = latest_header(store, run)
    deque(_records(store, run, run.origin, goal), maxlen=0)  # The earlier ones are only read.
    others = [snapshot.header for snapshot in snapshots]
    return _replay(store, run, first_of_recent(goal, snapshots), goal, lanes, cores, lambda state: None, others)


def _records(store: Store, run: Run, start: Header, goal: Header) -> Iterator[Record]:
    for number, record in records_between(store, run, start, goal):
        if record is None:
            raise RunError(f"{gap_at(run, number)}.")
        if not isinstance(record, Record):
            raise RunError(f"the store's {run.keys.record(number)} is refused: {record.reason}.")
        yield record


def _replay(
    store: Store,
    run: Run,
    start: Header,
    goal: Header,
    lanes: list[Lane],
    cores: int,
    take: Callable[[GlobalState], None],
    others: list[Header] | None,
) -> Replayed:
    """With `others`, it reads those snapshots too, and lets no digest pass that differs from a record's."""
    records = list(_records(store, run, start, goal))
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
        for snapshot in others or []:
            for index, own in state.states.items():
                _read_lane(store, run, snapshot, index, own)
        take(state)
        state.close()

    header = start
    later = {own.records: own for own in others or []}
    for record, after in zip(records, digests, strict=True):
        if not record.expects(header) and (others or not record.suits(header)):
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
