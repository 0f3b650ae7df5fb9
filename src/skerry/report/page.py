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

import orjson

from skerry.errors import InputError
from skerry.metrics import spans
from skerry.metrics.events import plain
from skerry.report import plots, terminal
from skerry.report.history import RunMetrics, read_history, run_folders

log = logging.getLogger(__name__)


def page_data(runs: list[RunMetrics]) -> bytes:
    """The JSON that `page.js` draws."""
    data = plots.plot_data(runs)
    try:
        return orjson.dumps(data, option=orjson.OPT_SERIALIZE_NUMPY)
    except orjson.JSONEncodeError:  # A name with a lone surrogate, as a path may have.
        return json.dumps(plain(data)).encode()


def _packed(raw: bytes) -> str:
    """Base64 is inert in a page, whatever the users' text in it."""
    return base64.b64encode(gzip.compress(raw, 5, mtime=0)).decode()


@functools.cache
def _shell() -> str:
    """The page without its data."""
    plotly = importlib.util.find_spec("plotly")
    if not plotly:
        raise InputError("the report needs plotly. Run `pip install plotly`, and then `skerry report`.")
    library = Path(plotly.origin or "").parent / "package_data" / "plotly.min.js"
    assets = resources.files("skerry.report")
    script = (assets / "page.js").read_text("utf-8")
    page = (assets / "page.html").read_text("utf-8").replace("@SCRIPT@", script)
    return page.replace("@PLOTLY@", _packed(library.read_bytes()))


def render(runs: list[RunMetrics], live: bool = False) -> bytes:
    """A `live` page asks its server for new data every few seconds."""
    page = _shell().replace("@LIVE@", "true" if live else "false")
    return page.replace("@DATA@", _packed(page_data(runs))).encode()


def read_runs(folders: Iterable[Path]) -> list[RunMetrics]:
    return [read_history(folder, label) for folder, label in run_folders(folders).items()]


def write_report(folders: list[Path], out: Path) -> list[RunMetrics]:
    """Where sections were recorded, their Perfetto trace goes beside the page."""
    runs = read_runs(folders)
    files = {out: render(runs)}
    if recorded := plots.recorded_spans(runs):
        files[out.with_name("trace.json")] = orjson.dumps(spans.trace(recorded))
    for path, content in files.items():
        partial = path.with_name(f".{path.name}.{os.getpid()}")
        try:
            partial.write_bytes(content)
            partial.replace(path)
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}. Choose another --out.") from None
    return runs


def conclude(folder: Path) -> str:
    """Writes the report of a run that has just ended, and returns its summary for the terminal."""
    runs = write_report_quietly(folder)
    return terminal.summary(runs[0]) if runs else ""


def write_report_quietly(folder: Path) -> list[RunMetrics]:
    """For the end of a run, which a failure here must not spoil."""
    try:
        return write_report([folder], folder / "report.html")
    except Exception as error:
        log.warning("there is no report.html: %s", error)
        return []
