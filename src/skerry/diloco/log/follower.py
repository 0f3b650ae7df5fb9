"""Keeping an island's copy of the shared state level with the log. Generators, as in `protocol`."""

from collections.abc import Callable
from dataclasses import replace

from skerry.diloco.log import shares
from skerry.diloco.log.effects import Apply, FetchUpdates, KeepSnapshot, LoadSnapshot, Pause, Read, Steps, Warn
from skerry.diloco.log.header import Header
from skerry.diloco.log.reading import LONGEST_PAUSE, Reader
from skerry.diloco.log.records import Join, Member, Merge, Record, Run, Snapshot
from skerry.errors import RunError

_TRIES = 3


class Follower:
    """Its header changes only by applying the next record, or by loading a snapshot. So there is one history."""

    def __init__(self, reader: Reader, header: Header, name: str, grace: Callable[[Record], float]) -> None:
        """`grace` gives the seconds to wait for a record's summers."""
        self.header = header
        self.last: Record | None = None
        """The record that led to the header."""
        self.jumps = 0
        """Counts the times that the state was replaced by another."""
        self._reader = reader
        self._name = name
        self._grace = grace
        self._rebuilt_for = -1  # The latest record that was planned from another state than this island's.

    @property
    def members(self) -> list[Member]:
        return self.last.members if self.last else []

    def find_place(self, run: Run) -> Steps[bool]:
        """For a state that may be from anywhere. Returns whether it is in this log."""
        header = self.header
        self._rebuilt_for = -1
        last = yield from self._record_before(run, header)
        if last and last.after.record_id == header.record_id:
            self.last = last
        elif header.digest == run.origin.digest:
            self.header = run.origin
            self.last = None
        else:
            yield from self._restore(run, after=-1, because="this island does not have the run's first weights")
            return False
        return True

    def skip_ahead(self, run: Run, end: Record | None) -> Steps[None]:
        """Takes a snapshot if that is fewer bytes than the updates up to it."""
        uploaded = self.last.uploaded if self.last else 0
        if end and end.uploaded - uploaded > run.snapshot_bytes:
            newest, *_ = yield from self._reader.snapshots(run)
            if newest.uploaded - uploaded > run.snapshot_bytes:
                yield from self._load(run, newest)

    def advance(self, run: Run) -> Steps[bool]:
        """Moves on by a record, or further by a snapshot. False at the log's end."""
        record = yield from self._reader.record(run, self.header.records)
        if record:
            yield from self.apply(run, record)
        return record is not None

    def apply(self, run: Run, record: Record) -> Steps[None]:
        yield from self._reader.check_run(run)  # In a store that has lost its files, a number can be taken twice.
        if record.before != self.header.digest and record.number > self._rebuilt_for:
            # If it still differs afterwards, the fault was its writer's, who will find that out in the same way.
            self._rebuilt_for = record.number
            yield Warn(f"the shared state here is not what record {record.number} expects, so it is fetched again.")
            yield from self._restore(run, after=-1, because="this island's state is damaged")
            return
        match record.change:
            case Join():
                self.header = replace(record.after, lanes=self.header.lanes)
                self.last = record
            case Merge() as merge:
                yield from self._merge(run, record, merge)

    def _merge(self, run: Run, record: Record, merge: Merge) -> Steps[None]:
        if merge.shares:
            problem = yield from shares.collect_means(self._reader, run, record, self._name, self._grace(record))
        else:
            problem = yield from self._fetch_updates(FetchUpdates(run, record.merge_number, merge.updates), record)
        if problem:
            yield from self._restore(run, after=record.number, because=problem)
            return
        self.header = yield Apply(record)
        self.last = record
        if merge.snapshot:
            yield from self._help_with_snapshot(run, record)

    def _fetch_updates(self, fetch: FetchUpdates, record: Record) -> Steps[str | None]:
        """Why not, if it fails."""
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

    def _record_before(self, run: Run, header: Header) -> Steps[Record | None]:
        return (yield from self._reader.record(run, header.records - 1)) if header.records else None

    def _load(self, run: Run, snapshot: Snapshot) -> Steps[str | None]:
        """Why not, if it fails."""
        last = yield from self._record_before(run, snapshot.header)
        if refused := (yield from self._reader.insist(LoadSnapshot(run, snapshot.header))):
            return refused.reason
        self.header = snapshot.header
        self.last = last
        self.jumps += 1
        return None

    def _restore(self, run: Run, after: int, because: str) -> Steps[None]:
        """From the newest snapshot that includes more than `after` records. One may be deleted as it is read."""
        problem = "no later snapshot is whole"
        tried: list[int] = []
        while True:
            snapshots = [own for own in (yield from self._reader.snapshots(run)) if own.header.records > after]
            for snapshot in snapshots:
                if (reason := (yield from self._load(run, snapshot))) is None:
                    return
                problem = f"the snapshot of step {snapshot.header.step} cannot be used: {reason}"
            yield from self._reader.check_run(run)
            tried.append(snapshots[0].header.merges if snapshots else -1)
            if tried.count(tried[-1]) == _TRIES:
                raise RunError(
                    f"{because}, and {problem}. Restore the object, wait for the other islands' next snapshot, or "
                    "found a run from a checkpoint."
                )
            yield Pause(LONGEST_PAUSE)
