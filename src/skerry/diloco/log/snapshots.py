"""When a snapshot is due, and who stores which of its lanes."""

from collections.abc import Collection

from skerry.diloco.log.effects import Create, List, Pause, SaveLane, Steps
from skerry.diloco.log.reading import Reader
from skerry.diloco.log.records import Run, Snapshot
from skerry.diloco.log.retention import sweep

UPDATE_BYTES_A_SNAPSHOT_BYTE = 4
_FRUITLESS_WAITS = 8


def is_due(run: Run, uploaded_before: int, uploaded: int) -> bool:
    """Each snapshot, the origin too, is paid for by four times its bytes in updates."""

    def paid_for(update_bytes: int) -> int:
        return max(0, update_bytes // UPDATE_BYTES_A_SNAPSHOT_BYTE - run.origin_bytes) // run.snapshot_bytes

    return paid_for(uploaded) > paid_for(uploaded_before)


def share_of(island: str, sharers: list[str], lanes: Collection[int]) -> list[int]:
    return [lane for lane in lanes if sharers and sharers[lane % len(sharers)] == island]


def keep(run: Run, snapshot: Snapshot, held: Collection[int], share: list[int], patience: float) -> Steps[None]:
    """Stores a rank's `share` of the lanes that it has `held`, and then any of them that the others fail to.

    Whoever finds all lanes there writes the manifest. `patience` is the least time to allow others for a lane.
    """
    reader = Reader()
    header = snapshot.header
    for lane in share:
        started = yield Pause(0)
        yield from reader.insist(SaveLane(lane))
        patience = max(patience, 4 * ((yield Pause(0)) - started))

    missing_before = None
    fruitless = 0
    while fruitless < _FRUITLESS_WAITS:
        keys = yield from reader.insist(List(run.keys.snapshots))
        if any(merge >= header.merges for merge in run.keys.whole_snapshots(keys)):
            return
        missing = [lane for lane in range(len(header.lanes)) if run.keys.lane(header, lane) not in keys]
        if not missing:
            yield from reader.insist(Create(run.keys.snapshot(header.merges), snapshot))
            yield from sweep(reader, run)
            return
        own = [lane for lane in missing if lane in held]
        if own and missing == missing_before:  # No one else is at work.
            # Helpers begin at different lanes, and each stops when it sees that another has stored one.
            lane = own[(share[0] if share else 0) % len(own)]
            yield from reader.insist(SaveLane(lane))
            missing.remove(lane)
        else:
            fruitless = fruitless + 1 if missing == missing_before else 0
            yield Pause(patience * (1 + (share[0] if share else len(held)) / len(header.lanes)))
        missing_before = missing
