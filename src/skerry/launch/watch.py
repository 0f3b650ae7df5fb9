"""Inside a rank: the reasons to stop early, and the signs of life that a launcher watches.

A launcher and its ranks talk through files in a control folder, which works through srun, mpiexec and ssh
alike. The launcher writes `launcher` (a pulse), `stop` and `dump`. Each rank writes `rank-N.json`.
"""

import faulthandler
import json
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
EXIT_INTERRUPTED = 130
_ORPHANED_SECONDS = 60.0


@contextmanager
def stop_signals(stop: Callable[[], None], quit: Callable[[], None]) -> Iterator[None]:
    """Calls `stop` on SIGTERM, SIGUSR1 or Ctrl-C, and `quit` on a second Ctrl-C."""
    interrupts = 0

    def handle(number: int, frame: object) -> None:
        nonlocal interrupts
        interrupts += number == signal.SIGINT
        if interrupts > 1:
            quit()
        elif number == signal.SIGINT:
            os.write(2, b"\nSaving, then stopping. A second Ctrl-C quits at once.\n")
        stop()

    main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handle) for number in STOP_SIGNALS if main}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class Watch:
    def __init__(self, minutes: float | None, failed_at: float | None = None) -> None:
        self.failed_at = failed_at
        """When the try before this one failed, if a supervisor has started the run again."""
        self._deadline = time.monotonic() + 60 * minutes if minutes else float("inf")
        self._stop = False
        self._record: dict[str, Any] = {"host": socket.gethostname(), "ticks": 0, "step": 0}
        self._path: Path | None = None
        self._lock = threading.Lock()

    def stop(self) -> None:
        self._stop = True

    def should_stop(self, step: int | None = None) -> bool:
        """Asking is also this rank's sign of progress."""
        self._record["ticks"] += 1
        if step is not None:
            self._record["step"] = step
        return self._stop or time.monotonic() > self._deadline

    def report_to(self, control: Path, rank: int, interval: float, remote: bool) -> None:
        """A `remote` rank is not the launcher's child, so it ends when the launcher's pulse does."""
        self._path = control / f"rank-{rank}.json"
        threading.Thread(
            target=self._monitor, args=(self._path, interval, remote), daemon=True, name="skerry-watch"
        ).start()

    def _write(self, **fields: Any) -> None:
        with self._lock, suppress(OSError):
            self._record |= {"time": time.time(), **fields}
            if self._path:
                (partial := self._path.with_suffix(".partial")).write_text(json.dumps(self._record))
                partial.replace(self._path)

    def _monitor(self, path: Path, interval: float, remote: bool) -> None:
        control, pulse, heard, dumped = path.parent, "", time.monotonic(), False
        with open(path.with_suffix(".stack"), "w") as stacks:
            while "status" not in self._record:
                self._write()
                # If some call keeps the interpreter to itself, this thread stops, and the timer writes the stacks.
                faulthandler.dump_traceback_later(10 + 2 * interval, file=stacks)
                before = time.monotonic()
                time.sleep(interval)
                self._stop |= (control / "stop").exists()
                if not dumped and (dumped := (control / "dump").exists()):
                    stacks.seek(0)
                    stacks.truncate()
                    faulthandler.dump_traceback(stacks)
                now = pulse
                with suppress(OSError):
                    now = (control / "launcher").read_text()
                if now != pulse or time.monotonic() - before > 10 * interval:
                    pulse, heard = now, time.monotonic()
                if remote and (time.monotonic() - heard > _ORPHANED_SECONDS or not control.exists()):
                    print("error: the launcher is gone, so this rank ends too.", file=sys.stderr, flush=True)
                    os._exit(1)
            faulthandler.cancel_dump_traceback_later()

    def finish(self, status: int, error: str = "", secondary: bool = False) -> None:
        """A `secondary` error only says that another rank has gone."""
        self._write(status=status, error=error, secondary=secondary)
