"""The sync interface: which rows come next, how far the run is, and what follows a step."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol

import numpy as np

from skerry.arithmetic import ceil_div
from skerry.checkpoint.manifest import SyncRecord
from skerry.config import Config
from skerry.metrics.events import Counters
from skerry.parallel.parts import Part


class Sync(Protocol):
    """`Solo`, or `diloco.sync.DilocoSync`. Its methods are collective, but for `rows`."""

    @property
    def progress(self) -> float:
        """Steps done. With pacing, one step can count for more than one."""

    @property
    def failure(self) -> BaseException | None:
        """Why the run has to save and end, if it has."""

    @property
    def steps(self) -> int: ...

    @property
    def done(self) -> bool: ...

    def rows(self, ahead: int = 0) -> np.ndarray:
        """The positions of the next step's rows; with `ahead`, the likely ones of a later step."""

    def advance(self, targets: int) -> None:
        """Call after each step, with its count of targets. It may change the model's weights."""

    def counters(self) -> Counters: ...

    def global_weights(self) -> AbstractContextManager[None]:
        """While this is open, the model has the global weights."""

    def state(self) -> tuple[dict[str, Part], SyncRecord]:
        """What a checkpoint needs beside the model and the optimizer."""

    def close(self) -> None: ...


class Solo:
    """One plain island. `saved` is what any sync's `state` gave."""

    failure = None

    def __init__(self, config: Config, rows_per_epoch: int | None, saved: SyncRecord | None) -> None:
        self._batch = config.data.batch_size
        self._tokens_a_step = config.data.batch_size * config.data.seq_len
        self.progress = saved["step"] if saved else 0
        self._position = saved["position"] if saved else 0
        self._tokens = saved["run_tokens"] if saved else 0

        limits = [config.run.step_limit]
        if token_limit := config.run.token_limit(rows_per_epoch, config.data.seq_len):
            limits.append(self.progress + ceil_div(token_limit - self._tokens, self._tokens_a_step))
        self.steps = min(limit for limit in limits if limit is not None)

    @property
    def done(self) -> bool:
        return self.progress >= self.steps

    def rows(self, ahead: int = 0) -> np.ndarray:
        return np.arange(self._batch) + self._position + ahead * self._batch

    def advance(self, targets: int) -> None:
        self.progress += 1
        self._position += self._batch
        self._tokens += self._tokens_a_step

    def counters(self) -> Counters:
        return Counters(tokens=self._tokens, run_tokens=self._tokens, position=self._position)

    @contextmanager
    def global_weights(self) -> Iterator[None]:
        yield

    def state(self) -> tuple[dict[str, Part], SyncRecord]:
        return {}, SyncRecord(
            step=self.progress, tokens=self._tokens, run_tokens=self._tokens, position=self._position, done=self.done
        )

    def close(self) -> None:
        pass
