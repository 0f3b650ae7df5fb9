"""Keeping an island's copy of the shared state level with the log. Generators, as in `protocol`."""

from collections.abc import Callable
from dataclasses import replace

from skerry import ranges
from skerry.diloco.log import shares
from skerry.diloco.log.effects import Apply, FetchUpdates, KeepSnapshot, LoadSnapshot, Pause, Read, Steps, Warn
from skerry.diloco.log.header import Header
from skerry.diloco.log.reading import LONGEST_PAUSE, Reader, gap_at, on_the_way_to
from skerry.diloco.log.records import Member, Merge, Record, Rollback, Run, Snapshot
from skerry.errors import RunError

_TRIES = 3
WAYS_PAST_DAMAGE = (
    "Restore the object, wait for the other islands' next snapshot, or turn the run back with `skerry rollback`"
)


class Follower:
    """Its header changes only by applying the next record, or by loading a snapshot. So there is one history."""

    def __init__(self, reader: Reader, header: Header, name: str, grace: Callable[[Record], float]) -> None:
        """`grace` gives the seconds to wait for a record's summers."""
        self.header = header
        self.last: Record | None = None
        """The record that led to the header."""
        self.jumps = 0
        """Counts the times that the state was replaced by another."""
        self.fork: Header | None = None
        """Set when the run leaves this island's history: the last state that the two share."""
        self.rollback: Rollback | None = None
        """The latest that it has come upon."""
        self._reader = reader
        self._name = name
        self._grace = grace
        self._is_in_log = False  # Otherwise its state is of another history, or is damaged.

    @property
    def members(self) -> list[Member]:
        return self.last.members if self.last else []

    def has_place(self, run: Run) -> Steps[bool]:
        """Whether its state is one of this run's log."""
        header = self.header
        last = yield from self._record_before(run, header)
        return (last is not None and last.after.record_id == header.record_id) or header.digest == run.origin.digest

    def enter(self, run: Run) -> Steps[None]:
        """From a state that may be from anywhere, to the end of this run's log."""
        header = self.header
        self._is_in_log = yield from self.has_place(run)
        self.last = yield from self._record_before(run, header)
        if not self._is_in_log:
            self.fork = run.origin if header.tokens > run.origin.tokens else None
        elif not self.last or self.last.after.record_id != header.record_id:
            self.header = run.origin
            self.last = None
        yield from self._catch_up(run)

    def advance(self, run: Run) -> Steps[bool]:
        """Moves on by a record, or further by a snapshot. False at the log's end."""
        record = yield from self._reader.record(run, self.header.records)
        if record:
            yield from self.apply(run, record)
        return record is not None

    def apply(self, run: Run, record: Record) -> Steps[None]:
        """The log's next record. If that cannot be done from here, it finds another way to the log's end."""
        if isinstance(record.change, Rollback):
            self.rollback = record.change
        elif not (yield from self._apply(run, record, is_rebuilt=False)):
            return
        yield from self._catch_up(run)

    # ---- Finding a way

    def _catch_up(self, run: Run) -> Steps[None]:
        """Objects may be deleted as they are read, so it gives up only when no new snapshot has come for a while."""
        newest: list[int] = []
        while True:
            end = yield from self._reader.last_record(run)
            goal = end.after if end else run.origin
            yield from self._note_fork(run, goal)
            snapshots = on_the_way_to(goal, (yield from self._reader.snapshots(run)))
            problem = yield from self._reach(run, goal, self._starts(run, goal, snapshots))
            yield from self._reader.check_run(run)
            if problem is None:
                return
            newest.append(snapshots[0].header.records)
            if newest.count(newest[-1]) == _TRIES:
                raise RunError(f"this island cannot reach the run's latest state: {problem}. {WAYS_PAST_DAMAGE}.")
            yield Pause(LONGEST_PAUSE)

    def _note_fork(self, run: Run, goal: Header) -> Steps[None]:
        if self._is_in_log and not self.fork and not goal.descends_from(self.header.records):
            shared = ranges.without(self.header.history, goal.abandoned)
            self.fork = (yield from self._reader.header_after(run, shared[-1][1] if shared else 0)) or run.origin

    def _starts(self, run: Run, goal: Header, snapshots: list[Snapshot]) -> list[Snapshot | None]:
        """With the fewest bytes to fetch first. None stands for the state that it has."""
        if not self._is_in_log or not goal.descends_from(self.header.records):
            return [*snapshots]
        uploaded = self.last.uploaded if self.last else 0
        shortcuts = sum(own.uploaded - uploaded > run.snapshot_bytes for own in snapshots)
        return [*snapshots[:shortcuts], None, *snapshots[shortcuts:]]

    def _reach(self, run: Run, goal: Header, starts: list[Snapshot | None]) -> Steps[str | None]:
        """Returns why not, if it can from none of those starts."""
        problems = []
        blocked_at = -1  # The latest record that cannot be applied to any state.
        for start in starts:
            if (start.header if start else self.header).records <= blocked_at:
                continue
            if start and (reason := (yield from self._load(run, start))):
                problems.append(f"the snapshot of step {start.header.step} cannot be used: {reason}")
                continue
            for number in ranges.rows_in(ranges.without(goal.history, [(0, self.header.records)])):
                if problem := (yield from self._replay(run, number, is_rebuilt=start is not None)):
                    problems.append(problem)
                    blocked_at = number if self._is_in_log else blocked_at
                    break
            else:
                return None
        return problems[0]

    def _record_before(self, run: Run, header: Header) -> Steps[Record | None]:
        found = (yield from self._reader.read(run.keys.record(header.records - 1), Record)) if header.records else None
        return found if isinstance(found, Record) else None

    def _load(self, run: Run, snapshot: Snapshot) -> Steps[str | None]:
        """Why not, if it fails."""
        last = yield from self._record_before(run, snapshot.header)
        if refused := (yield from self._reader.insist(LoadSnapshot(run, snapshot.header))):
            return refused.reason
        self.header = snapshot.header
        self.last = last
        self.jumps += 1
        self._is_in_log = True
        return None

    # ---- One record. Each of these returns why not, if it fails.

    def _replay(self, run: Run, number: int, is_rebuilt: bool) -> Steps[str | None]:
        key = run.keys.record(number)
        found = yield from self._reader.read(key, Record)
        if isinstance(found, Record):
            return (yield from self._apply(run, found, is_rebuilt))
        return f"the store's {key} is refused: {found.reason}" if found else gap_at(run, number)

    def _apply(self, run: Run, record: Record, is_rebuilt: bool) -> Steps[str | None]:
        """The state is the one before the record: for a rollback, the one that it goes back to."""
        yield from self._reader.check_run(run)  # In a store that has lost its files, a number can be taken twice.
        if not record.expects(self.header) and not (is_rebuilt and record.suits(self.header)):
            self._is_in_log = False
            if not is_rebuilt:
                yield Warn(f"the shared state here is not what record {record.number} expects, so it is fetched again.")
            return f"record {record.number} expects the digest {record.before}, and replay gives {self.header.digest}"
        if record.merge:
            return (yield from self._merge(run, record, record.merge))
        self.header = replace(record.after, lanes=self.header.lanes)
        self.last = record
        return None

    def _merge(self, run: Run, record: Record, merge: Merge) -> Steps[str | None]:
        if merge.shares:
            problem = yield from shares.collect_means(self._reader, run, record, self._name, self._grace(record))
        else:
            problem = yield from self._fetch_updates(FetchUpdates(run, record.merge_number, merge.updates), record)
        if problem:
            return problem
        self.header = yield Apply(record)
        self.last = record
        if merge.snapshot:
            yield from self._help_with_snapshot(run, record)
        return None

    def _fetch_updates(self, fetch: FetchUpdates, record: Record) -> Steps[str | None]:
        for _ in range(_TRIES):
            if not (failures := (yield from self._reader.insist(fetch))):
                return None
        island, reason = min(failures.items())
        return f"{island}'s update in record {record.number} cannot be used: {reason}"

    def _help_with_snapshot(self, run: Run, record: Record) -> Steps[None]:
        """Even an island that comes much later may be the one to finish it."""
        sharers = [member.name for member in record.members]
        if self._name not in sharers:
            (stored,) = yield from self._reader.insist(Read([run.keys.snapshot(self.header.merges)], Snapshot))
            if stored:
                return
        yield KeepSnapshot(run, Snapshot(self.header, record.uploaded), sharers)
