"""What `checkpoint.json` holds, and its bytes."""

import json
import re
from typing import Any, NotRequired

from pydantic import JsonValue
from typing_extensions import TypedDict  # Before Python 3.12, pydantic validates only this one.

from skerry.checkpoint.format.lineage import FORMAT_1, Lineage
from skerry.errors import Damaged, InputError
from skerry.hashing import digest
from skerry.models.hub import HfConfig
from skerry.optim.schedule import ScheduleRecord
from skerry.ranges import Ranges

FORMAT = 3
MANIFEST = "checkpoint.json"


UNFINISHED = f"it has no {MANIFEST}, so it was never finished"


class SyncRecord(TypedDict):
    """Where a run stands. Either kind of sync can go on from the other's."""

    step: int
    tokens: int
    """Of this island."""
    run_tokens: int
    position: int
    """The first row of the data's order that no one has been dealt."""
    done: bool

    # Only of a plain run that once had islands.
    owed: NotRequired[Ranges]
    """Rows before `position` that were dealt, and are yet to be trained on."""
    islands: NotRequired[str]
    """Their last header."""

    # Only of a run of islands.
    diloco: NotRequired[JsonValue]
    """`diloco.resume` reads it."""
    landed_by: NotRequired[int]
    """The step by which all that is merged here has reached the island's own weights."""
    abandons_after: NotRequired[int]
    """The island's earlier checkpoints beyond this step are of a history that has lost."""
    rolled_back_at: NotRequired[float]


class FileFacts(TypedDict):
    """What shows that a file of a checkpoint is whole."""

    bytes: int
    xxh3: str


class BaseRecord(TypedDict):
    """The Hugging Face model that a run began with."""

    name: str
    """A Hub id, or an absolute path."""
    revision: str | None
    weights: str | None
    """A hash of its weights' files. None if the run took only its config, or began before format 3."""
    config: HfConfig
    generation: HfConfig | None
    """Its `generation_config.json`."""


class Provenance(TypedDict, total=False):
    """What an export needs to know beside the weights."""

    base: BaseRecord
    frozen: str
    """Identifies the values of the tensors that are not trained, if there are any."""
    data_commits: dict[str, str]
    """Of the data sets from the Hub, by `lookups.pin_of`."""
    end_of_turn: int
    """The token that the run's conversations end a reply with."""
    chosen: list[str]
    """The keys of the config that follow the data, as no one has set them."""


class Validation(TypedDict):
    loss: float
    targets: int


class Best(Validation):
    """The validation with the lowest loss so far."""

    step: int
    validations_since: int
    global_version: int
    """Of the weights that were validated last."""


class RunFacts(TypedDict):
    """What is the same in every checkpoint that one job saves."""

    model: dict[str, Any]
    """What `ModelSpec.describe` gave. Each model family has keys of its own."""
    data: str
    """The fingerprint of the training data and its order."""
    tokenizer: str | None
    """The tokenizer's fingerprint. None if the run has none, and then there is no `tokenizer` folder."""
    origin: str
    """The job's `checkpoint.resume`."""
    config: dict[str, dict[str, Any]]
    """The config by section. It stays JSON, as another version of Skerry may have written it."""
    provenance: NotRequired[Provenance]
    """From format 3. A checkpoint lacks the frozen tensors if `frozen` is the hash of the base's weights."""


class Snapshot(RunFacts):
    """What is known of a checkpoint before its files are written. Format 1 lacks what is not required."""

    step: int
    sync: SyncRecord
    shard_sizes: dict[str, list[int]]
    """The counts of each streamed shard seen so far, by its key."""
    schedule: NotRequired[ScheduleRecord]
    health: NotRequired[JsonValue]
    """`training.health` reads it."""
    first_validation: NotRequired[Validation | None]
    """That of step 0."""
    best: NotRequired[Best | None]
    is_only_for_best: NotRequired[bool]
    """No interval called for it, so it goes when a better one has come."""


class Manifest(Snapshot):
    """All of `checkpoint.json` but its `checksum`, which is the digest of this."""

    format: int
    lineage: NotRequired[JsonValue]
    """The run's, up to the stretch that wrote this checkpoint."""
    files: dict[str, FileFacts]
    """By path within the checkpoint's folder."""


def lineage_of(manifest: Manifest) -> Lineage:
    return Lineage.from_json(manifest.get("lineage", []))


def stretch_of(manifest: Manifest) -> str:
    stretches: Any = manifest.get("lineage")
    return stretches[-1]["id"] if stretches else FORMAT_1


def bytes_of(manifest: Manifest) -> int:
    return sum(facts["bytes"] for facts in manifest["files"].values())


def encode(manifest: Manifest) -> bytes:
    # The checksum is of what a reader will parse: JSON turns keys into strings, which sort differently.
    parsed = json.loads(json.dumps(manifest))
    parsed["checksum"] = digest(parsed)
    return json.dumps(parsed, indent=1).encode()


def decode(raw: bytes | None, where: object) -> Manifest:
    """Raises Damaged unless it is as it was written. The files that it lists are not looked at."""
    if raw is None:
        raise Damaged(UNFINISHED)
    try:
        manifest = json.loads(raw)
        version = manifest["format"]
        checksum = manifest.pop("checksum", None)
        is_intact = checksum == digest(manifest)
    except (ValueError, KeyError, TypeError, RecursionError):
        raise Damaged(f"its {MANIFEST} cannot be read") from None
    # Every format keeps this checksum or has none, so a flipped bit does not pass for a newer format.
    if isinstance(version, int) and version > FORMAT and (is_intact or checksum is None):
        raise InputError(f"{where} has format {version}, and this Skerry reads up to {FORMAT}. Upgrade Skerry.")
    if not is_intact:
        raise Damaged(f"its {MANIFEST} does not match its checksum")
    if not all(re.fullmatch(r"(tokenizer/)?\w[\w.-]*", name) for name in manifest["files"]):
        raise Damaged("it names a file outside its folder")
    return manifest
