"""What a run's store holds. Records stay for good, so these types are a stored format."""

from dataclasses import dataclass, field, replace
from typing import Annotated, Literal, NamedTuple

from pydantic import Field, JsonValue

from skerry.diloco.log.header import Contribution, Header, Ledger, finite
from skerry.diloco.log.keys import RunKeys
from skerry.diloco.log.settings import Settings
from skerry.ranges import Ranges

FORMAT = 2

News = list[dict[str, JsonValue]]
"""An island's latest metrics event of each kind, for those who watch from elsewhere."""
IslandState = Literal["joining", "training", "merging", "left", "finished", "failed"]
ENDED: tuple[IslandState, ...] = ("left", "finished", "failed")
NOT_FINITE = "it is not finite"
_Id = Annotated[str, Field(pattern="^[0-9a-f]{1,32}$")]


# ---- The run


@dataclass(frozen=True)
class Run:
    id: _Id
    number: int
    """Of the runs that its store has had."""
    origin: Header
    """The shared state before the first record. Its lanes are stored before this is."""
    settings: Settings
    recipe: Settings
    """The founder's two."""
    origin_bytes: int
    snapshot_bytes: int
    """Before compression."""
    has_prefix: bool = True
    founder: str = ""
    """The island that keeps the invitation up to date."""

    @property
    def keys(self) -> RunKeys:
        return RunKeys(self.id, f"{self.id}/" if self.has_prefix else "")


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
    recipe: Settings = field(default_factory=dict)
    """The founder's, as of its latest start."""
    earlier_data: list[str] = field(default_factory=list)
    """The fingerprints of data that the founder has changed since."""


@dataclass(frozen=True)
class SharedShard:
    id: _Id
    counts: dict[str, JsonValue]
    """As prepared data has them."""
    files: dict[Literal["bin", "idx"], int]
    """The bytes of each."""


@dataclass(frozen=True)
class SharedData:
    """What `data.share` has stored. It is written once all its shards are."""

    sources: dict[Literal["train", "val"], list[list[SharedShard] | None]]
    """None for a source that each site reads for itself."""


@dataclass(frozen=True)
class Snapshot:
    """It is written once all its lanes are stored."""

    header: Header
    uploaded: int


@dataclass(frozen=True)
class BestState:
    """The one with the lowest validation loss so far."""

    records: int
    step: int
    loss: float
    targets: int
    """Only losses over as many are compared with it."""
    rewards: str | None = None
    """Their fingerprint, if the run goes by them."""
    earlier: dict[str, int] = field(default_factory=dict)
    """The `records` of the best by each set of rewards that the run had before."""


# ---- Its islands


class Link(NamedTuple):
    up: float
    down: float
    """Both in bytes a second."""
    round_trip: float
    """In seconds."""


@dataclass(frozen=True)
class Workload:
    data: str
    """The fingerprint of its data order."""
    batch: int
    seq_len: int
    is_noise: bool | None = None
    """Whether its tokens are in no order that a model could learn. None if that is unclear, or was not looked at."""


@finite
@dataclass(frozen=True)
class Speed:
    ranks: int
    link: Link = Link(1.0, 1.0, 0.0)  # noqa: RUF009
    """To the store."""
    step_seconds: float | None = None
    merge_seconds: float = 0.0
    """What its hosts take to encode and step the whole model."""


@finite
@dataclass(frozen=True)
class Member:
    """One start of an island."""

    id: str
    name: str
    started: float
    place: str
    """A digest of its host, that host's boot, and its run folder."""
    addresses: list[str]
    """Where each of its ranks serves its objects. Empty if they do not."""
    workload: Workload
    speed: Speed
    min_islands: int
    carry_on: bool
    paces: bool
    """It offers what it has when a merge falls due. One that does not is waited for as long as it lives."""
    checks: bool = False
    """It tries the model after each merge, and gives its verdict."""
    has_own_optimizer: bool = False
    """Its `optim` settings are not the founder's."""
    uses_muon: bool = True


@dataclass(frozen=True)
class Heartbeat:
    name: str
    id: str
    number: int
    state: IslandState
    timeout: float
    """After this many seconds without another, its island counts as gone."""
    time: float
    """In Unix seconds. It is only ever shown."""
    problem: str | None
    news: News


@dataclass(frozen=True)
class StartEvent:
    """An island's `start` event, with its config and environment."""

    event: dict[str, JsonValue]


# ---- Their updates


@dataclass(frozen=True)
class Due:
    """Some island has come to the step of a merge."""


class Verdict(NamedTuple):
    """What an island makes of the merges that it has landed. States go by their count of records."""

    sound: int
    """The latest that it found sound."""
    harmed: int | None = None
    """A later one, in which the model had got much worse on its data."""


@finite
@dataclass(frozen=True)
class Offer:
    """What an island says of its update."""

    id: str
    step: int
    rows: int
    """Since the island's last merge."""
    targets: int
    steps: int
    """Both since this fragment's last merge."""
    norm: float | None
    """None if the update is not to be merged."""
    time: float = 0.0
    """In Unix seconds."""
    lr_ratio: float | None = None
    """The mean inner learning rate of those steps, over that of the fragment's steps before."""
    lands_at: int = 0
    """The step up to which its island trains on, before it learns of this merge."""
    is_early: bool = False
    """Its island has run out of rows, and has not taken all its steps. So the others are not late."""
    is_paced: bool = False
    """Its island has stopped where it reckoned that the fastest would be done. That one may have steps left."""
    fault: str | None = None
    """Why the update is not to be merged."""
    verdict: Verdict | None = None
    gain: float = 0.0
    """How much a round of its training has lowered its own loss, when that was last measured."""
    lr_part: float = 1.0
    """Its steps' mean learning rate, as a part of its schedule's peak."""

    @property
    def effort(self) -> float:
        return self.steps * self.lr_part


class StoredLane(NamedTuple):
    lane: int
    bytes: int


@dataclass(frozen=True)
class StoredUpdate:
    offer: _Id
    codec: str
    objects: list[list[StoredLane]]
    """The lanes that each holds, end to end. Each lane is sealed by itself, so it can be read alone."""

    @property
    def bytes(self) -> int:
        return sum(lane.bytes for lanes in self.objects for lane in lanes)


@dataclass(frozen=True)
class StoredOffer:
    """It is written once its update is stored."""

    member: Member
    offer: Offer
    update: StoredUpdate
    rows: Ranges
    """Those that it was trained on."""
    news: News
    is_last: bool = False
    """Its island has left."""
    base: str = ""
    """The digest of the lanes that the update was measured from."""


# ---- The log


@finite
@dataclass(frozen=True, kw_only=True)
class OuterStep:
    kind: str
    lr: float
    embedding_scale: float = 1.0
    vector_scale: float = 1.0
    """Of the step's move, for the norms' gains and the biases."""
    momentum: float
    beta2: float
    weight_decay: float
    rescale: float = 1.0
    """Multiplies the momentum that is carried over from earlier merges."""

    def for_lane(self, embedding: bool) -> "OuterStep":
        return replace(self, lr=self.lr * self.embedding_scale) if embedding else self


@dataclass(frozen=True)
class Shares:
    """Each lane's updates are averaged by one island, and all the others fetch only that mean."""

    codec: str
    """Of the means."""
    summers: dict[int, str]
    """By lane."""


@dataclass(frozen=True)
class Join:
    """Lets an island in, in the middle of a round. The others keep their rows."""

    island: str
    kind: Literal["join"] = "join"


@dataclass(frozen=True)
class Merge:
    """Takes the outer step on one fragment."""

    fragment: int
    outer_step: OuterStep
    contributions: dict[str, Contribution]
    updates: dict[str, StoredUpdate]
    """Of the islands that have a weight."""
    shares: Shares | None
    ended_round: Ledger | None
    """Set if this is a round's last merge."""
    snapshot: bool
    """Whether the state that it leads to is to be stored."""
    news: dict[str, News]
    refused: dict[str, str] = field(default_factory=dict)
    """Why each island's update is left out, if it is."""
    bases: list[str] = field(default_factory=list)
    """Those of its offers. They differ only if some island's state is damaged."""
    kind: Literal["merge"] = "merge"

    @property
    def norms(self) -> dict[str, float]:
        return {name: own.norm for name, own in self.contributions.items()}

    @property
    def weights(self) -> dict[str, float]:
        """What each update is multiplied by, in the order in which every island adds them."""
        return {name: self.contributions[name].weight * self.contributions[name].clip for name in sorted(self.updates)}


@dataclass(frozen=True)
class Rollback:
    """Goes back to the tensors and the rows of an earlier state. Every island then joins again."""

    to: int
    """That state's count of records."""
    step: int
    """And its step."""
    by_owner: bool
    """Otherwise the islands undo a merge that harmed the model."""
    suspect: str | None = None
    """The island whose update stood out in that merge."""
    kind: Literal["rollback"] = "rollback"


@dataclass(frozen=True)
class Order:
    """The owner's word on who trains. The header that follows says all of it."""

    kind: Literal["expel", "admit", "stop"]
    island: str | None = None


@dataclass(frozen=True)
class Record:
    before: str
    """The digest of the state that it was planned from. Empty if its writer went by the log alone, as an owner does."""
    change: Annotated[Join | Merge | Rollback | Order, Field(discriminator="kind")]
    after: Header
    """The next header. Its lanes are still those of before."""
    members: list[Member]
    """Those who are expected at the next merge."""
    uploaded: int
    """The bytes of all updates that have been merged, with this record's."""

    @property
    def number(self) -> int:
        return self.after.records - 1

    @property
    def merge(self) -> Merge | None:
        return self.change if isinstance(self.change, Merge) else None

    @property
    def merge_number(self) -> int:
        return self.after.merges - 1

    def expects(self, header: Header) -> bool:
        return self.before in ("", header.digest)

    def suits(self, header: Header) -> bool:
        """For a state that it does not expect: whether that only shows its writer's to have been damaged."""
        return self.merge is None or header.lanes_digest in self.merge.bases
