"""Keeping a CPU run's pace when other processes want its cores.

A thread that waits for its team spins for milliseconds. On free cores that is a tenth faster than sleeping. Beside a
busy process it holds the very core that the awaited thread needs, and two threads are many times slower than one.

OpenMP reads its settings only at start-up. But libgomp all but stops spinning while it has more threads than there
are cores, so an idle extra team is a switch that works at any time.
"""

import ctypes
import os
import threading
import time
from pathlib import Path

import torch

_SCHEDULER = Path("/proc/thread-self/schedstat")
# Shares of its time that the training thread spends ready to run, but without a core.
_CROWDED = 0.1
_FREE = 0.01


def _seconds_without_a_core() -> float:
    return int(_SCHEDULER.read_text().split()[1]) / 1e9


def _hold_idle_team(released: threading.Event) -> None:
    """A team lasts as long as the thread that started it."""
    process = ctypes.CDLL(None)
    nothing_to_do = process.getpid
    process.GOMP_parallel(nothing_to_do, None, len(os.sched_getaffinity(0)) + 1, 0)
    released.wait()


class Crowding:
    """For the training thread. It does nothing on a GPU, on one thread, or without Linux and libgomp."""

    def __init__(self, device: torch.device) -> None:
        threaded = device.type == "cpu" and torch.get_num_threads() > 1
        self._watching = threaded and _SCHEDULER.exists() and hasattr(ctypes.CDLL(None), "GOMP_parallel")
        self._time = time.monotonic()
        self._without_a_core = _seconds_without_a_core() if self._watching else 0.0
        self._release: threading.Event | None = None

    def check(self) -> None:
        """Call after each step."""
        if not self._watching:
            return
        now, without_a_core = time.monotonic(), _seconds_without_a_core()
        share = (without_a_core - self._without_a_core) / (now - self._time)
        self._time, self._without_a_core = now, without_a_core
        if share > _CROWDED and self._release is None:
            self._release = threading.Event()
            threading.Thread(target=_hold_idle_team, args=(self._release,), daemon=True, name="skerry-crowded").start()
        elif share < _FREE:
            self.close()

    def close(self) -> None:
        if self._release:
            self._release.set()
            self._release = None
