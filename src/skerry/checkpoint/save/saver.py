"""The training thread's side of saving: when to, and what to do when it fails."""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import torch

from skerry.checkpoint.history.history import History
from skerry.checkpoint.save.state import TrainingState
from skerry.checkpoint.save.thread import SaveFailure, SaveJob, SaveThread
from skerry.config import Config
from skerry.data.tokens.tokenizer import Tokenizer
from skerry.errors import InputError, RunError
from skerry.metrics.observer import Observer
from skerry.parallel.device import host_buffers, synchronize
from skerry.parallel.parts import Part
from skerry.parallel.world import World
from skerry.ranges import Ranges

log = logging.getLogger(__name__)
_RETRY_SECONDS = 60.0
"""After a failed save, the next comes this soon, however far off it was."""
_NOTICEABLE_SECONDS = 5.0
_FAILURES_TO_TRAIN_ON = 2
"""In a row. After more, training waits for the disk."""


class Saver:
    """Every method is collective, but for `due` and `await_written`.

    It belongs to the training thread, and lends its host buffers to the writer thread from `save` until `wait`.
    """

    def __init__(
        self, config: Config, world: World, history: History, tokenizer: Tokenizer | None, observer: Observer
    ) -> None:
        self._config = config.checkpoint
        self._world = world
        self._history = history
        self._observer = observer
        self._thread = SaveThread(history, world, config.checkpoint.stage_dir, tokenizer, observer)
        self._buffers: dict[str, torch.Tensor] = {}
        self._released: threading.Event | None = None  # Of the latest save.
        self._has_warned_of_waiting = False
        self._saved_at = time.monotonic()
        self._failures = 0  # In a row, before the latest save.
        world.host.on_all_ranks(self._check_stage_dir)

    def _check_stage_dir(self) -> None:
        stage = self._config.stage_dir
        if not stage:
            return
        probe = Path(stage) / f".writable-{secrets.token_hex(6)}"
        try:
            Path(stage).mkdir(parents=True, exist_ok=True)
            probe.touch()
            probe.unlink()
        except OSError as error:
            raise InputError(f"cannot write to checkpoint.stage_dir = {stage!r}: {error.strerror}.") from None

    def due(self, before: int, step: int) -> bool:
        """Whether to save, having gone from step `before` to `step`. On this rank's clock; the loop has ranks agree."""
        now = time.monotonic()
        failed_at = self._thread.failed_at
        if failed_at is not None and now - failed_at > _RETRY_SECONDS:
            return True
        minutes = self._config.minutes
        if minutes and now - self._saved_at > 60 * minutes:
            return True
        every = self._config.every
        return every > 0 and before // every < step // every

    def save(self, state_of: Callable[[], TrainingState], last: bool, only_for_best: bool = False) -> None:
        """The `last` save is waited for, and must succeed. So must one that follows several failures."""
        if not self._config.enabled:
            return
        started = time.monotonic()
        with self._observer.section("checkpoint"):
            state = state_of()
            failure = self._thread.join()  # The save before may still be reading the buffers.
            self._failures = self._failures + 1 if failure and not failure.is_on_disk else 0
            must_succeed = last or self._failures >= _FAILURES_TO_TRAIN_ON
            parts = {name: part for name, part in state.parts.items() if part.primary and part.box.numel}
            background = self._config.asynchronous and not must_succeed
            if background:
                parts = self._copy_to_host(parts)
            manifest = replace(state.manifest, is_only_for_best=only_for_best)
            job = SaveJob(
                parts | state.sync.lent, manifest, state.sync.abandoned, state.sound_until, started, background
            )
            self._released = job.released
            self._thread.start(job)
            if not background:
                job.released.wait()
            failure = self._insist(job) if must_succeed else None
            self._saved_at = time.monotonic()
        step = manifest.step
        self._observer.event("save", step=step, stall_s=round(self._saved_at - started, 4))

        if failure and last:
            raise RunError(f"step {step}, the last, was not saved: {failure.message}. Earlier ones are whole.")
        if failure and not failure.is_on_disk:
            raise RunError(
                f"saves keep failing, so the run stops at step {step} rather than train on unsaved: {failure.message}. "
                "Earlier checkpoints are whole. Mend that, and run the same command to go on from the newest."
            )

    def _insist(self, job: SaveJob) -> SaveFailure | None:
        """Tries a job that has been started again and again, until it is on the disk or the patience is used up."""
        patience = 60 * self._config.patience
        deadline = time.monotonic() + patience
        while (failure := self._thread.join()) and not failure.is_on_disk:
            (is_late,) = self._world.host.any(time.monotonic() >= deadline)
            if is_late:
                break
            time.sleep(min(patience / 6, _RETRY_SECONDS))
            self._thread.start(job)
        return failure

    def _copy_to_host(self, parts: Mapping[str, Part]) -> dict[str, Part]:
        """Copies that training leaves alone. Every save has the same parts, and uses the same buffers."""
        if not self._buffers:
            kinds = [(part.box.shape, part.tensor.dtype) for part in parts.values()]
            self._buffers = dict(zip(parts, host_buffers(kinds, self._world.device), strict=True))
        for name, part in parts.items():
            self._buffers[name].copy_(part.tensor, non_blocking=True)
        synchronize(self._world.device)
        return {name: part.holding(self._buffers[name]) for name, part in parts.items()}

    def await_written(self) -> None:
        """Until the latest save has no more need of what was lent to it."""
        if self._released is None or self._released.wait(_NOTICEABLE_SECONDS):
            return
        if not self._has_warned_of_waiting and self._world.rank == 0:
            self._has_warned_of_waiting = True
            log.warning("the next merge waits for a checkpoint to be written. A fast checkpoint.stage_dir avoids that.")
        self._released.wait()

    def wait(self) -> None:
        """Until the latest save has ended, with its upload."""
        self._thread.join()

    def go_back(self, sound_until: int, skipped: Ranges) -> int | None:
        """Makes the last healthy checkpoint the one to go on from, and returns its step."""
        self.wait()
        return self._world.host.on_rank_zero(lambda: self._history.go_back(sound_until, skipped))
