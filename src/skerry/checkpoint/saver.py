"""Saving: each rank writes its own parts, in the background, and rank 0 publishes them once all are whole."""

import logging
import os
import shutil
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch

from skerry.checkpoint import folder
from skerry.checkpoint.files import write_parts
from skerry.checkpoint.manifest import FileFacts, RunFacts, Snapshot, SyncRecord
from skerry.checkpoint.remote import Remote
from skerry.checkpoint.store import Saved
from skerry.checkpoint.together import on_rank_zero, together
from skerry.config import Config, dump_config
from skerry.config.checkpoint import CheckpointConfig
from skerry.data.loader import Data
from skerry.data.tokenizer import Tokenizer
from skerry.errors import InputError, RunError
from skerry.metrics.observer import Observer
from skerry.models.spec import ModelSpec
from skerry.parallel.device import host_buffer, synchronize
from skerry.parallel.parts import Part
from skerry.parallel.world import Channel, World

log = logging.getLogger(__name__)


class Resumed(NamedTuple):
    """The checkpoint that the run folder had at the start."""

    step: int
    done: bool


@dataclass(frozen=True)
class _Job:
    """One save, as the training thread hands it to the writer thread."""

    parts: Mapping[str, Part]
    snapshot: Snapshot
    started: float
    released: threading.Event = field(default_factory=threading.Event)
    """Set once a blocking save may let training go on: the parts are staged or published, or the save failed."""


class Saver:
    """Every method is collective. A save that fails is reported, and training goes on.

    It belongs to the training thread, and lends its host buffers to the writer thread from `save` until `wait`.
    """

    def __init__(
        self,
        config: Config,
        world: World,
        spec: ModelSpec,
        data: Data,
        observer: Observer,
        saved: Saved | None,
    ) -> None:
        self._config = config.checkpoint
        self._world = world
        self._data = data
        self._observer = observer
        self._home = Path(config.run.dir) / "checkpoints"
        self._run_facts = RunFacts(
            model=spec.describe(),
            data=data.fingerprint,
            tokenizer=data.tokenizer.fingerprint if data.tokenizer else None,
            origin=config.checkpoint.resume,
            config=config.model_dump(mode="json", exclude_none=True),
        )
        url = config.checkpoint.remote
        remote = Remote(url, config.data.retries) if url else None
        self._writer = _Writer(config.checkpoint, world, self._home, remote, data.tokenizer, observer)
        self._buffers: dict[str, torch.Tensor] = {}
        self._saved_at = time.monotonic()

        self.newest: Resumed | None = None
        if saved and saved.path.parent == self._home:
            self.newest = Resumed(saved.step, saved.meta["sync"]["done"])

        def prepare() -> None:
            """Finds out now what would otherwise fail at the first save."""
            self._check_stage_dir()
            if world.rank == 0:
                self._check_room(folder.expected_bytes(config, spec.parameters))
                if remote:
                    remote.check_writable()
                self._set_aside_after(saved.step if saved else -1)
                (self._home.parent / "config.toml").write_text(dump_config(config), encoding="utf-8")

        together(world.host, prepare)

    def _check_stage_dir(self) -> None:
        stage = self._config.stage_dir
        if not stage:
            return
        probe = Path(stage) / f".writable-{os.getpid()}"
        try:
            Path(stage).mkdir(parents=True, exist_ok=True)
            probe.touch()
            probe.unlink()
        except OSError as error:
            raise InputError(f"cannot write to checkpoint.stage_dir = {stage!r}: {error.strerror}.") from None

    def _check_room(self, needed: int) -> None:
        free = shutil.disk_usage(self._home).free
        if self._config.enabled and needed > free:
            raise InputError(
                f"a checkpoint takes about {needed / 1e6:,.0f} MB, and {self._home} has {free / 1e6:,.0f} MB free. "
                "Make room, or choose another run.dir."
            )

    def _set_aside_after(self, resumed_step: int) -> None:
        """Left in place, later checkpoints would pass for the newest, and this job's would be pruned."""
        later = [self._home / f"step-{step}" for step in folder.steps_in(self._home) if step > resumed_step]
        if later:
            aside = folder.set_aside(self._home.parent, later)
            log.warning("checkpoints after the one resumed from are now in %s.", aside)

    def due(self, before: int, step: int) -> bool:
        """Whether to save, having gone from step `before` to `step`. On this rank's clock; the loop has ranks agree."""
        minutes = self._config.minutes
        if minutes is not None and time.monotonic() - self._saved_at > 60 * minutes:
            return True
        every = self._config.every
        return every > 0 and before // every < step // every

    def save(self, state: Callable[[], tuple[dict[str, Part], SyncRecord]], last: bool) -> None:
        """`state` gives the tensors and the sync's JSON. The `last` save is waited for, and must succeed."""
        if not self._config.enabled:
            return
        started = time.monotonic()
        with self._observer.section("checkpoint"):
            parts, sync = state()
            self.wait()  # The save before may still be reading the buffers.
            parts = {name: part for name, part in parts.items() if part.primary and part.box.numel}
            snapshot: Snapshot = {
                **self._run_facts,
                "step": sync["step"],
                "sync": sync,
                "shard_sizes": dict(self._data.shard_sizes),  # A copy, as the loader's threads add to it.
            }
            background = self._config.asynchronous and not last
            if background:
                parts = self._copy_to_host(parts)
            job = _Job(parts, snapshot, started)
            self._writer.start(job)
            if not background:
                job.released.wait()
            self._saved_at = time.monotonic()
        self._observer.event("save", step=sync["step"], stall_s=round(self._saved_at - started, 4))

        if last:
            error = self._writer.join()
            if error:
                raise RunError(f"step {sync['step']}, the last, was not saved: {error}. Earlier ones are whole.")

    def _copy_to_host(self, parts: Mapping[str, Part]) -> dict[str, Part]:
        """Copies that training leaves alone. Buffers are reused by name, and those not needed again are dropped."""
        spare = self._buffers
        self._buffers = {}
        for name, part in parts.items():
            buffer = spare.pop(name, None)
            if buffer is None:
                buffer = host_buffer(part.box.shape, part.tensor.dtype, self._world.device)
            self._buffers[name] = buffer.copy_(part.tensor, non_blocking=True)
        synchronize(self._world.device)
        return {name: part.holding(self._buffers[name]) for name, part in parts.items()}

    def wait(self) -> None:
        """Until the latest save has ended, with its upload."""
        self._writer.join()


class _Writer:
    """Writes, publishes and uploads one checkpoint at a time, on a thread of its own.

    The training thread calls `start` and `join`. The other methods run on the writer thread, which alone uses the
    channel and the remote, and owns `_error` until it is joined.
    """

    def __init__(
        self,
        config: CheckpointConfig,
        world: World,
        home: Path,
        remote: Remote | None,
        tokenizer: Tokenizer | None,
        observer: Observer,
    ) -> None:
        self._config = config
        self._rank = world.rank
        self._home = home
        self._remote = remote
        self._tokenizer = tokenizer
        self._observer = observer
        # On `world.host`, this thread's collectives would interleave with the training thread's.
        self._channel = Channel(world.size)
        self._thread: threading.Thread | None = None
        self._error: str | None = None

    def start(self, job: _Job) -> None:
        """The job before must have been joined."""
        self._error = None
        self._thread = threading.Thread(target=self._run, args=(job,), name="skerry-checkpoint", daemon=True)
        self._thread.start()

    def join(self) -> str | None:
        """Waits for the latest job. Returns why it failed, if it did."""
        if self._thread:
            self._thread.join()
        return self._error

    def _run(self, job: _Job) -> None:
        step = job.snapshot["step"]
        path = self._home / f"step-{step}"
        partial = self._home / f".step-{step}.partial"
        name = f"rank-{self._rank:05}.safetensors"
        stage = self._config.stage_dir
        staged = Path(stage) / f"skerry-{os.getpid()}-{name}" if stage else None
        try:
            files_by_rank = together(self._channel, lambda: self._write(job, partial / name, staged))
            files = {file: facts for own in files_by_rank for file, facts in own.items()}
            on_rank_zero(self._channel, self._rank, lambda: self._publish(partial, path, job.snapshot, files))
            job.released.set()

            size = sum(facts["bytes"] for facts in files.values())
            seconds = round(time.monotonic() - job.started, 3)
            self._observer.event("checkpoint", step=step, bytes=size, seconds=seconds)
            if self._remote:
                self._upload(self._remote, path, step, list(files_by_rank[self._rank]))
        except Exception as error:
            self._error = str(error)
            if self._rank == 0:
                shutil.rmtree(partial, ignore_errors=True)
                self._observer.event("checkpoint", step=step, error=self._error)
                log.warning("the checkpoint of step %d was not saved: %s. Earlier ones are whole.", step, error)
        finally:
            if staged:
                staged.unlink(missing_ok=True)
            job.released.set()

    def _write(self, job: _Job, target: Path, staged: Path | None) -> dict[str, FileFacts]:
        """This rank's files: its parts, by way of `staged` if there is one, and on rank 0 the tokenizer."""
        partial = target.parent
        partial.mkdir(exist_ok=True)
        files = {target.name: write_parts(staged or target, job.parts)}
        if staged:
            job.released.set()
            shutil.copyfile(staged, target)
            folder.flush(target)
        if self._rank == 0 and self._tokenizer:
            self._tokenizer.save(partial / "tokenizer")
            for file in (partial / "tokenizer").iterdir():
                folder.flush(file)
                files[f"tokenizer/{file.name}"] = folder.describe_file(file)
        return files

    def _publish(self, partial: Path, path: Path, snapshot: Snapshot, files: dict[str, FileFacts]) -> None:
        folder.publish(partial, path, snapshot, files)
        folder.prune(self._home, self._config)

    def _upload(self, remote: Remote, path: Path, step: int, own_files: list[str]) -> None:
        """Each rank uploads what it wrote, and then rank 0 the manifest. Collective."""

        def finish() -> None:
            remote.upload(path, [folder.MANIFEST])
            remote.prune(self._config, step)

        try:
            together(self._channel, lambda: remote.upload(path, own_files))
            on_rank_zero(self._channel, self._rank, finish)
        except (InputError, RunError) as error:
            raise RunError(f"it is in {path}, but its copy to checkpoint.remote failed: {error}") from None
