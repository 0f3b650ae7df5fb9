"""Feeding a caller's own trackers from `metrics.jsonl`, which works whichever process rank 0 is."""

import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from skerry.metrics.events import METRICS, Event, parse
from skerry.metrics.trackers import Tracker, Trackers

_PAUSE_SECONDS = 0.2


class _Tail:
    """The events that are written from now on. A new run sets the file aside, and begins another."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._since = time.time()
        self._inode = 0
        self._read = 0

    def news(self) -> Iterator[Event]:
        with suppress(FileNotFoundError, NotADirectoryError), open(self._path, "rb") as file:
            inode = os.fstat(file.fileno()).st_ino
            if inode != self._inode:
                self._inode = inode
                self._read = 0
            file.seek(self._read)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                self._read += len(line)
                if (event := parse(line)) and event.get("time", 0) >= self._since:
                    yield event


class _Heeded:
    """Passes all on to a caller's tracker, and then asks whether the run should stop."""

    def __init__(self, tracker: Tracker, stop: threading.Event) -> None:
        self._tracker = tracker
        self._stop = stop

    def log(self, step: int, values: dict[str, float]) -> None:
        self._tracker.log(step, values)
        if hasattr(self._tracker, "should_stop") and self._tracker.should_stop():
            self._stop.set()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tracker, name)


@contextmanager
def following(run_dir: Path, own: Sequence[Tracker], timeout: float, stop: threading.Event) -> Iterator[None]:
    """Sets `stop` when a tracker asks for that."""
    if not own:
        yield
        return
    makers = {
        f"{type(tracker).__name__} ({number})": partial(_Heeded, tracker, stop) for number, tracker in enumerate(own, 1)
    }
    tail = _Tail(run_dir / METRICS)
    ended = threading.Event()

    def follow() -> None:
        with closing(Trackers(makers, timeout)) as trackers:
            is_last = False
            while not is_last:
                is_last = ended.wait(_PAUSE_SECONDS)
                for event in tail.news():
                    trackers.send(event)

    thread = threading.Thread(target=follow, name="skerry-follow", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
