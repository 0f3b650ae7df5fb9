"""Copies of checkpoints in any fsspec storage. The manifest goes last, and leaves first.

Only calls that take a path as it is written are used: fsspec's `rm`, `mv` and `glob` read brackets as patterns.
"""

import secrets
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from skerry.checkpoint.format.lineage import Lineage
from skerry.checkpoint.format.manifest import MANIFEST, Manifest, decode
from skerry.checkpoint.history import folder
from skerry.checkpoint.history.catalogue import LINEAGE, encode_lineage, step_of
from skerry.errors import Damaged, InputError
from skerry.redaction import redacted
from skerry.storage.bucket import SCHEMES
from skerry.storage.retrying import retried

T = TypeVar("T")


class Remote:
    """A `catalogue.Shelf` at a URL."""

    def __init__(self, url: str, retries: int) -> None:
        import fsspec
        from fsspec.implementations.local import LocalFileSystem

        self.url = url.rstrip("/")
        self._retries = retries
        try:
            self._storage, self._root = fsspec.core.url_to_fs(self.url, skip_instance_cache=True)
        except (ValueError, ImportError) as error:
            raise InputError(f"cannot use {url} for checkpoints: {error}.") from None
        self._is_folder = isinstance(self._storage, LocalFileSystem)
        self._manifests: dict[int, Manifest] = {}  # Pruning looks at them all, after every save.

    def __str__(self) -> str:
        return redacted(self.url)

    def _make_folder(self, path: str) -> None:
        """A bucket has none, and its library would try to create the bucket itself."""
        if self.url.partition("://")[0] not in (*SCHEMES, "gcs"):
            self._storage.makedirs(path, exist_ok=True)

    def _retried(self, action: Callable[[], T]) -> T:
        return retried(action, self.url, self._retries)

    def _if_there(self, action: Callable[[], T]) -> T | None:
        def attempt() -> T | None:
            self._storage.invalidate_cache()
            with suppress(FileNotFoundError, NotADirectoryError):
                return action()
            return None

        return self._retried(attempt)

    def _path(self, step: int) -> str:
        return f"{self._root}/step-{step}"

    def check_writable(self) -> None:
        if self._is_folder and Path(self._root).name == folder.HOME and Path(self._root).with_name(".lock").exists():
            raise InputError(f"checkpoint.remote = {self.url!r} is a run folder's own. Choose a folder outside it.")
        probe = f"{self._root}/.writable-{secrets.token_hex(4)}"
        try:
            self._make_folder(self._root)
            self._storage.pipe_file(probe, b"")
            self._storage.rm_file(probe)
        except Exception as error:  # Each storage library has errors of its own.
            raise InputError(f"cannot write to checkpoint.remote = {self.url!r}: {error}.") from None

    def steps(self) -> list[int]:
        paths = self._if_there(lambda: self._storage.ls(self._root, detail=False)) or []
        steps = [step_of(path.rstrip("/").rpartition("/")[2]) for path in paths]
        return [step for step in steps if step is not None]

    def manifest(self, step: int) -> Manifest:
        if step not in self._manifests:
            raw = self._if_there(lambda: self._storage.cat_file(f"{self._path(step)}/{MANIFEST}"))
            self._manifests[step] = decode(raw, f"{self.url}/step-{step}")
        return self._manifests[step]

    def read_lineage(self) -> bytes | None:
        return self._if_there(lambda: self._storage.cat_file(f"{self._root}/{LINEAGE}"))

    def write_lineage(self, lineage: Lineage) -> None:
        content = encode_lineage(lineage)
        if self._is_folder:
            self._retried(lambda: folder.write_whole(Path(self._root, LINEAGE), content))
        else:
            self._retried(lambda: self._storage.pipe_file(f"{self._root}/{LINEAGE}", content))

    def upload(self, path: Path, names: Iterable[str]) -> None:
        """Copies these files of the checkpoint at `path`."""
        for name in names:
            self._put(path / name, f"{self._root}/{path.name}/{name}")

    def _put(self, source: Path, target: str) -> None:
        parent = target.rpartition("/")[0]
        self._retried(lambda: self._make_folder(parent))
        self._retried(lambda: self._storage.put_file(str(source), target))

    def download(self, name: str, path: Path) -> None:
        """Fetches a checkpoint into `path`. Raises Damaged if it is not all there."""

        def fetch(file: str) -> None:
            target = path / file
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                self._retried(lambda: self._storage.get_file(f"{self._root}/{name}/{file}", str(target)))
            except InputError:
                raise Damaged(f"{file} cannot be fetched") from None

        fetch(MANIFEST)
        for file in folder.read_manifest(path)["files"]:
            fetch(file)

    def _files(self, step: int) -> list[str]:
        """The manifest first."""
        files = self._if_there(lambda: self._storage.find(self._path(step))) or []
        return sorted(files, key=lambda file: not file.endswith(f"/{MANIFEST}"))

    def remove(self, step: int) -> None:
        """Whatever there is of it."""
        self._manifests.pop(step, None)
        for file in self._files(step):
            self._if_there(lambda: self._storage.rm_file(file))  # noqa: B023
        for emptied in (f"{self._path(step)}/tokenizer", self._path(step)):
            with suppress(Exception):  # A bucket has no folders, and each library says so in its own way.
                self._storage.rmdir(emptied)

    def set_aside(self, step: int, label: str) -> None:
        """Moves it to where nothing prunes it or writes over it."""
        aside = f"{self._root}/{folder.ASIDE}/{label}/step-{step}"
        if self._is_folder:
            Path(aside).parent.mkdir(parents=True, exist_ok=True)
            Path(self._path(step)).rename(aside)
        else:
            for file in reversed(self._files(step)):
                self._copy(file, aside + file.rpartition(f"/step-{step}")[2])
        self.remove(step)

    def _copy(self, source: str, target: str) -> None:
        self._retried(lambda: self._make_folder(target.rpartition("/")[0]))
        self._retried(lambda: self._storage.cp_file(source, target))
