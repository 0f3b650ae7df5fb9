"""Requests that are tried until they work, and finding things in the log. Generators, as in `protocol`."""

import math
from typing import Any, TypeVar

from skerry.diloco.log.effects import Effect, List, Pause, Read, Refused, Steps
from skerry.diloco.log.header import Header
from skerry.diloco.log.keys import run_key
from skerry.diloco.log.records import Record, Run, Snapshot
from skerry.errors import RunError, Unavailable

T = TypeVar("T")
LONGEST_PAUSE = 1.0
"""Seconds. A long wait makes one request in this time."""
_SHORTEST_PAUSE = 0.05
_TRIES_AT_A_BAD_OBJECT = 3


class RunIsRefused(Exception):
    """A `run` object cannot be opened, most likely for lack of the secret. The message is the reason."""


class RunIsReplaced(Exception):
    """The store's run is no longer the one that this island is in."""


def pause_after(tries: int) -> float:
    return min(LONGEST_PAUSE, _SHORTEST_PAUSE * 1.5 ** min(tries, 20))


class Reader:
    def __init__(self, patience: float = math.inf, takes_refusals: bool = False) -> None:
        """It raises Unavailable after `patience` seconds of failures, and at once if it `takes_refusals` as final."""
        self._patience = patience
        self._takes_refusals = takes_refusals
        self.troubles = 0
        """Counts the failed requests."""

    def insist(self, effect: Effect) -> Steps[Any]:
        """A store that is down or throttling costs only the wait."""
        times: list[float] = []
        while isinstance(answer := (yield effect), Unavailable):
            self.troubles += 1
            if (answer.denied and self._takes_refusals) or (times and times[-1] - times[0] > self._patience):
                raise answer
            times.append((yield Pause(pause_after(2 * len(times)), f"the store: {answer}")))
        return answer

    def read(self, key: str, kind: type[T]) -> Steps[T | Refused | None]:
        """One that is refused is read again, since it may only have been damaged on its way here."""
        for _ in range(_TRIES_AT_A_BAD_OBJECT):
            (found,) = yield from self.insist(Read([key], kind))
            if not isinstance(found, Refused):
                break
        return found

    def run(self, first: int = 0) -> Steps[Run | None]:
        """The latest, if there is one from this number on."""
        latest: Run | None = None
        while found := (yield from self.read(run_key(latest.number + 1 if latest else first), Run)):
            if isinstance(found, Refused):
                raise RunIsRefused(found.reason)
            latest = found
        return latest

    def check_run(self, run: Run) -> Steps[None]:
        """Raises RunIsReplaced."""
        own, later = yield from self.insist(Read([run_key(run.number), run_key(run.number + 1)], Run))
        if later or own is None or (isinstance(own, Run) and own.id != run.id):
            raise RunIsReplaced

    def record(self, run: Run, number: int) -> Steps[Record | None]:
        key = run.keys.record(number)
        found = yield from self.read(key, Record)
        if isinstance(found, Refused):
            raise RunError(
                f"the store's {key} is refused: {found.reason}. Restore it, or found a run from a checkpoint."
            )
        return found

    def record_numbers(self, run: Run) -> Steps[list[int]]:
        return run.keys.record_numbers((yield from self.insist(List(run.keys.log))))

    def last_record(self, run: Run) -> Steps[Record | None]:
        """By a listing, so that a missing record does not pass for the log's end. A listing may lag."""
        last = None
        number = max((yield from self.record_numbers(run)), default=0)
        while found := (yield from self.record(run, number)):
            last = found
            number += 1
        return last

    def header_after(self, run: Run, records: int) -> Steps[Header | None]:
        """Without its lanes. None if that record is lost."""
        if not records:
            return run.origin
        found = yield from self.read(run.keys.record(records - 1), Record)
        return found.after if isinstance(found, Record) else None

    def snapshots(self, run: Run) -> Steps[list[Snapshot]]:
        """Those that were whole just now, newest first. The last is the run's origin."""
        whole = run.keys.whole_snapshots((yield from self.insist(List(run.keys.snapshots))))
        found = yield from self.insist(Read([run.keys.snapshot(merges) for merges in reversed(whole)], Snapshot))
        return [*(own for own in found if isinstance(own, Snapshot)), Snapshot(run.origin, uploaded=0)]


def on_the_way_to(goal: Header, snapshots: list[Snapshot]) -> list[Snapshot]:
    return [snapshot for snapshot in snapshots if goal.descends_from(snapshot.header.records)]


def gap_at(run: Run, number: int) -> str:
    return f"the log has a gap, as the store's {run.keys.record(number)} is missing"
