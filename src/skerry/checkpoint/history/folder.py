"""A run's `checkpoints` folder: what is in it, whether it is whole, and changing it so that a kill does no harm."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from skerry.checkpoint.format.lineage import Lineage
from skerry.checkpoint.format.manifest import MANIFEST, FileFacts, Manifest, decode, encode
from skerry.checkpoint.history.catalogue import LINEAGE, encode_lineage, step_of
from skerry.errors import Damaged
from skerry.hashing import hash_stream

HOME = "checkpoints"
ASIDE = "set-aside"


def steps_in(folder: Path) -> list[int]:
    """Highest first."""
    names = os.listdir(folder) if folder.is_dir() else []
    return sorted((step for step in map(step_of, names) if step is not None), reverse=True)


def read_manifest(path: Path) -> Manifest:
    """Raises Damaged unless it is as it was written. The files that it lists are left to `verify`."""
    try:
        raw = (path / MANIFEST).read_bytes()
    except FileNotFoundError:
        raw = None
    except OSError as error:
        raise Damaged(f"its {MANIFEST} cannot be read ({error.strerror})") from None
    return decode(raw, path)


def describe_file(path: Path) -> FileFacts:
    with open(path, "rb") as file:
        return FileFacts(bytes=os.fstat(file.fileno()).st_size, xxh3=hash_stream(file))


def verify(path: Path, manifest: Manifest, rank: int = 0, ranks: int = 1) -> None:
    """Checks one rank's share of the files against their sizes and hashes."""
    files = list(manifest.files.items())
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


def write_whole(path: Path, content: bytes) -> None:
    """A kill or a full disk leaves the file as it was."""
    partial = path.with_name(f".{path.name}.partial")
    partial.write_bytes(content)
    flush(partial)
    partial.replace(path)
    flush(path.parent)


class Folder:
    """A `catalogue.Shelf`. Whoever changes it holds the run's lock."""

    def __init__(self, home: Path) -> None:
        """`home` holds the `step-N` folders. It may also be a remote's folder, to read from."""
        self.home = home
        self.run_dir = home.parent if home.name == HOME else home

    def __str__(self) -> str:
        return str(self.run_dir)

    def path(self, step: int) -> Path:
        return self.home / f"step-{step}"

    def partial(self, step: int) -> Path:
        """Where a checkpoint is put together."""
        return self.home / f".step-{step}.partial"

    def steps(self) -> list[int]:
        return steps_in(self.home)

    def manifest(self, step: int) -> Manifest:
        return read_manifest(self.path(step))

    def read_lineage(self) -> bytes | None:
        path = self.run_dir / LINEAGE
        return path.read_bytes() if path.is_file() else None

    def write_lineage(self, lineage: Lineage) -> None:
        write_whole(self.run_dir / LINEAGE, encode_lineage(lineage))

    def free_bytes(self) -> int:
        return shutil.disk_usage(self.home).free

    def tidy(self) -> None:
        """Undoes what a kill left half done."""
        for replaced in self.home.glob(".step-*.replaced"):
            path = replaced.with_name(replaced.stem.removeprefix("."))
            if not path.exists():
                replaced.rename(path)
        for leftover in self.home.glob(".step-*"):
            shutil.rmtree(leftover, ignore_errors=True)

    def publish(self, manifest: Manifest) -> None:
        """Gives a partial folder its manifest, and then its name. Until then no reader takes it for a checkpoint."""
        partial = self.partial(manifest.step)
        (partial / MANIFEST).write_bytes(encode(manifest))
        flush(partial / MANIFEST)
        flush(partial)

        path = self.path(manifest.step)
        replaced = path.with_name(f".{path.name}.replaced")
        if path.exists():
            path.rename(replaced)
        partial.rename(path)
        flush(self.home)
        if replaced.exists():
            self._delete(replaced)

    def remove(self, step: int) -> None:
        self._delete(self.path(step))

    def _delete(self, path: Path) -> None:
        # Renamed first, so that a kill leaves no half of a checkpoint under a name that counts.
        doomed = path.rename(path.with_name(f".{path.name.removeprefix('.')}.old"))
        shutil.rmtree(doomed, ignore_errors=True)

    def set_aside(self, paths: Iterable[Path], label: str) -> Path:
        """Moves things of an abandoned history to a folder in the run's, where nothing prunes them."""
        aside = self.run_dir / ASIDE / label
        for path in paths:
            target = aside / path.relative_to(self.run_dir)
            target.parent.mkdir(parents=True, exist_ok=True)
            path.rename(target)
        return aside
