"""What the report plots: a bounded choice from the runs' histories, in the shape that `page.js` reads."""

import math
from collections.abc import Mapping
from typing import NotRequired, TypedDict, TypeVar

import numpy as np

from skerry.metrics import spans
from skerry.metrics.events import SPLIT, Event
from skerry.report import terminal
from skerry.report.history import PREFERENCES, ROLLOUTS, RunMetrics

_Item = TypeVar("_Item")

_POINTS = 16_000
"""For one quantity, over all runs."""
_FEWEST_POINTS_A_RUN = 200
_MOST_POINTS_A_RUN = 2000
_MOST_STRETCHES = 500
_MOST_DIAGNOSTICS = 100
_MOST_WARNINGS = 50
_MOST_SAMPLINGS = 20
_MOST_FRAMES = 40
_SERIES = (
    "loss",
    "loss_max",
    "grad_norm",
    "lr",
    "tokens_per_s",
    "mfu",
    "peak_mib",
    "host_mib",
    *PREFERENCES,
    *ROLLOUTS,
)
_ROUND_FIELDS = ("round", "time", "blocked_s", "bytes_sent", "update_norm", "agreement", "islands")


class Series(TypedDict):
    """One quantity, with each axis that it can be drawn against."""

    step: np.ndarray
    y: np.ndarray
    tokens: NotRequired[np.ndarray]
    time: NotRequired[np.ndarray]


class RunData(TypedDict):
    label: str
    island: str | None
    facts: dict[str, str]
    series: dict[str, Series]
    split: dict[str, float]
    """The mean seconds of a step in each kind of work."""
    stretches: list[tuple[float, float | None, str | None, float | None]]
    """The start, end, ending and readiness of each `history.ProcessLife`."""
    histograms: Event
    config: Mapping[str, object]
    environment: Mapping[str, object]
    eval: list[Event]
    sample: list[Event]
    rewards: list[Event]
    answers: list[Event]
    round: list[Event]
    member: list[Event]
    checkpoint: list[Event]
    warning: list[Event]
    diagnostics: list[Event]
    origin: float
    """The Unix time that is drawn as zero."""


class PlotData(TypedDict):
    title: str
    runs: list[RunData]
    frames: list[spans.AnimationFrame]


def _few(items: list[_Item], most: int) -> list[_Item]:
    """Evenly spaced, with the first and the last."""
    if len(items) <= most:
        return items
    last = len(items) - 1
    return [items[round(number * last / (most - 1))] for number in range(most)]


def _series(run: RunMetrics, points: int, origin: float) -> dict[str, Series]:
    series = {}
    for name in _SERIES:
        if name.startswith("loss") and run.has_rewards:
            continue
        is_main = name in ("loss", "loss_max", "reward")
        rows = run.thinned(name, points if is_main else points // 2)
        values = run.column(name)[rows]
        if not np.isfinite(values).any():
            continue
        series[name] = Series(step=run.column("step")[rows], y=values.astype(np.float32))
        if is_main:
            run_tokens = run.column("run_tokens")[rows]
            series[name]["tokens"] = np.where(np.isnan(run_tokens), run.column("tokens")[rows], run_tokens)
            series[name]["time"] = (run.column("time")[rows] - origin).round(2)
    return series


def _time_split(run: RunMetrics) -> dict[str, float]:
    if not len(run.table):
        return {}
    split = {name: float(np.nan_to_num(run.steady(f"{name}_s")).mean()) for name in SPLIT}
    split["waiting"] = min(run.waiting(), split["merge"])
    split["merge"] -= split["waiting"]
    return split


def _picked(run: RunMetrics, kind: str, fields: tuple[str, ...], most: int) -> list[Event]:
    events = _few(run.events.get(kind, []), most)
    return [{field: event.get(field) for field in fields} for event in events]


def _run_data(run: RunMetrics, points: int, origin: float) -> RunData:
    start = run.last("start")
    setup = {key: value for key, value in run.last("ready").items() if key not in ("event", "time", "hosts")}
    most_events = points // 4
    losses = () if run.has_rewards else ("val_loss", "sets")
    return RunData(
        label=run.label,
        island=start.get("island"),
        facts=terminal.facts(run),
        series=_series(run, points, origin),
        split=_time_split(run),
        stretches=[(own.start, own.end, own.ending, own.ready) for own in run.stretches[-_MOST_STRETCHES:]],
        histograms=run.last("histograms"),
        config=start.get("config", {}),
        environment=start.get("environment", {}) | setup,
        eval=_picked(run, "eval", ("step", "accuracy", "reward", *losses), most_events),
        rewards=_picked(run, "rewards", ("step", "rewards"), most_events),
        answers=_picked(run, "answers", ("step", "best", "worst"), _MOST_SAMPLINGS),
        sample=_picked(run, "sample", ("step", "samples"), _MOST_SAMPLINGS),
        round=_picked(run, "round", _ROUND_FIELDS, most_events),
        member=_picked(run, "member", ("time", "island", "change", "step"), most_events),
        checkpoint=_picked(run, "checkpoint", ("time", "step", "error"), most_events),
        warning=_picked(run, "warning", ("time", "step", "message"), _MOST_WARNINGS),
        diagnostics=_picked(run, "diagnostics", ("step", "layer_grad_norms"), _MOST_DIAGNOSTICS),
        origin=origin,
    )


def recorded_spans(runs: list[RunMetrics]) -> dict[str, list[spans.TimeSpan]]:
    """By process, for those that recorded any."""
    processes = {}
    for run in runs:
        for rank, own in spans.read(run.dir).items():
            if own:
                processes[f"{run.label} {rank}"] = own
    return processes


def _are_one_run(runs: list[RunMetrics]) -> bool:
    """Whether they are islands that trained together."""
    parents = {run.dir.resolve().parent for run in runs}
    return len(parents) == 1 and all(run.events.get("round") or run.events.get("member") for run in runs)


def _title(runs: list[RunMetrics], together: bool) -> str:
    if together and len(runs) > 1:
        return runs[0].dir.resolve().parent.name
    return ", ".join(dict.fromkeys(run.label for run in runs))


def _frames(runs: list[RunMetrics]) -> list[spans.AnimationFrame]:
    rounds = max((run.events.get("round", []) for run in runs), key=len)
    return _few(spans.frames(recorded_spans(runs), rounds), _MOST_FRAMES)


def plot_data(runs: list[RunMetrics]) -> PlotData:
    together = _are_one_run(runs)
    starts = [stretch.start for run in runs for stretch in run.stretches]
    earliest = min((start for start in starts if not math.isnan(start)), default=0)
    points = max(_FEWEST_POINTS_A_RUN, min(_MOST_POINTS_A_RUN, _POINTS // len(runs)))
    drawn = []
    for run in runs:
        # Islands of one run share a clock; separate runs are each timed from their own start.
        origin = earliest if together or not run.stretches else run.stretches[0].start
        drawn.append(_run_data(run, points, origin))
    return PlotData(title=_title(runs, together), runs=drawn, frames=_frames(runs))
