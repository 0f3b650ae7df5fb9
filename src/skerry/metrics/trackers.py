"""Sending metrics to CSV, TensorBoard, Weights & Biases and MLflow, each from a thread that may fail or stall."""

import csv
import importlib.util
import json
import logging
import os
import queue
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from skerry.config import Config, dump_config
from skerry.errors import InputError
from skerry.metrics.events import Event

log = logging.getLogger(__name__)
_BACKLOG = 10_000
_PREFIXES = {"step": "", "eval": "", "round": "round/", "diagnostics": "", "save": "checkpoint/"}


class Tracker(Protocol):
    """Made from the config, with which it opens its run or goes on with the one that the run folder names."""

    def log(self, step: int, values: dict[str, float]) -> None: ...

    def close(self) -> None: ...


def _flat(values: dict[str, Any], prefix: str = "", joint: str = "/") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}{joint}", joint)
        else:
            yield prefix + key, value


def _name(config: Config) -> str:
    return config.log.name or Path(config.run.dir).resolve().name


class Csv:
    """A row for each event, and a column for each number. Only numbers go in, so no cell is a formula."""

    def __init__(self, config: Config) -> None:
        self._path = Path(config.run.dir) / "metrics.csv"
        self._columns = ["step"]
        with suppress(FileNotFoundError), open(self._path, newline="", encoding="utf-8") as file:
            self._columns = next(csv.reader(file), self._columns)

    def log(self, step: int, values: dict[str, float]) -> None:
        if new := [key for key in values if key not in self._columns]:
            self._columns += new
            self._path.touch()
            partial = self._path.with_suffix(".partial")
            with (
                open(self._path, newline="", encoding="utf-8") as old,
                open(partial, "w", newline="", encoding="utf-8") as file,
            ):
                writer = csv.DictWriter(file, self._columns)
                writer.writeheader()
                writer.writerows(csv.DictReader(old))
            partial.replace(self._path)
        with open(self._path, "a", newline="", encoding="utf-8") as file:
            csv.DictWriter(file, self._columns).writerow({"step": step, **values})

    def close(self) -> None:
        pass


class TensorBoard:
    def __init__(self, config: Config) -> None:
        from tensorboard.compat.proto import event_pb2, summary_pb2
        from tensorboard.plugins.text.summary_v2 import text_pb
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._event, self._summary = event_pb2.Event, summary_pb2.Summary
        names = [part.replace(os.sep, "_").strip(".") or "_" for part in (config.log.project, _name(config))]
        self._writer = EventFileWriter(str(Path(config.run.dir, "tensorboard", *names)), flush_secs=10)
        indented = "".join(f"    {line}\n" for line in dump_config(config).splitlines())
        self._writer.add_event(self._event(wall_time=time.time(), summary=text_pb("config", indented)))
        self._writer.flush()

    def log(self, step: int, values: dict[str, float]) -> None:
        scalars = [self._summary.Value(tag=key, simple_value=value) for key, value in values.items()]
        self._writer.add_event(self._event(wall_time=time.time(), step=step, summary=self._summary(value=scalars)))

    def close(self) -> None:
        self._writer.close()


def _remembered(config: Config, tracker: str, make: Any) -> str:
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
            name=_name(config),
            id=_remembered(config, "wandb", lambda: secrets.token_hex(6)),
            resume="allow",
            dir=config.run.dir,
            config=config.model_dump(mode="json", exclude_none=True),
            allow_val_change=True,
            settings=wandb.Settings(console="off", silent=True),
        )
        self._run.define_metric("*", step_metric="step")  # Its own step may not go back, as a resume's does.

    def log(self, step: int, values: dict[str, float]) -> None:
        self._run.log({"step": step, **values})

    def close(self) -> None:
        self._run.finish()


class Mlflow:
    def __init__(self, config: Config) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        from mlflow import MlflowClient, entities

        folder, given = Path(config.run.dir).resolve(), os.environ.get("MLFLOW_TRACKING_URI")
        self._client = client = MlflowClient(given or f"sqlite:///{folder / 'mlflow.db'}")
        self._metric = entities.Metric

        def create() -> str:
            known = client.get_experiment_by_name(config.log.project)
            artifacts = None if given else (folder / "mlflow").as_uri()
            experiment = known.experiment_id if known else client.create_experiment(config.log.project, artifacts)
            id = client.create_run(experiment, run_name=_name(config)).info.run_id
            settings = _flat(config.model_dump(mode="json", exclude_none=True), joint=".")
            client.log_batch(id, params=[entities.Param(key, json.dumps(value)[:500]) for key, value in settings])
            return id

        self._id = _remembered(config, "mlflow", create)
        client.update_run(self._id, status="RUNNING")

    def log(self, step: int, values: dict[str, float]) -> None:
        now = int(time.time() * 1000)
        names = [
            "/".join("".join(c if c.isalnum() else "_" for c in part) or "_" for part in key.split("/"))
            for key in values
        ]
        self._client.log_batch(
            self._id,
            [self._metric(n[:250], v, now, step) for n, v in zip(names, values.values(), strict=True)],
        )

    def close(self) -> None:
        self._client.set_terminated(self._id)


KINDS: dict[str, Any] = {"csv": Csv, "tensorboard": TensorBoard, "wandb": Wandb, "mlflow": Mlflow}


def require_trackers(config: Config) -> None:
    needed = [(f"log.trackers has {name!r}", name) for name in config.log.trackers if name not in ("jsonl", "csv")]
    for why, module in needed + [("profile.pyinstrument is on", "pyinstrument")] * config.profile.pyinstrument:
        if not importlib.util.find_spec(module):
            raise InputError(f"{why}, but {module} is not installed. Run `pip install {module}`.")


class _Worker:
    def __init__(self, name: str, config: Config) -> None:
        self._name, self._timeout = name, config.log.tracker_timeout
        self._queue: queue.Queue[tuple[int, dict[str, float]] | None] = queue.Queue()
        self._busy_since: float | None = time.monotonic()
        self._warned = False
        self._thread = threading.Thread(target=self._run, args=(config,), daemon=True, name=f"skerry-{name}")
        self._thread.start()

    def _warn(self, what: str) -> None:
        if not self._warned:
            self._warned = True
            log.warning("the %s tracker %s. Training goes on, and metrics.jsonl has everything.", self._name, what)

    def _run(self, config: Config) -> None:
        try:
            tracker: Tracker = KINDS[self._name](config)
            self._busy_since = None
            while item := self._queue.get():
                self._busy_since = time.monotonic()
                try:
                    tracker.log(*item)
                except Exception as error:  # It may recover, as a server does.
                    self._warn(f"failed: {error}")
                self._busy_since = None
            tracker.close()
        except Exception as error:
            self._warn(f"failed: {error}")

    def send(self, item: tuple[int, dict[str, float]]) -> None:
        if (since := self._busy_since) and time.monotonic() - since > self._timeout:
            self._warn(f"has been stalled for {self._timeout:g} s")
        if self._queue.qsize() < _BACKLOG and self._thread.is_alive():
            self._queue.put(item)

    def close(self, deadline: float) -> None:
        self._queue.put(None)
        self._thread.join(max(0.0, deadline - time.monotonic()))
        if self._thread.is_alive():
            self._warn(f"did not finish within {self._timeout:g} s")


class Trackers:
    def __init__(self, config: Config) -> None:
        self._timeout = config.log.tracker_timeout
        self._workers = [_Worker(name, config) for name in dict.fromkeys(config.log.trackers) if name != "jsonl"]

    def send(self, event: Event) -> None:
        """Never waits."""
        if self._workers and (prefix := _PREFIXES.get(event["event"])) is not None:
            fields = {key: value for key, value in event.items() if key not in ("step", "time")}
            values = {key: value for key, value in _flat(fields, prefix) if type(value) in (int, float)}
            for worker in self._workers:
                worker.send((event["step"], values))

    def close(self) -> None:
        deadline = time.monotonic() + self._timeout
        for worker in self._workers:
            worker.close(deadline)
