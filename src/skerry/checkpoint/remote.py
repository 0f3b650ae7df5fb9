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
    def __init__(self, url: str, retries: int) -> None:
        import fsspec

        self.url, self._retries = url.rstrip("/"), retries
        try:
            self._storage, self._root = fsspec.core.url_to_fs(self.url, skip_instance_cache=True)
        except (ValueError, ImportError) as error:
            raise InputError(f"cannot use {url} for checkpoints: {error}.") from None

    def _do(self, action: Callable[[], T]) -> T:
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
        paths = self._do(lambda: self._storage.glob(f"{self._root}/step-*/{folder.MANIFEST}"))
        return [step for path in paths if (step := folder.step_of(path.split("/")[-2])) is not None]

    def upload(self, path: Path, names: Iterable[str]) -> None:
        for name in names:
            target = f"{self._root}/{path.name}/{name}"
            self._do(lambda: self._storage.makedirs(target.rpartition("/")[0], exist_ok=True))  # noqa: B023
            self._do(lambda: self._storage.put_file(str(path / name), target))  # noqa: B023

    def download(self, name: str, path: Path) -> None:
        """Fetches a checkpoint into `path`. Raises Damaged if it is not all there."""

        def fetch(file: str) -> None:
            (path / file).parent.mkdir(parents=True, exist_ok=True)
            try:
                self._do(lambda: self._storage.get_file(f"{self._root}/{name}/{file}", str(path / file)))
            except InputError:
                raise folder.Damaged(f"{file} cannot be fetched") from None

        fetch(folder.MANIFEST)
        for file in folder.read_manifest(path)["files"]:
            fetch(file)

    def prune(self, config: CheckpointConfig, newest: int) -> None:
        """Later steps than `newest` are of a history that was abandoned, and are left alone."""
        for step in folder.expendable([step for step in self.steps() if step <= newest], config):
            self._do(lambda: self._storage.rm(f"{self._root}/step-{step}/{folder.MANIFEST}"))  # noqa: B023
            self._do(lambda: self._storage.rm(f"{self._root}/step-{step}", recursive=True))  # noqa: B023
