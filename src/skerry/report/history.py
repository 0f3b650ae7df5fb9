"""A run's metrics as one history, without abandoned or replayed steps, and with long series thinned for drawing."""

import math
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from skerry.arithmetic import ceil_div
from skerry.errors import InputError
from skerry.metrics.events import METRICS, SPLIT, Event, read_events

PREFERENCES = ("accuracy", "margin", "chosen_log_prob", "rejected_log_prob")
ROLLOUTS = ("reward", "answer_tokens", "cut_off", "flat_groups", "entropy", "answers_per_s")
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
    "peak_mib",
    "host_mib",
    "waited_s",
    *PREFERENCES,
    *ROLLOUTS,
    *(f"{name}_s" for name in SPLIT),
]
_STEP = COLUMNS.index("step")
_NAN = float("nan")
_REPLAYED = ("step", "eval", "sample", "answers", "rewards", "round", "diagnostics", "histograms")
"""The events that a resumed run writes again."""


@dataclass(slots=True)
class ProcessLife:
    """The life of one process, from its `start` event to its last. Times are in Unix seconds."""

    start: float
    """NaN if the event has no time."""
    ready: float | None = None
    """Until then it was starting, or waiting to be let in."""
    end: float | None = None
    ending: str | None = None
    """Its error, or "ended". None if it never said: it was killed, or is still running."""


@dataclass
class RunMetrics:
    dir: Path
    label: str
    table: np.ndarray
    """A row for each logged step, and a column for each of COLUMNS. What is missing is NaN."""
    events: dict[str, list[Event]] = field(default_factory=dict)
    """By kind, for all kinds but `step`."""
    stretches: list[ProcessLife] = field(default_factory=list)

    def column(self, name: str) -> np.ndarray:
        return self.table[:, COLUMNS.index(name)]

    @property
    def has_rewards(self) -> bool:
        """Whether it trains on them. Its loss then says nothing."""
        return "rewards" in self.events

    def steady(self, name: str) -> np.ndarray:
        """A column without the first step, which compiles and warms caches, unless that is the only one."""
        values = self.column(name)
        return values[1:] if len(values) > 1 else values

    def waiting(self) -> float:
        """The mean seconds of a step that were spent waiting for other islands or the store."""
        waited = np.diff(self.column("waited_s"))
        steps = np.diff(self.column("step"))
        counted = waited >= 0  # The count begins again with each process.
        return float(waited[counted].sum() / steps[counted].sum()) if counted.any() else 0.0

    def last(self, event: str) -> Event:
        return self.events.get(event, [{}])[-1]

    def thinned(self, name: str, points: int) -> np.ndarray:
        """Rows to draw for a column. Each bucket keeps its highest and lowest, so that no spike is lost."""
        values = self.column(name)
        rows = len(values)
        if rows <= points:
            return np.arange(rows)
        bucket_rows = ceil_div(rows, points // 2)
        padded = np.pad(values, (0, -rows % bucket_rows), mode="edge")
        buckets = padded.reshape(-1, bucket_rows)
        firsts = np.arange(len(buckets)) * bucket_rows
        highest = firsts + np.nan_to_num(buckets, nan=-np.inf).argmax(1)
        lowest = firsts + np.nan_to_num(buckets, nan=np.inf).argmin(1)
        chosen = np.concatenate([highest, lowest, [0, rows - 1]])
        return np.unique(chosen.clip(max=rows - 1))


def _number(value: Any) -> float:
    return value if type(value) in (int, float) else _NAN


def _abandons_after(event: Event) -> float:
    """The step beyond which all that was logged before an event is no part of the run. NaN for most events."""
    if event["event"] == "ready":
        return _number(event.get("step"))
    if event["event"] == "member":
        return _number(event.get("shared_step"))
    return _NAN


def living(events: Iterable[Event]) -> list[Event]:
    """Without the measurements of steps that were abandoned, or taken again."""
    kept = []
    # Going backwards: the step that the run later went back to, and where the next event of each kind stands.
    last_step = math.inf
    next_place: dict[str, tuple[float, float]] = {}
    for event in reversed(list(events)):
        kind = event["event"]
        if (step := _abandons_after(event)) >= 0:
            last_step = min(last_step, step)
        elif kind in _REPLAYED:
            step = _number(event.get("step"))
            place = (step, _number(event.get("round", 0)))
            if step > last_step or (kind in next_place and place >= next_place[kind]):
                continue
            next_place[kind] = place
        kept.append(event)
    return kept[::-1]


def _drop_rows_after(step: float, values: "array[float]") -> None:
    while values and values[_STEP - len(COLUMNS)] > step:
        del values[-len(COLUMNS) :]


def read_history(run_dir: Path, label: str) -> RunMetrics:
    values = array("d")  # The table's rows, end to end: a million steps would be too large as dicts.
    others: list[Event] = []
    stretches: list[ProcessLife] = []
    blanks = (_NAN,) * len(COLUMNS)
    for event in read_events(run_dir):
        kind = event["event"]
        step = _number(event.get("step"))
        if kind == "start" or not stretches:
            stretches.append(ProcessLife(start=_number(event.get("time"))))
        if kind not in ("member", "run"):  # Those may be of what happened while its island was away.
            stretches[-1].end = event.get("time")
        if kind == "ready" or (kind == "step" and stretches[-1].ready is None):
            stretches[-1].ready = event.get("time")
        if kind == "end":
            stretches[-1].ending = event.get("error") or "ended"
        if kind == "lineage" and event.get("reason") == "diverged":  # Its losses stay, to show what went wrong.
            others = [own for own in others if own["event"] != "round" or not _number(own.get("step")) > step]
        if kind != "step":
            _drop_rows_after(_abandons_after(event), values)
            others.append(event)
        elif not math.isnan(step):
            _drop_rows_after(step - 1, values)
            if "rewards" in event:  # Their names are the run's own, so the table has no columns for them.
                others.append({"event": "rewards", "step": step, "rewards": event["rewards"]})
            row = list(map(event.get, COLUMNS, blanks))
            try:
                values.fromlist(row)
            except TypeError:  # A null is rare, so only a row that has one is checked value by value.
                values.fromlist(list(map(_number, row)))
    events: dict[str, list[Event]] = {}
    for event in living(others):
        events.setdefault(event["event"], []).append(event)
    return RunMetrics(run_dir, label, np.frombuffer(values).reshape(-1, len(COLUMNS)), events, stretches)


def run_folders(folders: Iterable[Path]) -> dict[Path, str]:
    """The islands' folders, each with a label. A folder of islands stands for all of them."""
    folders = list(folders)
    labels = {}
    for folder in folders:
        is_run = (folder / METRICS).is_file()
        if is_run:
            labels[folder] = folder.resolve().name
        # A plain run's folder may also have the islands that went on from it.
        pattern = "island-*" if is_run else "*"
        islands = sorted(path.parent for path in folder.glob(f"{pattern}/{METRICS}"))
        if not is_run and not islands:
            raise InputError(f"{folder} has no {METRICS}, nor have the folders in it. Name a run folder.")
        prefix = f"{folder.resolve().name}/" if len(folders) > 1 else ""
        for island in islands:
            labels[island] = prefix + island.name
    if len(set(labels.values())) < len(labels):  # Names repeat, so only the paths tell the runs apart.
        return {path: str(path) for path in labels}
    return labels
