"""Timing nested sections of work, on any thread, without waiting for the device."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import torch

from skerry.metrics.spans import TimeSpan
from skerry.parallel.device import synchronize

_MOST_PENDING = 256
"""Sections that may wait to be summed before those that the device has finished are summed early."""


class _Pending(NamedTuple):
    """A section that the host has left, and that the device may still be in."""

    name: str
    begin: torch.Event
    end: torch.Event


class _OpenSections(threading.local):
    path = ""
    """The sections that this thread is in, joined with "/"."""


class Sections:
    """Sums the training thread's outermost sections, and keeps every span when asked to.

    With `keeps_spans` each section waits for the device, so that a span covers the device's work and not only its
    launch.

    The thread that makes this object is the training thread. Other threads only append spans.
    """

    def __init__(self, device: torch.device, keeps_spans: bool, annotate: bool) -> None:
        self._device = device
        self._keeps_spans = keeps_spans
        self._annotate = annotate
        self._training_thread = threading.get_ident()
        self._open = _OpenSections()
        self._pending: deque[_Pending] = deque()
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._spans: deque[TimeSpan] = deque()
        self._unix_offset = time.time() - time.perf_counter()

    def _mark(self) -> torch.Event:
        """The present place in the device's queue of work."""
        event = torch.get_device_module(self._device).Event(enable_timing=True)
        event.record()
        return event

    @contextmanager
    def section(self, name: str) -> Iterator[None]:
        parent = self._open.path
        path = f"{parent}/{name}" if parent else name
        self._open.path = path
        training = threading.get_ident() == self._training_thread
        is_summed = training and not parent
        begin = self._mark() if is_summed and self._device.type != "cpu" else None
        started = time.perf_counter()
        try:
            with torch.profiler.record_function(name) if self._annotate else nullcontext():
                yield
        finally:
            self._open.path = parent
            if begin is not None:
                self._pending.append(_Pending(name, begin, self._mark()))
                while len(self._pending) > _MOST_PENDING and self._pending[0].end.query():
                    self._sum_oldest()
            elif is_summed:  # A CPU has no queue, so its work is done by now.
                self._seconds[name] += time.perf_counter() - started
            if self._keeps_spans:
                if training:
                    synchronize(self._device)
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
