"""The thread that writes a checkpoint: each rank its own parts, which rank 0 publishes once all are whole."""

import logging
import secrets
import shutil
import threading
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from skerry.checkpoint.format.lineage import Abandoned
from skerry.checkpoint.format.manifest import FileFacts, Manifest
from skerry.checkpoint.format.tensors import write_parts
from skerry.checkpoint.history import folder
from skerry.checkpoint.history.history import DISK_FULL, History
from skerry.data.tokens.tokenizer import Tokenizer
from skerry.errors import InputError, RunError
from skerry.metrics.observer import Observer
from skerry.parallel.channel import Channel
from skerry.parallel.parts import Part
from skerry.parallel.world import World

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SaveJob:
    """One save, as the training thread hands it to the writer thread."""

    parts: dict[str, Part]
    manifest: Manifest
    """But for its files and its lineage."""
    abandoned: Abandoned | None
    sound_until: int
    started: float
    is_background: bool
    released: threading.Event = field(default_factory=threading.Event)
    """Set once the parts may change again: they are staged or published, or the save failed."""

    def release(self) -> None:
        if self.is_background:  # It is never tried again, and its upload should not keep them in memory.
            self.parts.clear()
        self.released.set()


class SaveFailure(NamedTuple):
    message: str
    is_on_disk: bool
    """Only its copy to the remote failed."""


class SaveThread:
    """Writes, publishes and uploads one checkpoint at a time, on a thread of its own.

    The training thread calls `start` and `join`, and may read `failed_at`. The other methods run on the writer
    thread, which alone uses the channel, and owns the history and `_failure` until it is joined.
    """

    def __init__(
        self, history: History, world: World, stage_dir: str | None, tokenizer: Tokenizer | None, observer: Observer
    ) -> None:
        self._history = history
        self._rank = world.rank
        self._tokenizer = tokenizer
        self._observer = observer
        self._file_name = f"rank-{world.rank:05}.safetensors"
        # Jobs in different containers may share the folder, and a process id.
        self._staged = Path(stage_dir) / f"skerry-{secrets.token_hex(6)}-{self._file_name}" if stage_dir else None
        # On `world.host`, this thread's collectives would interleave with the training thread's.
        self._channel = Channel(world.size)
        self._thread: threading.Thread | None = None
        self._failure: SaveFailure | None = None
        self._other_bytes = 0  # Of the last checkpoint, beside its tensors.
        self.failed_at: float | None = None
        """When the latest job failed to reach the disk, if it did."""

    def start(self, job: SaveJob) -> None:
        """The job before must have been joined."""
        self._failure = None
        self.failed_at = None
        self._thread = threading.Thread(target=self._run, args=(job,), name="skerry-checkpoint", daemon=True)
        self._thread.start()

    def join(self) -> SaveFailure | None:
        """Waits for the latest job."""
        if self._thread:
            self._thread.join()
        return self._failure

    def _run(self, job: SaveJob) -> None:
        step = job.manifest.step
        is_on_disk = False
        try:
            own_files = self._save(job)
            is_on_disk = True
            if self._history.remote:
                self._upload(job, own_files)
        except Exception as error:
            self._failure = SaveFailure(str(error), is_on_disk)
            if self._rank == 0:
                self._observer.event("checkpoint", step=step, error=str(error))
                log.warning("the checkpoint of step %d was not saved: %s. Earlier ones are whole.", step, error)
            if not is_on_disk:
                self.failed_at = time.monotonic()
        finally:
            if self._staged:
                self._staged.unlink(missing_ok=True)
            job.release()

    def _save(self, job: SaveJob) -> list[str]:
        """Returns the files that this rank wrote. Collective."""
        history = self._history
        step = job.manifest.step
        tensor_bytes = self._channel.sum(sum(part.tensor.nbytes for part in job.parts.values()))
        if job.abandoned:
            history.abandoned = job.abandoned.together_with(history.abandoned)

        if staged := self._staged:
            staged_facts = self._channel.on_all_ranks(lambda: write_parts(staged, job.parts))[self._rank]
            job.release()

        def write_own() -> dict[str, FileFacts]:
            partial = history.folder.partial(step)
            partial.mkdir(exist_ok=True)
            target = partial / self._file_name
            if not staged:
                return {target.name: write_parts(target, job.parts)} | self._write_tokenizer(partial)
            shutil.copyfile(staged, target)
            folder.flush(target)
            return {target.name: staged_facts} | self._write_tokenizer(partial)

        self._channel.on_rank_zero(lambda: history.make_room(tensor_bytes + self._other_bytes, job.sound_until))
        while True:
            try:
                files_by_rank = self._channel.on_all_ranks(write_own)
                files = {file: facts for own in files_by_rank for file, facts in own.items()}
                self._channel.on_rank_zero(lambda: history.publish(replace(job.manifest, files=files), job.sound_until))  # noqa: B023
                break
            except Exception as error:
                self._channel.on_rank_zero(lambda: shutil.rmtree(history.folder.partial(step), ignore_errors=True))
                is_full = isinstance(error, OSError) and error.errno in DISK_FULL
                if not is_full or not self._channel.on_rank_zero(lambda: history.drop_one(job.sound_until)):
                    raise
        job.release()

        size = sum(facts["bytes"] for facts in files.values())
        self._other_bytes = size - tensor_bytes
        self._observer.event("checkpoint", step=step, bytes=size, seconds=round(time.monotonic() - job.started, 3))
        return list(files_by_rank[self._rank])

    def _write_tokenizer(self, partial: Path) -> dict[str, FileFacts]:
        files = {}
        if self._rank == 0 and self._tokenizer:
            self._tokenizer.save(partial / "tokenizer")
            for file in (partial / "tokenizer").iterdir():
                folder.flush(file)
                files[f"tokenizer/{file.name}"] = folder.describe_file(file)
        return files

    def _upload(self, job: SaveJob, own_files: list[str]) -> None:
        """Each rank uploads what it wrote, and then rank 0 the manifest. Collective."""
        history = self._history
        remote = history.remote
        assert remote
        step = job.manifest.step
        path = history.folder.path(step)
        try:
            self._channel.on_rank_zero(lambda: history.begin_upload(step))
            self._channel.on_all_ranks(lambda: remote.upload(path, own_files))
            self._channel.on_rank_zero(lambda: history.finish_upload(step, job.sound_until))
        except (InputError, RunError, OSError) as error:
            raise RunError(f"it is in {path}, but its copy to checkpoint.remote failed: {error}") from None
