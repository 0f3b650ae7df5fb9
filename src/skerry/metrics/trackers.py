"""Sending metrics to CSV, TensorBoard, Weights & Biases and MLflow, each from a thread that may fail or stall."""

import csv
import importlib.util
import json
import logging
import os
import queue
import re
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from skerry.config import Config, dump_config
from skerry.config.changes import sections_of
from skerry.errors import InputError
from skerry.metrics.events import Event
from skerry.metrics.fields import Preferences, Rollouts, Sample

log = logging.getLogger(__name__)
_BACKLOG = 10_000
"""The most events that wait for one tracker. Later ones are dropped."""
_PREFIXES = {"step": "", "eval": "", "round": "round/", "diagnostics": "", "save": "checkpoint/"}
"""The events whose numbers trackers get, and what goes before the names of their fields."""
_ALSO_OF_STEPS = {*Preferences.__annotations__, *Rollouts.__annotations__}


class Tracker(Protocol):
    """Takes a run's numbers. One thread of its own calls it, so it may block or raise.

    It may also have `log_samples(step, samples)` and `close()`, and a caller's own may have `should_stop()`. Those in
    `KINDS` are made on that thread, from the config. They open their run, or go on with the one that the run folder
    names.
    """

    def log(self, step: int, values: dict[str, float]) -> None: ...


def _flat(values: Mapping[str, object], prefix: str = "", joint: str = "/") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}{joint}", joint)
        else:
            yield prefix + key, value


def _indented(text: str) -> str:
    """Markdown shows it as it is."""
    return "".join(f"    {line}\n" for line in text.splitlines())


def _as_cell(text: str) -> str:
    """A spreadsheet would take some texts for formulas."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r")) else text


class Csv:
    """A row for each event, and a column for each number. Samples have a file of their own."""

    def __init__(self, config: Config) -> None:
        self._path = Path(config.run.dir) / "metrics.csv"
        self._columns = ["step"]
        with suppress(FileNotFoundError), open(self._path, newline="", encoding="utf-8") as file:
            self._columns = next(csv.reader(file), self._columns)

    def log(self, step: int, values: dict[str, float]) -> None:
        new = [key for key in values if key not in self._columns]
        if new:
            self._add_columns(new)
        with open(self._path, "a", newline="", encoding="utf-8") as file:
            csv.DictWriter(file, self._columns).writerow({"step": step, **values})

    def _add_columns(self, new: list[str]) -> None:
        """The header grows, so the whole file is written again."""
        self._columns += new
        self._path.touch()
        rewritten = self._path.with_suffix(".partial")
        with (
            open(self._path, newline="", encoding="utf-8") as old,
            open(rewritten, "w", newline="", encoding="utf-8") as file,
        ):
            writer = csv.DictWriter(file, self._columns)
            writer.writeheader()
            writer.writerows(csv.DictReader(old))
        rewritten.replace(self._path)

    def log_samples(self, step: int, samples: list[Sample]) -> None:
        with open(self._path.with_name("samples.csv"), "a", newline="", encoding="utf-8") as file:
            writer = csv.writer(file)
            if not file.tell():
                writer.writerow(["step", "prompt", "text", "stopped"])
            writer.writerows([step, _as_cell(own["prompt"]), _as_cell(own["text"]), own["stopped"]] for own in samples)


class TensorBoard:
    def __init__(self, config: Config) -> None:
        from tensorboard.compat.proto import event_pb2, summary_pb2
        from tensorboard.plugins.text.summary_v2 import text_pb
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._event = event_pb2.Event
        self._summary = summary_pb2.Summary
        names = [part.replace(os.sep, "_").strip(".") or "_" for part in (config.log.project, config.run_name)]
        self._writer = EventFileWriter(str(Path(config.run.dir, "tensorboard", *names)), flush_secs=10)
        self._text = text_pb
        self._add_text("config", 0, dump_config(config))
        self._writer.flush()

    def _add_text(self, tag: str, step: int, text: str) -> None:
        self._writer.add_event(self._event(wall_time=time.time(), step=step, summary=self._text(tag, _indented(text))))

    def log_samples(self, step: int, samples: list[Sample]) -> None:
        for number, sample in enumerate(samples, 1):
            self._add_text(f"samples/{number}", step, f"{sample['prompt']}\n\n{sample['text']}")

    def log(self, step: int, values: dict[str, float]) -> None:
        scalars = [self._summary.Value(tag=key, simple_value=value) for key, value in values.items()]
        self._writer.add_event(self._event(wall_time=time.time(), step=step, summary=self._summary(value=scalars)))

    def close(self) -> None:
        self._writer.close()


def _remembered(config: Config, tracker: str, make: Callable[[], str]) -> str:
    """The tracker's id for this run, made the first time."""
    path = Path(config.run.dir) / f".{tracker}-id"
    if not path.exists():
        path.write_text(make())
    return path.read_text()


class Wandb:
    def __init__(self, config: Config) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        self._run = wandb.init(
            project=config.log.project,
            name=config.run_name,
            id=_remembered(config, "wandb", lambda: secrets.token_hex(6)),
            resume="allow",
            dir=config.run.dir,
            config=dict(sections_of(config)),
            allow_val_change=True,
            settings=wandb.Settings(console="off", silent=True),
        )
        self._run.define_metric("*", step_metric="step")  # Its own step may not go back, as a resume's does.

    def log(self, step: int, values: dict[str, float]) -> None:
        self._run.log({"step": step, **values})

    def log_samples(self, step: int, samples: list[Sample]) -> None:
        import wandb

        rows: list[list[Any]] = [[step, own["prompt"], own["text"], own["stopped"]] for own in samples]
        self._run.log({"step": step, "samples": wandb.Table(["step", "prompt", "text", "stopped"], rows)})

    def close(self) -> None:
        self._run.finish()


def _mlflow_name(key: str) -> str:
    """MLflow limits a name's characters and its length."""
    parts = [re.sub(r"\W", "_", part) or "_" for part in key.split("/")]
    return "/".join(parts)[:250]


class Mlflow:
    def __init__(self, config: Config) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        from mlflow import MlflowClient, entities

        folder = Path(config.run.dir).resolve()
        given_uri = os.environ.get("MLFLOW_TRACKING_URI")
        client = MlflowClient(given_uri or f"sqlite:///{folder / 'mlflow.db'}")
        self._client = client
        self._metric = entities.Metric

        def create() -> str:
            known = client.get_experiment_by_name(config.log.project)
            artifacts = None if given_uri else (folder / "mlflow").as_uri()
            experiment = known.experiment_id if known else client.create_experiment(config.log.project, artifacts)
            run_id = client.create_run(experiment, run_name=config.run_name).info.run_id
            settings = _flat(sections_of(config), joint=".")
            params = [entities.Param(key, json.dumps(value)[:500]) for key, value in settings]
            client.log_batch(run_id, params=params)
            return run_id

        self._id = _remembered(config, "mlflow", create)
        client.update_run(self._id, status="RUNNING")

    def log(self, step: int, values: dict[str, float]) -> None:
        now_ms = int(time.time() * 1000)
        metrics = [self._metric(_mlflow_name(key), value, now_ms, step) for key, value in values.items()]
        self._client.log_batch(self._id, metrics)

    def log_samples(self, step: int, samples: list[Sample]) -> None:
        self._client.log_dict(self._id, {"step": step, "samples": samples}, f"samples/step-{step}.json")

    def close(self) -> None:
        self._client.set_terminated(self._id)


KINDS: dict[str, Callable[[Config], Tracker]] = {
    "csv": Csv,
    "tensorboard": TensorBoard,
    "wandb": Wandb,
    "mlflow": Mlflow,
}


def named_in(config: Config) -> dict[str, Callable[[], Tracker]]:
    return {name: partial(KINDS[name], config) for name in config.log.trackers if name != "jsonl"}


def require_trackers(config: Config) -> None:
    for name in config.log.trackers:
        if name not in ("jsonl", "csv"):
            _require(name, f"log.trackers has {name!r}")
    if config.profile.pyinstrument:
        _require("pyinstrument", "profile.pyinstrument is on")


def _require(module: str, why: str) -> None:
    if not importlib.util.find_spec(module):
        raise InputError(f"{why}, but {module} is not installed. Run `pip install {module}`.")


def _give(tracker: Tracker, event: Event) -> None:
    if event["event"] in _PREFIXES:
        fields = {key: value for key, value in event.items() if key not in ("step", "time")}
        if event["event"] == "eval":
            fields = {f"val_{key}" if key in _ALSO_OF_STEPS else key: value for key, value in fields.items()}
        flat = _flat(fields, _PREFIXES[event["event"]])
        tracker.log(event["step"], {key: value for key, value in flat if type(value) in (int, float)})
    elif hasattr(tracker, "log_samples"):
        tracker.log_samples(event["step"], event["samples"])


class _Worker:
    """One tracker's thread, which alone touches the tracker. Other threads reach it through the queue."""

    def __init__(self, name: str, make: Callable[[], Tracker], timeout: float) -> None:
        self._name = name
        self._timeout = timeout
        self._queue: queue.Queue[Event | None] = queue.Queue()  # None asks the thread to close the tracker.
        self._busy_since: float | None = time.monotonic()  # Set by the thread; None while it waits for work.
        self._warned = False
        self._thread = threading.Thread(target=self._run, args=(make,), daemon=True, name=f"skerry-{name}")
        self._thread.start()

    def _warn(self, what: str) -> None:
        if not self._warned:
            self._warned = True
            log.warning("the %s tracker %s. Training goes on, and metrics.jsonl has everything.", self._name, what)

    def _run(self, make: Callable[[], Tracker]) -> None:
        try:
            tracker = make()
            self._busy_since = None
            while (event := self._queue.get()) is not None:
                self._busy_since = time.monotonic()
                try:
                    _give(tracker, event)
                except Exception as error:  # It may recover, as a server does.
                    self._warn(f"failed: {error}")
                self._busy_since = None
            if hasattr(tracker, "close"):
                tracker.close()
        except Exception as error:
            self._warn(f"failed: {error}")

    def send(self, event: Event) -> None:
        since = self._busy_since
        if since and time.monotonic() - since > self._timeout:
            self._warn(f"has been stalled for {self._timeout:g} s")
        if self._queue.qsize() < _BACKLOG and self._thread.is_alive():
            self._queue.put(event)

    def close(self, deadline: float) -> None:
        self._queue.put(None)
        self._thread.join(max(0.0, deadline - time.monotonic()))
        if self._thread.is_alive():
            self._warn(f"did not finish within {self._timeout:g} s")


class Trackers:
    def __init__(self, makers: Mapping[str, Callable[[], Tracker]], timeout: float) -> None:
        self._timeout = timeout
        self._workers = [_Worker(name, make, timeout) for name, make in makers.items()]

    def send(self, event: Event) -> None:
        """Never waits."""
        if event["event"] in _PREFIXES or event["event"] == "sample":
            for worker in self._workers:
                worker.send(event)

    def close(self) -> None:
        deadline = time.monotonic() + self._timeout
        for worker in self._workers:
            worker.close(deadline)
