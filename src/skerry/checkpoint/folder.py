"""A run's `checkpoints` folder: what is in it, whether it is whole, and publishing and pruning atomically."""

import itertools
import json
import os
import re
import shutil
import time
from collections.abc import Iterable
from pathlib import Path

from skerry.checkpoint.manifest import FileFacts, Manifest, Snapshot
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
    """About how large a checkpoint is: some fp32 copies of the model."""
    optimizer_copies = {"muon": 1, "sgd": 0}.get(config.optim.name, 2)
    diloco_copies = 3 if config.diloco.coordinator else 0
    return 4 * parameters * (1 + optimizer_copies + diloco_copies)


def step_of(name: str) -> int | None:
    match = re.fullmatch(r"step-(\d+)", name)
    return int(match[1]) if match else None


def steps_in(folder: Path) -> list[int]:
    """Newest first."""
    names = os.listdir(folder) if folder.is_dir() else []
    return sorted((step for step in map(step_of, names) if step is not None), reverse=True)


def read_manifest(path: Path) -> Manifest:
    """Raises Damaged unless it is as it was written. The files that it lists are left to `verify`."""
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        version = manifest["format"]
        checksum = manifest.pop("checksum", None)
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


def describe_file(path: Path) -> FileFacts:
    with open(path, "rb") as file:
        return FileFacts(bytes=os.fstat(file.fileno()).st_size, xxh3=hash_stream(file))


def verify(path: Path, manifest: Manifest, rank: int = 0, ranks: int = 1) -> None:
    """Checks one rank's share of the files against their sizes and hashes."""
    files = list(manifest["files"].items())
    for name, expected in files[rank::ranks]:
        try:
            found = describe_file(path / name)
        except OSError as error:
            raise Damaged(f"{name} cannot be read ({error.strerror})") from None
        if found["bytes"] != expected["bytes"]:
            raise Damaged(f"{name} has {found['bytes']:,} bytes in place of {expected['bytes']:,}")
        if found != expected:
            raise Damaged(f"{name} does not match its checksum")


def flush(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish(partial: Path, path: Path, snapshot: Snapshot, files: dict[str, FileFacts]) -> None:
    """Gives a folder its manifest, and then its name. Until that last step no reader takes it for a checkpoint."""
    manifest: Manifest = {"format": FORMAT, **snapshot, "files": files}
    # The checksum is of what a reader will parse: JSON turns keys into strings, which sort differently.
    parsed = json.loads(json.dumps(manifest))
    parsed["checksum"] = digest(parsed)
    (partial / MANIFEST).write_text(json.dumps(parsed, indent=1))
    flush(partial / MANIFEST)
    flush(partial)

    replaced = None
    if path.exists():
        replaced = path.rename(path.with_name(f".{path.name}.old"))
    partial.rename(path)
    flush(path.parent)
    if replaced:
        shutil.rmtree(replaced, ignore_errors=True)


def expendable(steps: Iterable[int], config: CheckpointConfig) -> list[int]:
    """All but the newest `keep`, and the first at or after each multiple of `keep_every`."""
    steps = sorted(steps)
    permanent = set()
    if config.keep_every:
        for before, step in itertools.pairwise([0, *steps]):
            if step // config.keep_every > before // config.keep_every:
                permanent.add(step)
    return [step for step in steps[: -config.keep] if step not in permanent]


def prune(folder: Path, config: CheckpointConfig) -> None:
    for step in expendable(steps_in(folder), config):
        # Renamed first, so that a kill leaves no half of a checkpoint under a checkpoint's name.
        doomed = (folder / f"step-{step}").rename(folder / f".step-{step}.old")
        shutil.rmtree(doomed, ignore_errors=True)


def set_aside(run_dir: Path, paths: list[Path]) -> Path:
    """Moves things of an abandoned history to a new folder in the run's, where nothing prunes them."""
    aside = run_dir / "set-aside" / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    for path in paths:
        target = aside / path.relative_to(run_dir)
        target.parent.mkdir(parents=True, exist_ok=True)
        path.rename(target)
    return aside
