"""The reasons for a rank or a launcher to stop early, and a rank's signs of life, which its launcher watches."""

import faulthandler
import json
import math
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from skerry.launch.control import ControlFolder, RankRecord

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
EXIT_INTERRUPTED = 130
_ORPHANED_SECONDS = 60.0


@contextmanager
def stop_signals(stop: Callable[[], None], quit: Callable[[], None]) -> Iterator[None]:
    """Calls `stop` on SIGTERM, SIGUSR1 or Ctrl-C, and `quit` on a second Ctrl-C."""
    interrupts = 0

    def handle(number: int, frame: object) -> None:
        nonlocal interrupts
        if number == signal.SIGINT:
            interrupts += 1
        if interrupts > 1:
            quit()
        elif number == signal.SIGINT:
            # Not `print`, which the signal may have interrupted.
            os.write(2, b"\nSaving, then stopping. A second Ctrl-C quits at once.\n")
        stop()

    before = {}
    if threading.current_thread() is threading.main_thread():  # No other may set a handler.
        before = {number: signal.signal(number, handle) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@dataclass(frozen=True)
class Caller:
    """The Python program, such as a notebook, in whose process a run is a guest."""

    asks_to_stop: threading.Event = field(default_factory=threading.Event)


class Watch:
    """The training thread counts its progress in the record, and a thread of this object's own writes it out.

    That thread and the signal handlers may ask for a stop. Nothing takes the request back, so it needs no lock.
    """

    def __init__(self, minutes: float | None, failed_at: float | None = None, caller: Caller | None = None) -> None:
        self._caller = caller
        self.failed_at = failed_at
        """When the try before this one failed, if a supervisor has started the run again."""
        self._deadline = time.monotonic() + 60 * minutes if minutes else math.inf
        self._stop = False
        self._record = RankRecord(host=socket.gethostname(), ticks=0, step=0)
        self._path: Path | None = None
        self._lock = threading.Lock()  # Both threads write the record's file.

    def stop(self) -> None:
        self._stop = True

    def quit(self) -> None:
        if self._caller:
            raise KeyboardInterrupt
        os._exit(EXIT_INTERRUPTED)

    def should_stop(self, step: int | None = None) -> bool:
        """Asking is also this rank's sign of progress."""
        self._record["ticks"] += 1
        if step is not None:
            self._record["step"] = step
        is_asked = self._caller is not None and self._caller.asks_to_stop.is_set()
        return self._stop or is_asked or time.monotonic() > self._deadline

    def report_to(self, control: ControlFolder, rank: int, interval: float, remote: bool) -> None:
        """A `remote` rank is not the launcher's child, so it ends when the launcher's pulse does."""
        self._path = control.record(rank)
        monitor = threading.Thread(
            target=self._monitor, args=(control, rank, interval, remote), daemon=True, name="skerry-watch"
        )
        monitor.start()

    def _write(self, news: RankRecord) -> None:
        with self._lock, suppress(OSError):
            self._record.update({"time": time.time(), **news})
            if self._path:
                partial = self._path.with_suffix(".partial")
                partial.write_text(json.dumps(self._record))
                partial.replace(self._path)

    def _monitor(self, control: ControlFolder, rank: int, interval: float, remote: bool) -> None:
        last_pulse = ""
        heard_at = time.monotonic()
        dumped = False
        with open(control.stacks(rank), "w") as stacks:
            while "status" not in self._record:
                self._write({})
                # If some call keeps the interpreter to itself, this thread stops, and the timer writes the stacks.
                faulthandler.dump_traceback_later(10 + 2 * interval, file=stacks)
                asleep_at = time.monotonic()
                time.sleep(interval)
                if control.stop.exists():
                    self.stop()
                if not dumped and control.dump.exists():
                    dumped = True
                    stacks.seek(0)
                    stacks.truncate()
                    faulthandler.dump_traceback(stacks)
                pulse = last_pulse
                with suppress(OSError):
                    pulse = control.pulse.read_text()
                # A job that was suspended as a whole has not lost its launcher.
                overslept = time.monotonic() - asleep_at > 10 * interval
                if pulse != last_pulse or overslept:
                    last_pulse = pulse
                    heard_at = time.monotonic()
                if remote and (time.monotonic() - heard_at > _ORPHANED_SECONDS or not control.path.exists()):
                    print("error: the launcher is gone, so this rank ends too.", file=sys.stderr, flush=True)
                    os._exit(1)
            faulthandler.cancel_dump_traceback_later()

    def finish(
        self, status: int, error: str = "", secondary: bool = False, starts_over: bool = False, is_final: bool = False
    ) -> None:
        """`RankRecord` says what these mean."""
        self._write(
            RankRecord(status=status, error=error, secondary=secondary, starts_over=starts_over, is_final=is_final)
        )
