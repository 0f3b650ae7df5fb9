"""The sync interface: which rows come next, how far the run is, and what follows a step."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from skerry import ranges
from skerry.arithmetic import ceil_div
from skerry.checkpoint.format.manifest import SyncRecord, Validation
from skerry.checkpoint.save.state import SyncState
from skerry.config import Config
from skerry.metrics.events import Counters
from skerry.optim.merging import Merging

if TYPE_CHECKING:
    from skerry.diloco.sync import DilocoSync

Sync: TypeAlias = "Solo | DilocoSync"


def planned_steps(config: Config, rows_per_epoch: int | None, saved: SyncRecord) -> int:
    """The length of a run that one island takes on from `saved`."""
    seq_len = config.data.seq_len
    limits = [config.run.step_limit]
    if token_limit := config.run.token_limit(rows_per_epoch, seq_len):
        limits.append(saved.step + ceil_div(token_limit - saved.run_tokens, config.data.batch_size * seq_len))
    return min(limit for limit in limits if limit is not None)


class Solo:
    """One plain island. `DilocoSync` has the same members, and there all methods but `rows` are collective."""

    must_stop = False
    """Whether the run has to save and end."""
    lacking: str | None = None
    """For an island that is done, what the run still waits for."""
    must_save = False
    """Whether the newest checkpoint is of a history that the run has left."""
    inner_steps = 1
    """The steps after which all the global weights have changed."""
    lr_scale = 1.0
    """What the next step's learning rate is multiplied by."""
    merging = Merging()

    def __init__(self, config: Config, rows_per_epoch: int | None, saved: SyncRecord) -> None:
        """`saved` is what its own `state` gave, or `diloco.resume.as_plain`."""
        self._batch = config.data.batch_size
        self._tokens_a_step = config.data.batch_size * config.data.seq_len
        self.progress = saved.step
        self.steps = planned_steps(config, rows_per_epoch, saved)
        self._position = saved.position
        self._tokens = saved.run_tokens
        self._owed = saved.owed
        self._former_header = saved.former_header

    @property
    def done(self) -> bool:
        return self.progress >= self.steps

    @property
    def global_version(self) -> int:
        """Changes when the global weights do. Ask while `global_weights` is open."""
        return self.progress

    def await_rows(self) -> bool:
        """Call before `rows`. False if there will be none."""
        return True

    def rows(self, ahead: int = 0) -> np.ndarray:
        """The positions of the next step's rows; with `ahead`, the likely ones of a later step."""
        coming = [*self._owed, (self._position, self._position + (ahead + 1) * self._batch)]
        own = ranges.first(ranges.after(coming, ahead * self._batch), self._batch)
        return np.array(ranges.rows_in(own), np.int64)

    def advance(self, targets: int, lr: float) -> None:
        """Call after each step, with its targets and the scheduled learning rate. It may change the weights."""
        repaid, self._owed = ranges.split(self._owed, self._batch)
        self.progress += 1
        self._position += self._batch - ranges.count(repaid)
        self._tokens += self._tokens_a_step

    def counters(self) -> Counters:
        trained = self._position - ranges.count(self._owed)
        return Counters(tokens=self._tokens, run_tokens=self._tokens, position=trained)

    @contextmanager
    def global_weights(self) -> Iterator[None]:
        """While this is open, the model has the global weights."""
        yield

    def validated(self, found: Validation) -> None:
        """Call with each validation, while `global_weights` is open."""

    def state(self) -> SyncState:
        """What a checkpoint needs beside the model and the optimizer. Its tensors need no copy to be written."""
        record = SyncRecord(
            step=self.progress,
            tokens=self._tokens,
            run_tokens=self._tokens,
            position=self._position,
            done=self.done,
            owed=self._owed,
            former_header=self._former_header,
        )
        return SyncState(record)

    def leave(self) -> None:
        """Call after the last save. It raises what has ended the run, or else hands on the work that is unmerged."""

    def close(self) -> None:
        pass
