"""Timing nested sections of work, on any thread, without waiting for the device."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from skerry.metrics.spans import Span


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


def marker(device: torch.device) -> Callable[[], Any]:
    """A function that marks the present place in the device's queue of work."""
    if device.type == "cpu":
        return HostMark
    events = torch.get_device_module(device).Event

    def mark() -> Any:
        event = events(enable_timing=True)
        event.record()
        return event

    return mark


class _Open(threading.local):
    path = ""


class Sections:
    """Sums the training thread's outermost sections, and keeps every span when asked to.

    `settle` waits for the device. It is given only when spans are kept, so that a span covers the
    device's work and not only its launch.
    """

    def __init__(
        self, mark: Callable[[], Any], settle: Callable[[], None] | None = None, annotate: bool = False
    ) -> None:
        self._mark, self._settle, self._annotate = mark, settle, annotate
        self._trainer = threading.get_ident()
        self._open = _Open()
        self._marks: deque[tuple[str, Any, Any]] = deque()
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._spans: deque[Span] = deque()
        self._epoch = time.time() - time.perf_counter()

    @contextmanager
    def section(self, name: str) -> Iterator[None]:
        parent = self._open.path
        path = self._open.path = f"{parent}/{name}" if parent else name
        training = threading.get_ident() == self._trainer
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
                self._marks.append((name, begin, self._mark()))
                while len(self._marks) > 256 and self._marks[0][2].query():
                    self._sum_oldest()
            if self._settle:
                if training:
                    self._settle()
                thread = "training" if training else threading.current_thread().name
                self._spans.append(Span(thread, path, self._epoch + started, time.perf_counter() - started))

    def _sum_oldest(self) -> None:
        name, begin, end = self._marks.popleft()
        self._seconds[name] += begin.elapsed_time(end) / 1000

    def take_seconds(self) -> dict[str, float]:
        """The time in each outermost section since the last call. Waits for the device."""
        if self._marks:
            self._marks[-1][2].synchronize()
        while self._marks:
            self._sum_oldest()
        seconds, self._seconds = self._seconds, defaultdict(float)
        return dict(seconds)

    def take_spans(self) -> list[Span]:
        return [self._spans.popleft() for _ in range(len(self._spans))]
