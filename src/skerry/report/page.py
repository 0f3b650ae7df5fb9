"""`report.html`: one file with the data, the plotting library and the script that draws."""

import base64
import functools
import gzip
import importlib.util
import json
import logging
import os
from collections.abc import Iterable
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from skerry.errors import InputError
from skerry.metrics import spans
from skerry.metrics.events import SPLIT
from skerry.report import terminal
from skerry.report.history import History, read_history, run_folders

log = logging.getLogger(__name__)
_POINTS = 16_000
"""For one quantity, over all runs."""
_SERIES = ("loss", "loss_max", "grad_norm", "lr", "tokens_per_s", "mfu", "peak_mib", "host_mib")


def _few(items: list[Any], most: int) -> list[Any]:
    return items if len(items) <= most else [items[round(i * (len(items) - 1) / (most - 1))] for i in range(most)]


def _run_data(run: History, points: int, origin: float) -> dict[str, Any]:
    series = {}
    for name in _SERIES:
        rows = run.thinned(name, points if name.startswith("loss") else points // 2)
        if np.isfinite(values := run.column(name)[rows]).any():
            series[name] = {"step": run.column("step")[rows], "y": values.astype(np.float32)}
            if name.startswith("loss"):
                tokens = np.where(np.isnan(run.column("run_tokens")), run.column("tokens"), run.column("run_tokens"))
                series[name] |= {"tokens": tokens[rows], "time": (run.column("time")[rows] - origin).round(2)}
    steady = slice(len(run.table) > 1, None)
    split = {name: float(np.nan_to_num(run.column(f"{name}_s")[steady]).mean()) for name in SPLIT if len(run.table)}
    picked = {
        "eval": ("step", "val_loss"),
        "round": ("round", "time", "blocked_s", "bytes_sent", "update_norm", "agreement", "islands"),
        "member": ("time", "island", "change", "step"),
        "checkpoint": ("time", "step", "error"),
        "diagnostics": ("step", "layer_grad_norms"),
    }
    events = {
        kind: [
            {key: event.get(key) for key in keys}
            for event in _few(run.events.get(kind, []), points // 4 if kind != "diagnostics" else 100)
        ]
        for kind, keys in picked.items()
    }
    start = run.last("start")
    return {
        "label": run.label,
        "island": start.get("island"),
        "facts": terminal.facts(run),
        "series": series,
        "split": split,
        "stretches": run.stretches[-500:],
        "histograms": run.last("histograms"),
        "config": start.get("config", {}),
        "environment": start.get("environment", {})
        | {k: v for k, v in run.last("ready").items() if k not in ("event", "time", "hosts")},
        **events,
    }


def _spans(runs: list[History]) -> dict[str, list[spans.Span]]:
    return {f"{run.label} {rank}": own for run in runs for rank, own in spans.read(run.dir).items() if own}


def page_data(runs: list[History]) -> bytes:
    starts = [stretch[0] for run in runs for stretch in run.stretches if stretch[0] == stretch[0]]
    # Islands of one run share a clock; separate runs are each timed from their own start.
    together = len({run.dir.resolve().parent for run in runs}) == 1 and all(run.events.get("round") for run in runs)
    origins = [min(starts, default=0) if together or not run.stretches else run.stretches[0][0] for run in runs]
    points = max(200, min(2000, _POINTS // len(runs)))
    ends = [(event["round"], event["time"]) for event in max((run.events.get("round", []) for run in runs), key=len)]
    data = {
        "title": ", ".join(
            dict.fromkeys(
                str(run.dir.resolve().parent.name) if together and len(runs) > 1 else run.label for run in runs
            )
        ),
        "runs": [
            _run_data(run, points, origin) | {"origin": origin} for run, origin in zip(runs, origins, strict=True)
        ],
        "frames": _few(spans.frames(_spans(runs), ends), 40),
    }
    try:
        return orjson.dumps(data, option=orjson.OPT_SERIALIZE_NUMPY)
    except orjson.JSONEncodeError:  # A name with a lone surrogate, as a path may have.
        text = json.dumps(data, default=lambda values: values.tolist())
        return json.dumps(json.loads(text, parse_constant=lambda _: None)).encode()


def _packed(raw: bytes) -> str:
    """Base64 is inert in a page, whatever the users' text in it."""
    return base64.b64encode(gzip.compress(raw, 5, mtime=0)).decode()


@functools.cache
def _shell() -> str:
    plotly = importlib.util.find_spec("plotly")
    if not plotly:
        raise InputError("the report needs plotly. Run `pip install plotly`, and then `skerry report`.")
    library = Path(plotly.origin or "").parent / "package_data" / "plotly.min.js"
    assets = resources.files("skerry.report")
    page = (assets / "page.html").read_text("utf-8").replace("@SCRIPT@", (assets / "page.js").read_text("utf-8"))
    return page.replace("@PLOTLY@", _packed(library.read_bytes()))


def render(runs: list[History], live: bool = False) -> bytes:
    return _shell().replace("@LIVE@", str(live).lower()).replace("@DATA@", _packed(page_data(runs))).encode()


def read_runs(folders: Iterable[Path]) -> list[History]:
    return [read_history(folder, label) for folder, label in run_folders(folders).items()]


def write_report(folders: list[Path], out: Path) -> list[History]:
    """Where sections were recorded, their Perfetto trace goes beside the page."""
    runs = read_runs(folders)
    files = {out: render(runs)}
    if recorded := _spans(runs):
        files[out.with_name("trace.json")] = orjson.dumps(spans.trace(recorded))
    for path, content in files.items():
        try:
            (partial := path.with_name(f".{path.name}.{os.getpid()}")).write_bytes(content)
            partial.replace(path)
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}. Choose another --out.") from None
    return runs


def conclude(folder: Path) -> str:
    """Writes the report of a run that has just ended, and returns its summary for the terminal."""
    runs = write_report_quietly(folder)
    return terminal.summary(runs[0]) if runs else ""


def write_report_quietly(folder: Path) -> list[History]:
    """For the end of a run, which a failure here must not spoil."""
    try:
        return write_report([folder], folder / "report.html")
    except Exception as error:
        log.warning("there is no report.html: %s", error)
        return []
