import csv
import json
import math
import sys
import threading
import time

import pytest
import torch

import skerry
from skerry.metrics import flops, ranks, trackers
from skerry.metrics.diagnostics import _hash
from skerry.metrics.events import SPLIT
from skerry.parallel.mesh import Box
from skerry.parallel.parts import Part
from skerry.run.step import Stepper
from tests.command import events
from tests.ranks import configure


def train(tmp_path, settings):
    assert skerry.train(configure({"run.dir": tmp_path, "run.steps": 6}, settings)) == 0


def test_the_metrics_of_a_run(tmp_path, corpus, capsys):
    train(
        tmp_path,
        {"data.train": corpus, "data.val": corpus, "log.every": 4, "log.eval_every": 5, "log.peak_tflops": 2.0},
    )
    steps = events(tmp_path, "step")
    assert [(step["step"], step["tokens"]) for step in steps] == [(1, 64), (4, 256), (6, 384)]
    assert [event["step"] for event in events(tmp_path, "eval")] == [0, 5, 6]
    for step in steps:
        assert step["perplexity"] == pytest.approx(math.exp(step["loss"]), rel=1e-5)
        assert step["mfu"] == pytest.approx(step["tflops"] / 2, rel=1e-5)
        assert sum(step[f"{name}_s"] for name in SPLIT) == pytest.approx(step["step_s"], abs=1e-5)
        assert step["tokens_per_s"] == pytest.approx(64 / step["step_s"], rel=1e-3)
        assert step["peak_mib"] >= step["host_mib"] > 100
    assert "step 4/6  loss" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("AMD Instinct MI300X", 1307.4),
        ("NVIDIA RTX A1000", None),
        ("A100 MIG 1g.5gb", None),
    ],
)
def test_an_unknown_device_has_no_peak(name, peak):
    assert flops.listed_peak(name, "bf16") == peak


def test_a_cpus_peak_is_the_best_that_one_thread_has_reached_times_the_threads(tmp_path, monkeypatch):
    monkeypatch.setenv("SKERRY_CACHE", str(tmp_path))
    assert 1e-4 < flops.measured_peak("fp32") < 10
    rates = iter([50.0, 30.0, 60.0])
    monkeypatch.setattr(flops, "_one_threads_rate", lambda precision: next(rates))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    assert [flops.measured_peak("fp32") for _ in range(3)] == [100, 100, 120]


def test_a_run_without_the_plotting_libraries_ends_well_and_says_what_is_missing(tmp_path, monkeypatch, capsys):
    from skerry.report import page, terminal

    for name in ("plotly", "uniplot"):
        monkeypatch.setitem(sys.modules, name, None)
    page._shell.cache_clear()
    train(tmp_path, {})
    assert events(tmp_path, "end")[-1]["error"] is None
    assert "pip install plotly" in "".join(capsys.readouterr())
    assert terminal.summary(page.read_runs([tmp_path])[0]).startswith("steps 6")


def test_the_slowest_rank_is_named():
    line = ranks.combine([{"data_s": 0.0, "forward_s": 1.0}, {"data_s": 0.5, "forward_s": 0.5}], ["a", "b"])
    assert (line["slowest_rank"], line["slowest_host"], line["spread"]["data_s"][:3]) == (1, "b", [0, 0.25, 0.5])


def test_the_weights_hash_does_not_depend_on_the_shards():
    whole = Part.whole(torch.randn(6, 4))
    boxes = [whole.box.chunk(0, row, 4).chunk(1, column, 2) for row in range(4) for column in range(2)]
    parts = [Part(whole.tensor[box.within(Box.whole((6, 4)))], box, (6, 4)) for box in boxes]
    assert sum(_hash("w", part) for part in parts) % 2**64 == _hash("w", whole) % 2**64
    assert _hash("w", whole) != _hash("w", whole.holding(whole.tensor.flip(0)))


def test_diagnostics_change_nothing_and_name_the_layer_at_fault(tmp_path, monkeypatch):
    train(tmp_path / "plain", {})
    train(
        tmp_path / "watched",
        {"log.diagnostics": ["ranks", "hash", "batch", "stats", "layers", "histograms", "nonfinite"]},
    )
    steps = events(tmp_path / "watched", "step")
    assert [step["loss"] for step in steps] == [step["loss"] for step in events(tmp_path / "plain", "step")]
    for step, found in zip(steps, events(tmp_path / "watched", "diagnostics"), strict=True):
        assert (
            found["grad"]["norm"] == pytest.approx(step["grad_norm"]) == math.hypot(*found["layer_grad_norms"].values())
        )
    shares = events(tmp_path / "watched", "histograms")[0]["shares"]
    assert {name: round(sum(own), 2) for name, own in shares.items()} == {"layer 0": 1, "layer 1": 1, "logits": 1}
    assert len((tmp_path / "watched/ranks/rank-0.jsonl").read_text().splitlines()) == 6

    begin = Stepper.begin

    def spoiled(self, *arguments, **options):
        begin(self, *arguments, **options)
        self._model.parts["model.layers.1.mlp.up_proj.weight"].tensor[0, 0] = math.inf

    monkeypatch.setattr(Stepper, "begin", spoiled)
    with pytest.raises(skerry.RunError):
        train(tmp_path / "bad", {"log.diagnostics": ["nonfinite"]})
    assert events(tmp_path / "bad", "nonfinite")[0]["where"] == "the output of layer 1"


@pytest.mark.slow
def test_real_trackers_continue_the_same_run_after_a_resume(tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for name, value in {"WANDB_MODE": "offline", "WANDB_CACHE_DIR": tmp_path, "WANDB_CONFIG_DIR": tmp_path}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    settings = {"log.trackers": list(trackers.KINDS), "log.project": "p", "log.name": "=n", "log.tracker_timeout": 200}
    for stop in (3, None):
        train(tmp_path, settings | {"run.stop_after": stop, "data.val": "random"})
    losses = pytest.approx([step["loss"] for step in events(tmp_path, "step")])

    with open(tmp_path / "metrics.csv") as file:
        assert [float(row["loss"]) for row in csv.DictReader(file) if row["loss"]] == losses
    assert [
        scalar.value for scalar in EventAccumulator(str(tmp_path / "tensorboard/p/=n")).Reload().Scalars("loss")
    ] == losses
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("p").experiment_id])
    assert (run.info.run_name, run.data.params["model.dim"]) == ("=n", "32")
    assert [metric.value for metric in client.get_metric_history(run.info.run_id, "loss")] == losses
    logs = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert {path.name for path in logs} == {f"run-{(tmp_path / '.wandb-id').read_text()}.wandb"}
    assert repr(events(tmp_path, "step")[-1]["loss"]).encode() in logs[-1].read_bytes()


@pytest.mark.parametrize("fault", ["fails", "stalls"])
def test_a_bad_tracker_warns_once_and_holds_nothing_up(tmp_path, monkeypatch, capsys, fault):
    released = threading.Event()
    monkeypatch.setattr(trackers.Csv, "log", lambda *_: released.wait() if fault == "stalls" else 1 / 0)
    train(tmp_path, {"log.trackers": ["csv"], "log.tracker_timeout": 0.2})
    released.set()
    time.sleep(0.05)
    assert capsys.readouterr().err.count("the csv tracker") == 1


@pytest.mark.slow
def test_every_profiler_leaves_its_files(tmp_path, capsys):
    profilers = {
        "torch": True,
        "record_shapes": True,
        "memory": True,
        "pyinstrument": True,
        "sections": True,
        "snapshot_every": 5,
    }
    train(tmp_path, {f"profile.{key}": value for key, value in profilers.items()})
    folder = tmp_path / "profile"
    for trace in (next(folder.glob("torch-*.json")), tmp_path / "trace.json"):
        assert {"forward", "backward", "optimizer"} <= {
            event["name"] for event in json.loads(trace.read_text())["traceEvents"]
        }
    assert "aten::mm" in next(folder.glob("torch-*.txt")).read_text()
    assert "gradients" in (folder / "pyinstrument-rank-0.html").read_text()
    assert (
        json.loads((folder / "memory-step-5-rank-0.json").read_text())["tensor_bytes"]["torch.float32 [300, 32]"]
        >= 6 * 38400
    )
    assert "6 calls" in capsys.readouterr().out
