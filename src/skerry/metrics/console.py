"""The terminal: messages, and progress as a bar or as plain lines."""

import logging
import os
import sys
import time
from contextlib import suppress
from typing import Any, TextIO

from skerry import text
from skerry.config.log import LogConfig
from skerry.metrics.fields import StepFields
from skerry.metrics.lines import step_status
from skerry.redaction import redacted

REDRAW_SECONDS = 1.0


def _prefix(island: str | None, rank: int, all_ranks: bool) -> str:
    """Says whose line it is, where several processes share a terminal."""
    names = []
    if island:
        names.append(island)
    if rank or all_ranks:
        names.append(f"rank {rank}")
    return text.printable(f"[{' '.join(names)}] ") if names else ""


class Console(logging.Handler):
    """Shows the `skerry` loggers' messages on stderr, and rank 0's progress on stdout.

    Messages come from any thread. Progress comes from the training thread alone.
    """

    def __init__(self, config: LogConfig, rank: int, island: str | None) -> None:
        super().__init__()
        mode = os.environ.get("SKERRY_PROGRESS", "")
        level = logging.getLevelNamesMapping()[config.level.upper()]
        if mode == "off" or (rank and not config.all_ranks):
            level = max(level, logging.WARNING)
        self.setLevel(level)
        self.shows_progress = rank == 0 and level <= logging.INFO
        self._prefix = _prefix(island, rank, config.all_ranks)
        self._bar: Any = None  # A `rich.progress.Progress`. Only a terminal pays for that import.
        self._drawn_at = 0.0
        self._status = ""
        if self.shows_progress and mode != "plain" and sys.stdout.isatty():
            self._make_bar()
        self._logger = logging.getLogger("skerry")
        self._earlier_level = self._logger.level
        self._earlier_propagate = self._logger.propagate
        self._logger.setLevel(level)
        self._logger.propagate = False
        self._logger.addHandler(self)

    def _make_bar(self) -> None:
        from rich.console import Console as RichConsole
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

        screen = RichConsole(file=sys.stdout, markup=False, highlight=False, emoji=False)
        if screen.is_dumb_terminal:
            return
        columns = (
            BarColumn(bar_width=None),
            MofNCompleteColumn(),
            TextColumn("{task.description}", markup=False),
        )
        # No refresh thread: it would take the interpreter from the training thread.
        self._bar = Progress(*columns, console=screen, auto_refresh=False, redirect_stderr=sys.stderr.isatty())
        self._task = self._bar.add_task("")

    def emit(self, record: logging.LogRecord) -> None:
        kind = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
        self._write(sys.stderr, kind + redacted(self.format(record)))

    def _write(self, stream: TextIO, message: str) -> None:
        lines = "".join(f"{self._prefix}{text.printable(line)}\n" for line in message.splitlines())
        encoding = getattr(stream, "encoding", None) or "utf-8"
        with suppress(OSError, ValueError):  # A closed pipe or terminal must not end the run.
            stream.write(lines.encode(encoding, errors="replace").decode(encoding))
            stream.flush()

    def say(self, message: str) -> None:
        if self.shows_progress:
            self._write(sys.stdout, message)

    def logged(self, line: StepFields) -> None:
        """Shows a `step` line."""
        self._status = step_status(line, brief=self._bar is not None)
        if self._bar is None:
            self.say(f"step {line['step']}/{line['steps']}  {self._status}")

    def advance(self, step: int, steps: int, last: bool) -> None:
        if self._bar is None:
            return
        if not last and time.monotonic() - self._drawn_at < REDRAW_SECONDS:
            return
        self._drawn_at = time.monotonic()
        self._bar.update(self._task, completed=step, total=steps, description=self._status)
        with suppress(OSError):
            if self._bar.live.is_started:
                self._bar.refresh()
            else:
                self._bar.start()

    def end_bar(self) -> None:
        if self._bar is not None and self._bar.live.is_started:
            with suppress(OSError):
                self._bar.stop()

    def close(self) -> None:
        self.end_bar()
        if self in self._logger.handlers:
            self._logger.removeHandler(self)
            self._logger.setLevel(self._earlier_level)
            self._logger.propagate = self._earlier_propagate
        super().close()
