"""Recorded sections: as a file, a printed tree, a Perfetto trace, and a frame for each round."""

import bisect
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple, NotRequired, TypedDict

from skerry.metrics.events import Event
from skerry.text import duration

_MAX_BARS = 2000
"""In one frame."""


class TimeSpan(NamedTuple):
    """One stay in a section. `path` joins the enclosing sections with "/"; `start` is in Unix seconds."""

    thread: str
    path: str
    start: float
    seconds: float


def append(path: Path, spans: Iterable[TimeSpan]) -> None:
    with open(path, "a") as file:
        file.writelines(json.dumps(span) + "\n" for span in spans)


def read(run_dir: Path) -> dict[str, list[TimeSpan]]:
    """By rank."""
    ranks: dict[str, list[TimeSpan]] = {}
    for path in sorted(run_dir.glob("profile/sections-rank-*.jsonl")):
        own = []
        for line in path.read_text().splitlines():
            with suppress(ValueError, TypeError):  # A crash may have cut the line.
                own.append(TimeSpan(*json.loads(line)))
        ranks[path.stem.removeprefix("sections-")] = own
    return ranks


class Tree:
    """Each section's total time and count."""

    def __init__(self) -> None:
        # A key is the thread, then the sections from the outermost inwards.
        self._seconds: defaultdict[tuple[str, ...], float] = defaultdict(float)
        self._calls: Counter[tuple[str, ...]] = Counter()

    def add(self, spans: Iterable[TimeSpan]) -> None:
        for span in spans:
            key = (span.thread, *span.path.split("/"))
            self._seconds[key] += span.seconds
            self._calls[key] += 1

    def text(self) -> str:
        threads = {thread for thread, *_ in self._seconds}
        lines = []
        for thread in sorted(threads, key=lambda thread: thread != "training"):
            lines.append(thread)
            lines += self._lines_under((thread,))
        return "\n".join(lines)

    def _lines_under(self, parent: tuple[str, ...]) -> list[str]:
        """Longest first, each with its share of the parent."""
        children = {key: seconds for key, seconds in self._seconds.items() if key[:-1] == parent}
        whole = self._seconds.get(parent, sum(children.values()))
        lines = []
        for key, seconds in sorted(children.items(), key=lambda child: -child[1]):
            name = "  " * len(parent) + key[-1]
            share = seconds / (whole or 1)
            lines.append(f"{name:<28}{duration(seconds):>12}{share:>6.0%}{self._calls[key]:>8} calls")
            lines += self._lines_under(key)
        return lines


class TraceEvent(TypedDict):
    """An event of Chrome's trace format. Its times are in microseconds."""

    ph: Literal["M", "X"]
    """M names a process or a thread, and X is a span."""
    name: str
    pid: int
    tid: NotRequired[int]
    args: NotRequired[dict[str, str]]
    ts: NotRequired[float]
    dur: NotRequired[float]


class Trace(TypedDict):
    traceEvents: list[TraceEvent]
    displayTimeUnit: str
    otherData: dict[str, float]


def trace(processes: Mapping[str, list[TimeSpan]]) -> Trace:
    """Chrome's trace format, which Perfetto opens. Each machine's wall clock is taken as it is."""
    origin = min(span.start for spans in processes.values() for span in spans)
    events = []
    for pid, (process, spans) in enumerate(processes.items(), 1):
        events.append(TraceEvent(ph="M", name="process_name", pid=pid, args={"name": process}))
        threads = sorted({span.thread for span in spans})
        tids = {thread: tid for tid, thread in enumerate(threads, 1)}
        for thread, tid in tids.items():
            events.append(TraceEvent(ph="M", name="thread_name", pid=pid, tid=tid, args={"name": thread}))
        for span in spans:
            event = TraceEvent(
                ph="X",
                name=span.path.rpartition("/")[2],
                pid=pid,
                tid=tids[span.thread],
                ts=round((span.start - origin) * 1e6, 1),
                dur=round(span.seconds * 1e6, 1),
            )
            events.append(event)
    return Trace(traceEvents=events, displayTimeUnit="ms", otherData={"origin_unix_s": origin})


class AnimationFrame(TypedDict):
    """One round of the report's animation."""

    round: int
    spans: list[tuple[str, str, float, float]]
    """As `page.js` reads them: track, name, seconds into the round, and length in seconds."""


def frames(processes: Mapping[str, list[TimeSpan]], rounds: list[Event]) -> list[AnimationFrame]:
    """The outermost spans of each round that has any. A `round` event marks its end."""
    times = [event["time"] for event in rounds]
    by_round: defaultdict[int, list[tuple[str, TimeSpan]]] = defaultdict(list)
    for process, spans in processes.items():
        for span in spans:
            if "/" in span.path or span.path.startswith("start-up"):
                continue
            index = bisect.bisect_left(times, span.start)
            by_round[index].append((f"{process} {span.thread}", span))
    return [_frame(event["round"], by_round[index]) for index, event in enumerate(rounds) if by_round[index]]


def _frame(number: int, tracked: list[tuple[str, TimeSpan]]) -> AnimationFrame:
    origin = min(span.start for _, span in tracked)
    bars = [
        (track, span.path, round(span.start - origin, 4), round(span.seconds, 4)) for track, span in tracked[:_MAX_BARS]
    ]
    return AnimationFrame(round=number, spans=bars)
