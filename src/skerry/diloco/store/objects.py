"""What a run's store holds, and under which keys. Records stay for good, so these types are a stored format."""

import re
from dataclasses import dataclass, field
from typing import Annotated, Literal, NamedTuple

from pydantic import Field, JsonValue

from skerry.diloco.plan.messages import Header, Plan, Status
from skerry.diloco.plan.settings import Settings
from skerry.hashing import digest
from skerry.ranges import Ranges

FORMAT = 1
RUN = "run"
SNAPSHOTS = "snapshots"
HEARTBEATS = "islands"
BY_TURN = (SNAPSHOTS, "updates", "offers", "due")
"""The prefixes whose keys go on with a turn, and which are deleted in time."""
OBJECT_BYTES = 1 << 23
"""An update is cut into objects of about this size: few requests, yet little to send again after a failure."""
_MANIFEST = "manifest"

News = list[dict[str, JsonValue]]
"""An island's latest metrics event of each kind, for those who watch from elsewhere."""
State = Literal["joining", "training", "merging", "left", "finished", "failed"]
ENDED: tuple[State, ...] = ("left", "finished", "failed")
_Id = Annotated[str, Field(pattern="^[0-9a-f]{1,32}$")]


@dataclass(frozen=True)
class Invitation:
    """What `skerry join` and `skerry export` need to know of a run. To them it is someone else's input."""

    config: dict[str, dict[str, JsonValue]]
    """The founder's, by section."""
    data: str
    """The fingerprint of the founder's data."""
    tokenizer: str | None
    """Likewise."""
    model: dict[str, JsonValue]
    """What `ModelSpec.describe` gave."""
    is_whole: bool
    """Whether the lanes hold all of the model's tensors."""
    files: dict[str, str]
    """The text of the tokenizer's files, and of the config of a model that came from a folder."""
    provenance: dict[str, JsonValue] = field(default_factory=dict)
    """As a checkpoint has it."""


@dataclass(frozen=True)
class Run:
    id: _Id
    """Every other object names it, so that none can pass for another run's."""
    origin: Header
    """The shared state before the first record. Its lanes are stored before this is."""
    settings: Settings
    recipe: Settings
    """The founder's two."""
    origin_bytes: int
    snapshot_bytes: int
    """Before compression."""


class Piece(NamedTuple):
    lane: int
    bytes: int


@dataclass(frozen=True)
class StoredUpdate:
    offer: _Id
    codec: str
    objects: list[list[Piece]]
    """The lanes that each holds, end to end. Each lane is sealed by itself, so a rank can read only its own."""

    @property
    def bytes(self) -> int:
        return sum(piece.bytes for pieces in self.objects for piece in pieces)


@dataclass(frozen=True)
class Posting:
    """An offer, once its update is stored."""

    run: str
    status: Status
    update: StoredUpdate
    news: News
    rows: Ranges = field(default_factory=list)
    """Those that it was trained on."""


@dataclass(frozen=True)
class Record:
    """One entry of the log: a turn, or a deal, which only lets an island in."""

    run: str
    before: str
    """The digest of the state that it was planned from."""
    plan: Plan
    members: list[Status]
    """Those who are expected at the next turn."""
    uploaded: int
    """The bytes of all updates that have been merged, with this record's."""
    updates: dict[str, StoredUpdate] = field(default_factory=dict)
    """Of the islands that have a weight."""
    snapshot: bool = False
    """Whether the state that it leads to is to be stored."""
    news: dict[str, News] = field(default_factory=dict)

    @property
    def number(self) -> int:
        return self.plan.after.commits - 1

    @property
    def turn(self) -> int:
        """That of its updates."""
        return self.plan.after.turn - 1


@dataclass(frozen=True)
class Manifest:
    """Of a snapshot whose lanes are all stored."""

    run: str
    header: Header
    uploaded: int


@dataclass(frozen=True)
class Due:
    """Some island has come to the end of a turn's steps."""

    run: str


@dataclass(frozen=True)
class Heartbeat:
    run: str
    name: str
    id: str
    number: int
    state: State
    timeout: float
    """Its island's `stall_timeout`, which sets how often it beats."""
    time: float
    """In Unix seconds. It is only ever shown."""
    problem: str | None
    news: News


@dataclass(frozen=True)
class Start:
    """An island's `start` event, with its config and environment."""

    run: str
    event: dict[str, JsonValue]


def _slug(island: str) -> str:
    """A name may be any text, and a folder may not tell letter cases apart."""
    return island if re.fullmatch(r"[a-z0-9][a-z0-9_-]*", island) else f"_{digest(island)[:16]}"


def invitation_key(run: str) -> str:
    return f"invitations/{run}"


def record_key(number: int) -> str:
    return f"log/{number}"


def offer_key(turn: int, island: str) -> str:
    return f"offers/{turn}/{_slug(island)}"


def due_key(turn: int) -> str:
    return f"due/{turn}"


def update_key(turn: int, offer: str, pieces: list[Piece]) -> str:
    return f"updates/{turn}/{offer}-{pieces[0].lane}"


def heartbeat_key(island: str) -> str:
    return f"{HEARTBEATS}/{_slug(island)}"


def start_key(island: str) -> str:
    return f"starts/{_slug(island)}"


def snapshot_prefix(turn: int) -> str:
    return f"{SNAPSHOTS}/{turn}"


def lane_key(header: Header, lane: int) -> str:
    """It names the content, so two founders with different weights cannot mix theirs."""
    return f"{snapshot_prefix(header.turn)}/{lane}-{re.sub(r'[^0-9a-f]', '-', header.lanes[lane])}"


def manifest_key(turn: int) -> str:
    return f"{snapshot_prefix(turn)}/{_MANIFEST}"


def turn_of(key: str) -> int | None:
    """None for a key that is not Skerry's."""
    match = re.fullmatch(rf"(?:{'|'.join(BY_TURN)})/(\d+)(/[\w-]+)?", key)
    return int(match[1]) if match else None


def whole_snapshots(keys: list[str]) -> list[int]:
    """Their turns, oldest first."""
    return sorted(turn for key in keys if (turn := turn_of(key)) is not None and key == manifest_key(turn))
