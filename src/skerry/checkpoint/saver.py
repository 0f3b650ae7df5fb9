"""Saving: each rank writes its own parts, in the background, and rank 0 publishes them once all are whole."""

import logging
import os
import shutil
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from skerry.checkpoint import folder
from skerry.checkpoint.files import write_parts
from skerry.checkpoint.manifest import SyncRecord
from skerry.checkpoint.remote import Remote
from skerry.checkpoint.resume import together
from skerry.checkpoint.store import Saved
from skerry.config import Config, dump_config
from skerry.data.loader import Data
from skerry.errors import InputError, RunError
from skerry.metrics.observer import Observer
from skerry.models.spec import ModelSpec
from skerry.parallel.device import host_buffer, synchronize
from skerry.parallel.parts import Part
from skerry.parallel.world import Channel, World

log = logging.getLogger(__name__)


class Saver:
    """Every method is collective. A save that fails is reported, and training goes on."""

    def __init__(
        self,
        config: Config,
        world: World,
        spec: ModelSpec,
        data: Data,
        observer: Observer,
        saved: Saved | None,
    ) -> None:
        self._config, self._world, self._data, self._observer = config.checkpoint, world, data, observer
        self._home = Path(config.run.dir) / "checkpoints"
        self._meta = {
            "model": spec.describe(),
            "data": data.fingerprint,
            "tokenizer": data.tokenizer and data.tokenizer.fingerprint,
            "origin": config.checkpoint.resume,
            "config": config.model_dump(mode="json", exclude_none=True),
        }
        self._remote = Remote(url, config.data.retries) if (url := config.checkpoint.remote) else None
        self._channel = Channel(world.size)
        self._buffers: dict[str, torch.Tensor] = {}
        self._thread: threading.Thread | None = None
        self._error: str | None = None
        self._saved_at = time.monotonic()
        self.newest = (saved.step, saved.meta["sync"]["done"]) if saved and saved.path.parent == self._home else None
        """The step that the run folder had a checkpoint of at the start, and whether the run was done then."""
        together(world.host, lambda: self._prepare(config, spec, saved))

    def _prepare(self, config: Config, spec: ModelSpec, saved: Saved | None) -> None:
        """Finds out now what would otherwise fail at the first save."""
        if stage := self._config.stage_dir:
            try:
                Path(stage).mkdir(parents=True, exist_ok=True)
                (probe := Path(stage) / f".writable-{os.getpid()}").touch()
                probe.unlink()
            except OSError as error:
                raise InputError(f"cannot write to checkpoint.stage_dir = {stage!r}: {error.strerror}.") from None
        if self._world.rank:
            return
        needed, free = folder.expected_bytes(config, spec.parameters), shutil.disk_usage(self._home).free
        if self._config.enabled and needed > free:
            raise InputError(
                f"a checkpoint takes about {needed / 1e6:,.0f} MB, and {self._home} has {free / 1e6:,.0f} MB free. "
                "Make room, or choose another run.dir."
            )
        if self._remote:
            self._remote.check_writable()
        if later := [step for step in folder.steps_in(self._home) if step > (saved.step if saved else -1)]:
            aside = folder.set_aside(self._home.parent, [self._home / f"step-{step}" for step in later])
            log.warning("checkpoints after the one resumed from are now in %s.", aside)
        (self._home.parent / "config.toml").write_text(dump_config(config), encoding="utf-8")

    def due(self, before: int, step: int) -> bool:
        """On this rank's clock; the loop has the ranks agree."""
        every, minutes = self._config.every, self._config.minutes
        by_time = minutes is not None and time.monotonic() - self._saved_at > 60 * minutes
        return by_time or (every > 0 and before // every < step // every)

    def save(self, state: Callable[[], tuple[dict[str, Part], SyncRecord]], last: bool) -> None:
        """`state` gives the tensors and the sync's JSON. The `last` save is waited for, and must succeed."""
        if not self._config.enabled:
            return
        started = time.monotonic()
        with self._observer.section("checkpoint"):
            parts, sync = state()
            self.wait()
            parts = {name: part for name, part in parts.items() if part.primary and part.box.numel}
            meta = self._meta | {
                "step": sync["step"],
                "sync": sync,
                "shard_sizes": dict(self._data.shard_sizes),
            }
            background = self._config.asynchronous and not last
            written = threading.Event()
            job = (self._copied(parts) if background else parts, meta, started, written)
            self._error = None
            self._thread = threading.Thread(target=self._write, args=job, name="skerry-checkpoint", daemon=True)
            self._thread.start()
            if not background:
                written.wait()
            self._saved_at = time.monotonic()
        self._observer.event("save", step=sync["step"], stall_s=round(self._saved_at - started, 4))
        if last:
            self.wait()
            if self._error:
                raise RunError(f"step {sync['step']}, the last, was not saved: {self._error}. Earlier ones are whole.")

    def _copied(self, parts: Mapping[str, Part]) -> dict[str, Part]:
        before, self._buffers = self._buffers, {}
        for name, part in parts.items():
            buffer = before.pop(name, None)
            if buffer is None:
                buffer = host_buffer(part.box.shape, part.tensor.dtype, self._world.device)
            self._buffers[name] = buffer.copy_(part.tensor, non_blocking=True)
        synchronize(self._world.device)
        return {name: part.holding(self._buffers[name]) for name, part in parts.items()}

    def _write(self, parts: Mapping[str, Part], meta: dict[str, Any], started: float, written: threading.Event) -> None:
        rank, step, stage = self._world.rank, meta["step"], self._config.stage_dir
        path, partial = self._home / f"step-{step}", self._home / f".step-{step}.partial"
        name = f"rank-{rank:05}.safetensors"
        staged = Path(stage) / f"skerry-{os.getpid()}-{name}" if stage else None

        def write() -> dict[str, Any]:
            partial.mkdir(exist_ok=True)
            files = {name: write_parts(staged or partial / name, parts)}
            if staged:
                written.set()
                folder.flush(shutil.copyfile(staged, partial / name))
            if rank == 0 and self._data.tokenizer:
                self._data.tokenizer.save(partial / "tokenizer")
                for file in (partial / "tokenizer").iterdir():
                    folder.flush(file)
                    files[f"tokenizer/{file.name}"] = folder.describe_file(file)
            return files

        def publish() -> None:
            folder.publish(partial, path, meta | {"files": files})
            folder.prune(self._home, self._config)

        try:
            ranks = together(self._channel, write)
            files = {file: facts for own in ranks for file, facts in own.items()}
            together(self._channel, None if rank else publish)
            written.set()
            size = sum(facts["bytes"] for facts in files.values())
            self._observer.event("checkpoint", step=step, bytes=size, seconds=round(time.monotonic() - started, 3))
            self._upload(path, list(ranks[rank]))
        except Exception as error:
            self._error = str(error)
            if rank == 0:
                shutil.rmtree(partial, ignore_errors=True)
                self._observer.event("checkpoint", step=step, error=self._error)
                log.warning("the checkpoint of step %d was not saved: %s. Earlier ones are whole.", step, error)
        finally:
            if staged:
                staged.unlink(missing_ok=True)
            written.set()

    def _upload(self, path: Path, names: list[str]) -> None:
        if (remote := self._remote) is None:
            return

        def finish() -> None:
            remote.upload(path, [folder.MANIFEST])
            remote.prune(self._config, folder.step_of(path.name) or 0)

        try:
            together(self._channel, lambda: remote.upload(path, names))
            together(self._channel, None if self._world.rank else finish)
        except (InputError, RunError) as error:
            raise RunError(f"it is in {path}, but its copy to checkpoint.remote failed: {error}") from None

    def wait(self) -> None:
        if self._thread:
            self._thread.join()
