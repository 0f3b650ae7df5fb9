"""The interface between an island and the way that islands meet: `store/` or `direct/`."""

import secrets
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from skerry.checkpoint.format.manifest import Provenance
from skerry.config import Config
from skerry.config.diloco import DilocoConfig
from skerry.data.tokens.tokenizer import Tokenizer
from skerry.diloco.merge.state import GlobalState
from skerry.diloco.merge.updates import Update
from skerry.diloco.plan.messages import Header, Offer, Status
from skerry.diloco.plan.planner import ModelSize
from skerry.diloco.plan.settings import Settings
from skerry.diloco.round_log import RoundEvent
from skerry.metrics.observer import Observer
from skerry.models.spec import ModelSpec
from skerry.parallel.world import Channel


class Cancelled(Exception):
    """The island was told to stop while an exchange was waiting."""


class Origin(NamedTuple):
    """What the island was built from, which a founder tells later sites."""

    config: Config
    spec: ModelSpec
    tokenizer: Tokenizer | None
    is_whole: bool
    """Whether the lanes hold all of the model's tensors."""
    provenance: Provenance


@dataclass(frozen=True)
class Island:
    """All that an exchange is given to work with, on one rank."""

    name: str
    config: DilocoConfig
    origin: Origin
    settings: Settings
    recipe: Settings
    size: ModelSize
    data: str
    """The fingerprint of its data order."""
    batch: int
    seq_len: int
    token_limit: int | None
    rolled_back_at: float
    """When it last went back to an earlier checkpoint on purpose, or 0."""
    rank: int
    ranks: int
    channel: Channel
    """To the island's other ranks, for the exchange thread alone."""
    state: GlobalState
    scratch: str | None
    """A folder for files that are as large as the state, and do not last."""
    observer: Observer
    cancelled: threading.Event
    """Set by the training thread when waiting should end."""
    healthy: Callable[[], bool]
    """False once the training thread has hung, when the others should go on without this island."""

    def merge_seconds(self) -> float:
        """What encoding and stepping the model takes the slowest rank. Collective."""
        return round(max(self.channel.gather(self.state.round_seconds)), 3)

    def status(self, addresses: list[str]) -> Status:
        """Of a new start of this island. Collective."""
        id, started = self.channel.broadcast([secrets.token_hex(6), time.time()])
        return Status(
            id=id,
            name=self.name,
            started=started,
            settings=self.settings,
            recipe=self.recipe,
            addresses=addresses,
            data=self.data,
            batch=self.batch,
            seq_len=self.seq_len,
            token_limit=self.token_limit,
            min_islands=self.config.min_islands,
            carry_on=self.config.carry_on,
            rolls_back_at=self.rolled_back_at,
            merge_seconds=self.merge_seconds(),
        )


class Exchange(Protocol):
    """Moves `Island.state` on. Its methods are collective, and block. They are for the exchange thread, but for
    `bytes_sent`, `due_turn` and `close`.

    They raise Cancelled, InputError if the run turns this island away, and RunError if it cannot be reached.
    """

    @property
    def header(self) -> Header:
        """Of the state that `Island.state` holds."""

    @property
    def done(self) -> bool:
        """Whether the run has ended, at the length that this island asks for."""

    @property
    def outdated(self) -> bool:
        """Whether the last call left the island's own weights no longer following from the shared state."""

    @property
    def bytes_sent(self) -> int:
        """By this rank, so far."""

    @property
    def due_turn(self) -> int:
        """The latest turn for which this rank has heard that others are waiting, or -1."""

    def catch_up(self) -> RoundEvent | None:
        """Returns once the island has the run's latest state, and rows to train on. See `settle`."""

    def settle(self, offer: Offer, updates: Mapping[int, Update], step_seconds: float | None) -> RoundEvent | None:
        """Returns once the offer is merged, or the island is outdated. If that ended a round, returns its event."""

    def part(self, offer: Offer, updates: Mapping[int, Update]) -> None:
        """Leaves a last offer behind, to be merged without this island. Only a store can keep one."""

    def leave(self) -> None:
        """Call once the run is done, even if it was at the start. Returns when no other island needs this one."""

    def close(self) -> None: ...
