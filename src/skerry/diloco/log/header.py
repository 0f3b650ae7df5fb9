"""The shared state but for its tensors. Every record of the log holds one, and so does every island's checkpoint."""

import functools
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from pydantic import ConfigDict, with_config

from skerry import ranges
from skerry.arithmetic import ceil_div
from skerry.config.diloco import DilocoConfig
from skerry.data.sampling.mix import DataMix
from skerry.diloco.log.leases import Leases
from skerry.diloco.log.settings import Settings, merging_of
from skerry.hashing import digest
from skerry.ranges import Ranges

finite = with_config(ConfigDict(allow_inf_nan=False))


@finite
@dataclass(frozen=True)
class Chosen:
    """The settings in force, whether given or chosen, and the measurements that the choice rests on."""

    inner_steps: int
    codec: str
    fragments: int
    delay: int
    outer_lr: float
    outer_momentum: float
    outer_embedding_scale: float
    islands: int
    exchange_s: float
    """What a merge is expected to take."""
    step_s: float | None
    """Of the island that sets the pace, as a running mean."""
    mean_codec: str | None = None
    """Set if the islands share out the averaging. With None, each fetches every update whole."""


@finite
@dataclass(frozen=True)
class Participant:
    """What a `round` event says of an island."""

    ranks: int
    batch: int
    seq_len: int
    data: str
    step_s: float | None


@finite
@dataclass(frozen=True)
class Contribution:
    """One island's part in a merge, or in all of a round's merges."""

    offer: str
    tokens: int
    rows: Ranges
    norm: float
    clip: float
    weight: float
    """Its part of the mean, before clipping."""


class LedgerLine(NamedTuple):
    island: Participant
    contributed: Contribution | None
    left_out: str | None = None
    """Why an update of its was not merged, if one was not."""


Ledger = dict[str, LedgerLine]
"""Who did what in a round, by island."""


@dataclass(frozen=True)
class Pool:
    """One order of data that the run trains on. Islands with the same data share its rows."""

    rows_per_epoch: int | None = None
    mix: DataMix | None = None
    islands: list[str] = field(default_factory=list)
    """The last few that joined with it."""


@finite
@dataclass(frozen=True)
class Header:
    lanes: list[str]
    """Each lane's version and digest."""
    run: str | None = None
    """It stays the same when the run moves to another log."""
    tokens: int = 0
    leases: Leases = field(default_factory=Leases)
    pools: dict[str, Pool] = field(default_factory=dict)
    """By the data's fingerprint."""
    first_step: int = 0
    first_round: int = 0
    """Where the merges are counted from. A short merge or a changed round moves the first, and a rollback both."""
    merges: int = 0
    """How many there have been, and so the number of the next."""
    merged_at: list[int] = field(default_factory=list)
    """The step at which each fragment was last merged. Empty until the first island has joined."""
    spans: dict[int, int] = field(default_factory=dict)
    """By fragment, the steps that its last merge covered."""
    steps: int = 0
    records: int = 0
    """How many the log has up to here, and so the number of the next."""
    record_id: str = ""
    """Of the last of those."""
    settings: Settings = field(default_factory=dict)
    chosen: Chosen | None = None
    """None until the first island has joined."""
    strides: dict[str, float] = field(default_factory=dict)
    """By island, how many of the run's steps one of its own stands for."""
    ledger: Ledger = field(default_factory=dict)
    """Of the round that is under way. It is here so that whoever ends the round can log all of it."""
    usual_norms: dict[int, float] = field(default_factory=dict)
    """By fragment, the largest update that its last merge took as beyond doubt."""
    is_encrypted: bool = False
    has_real_data: bool = False
    """Whether an island has joined whose data is clearly no noise."""
    merged_time: float = 0.0
    """When the last merge was offered, in Unix seconds."""
    rolled_back_at: float = 0.0
    """When this history last gave up steps on purpose, likewise."""
    abandoned: Ranges = field(default_factory=list)
    """The numbers of the records that rollbacks have left out of this history."""
    sound: int = 0
    """The latest state that an island has found sound. Here and below, a state goes by its count of `records`."""
    given_up: int | None = None
    """The state from which the owner last turned the run back."""
    expelled: list[str] = field(default_factory=list)
    stops: int = 0
    """How often the owner has told the islands to stop."""

    @functools.cached_property
    def digest(self) -> str:
        """Leaves out what depends on timing, so that equal runs have equal digests."""
        leases = self.leases
        rows = [leases.cursors, leases.returned, leases.by_island]
        return digest(self.lanes, self.merges, self.tokens, rows, self.settings)

    @property
    def lanes_digest(self) -> str:
        return digest(self.lanes)[:16]

    @property
    def founded(self) -> bool:
        """Whether an island has joined, which fixes the settings and deals the first rows."""
        return bool(self.merged_at)

    @property
    def in_force(self) -> Chosen:
        assert self.chosen, "the run is not founded"
        return self.chosen

    @functools.cached_property
    def merging(self) -> DilocoConfig:
        return merging_of(self.settings)

    @property
    def members(self) -> set[str]:
        return set(self.leases.by_island)

    @property
    def wanted_pools(self) -> dict[str, Pool]:
        """Without the islands that are expelled, and the data that only they have."""
        names = {
            data: [name for name in pool.islands if name not in self.expelled] for data, pool in self.pools.items()
        }
        return {data: replace(self.pools[data], islands=own) for data, own in names.items() if own}

    @property
    def fragments(self) -> int:
        return len(self.merged_at)

    @property
    def step(self) -> int:
        return max(self.merged_at, default=self.first_step)

    @property
    def done(self) -> bool:
        return self.founded and min(self.merged_at) >= self.steps

    @property
    def history(self) -> Ranges:
        """The numbers of the records that lead to this state."""
        return ranges.without([(0, self.records)], self.abandoned)

    def descends_from(self, records: int) -> bool:
        """Whether the log's state after so many records is this one, or an ancestor of it."""
        return not records or ranges.overlap([(records - 1, records)], self.history)

    def outside_its_log(self) -> "Header":
        """With nothing that counts records, to begin another log with."""
        return replace(self, records=0, abandoned=[], sound=0, given_up=None, stops=0)

    def scheduled(self, merge: int) -> int:
        """The step after which a merge's fragment is sent, unless the run ends sooner."""
        inner_steps = self.in_force.inner_steps
        rounds, fragment = divmod(merge, self.fragments)
        within_round = ceil_div((fragment + 1) * inner_steps, self.fragments)
        return self.first_step + rounds * inner_steps + within_round

    def due(self, merge: int) -> int:
        """At the end, every fragment is sent once more."""
        return min(self.scheduled(merge), self.steps)

    def round_at(self, step: int) -> int:
        """The round that a step belongs to, counting from 1."""
        return self.first_round + ceil_div(step - self.first_step, self.in_force.inner_steps)

    def round_of(self, merge: int) -> int:
        return self.round_at(self.due(merge))
