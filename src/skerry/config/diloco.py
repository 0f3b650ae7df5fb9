"""The `diloco` section."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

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
from skerry.storage.bucket import check_url, folder_of

Codec = Literal["none", "bf16", "int8", "int4", "entropy", "topk"]
_BYTES_A_MEGABIT = 125_000
COORDINATOR_SCHEME = "skerry://"
"""Before HOST:PORT, it names a coordinator as a store, whose run an island joins and does not replace."""
USUAL_ROUND = 50
"""In steps, of a long run whose link keeps up."""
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
    """How islands merge. Skerry chooses the merge settings that you leave unset while it runs, and logs them."""

    store: str | None = Field(None, min_length=1)
    """The folder, or `s3://`, `gs://` or `az://` URL, in which the islands meet and keep the run's shared state."""
    coordinator: str | None = None
    """The `HOST:PORT` of a `skerry coordinator` to use as the store. With no store at all, the run trains alone."""
    island: str | None = Field(None, min_length=1, max_length=64)
    """This island's name. The default is its first machine's name and a hash of `run.dir`."""
    join: bool = False
    """Join whatever run the store holds, even with other data or another seed. `skerry join` sets this."""
    min_islands: PositiveInt = 2
    """Training starts when this many islands are present. With `diloco.store` the default is 1."""
    carry_on: bool = True
    """Keep training when fewer than `min_islands` islands are left. With false, wait for more."""
    pacing: bool = False
    """Let this island take fewer steps in a round if it is slower than the fastest. With false, the others wait for it.
    With a bucket or a folder as the store, the default is true."""
    grace: PositiveFloat | None = None
    """Wait this many seconds for a late island's update. The default is 3, plus twice the time of a merge and a
    step."""
    inner_steps: PositiveInt | None = None
    """The number of steps in a round. The islands merge the whole model once in each round. The default follows the
    run's length and the number of islands, up to 50, and grows if the link cannot keep up."""
    outer: Literal["nesterov", "sgd", "adam", "adamw"] = "nesterov"
    """The outer optimizer, which applies the islands' mean update to the global weights."""
    outer_lr: PositiveFloat | None = None
    """The peak learning rate of the outer optimizer."""
    outer_momentum: Fraction | None = None
    """The momentum of the outer optimizer, or its first beta if it is Adam."""
    outer_embedding_scale: PositiveFloat | None = None
    """Multiplies the outer learning rate of an untied input embedding. If you set `outer_lr`, the default is 1."""
    outer_beta2: Fraction = 0.95
    """The second beta of the outer optimizer, if it is Adam."""
    outer_weight_decay: NonNegativeFloat = 0.0
    """The weight decay of the outer optimizer. It is decoupled for `adamw`."""
    outer_end_lr: NonNegativeFloat = 0.0
    """The outer learning rate at the end of its decay."""
    outer_warmup_rounds: NonNegativeInt = 0
    """The outer learning rate warms up over this many rounds."""
    outer_decay_rounds: NonNegativeInt = 0
    """The outer learning rate decays over this many rounds at the end of the run."""
    outer_decay: Decay = "linear"
    """The shape of the outer learning rate's decay."""
    codec: Codec | None = None
    """How updates are compressed. The default is `entropy`, or `int4` with zeroband's delay rule. `uint8` means
    `int8`."""
    coarseness: float | None = Field(None, ge=0.5, le=4)
    """The quantisation step of `entropy`, as a multiple of a block's RMS (2 by default). Setting it chooses that
    codec."""
    topk: int = Field(224, ge=1, le=2048)
    """The `topk` codec keeps this many of every 4,096 values."""
    fragments: PositiveInt | None = None
    """Split the model into this many parts, which are merged at different steps of a round."""
    delay: NonNegativeInt | None = None
    """Train this many steps between sending a fragment and applying its merge. The most is `inner_steps`."""
    delay_rule: Literal["carried", "zeroband"] = "carried"
    """`carried` keeps the training that is done while a merge is under way. `zeroband` applies each merge one round
    late, and resets the island to the global weights."""
    follow_links: bool = True
    """Fetch each update from its island or from the store, whichever is quicker. With false, always try the island."""
    connections: int = Field(4, ge=1, le=64)
    """The number of connections for each update that is sent or fetched."""
    max_upload_mbit: PositiveFloat | None = None
    """Limit this island's uploads to this many Mbit/s, to leave room on a shared link."""
    bind: str = Field("127.0.0.1", min_length=1)
    """The IP address or network interface on which each rank serves its updates directly to the other islands. The
    island opens no port unless you set this, `advertise` or `port`."""
    advertise: str | None = Field(None, min_length=1)
    """The host name or address that the other islands connect to, if it differs from `bind`."""
    port: int = Field(0, ge=0, le=65535)
    """The first rank's port. Each further rank takes the next one. With 0, they take any free ports."""
    secret_file: str | None = Field(None, min_length=1)
    """A file that holds the run's secret. By default the secret is read from the variable `SKERRY_SECRET`."""
    insecure: bool = False
    """With no secret, still allow listening beyond loopback, `data.share`, and founding a run that had one again."""
    stall_timeout: PositiveFloat = 30.0
    """After this many seconds, give up on a transfer with no progress, or on an island with no heartbeat."""
    step_timeout: PositiveFloat = 900.0
    """After this many seconds without a step, this island counts as hung, and the others go on without it."""
    coordinator_timeout: PositiveFloat = 900.0
    """If the coordinator does not answer for this many seconds, this island saves and exits."""

    @property
    def has_islands(self) -> bool:
        return bool(self.store or self.coordinator)

    @property
    def coordinator_address(self) -> str | None:
        """From `coordinator`, or from a `store` that names one."""
        before, _, address = (self.store or "").partition(COORDINATOR_SCHEME)
        return address if address and not before else self.coordinator

    @property
    def store_folder(self) -> Path | None:
        return folder_of(self.store) if self.store else None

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
            return {"min_islands": 1, "pacing": not str(values["store"]).startswith(COORDINATOR_SCHEME)} | values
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

    def _problems(self) -> Iterator[str]:
        steps = self.inner_steps
        for key, value in {"delay": self.delay, "fragments": self.fragments}.items():
            if value and steps and value > steps:
                yield f"diloco.{key} = {value} is more than a round's {steps} steps. Use {steps} or less."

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
                yield "diloco.coordinator does nothing with diloco.store. Remove one of them."
        changed = self.changed()
        for key, wanted in lacking.items():
            if key in changed:
                yield f"diloco.{key} does nothing without {wanted}. Set that, or remove it."

        is_other_than_a_round = self.delay == 0 or (self.delay and steps and self.delay != steps)
        if self.delay_rule == "zeroband" and is_other_than_a_round:
            yield "diloco.delay_rule = 'zeroband' waits a round. Make diloco.delay a round's steps, or remove it."
        if self.outer.startswith("adam") and self.outer_lr is None:
            yield "diloco.outer = 'adam' has no default learning rate. Set diloco.outer_lr, as in 0.01."
