"""Which of a run's past states its store keeps. A state takes a snapshot, and the updates from there on."""

import math
from dataclasses import replace

from skerry import ranges
from skerry.diloco.log.effects import Delete, List, Steps, Write
from skerry.diloco.log.header import Header
from skerry.diloco.log.reading import Reader, on_the_way_to
from skerry.diloco.log.records import BestState, Run, Snapshot

_OLDER_SNAPSHOTS = 3


def best_state(reader: Reader, run: Run, latest: Header) -> Steps[BestState | None]:
    """None too if a rollback has abandoned it."""
    found = yield from reader.read(run.keys.best, BestState)
    is_abandoned = isinstance(found, BestState) and ranges.overlap(
        [(found.records - 1, found.records)], latest.abandoned
    )
    return found if isinstance(found, BestState) and not is_abandoned else None


def _best_of(best: BestState, found: BestState) -> BestState:
    """Sites may validate on different data, and the first then decides. Rewards change for all at once."""
    if best.rewards and found.rewards and best.rewards != found.rewards:
        return replace(found, earlier=best.earlier | {best.rewards: best.records})
    if (best.targets, best.rewards) == (found.targets, found.rewards) and found.loss < best.loss:
        return replace(found, earlier=best.earlier)
    return best


def note_validation(reader: Reader, run: Run, latest: Header, found: BestState) -> Steps[None]:
    before = yield from best_state(reader, run, latest)
    best = _best_of(before, found) if before else found
    if best != before:
        yield from reader.insist(Write(run.keys.best, best))


def first_of_recent(latest: Header, snapshots: list[Snapshot]) -> Header:
    """Every state from this snapshot on is kept.

    A reader of the second newest has time to finish, and a merge that harms the model can be undone.
    """
    headers = [snapshot.header for snapshot in on_the_way_to(latest, snapshots)]
    second_newest = headers[:2][-1]
    return next(header for header in headers if header.records <= min(second_newest.records, latest.sound))


def thinned(steps: list[int], now: int) -> list[int]:
    """A few of some rising steps, further apart the longer ago they are. Step 0 and `now` are kept anyway."""
    kept = [0, *steps, now]

    def gap_without(at: int) -> float:
        return math.sqrt(max(0, now - kept[at - 1])) - math.sqrt(max(0, now - kept[at + 1]))

    while len(kept) - 2 > _OLDER_SNAPSHOTS:
        del kept[min(range(1, len(kept) - 1), key=gap_without)]
    return kept[1:-1]


def sweep(reader: Reader, run: Run) -> Steps[None]:
    """Deletes all but the recent states, the best, the one that the owner last gave up, and a few older snapshots."""
    snapshots = yield from reader.snapshots(run)
    last = yield from reader.last_record(run)
    if last is None:
        return
    latest = last.after
    recent = first_of_recent(latest, snapshots)
    *ancestors, _ = on_the_way_to(latest, snapshots)
    older = {own.header.step: own.header.merges for own in reversed(ancestors) if own.header.merges < recent.merges}

    # Both by the number of a merge.
    kept_snapshots = {older[step] for step in thinned(list(older), latest.step)}
    kept_merges: set[int] = set()
    best = yield from best_state(reader, run, latest)
    bests = [best.records, *best.earlier.values()] if best else []
    for records in (*bests, latest.given_up):
        if records and (goal := (yield from reader.header_after(run, records))):
            start = on_the_way_to(goal, snapshots)[0].header
            kept_snapshots.add(start.merges)
            kept_merges.update(range(start.merges, goal.merges))

    def has_expired(key: str) -> bool:
        merge = run.keys.merge_of(key)
        kept = kept_snapshots if key.startswith(run.keys.snapshots) else kept_merges
        return merge is not None and merge < recent.merges and merge not in kept

    # Manifests go first, so that none stands for lanes that have gone.
    manifests = [run.keys.snapshot(snapshot.header.merges) for snapshot in snapshots[:-1]]
    yield from reader.insist(Delete(list(filter(has_expired, manifests))))
    for prefix in run.keys.deleted_in_time:
        keys = yield from reader.insist(List(prefix))
        yield from reader.insist(Delete(list(filter(has_expired, keys))))
