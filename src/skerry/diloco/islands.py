"""The sync of a DiLoCo run, on the training thread: it sends fragments when they fall due, and lands them.

Where a result lands depends on the step alone, never on when it arrived, so a run repeats exactly.
"""

from __future__ import annotations

import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from skerry.config import Config
from skerry.data.loader import Data
from skerry.diloco import book, stored
from skerry.diloco.bridge import Bridge
from skerry.diloco.courier import Flight
from skerry.diloco.join import Station
from skerry.diloco.shared import Offer
from skerry.errors import RunError
from skerry.metrics.observer import Observer
from skerry.models.build import Model
from skerry.parallel.parts import Part
from skerry.parallel.world import World

if TYPE_CHECKING:
    from skerry.checkpoint.store import Saved

_PACING_SLACK = 1.1


class Islands:
    def __init__(
        self,
        config: Config,
        model: Model,
        world: World,
        data: Data,
        observer: Observer,
        saved: Saved | None,
        should_stop: Callable[[], bool],
        reset_optimizer: Callable[[], None],
    ) -> None:
        """Waits until the island is part of the run, or `should_stop()`."""
        self._config, self._world, self._observer = config, world, observer
        self._should_stop, self._reset_optimizer = should_stop, reset_optimizer
        self._data, self._batch = data.fingerprint, config.data.batch_size
        self._ticked = self._step_began = time.monotonic()
        self._durations: deque[float] = deque(maxlen=9)
        self._step_seconds: float | None = None
        self._blocked, self._bytes_sent, self._epoch, self._interrupted = 0.0, 0, 0, False
        with ExitStack() as stack:
            self._station = station = stack.enter_context(Station(config, model.spec, world, data))
            self._keeper, self._bridge = station.keeper, Bridge(station.lanes, model.parts, world)
            self._own, latest = stored.restore(saved, station, self._bridge, world, self._data)
            self._courier = station.start(latest, observer, self._healthy)
            self._join()
            self._stack = stack.pop_all()

    def _join(self) -> None:
        own, courier = self._own, self._courier
        if courier.member.done and not own.flights:
            return
        unsettled = [flight for flight in own.flights if flight.shared is None]
        for flight in unsettled or [hello := Flight()]:
            courier.send(flight)
        if not self._wait(unsettled[-1] if unsettled else hello):
            self._interrupted = True
        elif courier.member.outdated:
            self._restart()
        elif not unsettled and own.flights:
            own.flights[-1].shared = courier.member.shared
        elif not unsettled:
            own.shared = courier.member.shared
            own.since = own.since or [[0, 0] for _ in own.shared.merged_at]
        if self.failure:
            raise self.failure
        self._catch_up()
        self._blocked, self._step_began = 0.0, time.monotonic()

    def _healthy(self) -> bool:
        return time.monotonic() - self._ticked < self._config.diloco.step_timeout

    @property
    def progress(self) -> float:
        return self._own.progress

    @property
    def steps(self) -> int:
        return self._own.shared.steps

    @property
    def done(self) -> bool:
        return self._own.shared.done and self._courier.member.done

    @property
    def failure(self) -> BaseException | None:
        return self._courier.failure if self._interrupted else None

    def rows(self, ahead: int = 0) -> np.ndarray:
        own = self._own
        used = own.rows + sum(flight.offer.rows for flight in own.flights if flight.offer) + ahead * self._batch
        left = book.split(own.shared.book.lease(self._station.name, self._data), used)[1]
        return np.array([row for span in book.split(left, self._batch)[0] for row in range(*span)], np.int64)

    def advance(self, targets: int) -> None:
        own, self._ticked = self._own, time.monotonic()
        self._durations.append(self._ticked - self._step_began)
        own.rows += self._batch
        own.tokens += self._batch * self._config.data.seq_len
        own.since = [[count + targets, steps + 1] for count, steps in own.since]
        stride, due = self._stride(), own.shared.due(own.turn)
        own.progress = min(own.progress + stride, self.steps)
        if own.progress < due < own.progress + stride / 2:
            own.progress = due
        self._catch_up()
        self._step_began = time.monotonic()

    def _stride(self) -> float:
        """How many of the fastest island's steps one of this island's stands for."""
        fastest = self._own.shared.chosen.get("step_s")
        slower = self._step_seconds / fastest if self._config.diloco.pacing and self._step_seconds and fastest else 1
        return slower if slower > _PACING_SLACK else 1

    def _catch_up(self) -> None:
        while not self._interrupted and not self.done:
            own = self._own
            due = own.shared.due(own.turn)
            if own.flights and own.flights[0].lands <= min(own.progress, due):
                self._land(own.flights[0])
            elif due <= own.progress:
                self._send(due)
            else:
                return

    def _global(self) -> dict[int, np.ndarray]:
        return {index: state.values[0] for index, state in self._keeper.states.items()}

    def _send(self, due: int) -> None:
        own, count = self._own, len(self._own.since)
        fragment = own.turn % count
        weights = base = self._bridge.read(fragment, count)
        if self._config.diloco.delay_rule == "zeroband":
            base = {index: self._keeper.states[index].values[0].copy() for index in weights}
            self._bridge.write(base, fragment, count)
        if self._durations:
            self._step_seconds = self._world.host.broadcast(round(statistics.median(self._durations), 5))
        offer = Offer("", due, own.rows, own.since[fragment][0], own.since[fragment][1], None)
        lands = min(due + own.shared.chosen["delay"], self.steps)
        own.flights.append(Flight(offer, fragment, lands, weights, base, self._step_seconds, self._epoch))
        own.rows, own.since[fragment], own.turn = 0, [0, 0], own.turn + 1
        self._courier.send(own.flights[-1])

    def _wait(self, flight: Flight) -> bool:
        """False if the courier ended first."""
        started, courier = time.monotonic(), self._courier
        while not flight.settled.wait(0.05) and not courier.ended.is_set():
            self._ticked = time.monotonic()
            if self._should_stop():
                courier.cancelled.set()
        self._blocked += time.monotonic() - started
        if courier.failure and not isinstance(courier.failure, RunError):
            raise courier.failure
        return flight.settled.is_set() or courier.member.done

    def _land(self, flight: Flight) -> None:
        own = self._own
        if not self._wait(flight):
            self._interrupted = True
        elif flight.shared is None or flight.outdated:
            self._log_round(flight)
            self._restart()
        else:
            untouched = own.since[flight.fragment][1] == 0
            self._bridge.write(self._global(), flight.fragment, len(own.since), None if untouched else flight.base)
            own.shared = flight.shared
            self._log_round(own.flights.popleft())

    def _log_round(self, flight: Flight) -> None:
        if flight.round:
            sent = sum(self._world.host.gather(self._station.server.bytes_sent))
            self._observer.event(
                "round", **flight.round, bytes_sent=sent - self._bytes_sent, blocked_s=round(self._blocked, 4)
            )
            self._bytes_sent, self._blocked = sent, 0.0

    def _restart(self) -> None:
        """Goes on from the shared state. The work since the island's last merge is lost, and its rows dealt again."""
        member = self._courier.member
        self._bridge.write(self._global())
        self._reset_optimizer()
        self._own = stored.Own.at(member.shared, self._own.tokens)
        self._epoch, member.outdated = self._courier.epoch, False

    def _drain(self) -> None:
        """Waits until the courier has nothing left to do. What it brought back still lands on its own step."""
        if self._own.flights and not self._interrupted:
            self._interrupted = not self._wait(self._own.flights[-1])
        if self._courier.member.outdated:
            self._restart()

    def counters(self) -> dict[str, Any]:
        own, shared = self._own, self._own.shared
        unmerged = own.rows + sum(flight.offer.rows for flight in own.flights if flight.offer)
        return {
            "tokens": own.tokens,
            "run_tokens": shared.tokens + unmerged * self._config.data.seq_len,
            "position": shared.book.committed(self._data) + unmerged,
            "islands": len(shared.book.leases),
            "outer_lr": shared.chosen.get("outer_lr"),
        }

    @contextmanager
    def global_weights(self) -> Iterator[None]:
        self._drain()
        if self.done:
            yield
            return
        own = self._bridge.read()
        self._bridge.write(self._global())
        yield
        self._bridge.write(own)

    def state(self) -> tuple[dict[str, Part], dict[str, Any]]:
        self._drain()
        return stored.snapshot(self._own, self._courier.member.shared, self._station, self._data)

    def close(self) -> None:
        courier = self._courier
        if not self.done:
            courier.cancelled.set()
        courier.send(None)
        while self.done and not courier.ended.wait(0.05):
            self._ticked = time.monotonic()
            if self._should_stop():
                courier.cancelled.set()
        self._stack.close()
