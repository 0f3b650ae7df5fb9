"""Recorded sections: as a file, a printed tree, a Perfetto trace, and a frame for each round."""

import bisect
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from skerry.text import duration

MAX_FRAMES = 200


class Span(NamedTuple):
    """One stay in a section. `path` joins the enclosing sections with "/"; `start` is in Unix seconds."""

    thread: str
    path: str
    start: float
    seconds: float


def append(path: Path, spans: Iterable[Span]) -> None:
    with open(path, "a") as file:
        file.writelines(json.dumps(span) + "\n" for span in spans)


def read(run_dir: Path) -> dict[str, list[Span]]:
    """By rank."""
    ranks: dict[str, list[Span]] = {}
    for path in sorted(run_dir.glob("profile/sections-rank-*.jsonl")):
        own = ranks[path.stem.removeprefix("sections-")] = []
        for line in path.read_text().splitlines():
            with suppress(ValueError, TypeError):
                own.append(Span(*json.loads(line)))
    return ranks


class Tree:
    """Each section's total time and count."""

    def __init__(self) -> None:
        self._totals: defaultdict[tuple[str, ...], list[float]] = defaultdict(lambda: [0.0, 0])

    def add(self, spans: Iterable[Span]) -> None:
        for span in spans:
            total = self._totals[(span.thread, *span.path.split("/"))]
            total[0], total[1] = total[0] + span.seconds, total[1] + 1

    def text(self) -> str:
        def lines(parent: tuple[str, ...]) -> list[str]:
            children = sorted((k for k in self._totals if k[:-1] == parent), key=lambda k: -self._totals[k][0])
            whole = self._totals[parent][0] if parent in self._totals else sum(self._totals[k][0] for k in children)
            found = []
            for key in children:
                seconds, count = self._totals[key]
                name = "  " * (len(key) - 1) + key[-1]
                found += [
                    f"{name:<28}{duration(seconds):>12}{seconds / (whole or 1):>6.0%}{count:>8} calls",
                    *lines(key),
                ]
            return found

        threads = sorted({key[0] for key in self._totals}, key=lambda thread: thread != "training")
        return "\n".join(line for thread in threads for line in [thread, *lines((thread,))])


def trace(processes: Mapping[str, list[Span]]) -> dict[str, Any]:
    """Chrome's trace format, which Perfetto opens. Each machine's wall clock is taken as it is."""
    origin = min(span.start for spans in processes.values() for span in spans)
    events: list[dict[str, Any]] = []
    for pid, (process, spans) in enumerate(processes.items(), 1):
        threads = {name: tid for tid, name in enumerate(sorted({span.thread for span in spans}), 1)}
        events.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": process}})
        events += [
            {"ph": "M", "name": "thread_name", "pid": pid, "tid": t, "args": {"name": n}} for n, t in threads.items()
        ]
        events += [
            {"ph": "X", "name": span.path.rpartition("/")[2], "pid": pid, "tid": threads[span.thread]}
            | {"ts": round((span.start - origin) * 1e6, 1), "dur": round(span.seconds * 1e6, 1)}
            for span in spans
        ]
    return {"traceEvents": events, "displayTimeUnit": "ms", "otherData": {"origin_unix_s": origin}}


def frames(processes: Mapping[str, list[Span]], ends: list[tuple[int, float]]) -> list[dict[str, Any]]:
    """For each round, given with the time it ended, its outermost spans as [track, name, start, seconds]."""
    times, found = [time for _, time in ends], defaultdict(list)
    for process, spans in processes.items():
        for span in spans:
            if "/" not in span.path and not span.path.startswith("start-up"):
                found[bisect.bisect_left(times, span.start)].append((f"{process} {span.thread}", span))
    chosen = [number for number in range(len(ends)) if found[number]]
    return [
        {
            "round": ends[number][0],
            "spans": [
                [track, s.path, round(s.start - start, 4), round(s.seconds, 4)] for track, s in found[number][:2000]
            ],
        }
        for number in chosen[:: -(-len(chosen) // MAX_FRAMES) or 1]
        for start in [min(span.start for _, span in found[number])]
    ]
