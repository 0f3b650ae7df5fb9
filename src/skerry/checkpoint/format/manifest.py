"""What `checkpoint.json` holds, and its bytes."""

import functools
import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from pydantic import JsonValue
from typing_extensions import TypedDict  # Before Python 3.12, pydantic validates only this one.

from skerry.checkpoint.format.lineage import FORMAT_1, Lineage
from skerry.checkpoint.format.upgrade import upgrade
from skerry.config import Config
from skerry.data.sampling.mix import DataMix
from skerry.errors import Damaged, InputError
from skerry.hashing import digest
from skerry.models.hub import HfConfig
from skerry.optim.schedule import ScheduleRecord
from skerry.ranges import Ranges
from skerry.typed_json import from_plain

FORMAT = 4
MANIFEST = "checkpoint.json"
UNFINISHED = f"it has no {MANIFEST}, so it was never finished"


@dataclass(frozen=True)
class SyncRecord:
    """Where a run stands. A plain run can go on from an island's, and the reverse."""

    step: int = 0
    tokens: int = 0
    """Of this island."""
    run_tokens: int = 0
    position: int = 0
    """The first row of the data's order that no one has been dealt."""
    done: bool = False

    # Only of a plain run that once had islands.
    owed: Ranges = field(default_factory=list)
    """Rows before `position` that were dealt, and are yet to be trained on."""
    former_header: JsonValue = None
    """The islands' last one."""

    # Only of a run of islands.
    diloco: JsonValue = None
    """`diloco.resume` reads it."""
    landed_by: int = 0
    """The step by which all that is merged here has reached the island's own weights."""
    rolled_back_at: float = 0.0


class FileFacts(TypedDict):
    """What shows that a file of a checkpoint is whole."""

    bytes: int
    xxh3: str


@dataclass(frozen=True)
class BaseRecord:
    """The Hugging Face model that a run began with."""

    name: str
    """A Hub id, or an absolute path."""
    revision: str | None
    weights: str | None
    """A hash of its weights' files. None if the run took only its config, or did not record one."""
    config: HfConfig
    generation: HfConfig | None
    """Its `generation_config.json`."""


@dataclass(frozen=True)
class Provenance:
    """Where a run's model, data and settings came from."""

    base: BaseRecord | None = None
    frozen: str | None = None
    """Identifies the values of the tensors that are not trained, if there are any."""
    init_from: str | None = None
    """A digest of the checkpoint that `checkpoint.init_from` named."""
    adapter: str | None = None
    """A digest of the weights of `lora.adapter`."""
    data_commits: dict[str, str] = field(default_factory=dict)
    """Of the data sets from the Hub, by `lookups.pin_of`."""
    end_of_turn: int | None = None
    """The token that the run's conversations end a reply with."""
    chosen: list[str] = field(default_factory=list)
    """The keys of the config that no one has set, and that Skerry has chosen for this run."""

    @property
    def first_weights(self) -> str | None:
        """A fingerprint of those that the run began with. None if they were drawn from its seed."""
        return self.init_from or (self.base.weights if self.base else None)

    @property
    def reference(self) -> str:
        """A fingerprint of the model that the run began as."""
        return digest(self.first_weights, self.adapter)[:8]

    @property
    def leaves_frozen_to_base(self) -> bool:
        """Then checkpoints lack the frozen tensors."""
        return self.base is not None and self.frozen is not None and self.frozen == self.base.weights


@dataclass(frozen=True)
class Validation:
    """In a run that goes by its rewards, the loss is minus their mean, and the targets are prompts."""

    loss: float
    targets: int
    rewards: str | None = field(default=None, kw_only=True)
    """The fingerprint of those."""

    def is_like(self, other: "Validation") -> bool:
        return (self.targets, self.rewards) == (other.targets, other.rewards)

    @property
    def name(self) -> str:
        return "validation reward" if self.rewards else "validation loss"

    @property
    def shown(self) -> str:
        return f"{0 - self.loss if self.rewards else self.loss:.4f}"

    @classmethod
    def in_event(cls, event: Mapping[str, Any]) -> "Validation | None":
        """What an `eval` event's run goes by."""
        by_reward = event.get("best_by") == "reward"
        value, count = (event.get(key) for key in (("reward", "prompts") if by_reward else ("val_loss", "targets")))
        if not isinstance(value, float):
            return None
        return (
            Validation(-value, count or 0, rewards=event.get("scored_by"))
            if by_reward
            else Validation(value, count or 0)
        )


@dataclass(frozen=True)
class Best(Validation):
    """The validation with the lowest loss so far."""

    step: int
    validations_since: int
    global_version: int
    """Of the weights that were validated last."""
    earlier: tuple[int, ...] = ()
    """The steps that were the best until the validation data or the rewards changed. One may still be."""


@dataclass(frozen=True)
class Manifest:
    """All of `checkpoint.json` but its `format` and its `checksum`, which is the digest of the rest."""

    model: dict[str, Any]
    """What `ModelSpec.describe` gave. Each model family has keys of its own."""
    data: str
    """The fingerprint of the training data and its order."""
    tokenizer: str | None
    """The tokenizer's fingerprint. None if the run has none, and then there is no `tokenizer` folder."""
    config: dict[str, dict[str, Any]]
    """By section, with every default written out."""
    provenance: Provenance
    sync: SyncRecord = SyncRecord()
    shard_sizes: dict[str, list[int]] = field(default_factory=dict)
    """The counts of each streamed shard seen so far, by its key."""
    mix: DataMix | None = None
    schedule: ScheduleRecord | None = None
    health: JsonValue = None
    """`run.health` reads it."""
    first_validation: Validation | None = None
    """That of step 0."""
    best: Best | None = None
    is_only_for_best: bool = False
    """No interval called for it, so it goes when a better one has come."""
    lineage: Lineage = Lineage()  # noqa: RUF009
    """The run's, up to the stretch that wrote this checkpoint."""
    files: dict[str, FileFacts] = field(default_factory=dict)
    """By path within the checkpoint's folder."""

    @property
    def step(self) -> int:
        return self.sync.step

    @property
    def stretch(self) -> str:
        return self.lineage.head.id if self.lineage.head else FORMAT_1

    @property
    def bytes(self) -> int:
        return sum(facts["bytes"] for facts in self.files.values())

    @functools.cached_property
    def settings(self) -> Config:
        """`config`, to read numbers and words from. It is not checked, as it may break rules that were made since."""
        sections: dict[str, Any] = {}
        for name, section in Config():
            sections[name] = section.model_construct(**self.config.get(name, {}))
        return Config.model_construct(**sections)


def encode(manifest: Manifest) -> bytes:
    # The checksum is of what a reader will parse: JSON turns keys into strings, which sort differently.
    parsed = json.loads(json.dumps({"format": FORMAT, "step": manifest.step, **asdict(manifest)}))
    parsed["checksum"] = digest(parsed)
    return json.dumps(parsed, indent=1).encode()


def decode(raw: bytes | None, where: object) -> Manifest:
    """Raises Damaged unless it is as it was written. The files that it lists are not looked at."""
    if raw is None:
        raise Damaged(UNFINISHED)
    try:
        stored = json.loads(raw)
        version = stored["format"]
        checksum = stored.pop("checksum", None)
        is_intact = checksum == digest(stored)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise Damaged(f"its {MANIFEST} cannot be read") from None

    # Every format keeps this checksum or has none, so a flipped bit does not pass for a newer format.
    if isinstance(version, int) and version > FORMAT and (is_intact or checksum is None):
        raise InputError(f"{where} has format {version}, and this Skerry reads up to {FORMAT}. Upgrade Skerry.")
    if not is_intact:
        raise Damaged(f"its {MANIFEST} does not match its checksum")
    manifest = from_plain(Manifest, upgrade(stored) if version < FORMAT else stored)
    if not all(re.fullmatch(r"(tokenizer/)?\w[\w.-]*", name) for name in manifest.files):
        raise Damaged("it names a file outside its folder")
    return manifest
