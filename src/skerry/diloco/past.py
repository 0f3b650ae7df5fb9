"""A run's states as a command finds them in its store: the latest, the best, and those of earlier steps."""

from collections.abc import Iterator

from skerry import ranges
from skerry.diloco.log.effects import List, Read, Refused
from skerry.diloco.log.header import Header
from skerry.diloco.log.reading import Reader, on_the_way_to
from skerry.diloco.log.records import Record, Run
from skerry.diloco.log.retention import best_state
from skerry.diloco.transport.store import Store
from skerry.errors import InputError

_RECORDS_AT_A_TIME = 64


def latest_header(store: Store, run: Run) -> Header:
    last = store.run_steps(Reader().last_record(run))
    return last.after if last else run.origin


def first_gap(store: Store, run: Run, goal: Header) -> int | None:
    """The first record on the way to a state that the store does not list."""
    listed = set(store.run_steps(Reader().record_numbers(run)))
    return next((number for number in ranges.rows_in(goal.history) if number not in listed), None)


def records_between(
    store: Store, run: Run, start: Header, goal: Header
) -> Iterator[tuple[int, Record | Refused | None]]:
    """Those that lead from one state to a descendant of it, with their numbers."""
    left = ranges.without(goal.history, [(0, start.records)])
    while left:
        some, left = ranges.split(left, _RECORDS_AT_A_TIME)
        numbers = ranges.rows_in(some)
        found = store.run_steps(Reader().insist(Read([run.keys.record(number) for number in numbers], Record)))
        yield from zip(numbers, found, strict=True)


def _has_its_objects(run: Run, record: Record, keys: set[str]) -> bool:
    merge = record.merge
    if merge is None:
        return True
    number = record.merge_number
    updates = [
        run.keys.update(number, own.offer, lanes[0].lane) for own in merge.updates.values() for lanes in own.objects
    ]
    means = [run.keys.mean(number, lane) for lane in merge.shares.summers] if merge.shares else updates
    return keys.issuperset(updates) or keys.issuperset(means)


def _kept_spans(store: Store, run: Run, goal: Header) -> Iterator[tuple[list[Header], int]]:
    """For each snapshot on the way to a state, newest first: it and the states that its updates lead on to.

    With each goes the step of the first state that it does not lead to.
    """
    keys = {key for prefix in run.keys.deleted_in_time for key in store.run_steps(Reader().insist(List(prefix)))}
    until = goal
    for snapshot in on_the_way_to(goal, store.run_steps(Reader().snapshots(run))):
        states = [snapshot.header]
        next_step = until.step + 1
        for _, record in records_between(store, run, snapshot.header, until):
            if not isinstance(record, Record) or not _has_its_objects(run, record, keys):
                next_step = record.after.step if isinstance(record, Record) else states[-1].step + 1
                break
            states.append(record.after)
        yield states, next_step
        until = snapshot.header


def state_of_step(store: Store, run: Run, step: int) -> Header:
    """The state after the last merge at or before a step. Beyond the run's step, that is of what its owner gave up."""
    goal = latest_header(store, run)
    given_up = store.run_steps(Reader().header_after(run, goal.given_up)) if goal.given_up else None
    if given_up and goal.step < min(step, given_up.step):
        goal = given_up
    kept = []
    for states, next_step in _kept_spans(store, run, goal):
        if states[0].step <= step < next_step:
            return [state for state in states if state.step <= step][-1]
        kept.append((states[0].step, states[-1].step + 1))
    spans = ranges.joined(ranges.without([(0, goal.step + 1)], ranges.without([(0, goal.step + 1)], kept)))
    shown = ", ".join(f"{low}" if high == low + 1 else f"{low} to {high - 1}" for low, high in spans)
    raise InputError(f"{store.where} does not hold the state of step {step}. It has those of steps {shown}.")


def state_of_best(store: Store, run: Run) -> Header:
    best = store.run_steps(best_state(Reader(), run, latest_header(store, run)))
    header = store.run_steps(Reader().header_after(run, best.records)) if best else None
    if header is None:
        raise InputError(
            f"{store.where} knows of no best state: no island has validated the run, or none since a rollback undid "
            "the best. Leave out --best, or give --step."
        )
    return header
