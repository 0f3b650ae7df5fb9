"""A run folder in place of a run file: the settings with which the run in it goes on."""

import glob
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from skerry.checkpoint.history.catalogue import Catalogue, step_of, survey
from skerry.checkpoint.history.folder import HOME, Folder
from skerry.config import Config, load_config
from skerry.config.changes import LENGTH
from skerry.config.diloco import LOCAL_STORE
from skerry.config.load import read_toml
from skerry.data.sources.given import GIVEN_DATA
from skerry.errors import InputError
from skerry.storage.bucket import is_url

Settings = dict[str, dict[str, Any]]
"""By section, as a run file has them."""

_PLACES = {
    "model": ("name",),
    "lora": ("adapter",),
    "data": ("train", "val", "tokenizer", "chat_template"),
    "checkpoint": ("init_from", "remote", "stage_dir"),
    "diloco": ("secret_file", "store"),
    "profile": ("snapshot_dir",),
}
"""The keys that may hold a path."""
_NOT_PATHS = ("builtin", "random", "mnist", "bytes")


def islands_in(run_dir: Path) -> list[Path]:
    """The folders that `skerry local` has made there."""
    islands: list[Path] = []
    while (run_dir / f"island-{len(islands)}" / "config.toml").is_file():
        islands.append(run_dir / f"island-{len(islands)}")
    return islands


def ranks_of(island: Path) -> int:
    return read_toml(island / "config.toml").get("parallel", {}).get("nproc", 1)


def _from(cwd: str, value: Any) -> Any:
    """A setting, with each relative path that exists in `cwd` made absolute."""
    from skerry.models.registry import is_preset

    if isinstance(value, list):
        return [_from(cwd, item) for item in value]
    if isinstance(value, dict):
        return {key: _from(cwd, item) if key == "path" else item for key, item in value.items()}
    if not isinstance(value, str) or is_url(value) or value in _NOT_PATHS or is_preset(value):
        return value
    path = os.path.join(cwd, value)
    exists = os.path.exists(path) or any(glob.iglob(value, root_dir=cwd, recursive=True))
    return path if exists else value


def _moved_to(run_dir: Path, sources: Any) -> Any:
    """The copies of data that came from memory move with their run folder."""
    if isinstance(sources, list):
        return [_moved_to(run_dir, source) for source in sources]
    if isinstance(sources, dict):
        return sources | {"path": _moved_to(run_dir, sources["path"])}
    copy = run_dir.resolve() / GIVEN_DATA / Path(sources).name
    return str(copy) if Path(sources).parent.name == GIVEN_DATA and copy.is_file() else sources


def _keys_to_unset(found: Catalogue, given: Collection[str]) -> list[str]:
    """A resume takes these from its checkpoint. Left unset, they give way to a flag such as --run.steps."""
    living = found.living(found.lineage)
    if not living:
        return []
    newest = living[max(living)]
    chosen = newest.provenance.chosen
    # A length of another kind could not extend a run that has reached its own.
    is_extended = newest.sync.done and any(key in given for key in LENGTH)
    return [*chosen, *LENGTH] if is_extended else chosen


def _of_one_island(run_dir: Path, given: Collection[str]) -> Settings:
    if not (run_dir / "config.toml").is_file():
        raise InputError(f"{run_dir} is a folder with no config.toml. Name a run file, or the folder of a run.")
    settings = read_toml(run_dir / "config.toml")
    for section in ("run", "checkpoint", "log", *_PLACES):
        settings.setdefault(section, {})

    # These were said of one job, and not of the run.
    settings["run"].pop("stop_after", None)
    settings["run"].pop("time_limit", None)
    settings["checkpoint"].pop("resume", None)
    settings["data"].pop("allow_change", None)
    settings["run"]["dir"] = str(run_dir)

    found = survey(Folder(run_dir / HOME))
    for key in _keys_to_unset(found, given):
        section, _, name = key.partition(".")
        settings[section].pop(name, None)
    for key in settings["data"].keys() & {"train", "val"}:
        settings["data"][key] = _moved_to(run_dir, settings["data"][key])

    head = found.lineage.head
    if head and head.request.cwd != os.getcwd():
        for section, keys in _PLACES.items():
            for key in settings[section].keys() & keys:
                settings[section][key] = _from(head.request.cwd, settings[section][key])
    return settings


def _of_all_islands(run_dir: Path, islands: list[Path], given: Collection[str]) -> Settings:
    """Undoes what `skerry local` gave the first island for its own."""
    settings = _of_one_island(islands[0], given)
    settings["run"]["dir"] = str(run_dir)
    diloco = settings["diloco"]
    diloco.pop("coordinator", None)
    if Path(diloco.get("store", "")).name == LOCAL_STORE:
        del diloco["store"]
    diloco.pop("island", None)
    if diloco.get("min_islands") == len(islands):
        del diloco["min_islands"]
    if len(set(map(ranks_of, islands))) > 1:
        settings["parallel"].pop("nproc", None)
    if "remote" in settings["checkpoint"]:
        settings["checkpoint"]["remote"] = settings["checkpoint"]["remote"].removesuffix("/island-0")
    if "name" in settings["log"]:
        settings["log"]["name"] = settings["log"]["name"].removesuffix("-island-0")

    devices = [read_toml(island / "config.toml")["compute"]["device"].partition(":") for island in islands]
    indices = dict.fromkeys(index for _, _, listed in devices for index in listed.split(",") if index)
    if indices:
        settings["compute"]["device"] = f"{devices[0][0]}:{','.join(indices)}"
    return settings


def config_in(run_dir: Path, flags: list[tuple[str, str]]) -> Config:
    """With another `run.dir` among the flags, it is for a second run that has this one's settings."""
    islands = islands_in(run_dir)
    given = dict(flags)
    settings = _of_all_islands(run_dir, islands, given) if islands else _of_one_island(run_dir, given)
    diloco = settings["diloco"]
    if "diloco.store" in given and "store" not in diloco:  # It takes a coordinator's place, with defaults of its own.
        for key in ("coordinator", "coordinator_timeout", "min_islands", "pacing"):
            diloco.pop(key, None)
    elif "diloco.coordinator" in given:
        diloco.pop("store", None)
        diloco.pop("join", None)
    if Path(given.get("run.dir", run_dir)).resolve() != run_dir.resolve():
        # It must not write where this one does, and has no checkpoints of its own to name.
        settings["checkpoint"].pop("remote", None)
        settings["log"].pop("name", None)
        if "store" in diloco and "diloco.store" not in given:
            raise InputError(
                f"the run in {run_dir} lives in a store. To branch it, give --diloco.store a new URL. "
                "To add an island, use `skerry join`."
            )
        resume = given.get("checkpoint.resume", "")
        if step_of(resume) is not None:
            owner = islands[0] if islands else run_dir
            flags = [*flags, ("checkpoint.resume", str(owner / HOME / resume))]
    return load_config(None, flags, settings)
