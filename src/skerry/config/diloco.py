"""The `diloco` section."""

import re
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from skerry.config.optim import Decay, Fraction
from skerry.config.section import Section
from skerry.storage.bucket import check_url

Codec = Literal["none", "bf16", "int8", "int4", "entropy", "topk"]
_BYTES_A_MEGABIT = 125_000
COORDINATOR_SCHEME = "skerry://"
"""Before HOST:PORT, it names a coordinator as a store like any other, whose run an island joins and never replaces."""
LOCAL_STORE = ".store"
"""In the folder of `skerry local`, for as long as that runs."""


def split_address(address: str) -> tuple[str, int]:
    """The host and port of `HOST:PORT` or `[IPV6]:PORT`."""
    match = re.fullmatch(r"(?:\[(?P<ipv6>[0-9a-fA-F:.]+)\]|(?P<host>[\w.-]+)):(?P<port>\d{1,5})", address)
    if not match or int(match["port"]) > 65535:
        raise ValueError("write it as HOST:PORT, as in 127.0.0.1:29510")
    return match["ipv6"] or match["host"], int(match["port"])


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class DilocoConfig(Section):
    """How islands merge. Keys left unset are chosen while the run goes, logged, and agreed on."""

    store: str | None = Field(None, min_length=1)
    """A folder, or an `s3://`, `gs://` or `az://` URL, in which the islands meet and the run lives."""
    coordinator: str | None = None
    """`HOST:PORT` of `skerry coordinator`, which serves as the store. With neither key, the run is one plain island."""
    island: str | None = Field(None, min_length=1, max_length=64)
    """This island's name. Unset, its first host's name and a hash of `run.dir`."""
    min_islands: PositiveInt = 2
    """Islands that must be present to start. With a store the default is 1."""
    carry_on: bool = True
    """Go on when fewer than `min_islands` are left. With false, wait for others."""
    pacing: bool = False
    """Let this island take fewer steps in a round when it is slower than the fastest. Without, the others wait for
    it. With a store the default is true."""
    grace: PositiveFloat | None = None
    """Seconds to wait for a late island's update. Unset, it is 3 s, plus twice the time of a merge and a step."""
    inner_steps: PositiveInt = 50
    """Steps in a round."""
    outer: Literal["nesterov", "sgd", "adam", "adamw"] = "nesterov"
    """The outer optimizer."""
    outer_lr: PositiveFloat | None = None
    """Peak outer learning rate."""
    outer_momentum: Fraction | None = None
    """Outer momentum, or Adam's first beta."""
    outer_embedding_scale: PositiveFloat | None = None
    """Multiplies the outer rate of an untied input embedding. Unset, it is 1 if `outer_lr` is set."""
    outer_beta2: Fraction = 0.95
    """Outer Adam's second beta."""
    outer_weight_decay: NonNegativeFloat = 0.0
    """Outer weight decay; decoupled for `adamw`."""
    outer_end_lr: NonNegativeFloat = 0.0
    """Where the outer decay ends."""
    outer_warmup_rounds: NonNegativeInt = 0
    """Rounds of outer warm-up."""
    outer_decay_rounds: NonNegativeInt = 0
    """Rounds of outer decay at the end."""
    outer_decay: Decay = "linear"
    """Shape of the outer decay."""
    codec: Codec | None = None
    """How updates are compressed. Unset, it is `entropy`, or `int4` with zeroband's rule. `uint8` means `int8`."""
    coarseness: float | None = Field(None, ge=0.5, le=4)
    """The step of `entropy`, as a multiple of a block's RMS. Unset, 2. Setting it chooses that codec."""
    topk: int = Field(224, ge=1, le=2048)
    """Values that `topk` keeps of every 4,096."""
    fragments: PositiveInt | None = None
    """Parts of the model that fall due at staggered steps."""
    delay: NonNegativeInt | None = None
    """Steps between sending a fragment and landing its result, up to `inner_steps`."""
    delay_rule: Literal["carried", "zeroband"] = "carried"
    """`carried` keeps the work done while a result travels. `zeroband` applies each result a round late,
    and resets to the global weights."""
    follow_links: bool = True
    """Fetch each update from its island or from the store, whichever is quicker. With false, always try the island."""
    connections: int = Field(4, ge=1, le=64)
    """Connections for each update that is sent or fetched."""
    max_upload_mbit: PositiveFloat | None = None
    """Most that this island sends, in Mbit/s, to leave room on a shared link."""
    bind: str = Field("127.0.0.1", min_length=1)
    """The IP address or network interface on which each rank serves its updates to the other islands. Unless this,
    `advertise` or `port` is set, the island opens no port."""
    advertise: str | None = Field(None, min_length=1)
    """The host that the other islands connect to, if it is not `bind`'s address."""
    port: int = Field(0, ge=0, le=65535)
    """The first rank's port; each further rank takes the next. With 0 they take any free ones."""
    secret_file: str | None = Field(None, min_length=1)
    """A file with the run's secret. Unset, the variable `SKERRY_SECRET` is read."""
    insecure: bool = False
    """Listen beyond loopback without a secret."""
    stall_timeout: PositiveFloat = 30.0
    """Seconds without progress before a transfer is given up, or without a heartbeat before an island is."""
    step_timeout: PositiveFloat = 900.0
    """Seconds without a step before this island counts as hung, and the others go on without it."""
    coordinator_timeout: PositiveFloat = 900.0
    """Seconds without the coordinator before this island saves and exits."""

    @property
    def has_islands(self) -> bool:
        return bool(self.store or self.coordinator)

    @property
    def store_url(self) -> str:
        return self.store or f"{COORDINATOR_SCHEME}{self.coordinator}"

    @property
    def store_is_reused(self) -> bool:
        """Whether it takes one run after another, so that the islands that start decide which is next."""
        return self.store is None or Path(self.store).name == LOCAL_STORE

    @property
    def serves(self) -> bool:
        return not {"bind", "advertise", "port"}.isdisjoint(self.changed())

    def upload_rate(self, ranks: int) -> float | None:
        """The bytes a second that each of an island's ranks may send."""
        return self.max_upload_mbit * _BYTES_A_MEGABIT / ranks if self.max_upload_mbit else None

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_a_store(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("store"):
            return {"min_islands": 1, "pacing": True} | values
        return values

    @field_validator("codec", mode="before")
    @classmethod
    def _codec_alias(cls, value: object) -> object:
        return "int8" if value == "uint8" else value

    @field_validator("store")
    @classmethod
    def _url_or_folder(cls, value: str | None) -> str | None:
        if value and value.startswith(COORDINATOR_SCHEME):
            split_address(value.removeprefix(COORDINATOR_SCHEME))
        elif value:
            check_url(value)
        return value

    @field_validator("coordinator")
    @classmethod
    def _host_and_port(cls, value: str | None) -> str | None:
        if value is not None:
            split_address(value)
        return value

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        steps = self.inner_steps
        problems = []
        for key, value in {"delay": self.delay, "fragments": self.fragments}.items():
            if value is not None and value > steps:
                problems.append(f"diloco.{key} = {value} is more than a round's {steps} steps. Use {steps} or less.")

        # The keys that nothing would read, each with the setting that it lacks.
        lacking = {}
        if self.codec != "topk":
            lacking["topk"] = "diloco.codec = 'topk'"
        if self.codec not in (None, "entropy"):
            lacking["coarseness"] = "diloco.codec = 'entropy'"
        if not self.outer.startswith("adam"):
            lacking["outer_beta2"] = "diloco.outer = 'adam' or 'adamw'"
        if not self.outer_decay_rounds:
            lacking["outer_end_lr"] = "diloco.outer_decay_rounds"
            lacking["outer_decay"] = "diloco.outer_decay_rounds"
        if self.store:
            lacking["coordinator_timeout"] = "diloco.coordinator"
            if self.coordinator:
                problems.append("diloco.coordinator does nothing with diloco.store. Remove one of them.")
        changed = self.changed()
        for key, wanted in lacking.items():
            if key in changed:
                problems.append(f"diloco.{key} does nothing without {wanted}. Set that, or remove it.")

        if self.delay_rule == "zeroband" and self.delay not in (None, steps):
            problems.append(f"diloco.delay_rule = 'zeroband' waits a round. Set diloco.delay = {steps}, or remove it.")
        if self.outer.startswith("adam") and self.outer_lr is None:
            problems.append("diloco.outer = 'adam' has no default rate. Set diloco.outer_lr, as in 0.01.")
        if problems:
            raise ValueError("\nerror: ".join(problems))
        return self
