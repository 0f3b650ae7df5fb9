"""A run's metrics as one history: replayed steps count once, and long series are thinned for drawing."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from skerry.errors import InputError
from skerry.metrics.events import METRICS, SPLIT, Event, read_events

COLUMNS = [
    "step",
    "time",
    "tokens",
    "run_tokens",
    "loss",
    "loss_max",
    "grad_norm",
    "lr",
    "tokens_per_s",
    "mfu",
]
COLUMNS += ["peak_mib", "host_mib", *(f"{name}_s" for name in SPLIT)]
_NAN = float("nan")


@dataclass
class History:
    dir: Path
    label: str
    table: np.ndarray
    """A row for each logged step, and a column for each of COLUMNS. What is missing is NaN."""
    events: dict[str, list[Event]] = field(default_factory=dict)
    stretches: list[list[Any]] = field(default_factory=list)
    """For each start: its time, the time of its last event, and how it ended (None if it never said)."""

    def column(self, name: str) -> np.ndarray:
        return self.table[:, COLUMNS.index(name)]

    def last(self, event: str) -> Event:
        return self.events.get(event, [{}])[-1]

    def thinned(self, name: str, points: int) -> np.ndarray:
        """Rows to draw for a column. Each bucket keeps its highest and lowest, so that no spike is lost."""
        values, rows = self.column(name), len(self.table)
        if rows <= points:
            return np.arange(rows)
        size = -(-rows // (points // 2))
        buckets = np.pad(values, (0, -rows % size), mode="edge").reshape(-1, size)
        ends = [np.nan_to_num(buckets, nan=-np.inf).argmax(1), np.nan_to_num(buckets, nan=np.inf).argmin(1)]
        chosen = np.concatenate([end + np.arange(len(buckets)) * size for end in ends] + [np.array([0, rows - 1])])
        return np.unique(chosen.clip(max=rows - 1))


def _number(value: Any) -> float:
    return value if type(value) in (int, float) else _NAN


def _latest(events: list[Event], key: str) -> list[Event]:
    """Without those that a later one went back before."""
    kept: list[Event] = []
    for event in events:
        while kept and not _number(kept[-1].get(key)) < _number(event.get(key)):
            kept.pop()
        kept.append(event)
    return kept


def read_history(run_dir: Path, label: str) -> History:
    values, events, stretches = array("d"), dict[str, list[Event]](), list[list[Any]]()
    blanks = (_NAN,) * len(COLUMNS)
    for event in read_events(run_dir):
        kind = event["event"]
        if kind == "start" or not stretches:
            stretches.append([_number(event.get("time")), None, None])
        stretches[-1][1] = event.get("time")
        if kind == "step":
            row = list(map(event.get, COLUMNS, blanks))
            try:
                values.fromlist(row)
            except TypeError:
                values.fromlist(list(map(_number, row)))
            continue
        events.setdefault(kind, []).append(event)
        if kind == "end":
            stretches[-1][2] = event.get("error") or "ended"
    table = np.frombuffer(values).reshape(-1, len(COLUMNS))
    table = table[~np.isnan(table[:, 0])] if np.isnan(table[:, 0]).any() else table
    lowest_later = np.append(np.minimum.accumulate(table[::-1, 0])[::-1][1:], np.inf)[: len(table)]
    for kind, key in (("eval", "step"), ("round", "round"), ("diagnostics", "step"), ("histograms", "step")):
        if kind in events:
            events[kind] = _latest(events[kind], key)
    return History(run_dir, label, table[table[:, 0] < lowest_later], events, stretches)


def run_folders(folders: Iterable[Path]) -> dict[Path, str]:
    """The islands' folders, each with a label. A folder of islands stands for all of them."""
    folders, found = list(folders), {}
    for folder in folders:
        if (folder / METRICS).is_file():
            found[folder] = folder.resolve().name
            continue
        inside = sorted(path.parent for path in folder.glob(f"*/{METRICS}"))
        if not inside:
            raise InputError(f"{folder} has no {METRICS}, nor have the folders in it. Name a run folder.")
        found |= {path: f"{folder.resolve().name}/" * (len(folders) > 1) + path.name for path in inside}
    return found if len(set(found.values())) == len(found) else {path: str(path) for path in found}
