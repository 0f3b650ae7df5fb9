"""What the protocol asks to have done, and the answers that it gets.

Any effect that reaches the store may be answered with an `Unavailable`.
"""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from skerry.diloco.log.header import Header
from skerry.diloco.log.keys import RunKeys
from skerry.diloco.log.records import Member, Record, Run, Snapshot, StoredUpdate
from skerry.diloco.log.settings import Settings


@dataclass(frozen=True)
class Refused:
    """An object is there, but is altered, swapped, oversized or another run's."""

    reason: str


# ---- Requests for small objects


class Read(NamedTuple):
    """The answer has, for each key, a `kind`, None or Refused."""

    keys: list[str]
    kind: type


class Write(NamedTuple):
    key: str
    value: object


class Create(NamedTuple):
    """The answer is True if this request made the object. After any other, only reading tells what is there."""

    key: str
    value: object


class List(NamedTuple):
    """The answer is the keys."""

    prefix: str


class Delete(NamedTuple):
    keys: list[str]


class Look(NamedTuple):
    """Read these members' heartbeats. The answer is a `liveness.Sighting` for each."""

    run: Run
    members: list[Member]


class Probe(NamedTuple):
    """Try the store out. The answer is the `Link` to it, and the timeout of its run's heartbeats."""


# ---- Work on tensors


class SaveOrigin(NamedTuple):
    """Store the island's lanes, and the invitation. The answer is the lanes' bytes."""

    keys: RunKeys
    header: Header


class ShareData(NamedTuple):
    """Store the island's data, or what of it is not there yet."""

    run: Run


class SaveLane(NamedTuple):
    """Store one lane of the snapshot that is being kept."""

    lane: int


class LoadSnapshot(NamedTuple):
    """Make the state this one, fetching only the lanes that differ. The answer is None, or Refused with no change."""

    run: Run
    header: Header


class Upload(NamedTuple):
    """Store the update that is on offer. The answer is a StoredUpdate, and the island's News."""

    run: Run
    merge: int


class FetchUpdates(NamedTuple):
    """Fetch these islands' updates, and hold them. The answer is why not, by island, for any that cannot be used."""

    run: Run
    merge: int
    updates: dict[str, StoredUpdate]
    norms: dict[str, float] | None = None
    """If given, each update is measured, and one that is far larger than this cannot be used."""


class StoreMeans(NamedTuple):
    """Average some lanes of a record's updates, and create those means.

    The answer is why not, by island, for any further update that cannot be used. Then nothing is created.
    """

    run: Run
    record: Record
    lanes: list[int]
    left_out: set[str]


class FetchMeans(NamedTuple):
    """Get these means, and hold them. The answer is None, or why one cannot be had."""

    run: Run
    record: Record
    lanes: list[int]


class Apply(NamedTuple):
    """Carry out a merge, whose updates or means are held. The answer is the new Header."""

    record: Record


class KeepSnapshot(NamedTuple):
    """Copy the state, and run `snapshots.keep` on that copy in the background."""

    run: Run
    snapshot: Snapshot
    sharers: list[str]


# ---- The rest


class Appear(NamedTuple):
    """Send heartbeats to this run from now on."""

    run: Run
    has_founded: bool
    founders: Settings
    """The founder's recipe."""
    latest: Header


class Pause(NamedTuple):
    """It ends sooner where requests cost nothing. The answer is the time after it, on this island's own clock."""

    seconds: float
    waiting_for: str = ""


class Warn(NamedTuple):
    message: str


Request = Read | Write | Create | List | Delete
Moving = SaveOrigin | ShareData | SaveLane | LoadSnapshot | Upload | FetchUpdates | StoreMeans | FetchMeans
Effect = Request | Moving | Look | Probe | Apply | KeepSnapshot | Appear | Pause | Warn
T = TypeVar("T")
Steps = Generator[Effect, Any, T]
