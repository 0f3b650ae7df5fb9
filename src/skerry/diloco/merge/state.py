"""The tensors of the shared state that one rank holds, and the threads that work on them."""

import statistics
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from skerry.config.diloco import DilocoConfig
from skerry.diloco.log.header import Contribution, Header
from skerry.diloco.merge.codecs import make_codecs
from skerry.diloco.merge.codecs.interface import Codec
from skerry.diloco.merge.landing import Landing
from skerry.diloco.merge.lanes import Lane
from skerry.diloco.merge.outer import LaneState
from skerry.diloco.merge.updates import Result, Update, encode_update
from skerry.parallel.channel import Channel

T = TypeVar("T")
CORE_SECONDS_A_VALUE = 1e-8
"""For a merge, until one has been timed."""


class GlobalState:
    """The exchange thread changes it. The training thread reads a lane only while no merge of it is under way.

    Lanes are independent, so each is one job for the pool, and no bit depends on the count of cores.
    """

    def __init__(self, lanes: list[Lane], config: DilocoConfig, cores: int) -> None:
        self.lanes = lanes
        """Those that this rank owns."""
        self.codecs = make_codecs(config.topk, config.coarseness)
        self.pool = ThreadPoolExecutor(cores, "skerry-merge")
        rows = LaneState.rows(config.outer)
        self.states = {lane.index: LaneState(np.zeros((rows, lane.length), np.float32)) for lane in lanes}
        self.errors: dict[int, np.ndarray] | None = None
        """The error buffer, for a run that has one. Unlike `states`, it is this island's own."""
        self._config = config
        self._resets = config.delay_rule == "zeroband"
        self._encode_seconds = 0.0
        self._seconds_a_value = deque([CORE_SECONDS_A_VALUE / cores], maxlen=3)

    def close(self) -> None:
        self.pool.shutdown(wait=False)

    def each(self, job: Callable[[int], T], indices: Iterable[int]) -> dict[int, T]:
        """Does a job for each of some lanes, on all cores. The longest go first, so that the cores end together."""
        indices = list(indices)
        longest_first = sorted(indices, key=lambda index: -len(self.states[index].weights))
        futures = {index: self.pool.submit(job, index) for index in longest_first}
        return {index: futures[index].result() for index in indices}

    def fragment(self, number: int | None, fragments: int) -> list[Lane]:
        return [lane for lane in self.lanes if lane.fragment(fragments) == number]

    def weights(self) -> dict[int, np.ndarray]:
        """The global weights themselves, not copies."""
        return {index: state.weights for index, state in self.states.items()}

    def digests(self, channel: Channel) -> list[str]:
        """Of all the model's lanes, in order. Collective."""
        own = [(index, state.digest) for index, state in self.states.items()]
        return [digest for _, digest in sorted(pair for pairs in channel.gather(own) for pair in pairs)]

    @property
    def round_seconds(self) -> float:
        """What encoding and stepping all its lanes takes this rank."""
        return statistics.median_low(self._seconds_a_value) * sum(lane.length for lane in self.lanes)

    def codec_after(self, header: Header) -> Codec:
        """For the update to a state with this header. What the island was given comes before what is in force."""
        config = self._config
        codecs = make_codecs(config.topk, config.coarseness or header.merging.coarseness)
        return codecs[config.codec or header.in_force.codec]

    def use_error_buffer(self) -> dict[int, np.ndarray]:
        """From now on."""
        if self.errors is None:
            self.errors = {lane.index: np.zeros(lane.length, np.float32) for lane in self.lanes}
        return self.errors

    def _error(self, index: int) -> np.ndarray | None:
        return None if self.errors is None else self.errors[index]

    def encode(self, codec: Codec, sent: Mapping[int, np.ndarray]) -> dict[int, Update]:
        """The updates of some lanes. It changes no tensor, in case these are not merged."""
        if codec.needs_buffer(self._resets):
            self.use_error_buffer()
        started = time.monotonic()
        updates = self.each(lambda at: encode_update(codec, self.states[at].weights, sent[at], self._error(at)), sent)
        self._encode_seconds = time.monotonic() - started
        return updates

    def commit(self, results: Mapping[int, Result], updates: Mapping[int, Update], own: Contribution | None) -> float:
        """Takes the outer step, and lands this island's `updates` if it has its `own` part in the results.

        Returns the mean's squared norm.
        """

        def commit_lane(index: int) -> float:
            state = self.states[index]
            landing = Landing(updates[index], own, self._error(index), self._resets) if own else None
            if index in results:
                return state.apply(results[index], landing)
            if landing:  # No update had any weight.
                landing.before_step(slice(0, len(state.weights)), state.weights)
                landing.after_step(slice(0, len(state.weights)), state.weights)
            return 0.0

        started = time.monotonic()
        squared_norms = self.each(commit_lane, updates if own else results)
        if own and results:
            seconds = self._encode_seconds + time.monotonic() - started
            self._seconds_a_value.append(seconds / sum(len(self.states[index].weights) for index in results))
        return sum(squared_norms.values())

    def forget_errors(self) -> None:
        for error in (self.errors or {}).values():
            error.fill(0)
