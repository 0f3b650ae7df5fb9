"""The format of `metrics.jsonl`: one JSON object a line, each with `event` and `time`."""

import codecs
import json
import math
import os
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import orjson

from skerry.errors import InputError

FORMAT = 1
METRICS = "metrics.jsonl"
MAX_LINE_BYTES = 1 << 24
_MENDED_TAIL_BYTES = 1 << 20
# The kinds of work that a step line splits its time into, each as a field NAME_s.
SPLIT = ("data", "sample", "reward", "forward", "backward", "optimizer", "merge", "checkpoint", "eval", "other")

Event = dict[str, Any]
"""A line as it is read, which may hold anything. `fields.py` has the types of what is written."""


class Counters(TypedDict):
    """How far a run has come, as a `step` event gives it."""

    tokens: int
    """Of this island."""
    run_tokens: int
    """Of all islands."""
    position: int
    """Rows of the data's order that have been trained on."""
    islands: NotRequired[int]
    outer_lr: NotRequired[float | None]
    waited_s: NotRequired[float]
    """For other islands or the store, in all since this process was ready."""


def parse(line: bytes) -> Event | None:
    """One line's event, or None for a line that is cut or is no event."""
    try:
        event = orjson.loads(line)
    except orjson.JSONDecodeError:
        try:  # orjson is several times faster, but refuses a BOM, NaN and lone surrogates.
            event = json.loads(line.decode("utf-8-sig", errors="replace"))
        except (ValueError, RecursionError):
            return None
    if type(event) is dict and type(event.get("event")) is str:
        return event
    return None


def read_lines(path: Path) -> Iterator[Event]:
    """The events of a file that may be missing, cut short or still growing."""
    try:
        with open(path, "rb") as file:
            wide = file.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            if wide:  # As PowerShell's `>` saves it.
                text = file.read().decode("utf-16", errors="replace")
                yield from filter(None, map(parse, text.encode().splitlines()))
                return
            while line := file.readline(MAX_LINE_BYTES):
                if len(line) == MAX_LINE_BYTES:
                    raise InputError(f"{path} has a line of over 16 MiB, so it holds no metrics of Skerry's.")
                if event := parse(line):
                    yield event
    except (FileNotFoundError, NotADirectoryError):
        return
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from None


def read_events(run_dir: str | os.PathLike[str]) -> Iterator[Event]:
    """A run's events in the order written, replayed steps included. A run with no metrics yet has none."""
    path = Path(run_dir) / METRICS
    for event in read_lines(path):
        if event["event"] == "start" and event.get("format", FORMAT) != FORMAT:
            raise InputError(f"{path} has format {event['format']!r}, and this Skerry reads {FORMAT}. Upgrade Skerry.")
        yield event


def plain(value: Any) -> Any:
    """`value` as strict JSON allows it: numbers that are not finite become null."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if hasattr(value, "tolist"):  # An array or a tensor.
        return plain(value.tolist())
    return str(value)


class EventFile:
    """Appends whole lines, from any thread, with no buffer that a crash could lose."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = open(path, "a+b", buffering=0)  # noqa: SIM115
        self._lock = threading.Lock()
        self._mend()

    def _mend(self) -> None:
        """Drops a last line that a crash or a full disk cut, so that every line of the file parses."""
        size = self._file.seek(0, os.SEEK_END)
        self._file.seek(max(0, size - _MENDED_TAIL_BYTES))
        tail = self._file.readall().rpartition(b"\n")[2]
        if tail.startswith(b"{") and not parse(tail):
            self._file.truncate(size - len(tail))
        elif tail:
            self._file.write(b"\n")

    def write(self, *events: Mapping[str, object]) -> None:
        lines = "".join(json.dumps(plain(event), separators=(",", ":")) + "\n" for event in events).encode()
        with self._lock:
            if self._file.closed:
                return
            written = self._file.write(lines)
            if written != len(lines):
                self._mend()
                raise OSError("the disk is full")

    def close(self) -> None:
        with self._lock:
            self._file.close()
