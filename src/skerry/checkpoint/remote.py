"""Copies of checkpoints in any fsspec storage. The manifest goes last, and leaves first."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from skerry.checkpoint import folder
from skerry.config.checkpoint import CheckpointConfig
from skerry.data.files import retried
from skerry.errors import InputError

T = TypeVar("T")


class Remote:
    """A folder of `step-N` folders at a URL. Only one that has its manifest counts as a checkpoint."""

    def __init__(self, url: str, retries: int) -> None:
        import fsspec

        self.url = url.rstrip("/")
        self._retries = retries
        try:
            self._storage, self._root = fsspec.core.url_to_fs(self.url, skip_instance_cache=True)
        except (ValueError, ImportError) as error:
            raise InputError(f"cannot use {url} for checkpoints: {error}.") from None

    def _retried(self, action: Callable[[], T]) -> T:
        return retried(action, self.url, self._retries)

    def check_writable(self) -> None:
        try:
            self._storage.makedirs(self._root, exist_ok=True)
            self._storage.pipe_file(f"{self._root}/.writable", b"")
            self._storage.rm(f"{self._root}/.writable")
        except Exception as error:  # Each storage library has errors of its own.
            raise InputError(f"cannot write to checkpoint.remote = {self.url!r}: {error}.") from None

    def steps(self) -> list[int]:
        self._storage.invalidate_cache()
        manifests = self._retried(lambda: self._storage.glob(f"{self._root}/step-*/{folder.MANIFEST}"))
        steps = [folder.step_of(manifest.split("/")[-2]) for manifest in manifests]
        return [step for step in steps if step is not None]

    def upload(self, path: Path, names: Iterable[str]) -> None:
        """Copies these files of the checkpoint at `path`."""
        for name in names:
            self._put(path / name, f"{self._root}/{path.name}/{name}")

    def _put(self, source: Path, target: str) -> None:
        parent = target.rpartition("/")[0]
        self._retried(lambda: self._storage.makedirs(parent, exist_ok=True))
        self._retried(lambda: self._storage.put_file(str(source), target))

    def download(self, name: str, path: Path) -> None:
        """Fetches a checkpoint into `path`. Raises Damaged if it is not all there."""

        def fetch(file: str) -> None:
            target = path / file
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                self._retried(lambda: self._storage.get_file(f"{self._root}/{name}/{file}", str(target)))
            except InputError:
                raise folder.Damaged(f"{file} cannot be fetched") from None

        fetch(folder.MANIFEST)
        for file in folder.read_manifest(path)["files"]:
            fetch(file)

    def prune(self, config: CheckpointConfig, newest: int) -> None:
        """Later steps than `newest` are of a history that was abandoned, and are left alone."""
        steps = [step for step in self.steps() if step <= newest]
        for step in folder.expendable(steps, config):
            self._remove(f"{self._root}/step-{step}")

    def _remove(self, checkpoint: str) -> None:
        self._retried(lambda: self._storage.rm(f"{checkpoint}/{folder.MANIFEST}"))
        self._retried(lambda: self._storage.rm(checkpoint, recursive=True))
