"""Copies of checkpoints in a folder or at a URL. The manifest goes last, and leaves first."""

import secrets
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TypeVar

from skerry.checkpoint.format.lineage import Lineage
from skerry.checkpoint.format.manifest import MANIFEST, Manifest, decode
from skerry.checkpoint.history import folder
from skerry.checkpoint.history.catalogue import LINEAGE, encode_lineage, step_of
from skerry.errors import Damaged, InputError, first_line
from skerry.redaction import redacted
from skerry.storage import urls
from skerry.storage.bucket import Bucket, folder_of, is_bucket
from skerry.storage.retrying import retried

T = TypeVar("T")
_JSON_LIMIT = 1 << 30


class Remote:
    """A `catalogue.Shelf` at a URL."""

    def __init__(self, url: str, retries: int) -> None:
        self.url = url.rstrip("/")
        self._retries = retries
        self._objects = Bucket(self.url, urls.TIMEOUT) if is_bucket(self.url) else urls.Filesystem(self.url)
        self._folder = folder_of(self.url)
        self._manifests: dict[int, Manifest] = {}  # Pruning looks at them all, after every save.

    def __str__(self) -> str:
        return redacted(self.url)

    def _retried(self, action: Callable[[], T]) -> T:
        return retried(action, self.url, self._retries, "use")

    def _read(self, key: str) -> bytes | None:
        raw = self._retried(partial(self._objects.get, key, _JSON_LIMIT))
        return None if raw is None else bytes(raw)

    def check_writable(self) -> None:
        if self._folder and self._folder.name == folder.HOME and self._folder.with_name(".lock").exists():
            raise InputError(f"checkpoint.remote = {self.url!r} is a run folder's own. Choose a folder outside it.")
        probe = f".writable-{secrets.token_hex(4)}"
        try:
            self._objects.put(probe, b"")
            self._objects.delete([probe])
        except Exception as error:  # Each storage library has errors of its own.
            raise InputError(f"cannot write to checkpoint.remote = {self.url!r}: {first_line(error)}.") from None

    def steps(self) -> list[int]:
        steps = {step_of(key.partition("/")[0]) for key in self._retried(self._objects.sizes)}
        return [step for step in steps if step is not None]

    def manifest(self, step: int) -> Manifest:
        if step not in self._manifests:
            self._manifests[step] = decode(self._read(f"step-{step}/{MANIFEST}"), f"{self.url}/step-{step}")
        return self._manifests[step]

    def read_lineage(self) -> bytes | None:
        return self._read(LINEAGE)

    def write_lineage(self, lineage: Lineage) -> None:
        if self._folder:
            self._retried(partial(folder.write_whole, self._folder / LINEAGE, encode_lineage(lineage)))
        else:
            self._retried(partial(self._objects.put, LINEAGE, encode_lineage(lineage)))

    def upload(self, path: Path, names: Iterable[str]) -> None:
        """Copies these files of the checkpoint at `path`."""
        for name in names:
            self._retried(partial(self._objects.upload, f"{path.name}/{name}", path / name))

    def download(self, name: str, path: Path) -> None:
        """Fetches a checkpoint into `path`. Raises Damaged if it is not all there."""

        def fetch(file: str) -> None:
            target = path / file
            target.parent.mkdir(parents=True, exist_ok=True)
            target.unlink(missing_ok=True)
            try:
                urls.download(f"{self.url}/{name}/{file}", target, self._retries)
            except InputError:
                raise Damaged(f"{file} cannot be fetched") from None

        fetch(MANIFEST)
        for file in folder.read_manifest(path).files:
            fetch(file)

    def _keys(self, step: int) -> list[str]:
        """The manifest first."""
        self._manifests.pop(step, None)
        keys = self._retried(partial(self._objects.sizes, f"step-{step}"))
        return sorted(keys, key=lambda key: not key.endswith(f"/{MANIFEST}"))

    def remove(self, step: int) -> None:
        """Whatever there is of it."""
        self._retried(partial(self._objects.delete, self._keys(step)))

    def set_aside(self, step: int, label: str) -> None:
        """Moves it to where nothing prunes it or writes over it."""
        aside = f"{folder.ASIDE}/{label}"
        keys = self._keys(step)
        if self._folder:
            (self._folder / aside).mkdir(parents=True, exist_ok=True)
            (self._folder / f"step-{step}").rename(self._folder / aside / f"step-{step}")
            return
        for key in reversed(keys):
            self._retried(partial(self._objects.copy, key, f"{aside}/{key}"))
        self.remove(step)
