"""What a founder tells later sites of its run, and the settings that those take from it."""

import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from skerry.checkpoint.format.manifest import Provenance
from skerry.checkpoint.load.provenance import find_base
from skerry.config.changes import LENGTH, MERGING, by_section, dotted, sections_of
from skerry.config.data import DataConfig, Reading, SourceConfig
from skerry.config.objective import taken_over
from skerry.data.sources.folders import Role
from skerry.data.sources.lookups import pin_of
from skerry.diloco.log.records import Invitation
from skerry.diloco.log.settings import Settings
from skerry.errors import InputError
from skerry.models.hub import HUB_ID, ModelSource, vocabulary_in
from skerry.models.registry import is_in_transformers, is_preset
from skerry.storage import bucket
from skerry.typed_json import from_plain, to_json

if TYPE_CHECKING:  # Joining is settled before any rank starts, and does without torch.
    from skerry.diloco.island import Island

FOLDER = "from-store"
"""In a joiner's run folder, for the invitation's files."""
_TOKENIZER = ("tokenizer/tokenizer.json", "tokenizer/tokenizer_config.json")
_MODEL = "model/config.json"
_GENERATION = "model/generation_config.json"
_SHARED = (
    *LENGTH,
    "run.seed",
    "run.patience",
    "model.",
    "lora.dropout",
    "data.",
    "optim.",
    *(f"diloco.{start}" for start in (*MERGING, "grace", "stall_timeout")),
)
"""How the keys begin that a joiner takes. No other can choose its paths, trackers or devices."""
_SITES_OWN = (
    "model.trust_remote_code",
    "data.tokenizer",
    "data.chat_template",  # It comes with the tokenizer.
    "data.micro_batch_size",
    "data.cache_gb",
    "data.allow_change",
    "data.share",
)
_PUBLIC_SCHEMES = (*bucket.SCHEMES, "hf", "http", "https")
BUILT_IN_DATA = ("builtin", "random")
Copies = dict[Role, list[Path | None]]
"""For each of the founder's sources, this site's copy of it, if the founder has shared it."""


def without_credentials(text: str) -> str:
    """With no password or query in any URL."""
    text = re.sub(r"://[^/@\s\"]*:[^/@\s\"]*@", "://", text)
    return re.sub(r"(://[^\s\"?]*)\?[^\s\"]*=[^\s\"\\]*", r"\1", text)


def invitation_to(island: "Island") -> Invitation:
    config = island.config
    files = {}
    if island.tokenizer:
        with tempfile.TemporaryDirectory() as folder:
            island.tokenizer.save(Path(folder) / "tokenizer")
            files = {name: (Path(folder) / name).read_text("utf-8") for name in _TOKENIZER}
    if not is_preset(config.model.name) and Path(config.model.name).expanduser().is_dir():
        files[_MODEL] = json.dumps(ModelSource(config.model.name).config())
        if generation := ModelSource(config.model.name).json(Path(_GENERATION).name):
            files[_GENERATION] = json.dumps(generation)
    return Invitation(
        config=json.loads(without_credentials(json.dumps(sections_of(config)))),
        data=island.member.workload.data,
        tokenizer=island.tokenizer.fingerprint if island.tokenizer else None,
        model=dict(island.spec.describe()),
        is_whole=island.is_whole,
        files=files,
        provenance=json.loads(to_json(island.provenance)),
        recipe=island.wish.recipe,
    )


def provenance_of(invitation: Invitation) -> Provenance:
    try:
        return from_plain(Provenance, invitation.provenance)
    except ValueError:
        raise InputError("the store's invitation does not say rightly where its model came from.") from None


def write_files(invitation: Invitation, folder: Path, names: tuple[str, ...] = _TOKENIZER) -> None:
    """Only those that are named here, wherever the invitation would have them go."""
    try:
        for name in invitation.files.keys() & names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(invitation.files[name], "utf-8")
    except OSError as error:
        raise InputError(f"cannot write {folder}: {error.strerror}. Choose another run.dir.") from None


def paths_in(sources: object) -> Iterator[object]:
    """Of a `data.train` or `data.val`."""
    if isinstance(sources, list):
        for source in sources:
            yield from paths_in(source)
    elif isinstance(sources, dict):
        yield from paths_in(sources.get("path"))
    elif sources is not None:
        yield sources


def _is_public(path: object) -> bool:
    """Whether it cannot be a file of the joiner's own."""
    if not isinstance(path, str) or "::" in path:
        return False
    return path in BUILT_IN_DATA or (bucket.is_url(path) and urlsplit(path).scheme in _PUBLIC_SCHEMES)


def _is_hub_id(path: object) -> bool:
    return isinstance(path, str) and bool(HUB_ID.fullmatch(path)) and not Path(path).exists()


def _pinned(sources: object, revision: Any, commits: dict[str, str]) -> object:
    """A `data.train` or `data.val`, with each data set from the Hub at the founder's commit."""
    tables = []
    for source in sources if isinstance(sources, list) else [sources]:
        table: dict[str, Any] = source if isinstance(source, dict) else {"path": source}
        commit = commits.get(pin_of(str(table.get("path")), table.get("revision", revision)))
        tables.append(table | {"revision": commit} if commit else source)
    return tables if commits else sources


def _with_copies(taken: dict[str, object], copies: Copies) -> dict[str, object]:
    """A copy is tokenised and sampled already, so it takes none of the keys that say how to read a source."""
    data = DataConfig.model_validate(by_section(taken)["data"])
    if "train" in copies:
        reading = [f"data.{key}" for key in [*Reading.model_fields, "val_split"]]
        taken = {key: value for key, value in taken.items() if key not in reading}
    for role, folders in copies.items():
        tables = []
        for source, folder in zip(data.sources(role), folders, strict=True):
            name = source.name or ", ".join(source.paths[:3])
            table = SourceConfig(path=str(folder), name=name, weight=source.weight) if folder else source
            tables.append(table.model_dump(exclude_none=True))
        taken = taken | {f"data.{role}": tables or None}
    return taken


def settings_from(
    invitation: Invitation, agreed: Settings, run_dir: Path, given: set[str], copies: Copies
) -> dict[str, dict[str, object]]:
    """A joiner's settings, but for those in `given`. `agreed` are the run's latest. It writes files in `run_dir`."""
    offered: dict[str, object] = dotted(invitation.config)
    offered |= {key: value for key, value in agreed.items() if key.startswith(("run.", "diloco."))}
    taken = {key: value for key, value in offered.items() if key.startswith(_SHARED) and key not in _SITES_OWN}

    # Validation data has no fingerprint to vouch for it, unless it is where the training data is.
    trained_on = [] if "data.train" in given else list(paths_in(taken.get("data.train")))
    is_readable = all(_is_public(path) or path in trained_on for path in paths_in(taken.get("data.val")))
    if not is_readable and not all(copies.get("val", [None])):
        taken = {key: value for key, value in taken.items() if not key.startswith("data.val")}
        copies = {role: own for role, own in copies.items() if role != "val"}
        if "data.val" not in given:
            taken.pop("run.patience", None)
    # The joiner has the founder's rows only if it holds out the same ones.
    taken["data.val_fraction"] = offered.get("data.val_fraction", 0)

    folder = run_dir / FOLDER
    if invitation.tokenizer and "data.tokenizer" not in given:
        write_files(invitation, folder)
        taken["data.tokenizer"] = str(folder / "tokenizer")
    name = taken.get("model.name", "debug")
    is_from_folder = _MODEL in invitation.files or not (is_preset(str(name)) or _is_hub_id(name))
    provenance = provenance_of(invitation)
    base = provenance.base
    if "optim.name" in given:  # What was chosen for the founder's optimizer may not suit another.
        taken = {
            key: value for key, value in taken.items() if not (key.startswith("optim.") and key in provenance.chosen)
        }
    objective = invitation.config.get("objective", {})
    taken |= dotted({"objective": taken_over(objective, names_rewards="objective.rewards" in given)})
    if objective.get("best_by") == "reward" and "objective.best_by" not in taken:
        taken.pop("run.patience", None)
    taken |= {key: value for key, value in invitation.model.items() if key.startswith("lora.")}
    if "lora.rank" in taken:
        taken.setdefault("lora.train_tokens", [])
    for key in taken.keys() & {"data.train", "data.val"}:
        taken[key] = _pinned(taken[key], taken.get("data.revision"), provenance.data_commits)
    if provenance.data_commits:
        taken.pop("data.revision", None)
    if copies:
        taken = _with_copies(taken, copies)
    if is_from_folder or not is_preset(str(name)):
        # Its own tokenizer, which says whether it grows, may not be at hand.
        taken["model.vocab_size"] = vocabulary_in(invitation.model)
        if is_in_transformers(invitation.model):
            taken["model.implementation"] = "transformers"
    if "model.name" in given:
        taken.pop("model.revision", None)
    elif base and not is_from_folder:
        taken["model.revision"] = base.revision
    elif base and provenance.leaves_frozen_to_base and Path(base.name).is_dir():
        taken["model.name"] = find_base(base, None).name  # A path counts only if it leads to the very weights.
    elif is_from_folder:
        if not invitation.is_whole or _MODEL not in invitation.files:
            raise InputError(f"the store does not hold all of the model {name!r}. Give --model.name a copy of it.")
        write_files(invitation, folder, (_MODEL, _GENERATION))
        taken |= {"model.name": str(folder / "model"), "model.pretrained": False}  # The weights come from the store.

    return by_section({key: value for key, value in taken.items() if value is not None})
