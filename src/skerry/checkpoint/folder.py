"""A run's `checkpoints` folder: what is in it, whether it is whole, and publishing and pruning atomically."""

import json
import os
import re
import shutil
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from skerry.config import Config
from skerry.config.checkpoint import CheckpointConfig
from skerry.data.files import hash_stream
from skerry.errors import InputError
from skerry.hashing import digest

FORMAT = 1
MANIFEST = "checkpoint.json"


class Damaged(Exception):
    """A checkpoint that is cut or altered. The message says how."""


def expected_bytes(config: Config, parameters: int) -> int:
    copies = {"muon": 2, "sgd": 1}.get(config.optim.name, 3) + 3 * bool(config.diloco.coordinator)
    return 4 * copies * parameters


def step_of(name: str) -> int | None:
    match = re.fullmatch(r"step-(\d+)", name)
    return int(match[1]) if match else None


def steps_in(folder: Path) -> list[int]:
    """Newest first."""
    names = os.listdir(folder) if folder.is_dir() else []
    return sorted((step for step in map(step_of, names) if step is not None), reverse=True)


def read_manifest(path: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        version, checksum = manifest["format"], manifest.pop("checksum", None)
    except FileNotFoundError:
        raise Damaged(f"it has no {MANIFEST}, so it was never finished") from None
    except (OSError, ValueError, KeyError, TypeError):
        raise Damaged(f"its {MANIFEST} cannot be read") from None
    if isinstance(version, int) and version > FORMAT:
        raise InputError(f"{path} has format {version}, and this Skerry reads up to {FORMAT}. Upgrade Skerry.")
    if checksum != digest(manifest):
        raise Damaged(f"its {MANIFEST} does not match its checksum")
    if not all(re.fullmatch(r"(tokenizer/)?\w[\w.-]*", name) for name in manifest["files"]):
        raise Damaged("it names a file outside its folder")
    return manifest


def describe_file(path: Path) -> dict[str, Any]:
    with open(path, "rb") as file:
        return {"bytes": os.fstat(file.fileno()).st_size, "xxh3": hash_stream(file)}


def verify(path: Path, manifest: dict[str, Any], part: int = 0, parts: int = 1) -> None:
    """Checks one of `parts` shares of the files against their sizes and hashes."""
    for name, expected in list(manifest["files"].items())[part::parts]:
        try:
            found = describe_file(path / name)
        except OSError as error:
            raise Damaged(f"{name} cannot be read ({error.strerror})") from None
        if found["bytes"] != expected["bytes"]:
            raise Damaged(f"{name} has {found['bytes']:,} bytes in place of {expected['bytes']:,}")
        if found != expected:
            raise Damaged(f"{name} does not match its checksum")


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish(partial: Path, path: Path, manifest: dict[str, Any]) -> None:
    """Gives a folder its manifest, and then its name. Until that last step no reader takes it for a checkpoint."""
    manifest = json.loads(json.dumps({"format": FORMAT, **manifest}))
    (partial / MANIFEST).write_text(json.dumps(manifest | {"checksum": digest(manifest)}, indent=1))
    flush(partial / MANIFEST)
    flush(partial)
    replaced = path.rename(path.with_name(f".{path.name}.old")) if path.exists() else None
    partial.rename(path)
    flush(path.parent)
    if replaced:
        shutil.rmtree(replaced, ignore_errors=True)


def expendable(steps: Iterable[int], config: CheckpointConfig) -> list[int]:
    steps = sorted(steps)
    period = config.keep_every or float("inf")
    for_good = {step for before, step in zip([0, *steps], steps, strict=False) if step // period > before // period}
    return [step for step in steps[: -config.keep] if step not in for_good]


def prune(folder: Path, config: CheckpointConfig) -> None:
    for step in expendable(steps_in(folder), config):
        shutil.rmtree((folder / f"step-{step}").rename(folder / f".step-{step}.old"), ignore_errors=True)


def set_aside(run_dir: Path, paths: list[Path]) -> Path:
    """Moves things of an abandoned history to a new folder in the run's, where nothing prunes them."""
    aside = run_dir / "set-aside" / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    for path in paths:
        (target := aside / path.relative_to(run_dir)).parent.mkdir(parents=True, exist_ok=True)
        path.rename(target)
    return aside
