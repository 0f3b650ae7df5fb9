"""Timing nested sections of work, on any thread, without waiting for the device."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, Protocol

import torch

from skerry.metrics.spans import TimeSpan

_MOST_PENDING = 256
"""Sections that may wait to be summed before those that the device has finished are summed early."""


class Mark(Protocol):
    """A place in a device's queue of work, as `torch.cuda.Event` is."""

    def query(self) -> bool:
        """Whether the device has got here."""

    def synchronize(self) -> None:
        """Waits until it has."""

    def elapsed_time(self, end: Any) -> float:
        """Milliseconds from here to a later mark of the same kind."""


class HostMark:
    """A moment on the host's clock, with the methods of a device's timing event."""

    def __init__(self) -> None:
        self._time = time.perf_counter()

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end: "HostMark") -> float:
        return (end._time - self._time) * 1000


def marker(device: torch.device) -> Callable[[], Mark]:
    """A function that marks the present place in the device's queue of work."""
    if device.type == "cpu":
        return HostMark
    event_type = torch.get_device_module(device).Event

    def mark() -> Mark:
        event = event_type(enable_timing=True)
        event.record()
        return event

    return mark


class _Pending(NamedTuple):
    """A section that the host has left, and that the device may still be in."""

    name: str
    begin: Mark
    end: Mark


class _OpenSections(threading.local):
    path = ""
    """The sections that this thread is in, joined with "/"."""


class Sections:
    """Sums the training thread's outermost sections, and keeps every span when asked to.

    `settle` waits for the device. It is given only when spans are kept, so that a span covers the
    device's work and not only its launch.

    The thread that makes this object is the training thread. Other threads only append spans.
    """

    def __init__(
        self, mark: Callable[[], Mark], settle: Callable[[], None] | None = None, annotate: bool = False
    ) -> None:
        self._mark = mark
        self._settle = settle
        self._annotate = annotate
        self._training_thread = threading.get_ident()
        self._open = _OpenSections()
        self._pending: deque[_Pending] = deque()
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._spans: deque[TimeSpan] = deque()
        self._unix_offset = time.time() - time.perf_counter()

    @contextmanager
    def section(self, name: str) -> Iterator[None]:
        parent = self._open.path
        path = f"{parent}/{name}" if parent else name
        self._open.path = path
        training = threading.get_ident() == self._training_thread
        begin = self._mark() if training and not parent else None
        started = time.perf_counter()
        label: AbstractContextManager[Any] = nullcontext()
        if self._annotate:
            label = torch.profiler.record_function(name)
        try:
            with label:
                yield
        finally:
            self._open.path = parent
            if begin is not None:
                self._pending.append(_Pending(name, begin, self._mark()))
                while len(self._pending) > _MOST_PENDING and self._pending[0].end.query():
                    self._sum_oldest()
            if self._settle:
                if training:
                    self._settle()
                thread = "training" if training else threading.current_thread().name
                seconds = time.perf_counter() - started
                self._spans.append(TimeSpan(thread, path, self._unix_offset + started, seconds))

    def _sum_oldest(self) -> None:
        oldest = self._pending.popleft()
        self._seconds[oldest.name] += oldest.begin.elapsed_time(oldest.end) / 1000

    def take_seconds(self) -> dict[str, float]:
        """The time in each outermost section since the last call. Waits for the device."""
        if self._pending:
            self._pending[-1].end.synchronize()
        while self._pending:
            self._sum_oldest()
        seconds = dict(self._seconds)
        self._seconds.clear()
        return seconds

    def take_spans(self) -> list[TimeSpan]:
        # One at a time, because other threads may be appending.
        return [self._spans.popleft() for _ in range(len(self._spans))]
