"""The sync interface: which rows come next, how far the run is, and what follows a step."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

import numpy as np

from skerry.config import Config
from skerry.data.loader import Data
from skerry.diloco.terms import step_limit, token_limit
from skerry.parallel.parts import Part


class Sync(Protocol):
    """Its methods are collective, but for `rows`."""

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

    def counters(self) -> dict[str, Any]:
        """`tokens` of this island, `run_tokens` of all, and the `position` reached in the data."""

    def global_weights(self) -> AbstractContextManager[None]:
        """While this is open, the model has the global weights."""

    def state(self) -> tuple[dict[str, Part], dict[str, Any]]: ...

    def close(self) -> None: ...


class Solo:
    """One plain island. `saved` is what any sync's `state` gave."""

    failure = None

    def __init__(self, config: Config, data: Data, saved: dict[str, Any] | None) -> None:
        self._batch, self._seq_len = config.data.batch_size, config.data.seq_len
        saved = saved or {"step": 0, "position": 0, "run_tokens": 0}
        self.progress: float = saved["step"]
        self._position, self._tokens = saved["position"], saved["run_tokens"]
        limits = [step_limit(config)]
        if tokens := token_limit(config, data.rows_per_epoch):
            limits.append(saved["step"] - (self._tokens - tokens) // (self._batch * self._seq_len))
        self.steps: int = min(limit for limit in limits if limit is not None)

    @property
    def done(self) -> bool:
        return self.progress >= self.steps

    def rows(self, ahead: int = 0) -> np.ndarray:
        return np.arange(self._batch) + self._position + ahead * self._batch

    def advance(self, targets: int) -> None:
        self.progress += 1
        self._position += self._batch
        self._tokens += self._batch * self._seq_len

    def counters(self) -> dict[str, Any]:
        return {"tokens": self._tokens, "run_tokens": self._tokens, "position": self._position}

    @contextmanager
    def global_weights(self) -> Iterator[None]:
        yield

    def state(self) -> tuple[dict[str, Part], dict[str, Any]]:
        return {}, {"step": int(self.progress), **self.counters()}

    def close(self) -> None:
        pass
