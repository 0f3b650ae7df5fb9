"""The recipes of docs/day-two.md."""

import shutil
from pathlib import Path

import pytest
import torch

import skerry
from skerry.checkpoint.history import folder
from skerry.checkpoint.load.checkpoint import open_checkpoint
from skerry.cli import main
from skerry.config import load_config
from tests import command
from tests.command import TINY, events, flags, hashes
from tests.ranks import configure

pytestmark = pytest.mark.slow


@pytest.fixture
def start(tmp_path, corpus, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(corpus, "text.jsonl")

    def run(name, settings=None):
        own = {"run.dir": name, "run.steps": 40, "data.train": "text.jsonl", "checkpoint.every": 4, "model.layers": 1}
        assert main(["train", *flags(TINY | own | (settings or {}))]) == 0

    return run


def go_on(name, settings=None):
    assert main(["train", str(name), *flags(settings or {})]) == 0


def rates(name):
    return {step["step"]: step["lr"] for step in events(name, "step")}


def test_a_run_goes_on_from_its_folder_wherever_the_command_is_given(start, tmp_path, monkeypatch):
    start("whole")
    start("run", {"run.stop_after": 9})
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    go_on("../run")
    assert hashes(tmp_path / "run") == hashes(tmp_path / "whole")


def test_a_folder_that_is_no_run_is_named(tmp_path, capsys):
    assert main(["train", str(tmp_path)]) == 2
    assert "no config.toml" in capsys.readouterr().err


def test_extending_in_the_stable_phase_keeps_the_rate(start, capsys):
    start("run", {"run.stop_after": 10})
    go_on("run", {"run.steps": 2000, "run.stop_after": 12})
    assert [rates("run")[step] for step in (10, 11, 12)] == [3e-3] * 3
    assert (
        "lasts 2000 steps, not 40. The learning rate goes on at 0.003, and decays from step 1200."
        in capsys.readouterr().err
    )


def test_extending_a_finished_run_climbs_back_and_keeps_its_model(start, capsys):
    start("run", {"checkpoint.keep": 1})
    finished = hashes("run")
    go_on("run", {"run.steps": 100})
    climb = [rates("run")[step] for step in range(40, 46)]
    assert climb == pytest.approx([3e-3 / 16 + n * (3e-3 - 3e-3 / 16) / 5 for n in range(6)])
    assert "climbs back" in capsys.readouterr().err
    # Each end, and the last checkpoint before each decay.
    assert folder.steps_in(Path("run/checkpoints")) == [100, 60, 40, 24]
    assert open_checkpoint("run/checkpoints/step-40").manifest.files == finished[1]


def test_extending_from_before_the_decay_gives_the_longer_run(start):
    start("long", {"run.steps": 60, "optim.warmup_steps": 2})
    start("run")
    go_on("run", {"run.steps": 60, "checkpoint.resume": "step-24"})
    assert hashes("run") == hashes("long")
    assert len(list(Path("run").glob("set-aside/*/checkpoints/step-40"))) == 1


def test_a_cool_down_branches_off_and_leaves_the_run_alone(start, capsys):
    start("run", {"run.steps": 1000, "run.stop_after": 20, "optim.warmup_steps": 2})
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    go_on("run", {"run.dir": "cool", "checkpoint.resume": "step-20", "run.steps": 24})
    assert rates("cool") == pytest.approx({21: 3e-3, 22: 2.25e-3, 23: 1.5e-3, 24: 0.75e-3})
    assert "a branch from step 20" in capsys.readouterr().err
    assert before == {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}


def test_a_new_run_starts_from_another_runs_weights(start, capsys):
    start("base")
    start("next", {"checkpoint.init_from": "base", "optim.name": "sgd", "optim.lr": 1e-30, "run.steps": 2})
    base, new = open_checkpoint("base"), open_checkpoint("next")
    assert all(torch.equal(base.weights(name), new.weights(name)) for name in base.names("model/"))
    assert list(rates("next")) == [1, 2]
    assert main(["train", "base", "--run.dir", "wide", "--checkpoint.init_from", "base", "--model.dim", "64"]) == 2
    assert "model.dim was 32 and is now 64" in capsys.readouterr().err


def test_islands_are_added_to_a_run_that_began_alone(start):
    start("run", {"run.stop_after": 8})
    command.skerry("local", 2, "run", "--diloco.inner_steps", 4, "--run.stop_after", 16)
    command.skerry("train", "run")
    rounds = events("run/island-1", "round")
    assert (rounds[0]["step"], rounds[-1]["step"]) == (12, 40)
    spans = [span for event in rounds for own in event["members"].values() for span in own["rows"]]
    assert sorted(row for span in spans for row in range(*span)) == list(range(8 * 4, 8 * 4 + 32 * 8))
    assert open_checkpoint("run").manifest.sync.run_tokens == (8 + 2 * 32) * 64


def test_a_run_keeps_the_defaults_that_it_began_with(tmp_path):
    def optim_of(name, settings):
        skerry.train(configure({"run.dir": tmp_path / name, "run.steps": 6}, settings))
        recorded = events(tmp_path / name, "start")[-1]["config"]["optim"]
        assert recorded == open_checkpoint(tmp_path / name).manifest.config["optim"]
        assert load_config(tmp_path / name / "config.toml").optim.weight_decay == recorded["weight_decay"]
        return recorded["weight_decay"], recorded["betas"][0]

    def islands(name):
        return {"diloco.store": tmp_path / f"{name}-store", "diloco.inner_steps": 2}

    assert optim_of("islands", islands("first") | {"run.stop_after": 2}) == (0.02, 0.6)
    assert optim_of("islands", {}) == (0.02, 0.6)
    assert optim_of("plain", {"run.stop_after": 2}) == (0.1, 0.9)
    assert optim_of("plain", islands("second")) == (0.1, 0.9)
    assert optim_of("given", islands("third") | {"optim.weight_decay": 0.1}) == (0.1, 0.6)
