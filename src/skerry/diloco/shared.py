"""The plain data that islands exchange: the shared state's header, a member's card, and a turn's plan.

A turn is the merge of one fragment. A round is one turn for each fragment.
"""

import functools
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pydantic import ConfigDict, TypeAdapter, with_config

from skerry.diloco.book import Book, Ranges
from skerry.hashing import digest

PROTOCOL = 1
T = TypeVar("T")
Terms = dict[str, Any]
"""Settings that islands must agree on, by their config keys. A key left unset is absent."""
_finite = with_config(ConfigDict(allow_inf_nan=False))


@_finite
@dataclass(frozen=True)
class Shared:
    """All of the shared state but its tensors, which `lanes` stands for."""

    lanes: list[str]
    """Each lane's version and digest."""
    run: str | None = None
    tokens: int = 0
    book: Book = field(default_factory=Book)
    first_step: int = 0
    first_round: int = 0
    """Where the turns are counted from."""
    turn: int = 0
    merged_at: list[int] = field(default_factory=list)
    """The step at which each fragment was last merged. Empty until the run is founded."""
    steps: int = 0
    commits: int = 0
    via: str = ""
    """The plan that led here."""
    terms: Terms = field(default_factory=dict)
    chosen: dict[str, Any] = field(default_factory=dict)
    """The settings in force, whether given or chosen, and the measurements that the choice rests on."""
    lost: dict[str, int] = field(default_factory=dict)
    """Islands that dropped out lately, and the step at which they did."""

    @functools.cached_property
    def digest(self) -> str:
        """Leaves out what depends on timing, so that equal runs have equal digests."""
        book = self.book
        return digest(self.lanes, self.turn, self.tokens, book.cursors, book.returned, book.leases)

    @property
    def founded(self) -> bool:
        return bool(self.merged_at)

    @property
    def step(self) -> int:
        return max(self.merged_at, default=self.first_step)

    @property
    def done(self) -> bool:
        return self.founded and min(self.merged_at) >= self.steps

    @property
    def inner_steps(self) -> int:
        return self.terms["diloco.inner_steps"]

    def due(self, turn: int) -> int:
        """The step after which a turn's fragment is sent. At the end, every fragment is sent once more."""
        rounds, fragment = divmod(turn, len(self.merged_at))
        within = -(-(fragment + 1) * self.inner_steps // len(self.merged_at))
        return min(self.first_step + rounds * self.inner_steps + within, self.steps)

    def round_of(self, turn: int) -> int:
        return self.first_round - (self.first_step - self.due(turn)) // self.inner_steps


@_finite
@dataclass(frozen=True)
class Offer:
    """An island's update for the next turn."""

    id: str
    step: int
    rows: int
    """Since the island's last turn."""
    targets: int
    steps: int
    """Both since this fragment's last turn."""
    norm: float | None
    """None if the update is not finite."""


@_finite
@dataclass(frozen=True)
class Card:
    """What a member tells a quorum."""

    id: str
    """Differs each time the island starts."""
    name: str
    started: float
    terms: Terms
    addresses: list[str]
    data: str
    batch: int
    seq_len: int
    token_limit: int | None
    min_islands: int
    carry_on: bool

    links: dict[str, tuple[float, float]] = field(default_factory=dict)
    """Bytes a second from each other island, and seconds there and back."""
    step_seconds: float | None = None

    # Its shared state, in brief.
    run: str | None = None
    digest: str = ""
    tokens: int = 0
    commits: int = 0
    via: str = ""
    founded: bool = False
    done: bool = False
    chosen: Terms = field(default_factory=dict)

    number: int = 0
    """Counts this member's cards."""
    live: bool = False
    """It has been part of the run since it started."""
    ready: bool = False
    """It has the rows to go on with, and the shared state has its settings."""
    awaits: list[str] | None = None
    """Set while it may have missed something: the islands that it would rather not go on without."""
    resting: bool = False
    offer: Offer | None = None
    result: str | None = None
    """The plan whose result it holds."""
    missed: list[str] = field(default_factory=list)
    """Ids of the members that it could not fetch from."""

    @property
    def state(self) -> tuple[str | None, str]:
        return self.run, self.digest


@_finite
@dataclass(frozen=True)
class Entry:
    """One island's line in the ledger."""

    offer: str
    tokens: int
    rows: Ranges
    norm: float
    clip: float
    weight: float
    """Its part of the mean, before clipping."""


@_finite
@dataclass(frozen=True)
class Plan:
    """One attempt at a turn. With no `fragment`, it only deals rows and settles settings."""

    id: str
    fragment: int | None
    entries: dict[str, Entry]
    left_out: list[str]
    shares: dict[str, tuple[int, int]]
    """Who sums which part of each lane, in 4096ths. Empty when everyone fetches every update."""
    relays: dict[str, dict[str, str]]
    """For a receiver and a summer, the island to fetch through."""
    recipe: dict[str, Any]
    """The outer step."""
    members: dict[str, dict[str, Any]]
    after: Shared
    """The next header, but for its lanes."""


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def to_json(value: Any) -> str:
    kind: Any = type(value)
    return _adapter(kind).dump_json(value).decode()


def from_json(kind: type[T], text: str | bytes) -> T:
    """Raises ValueError for anything that is not a `kind`."""
    return _adapter(kind).validate_json(text)  # type: ignore[arg-type]
