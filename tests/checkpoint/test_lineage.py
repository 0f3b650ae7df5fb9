"""Rollbacks, fresh starts, and two writers that are pointed at one place."""

import csv
import json
import shutil

import fsspec
import pytest

import skerry
from skerry.checkpoint.history import folder
from skerry.checkpoint.history.history import History
from skerry.checkpoint.load.checkpoint import open_checkpoint
from skerry.report.history import read_history
from tests.command import events, hashes

STEADY = {"run.steps": 100, "optim.decay": "none", "checkpoint.keep": 9}


def starts(run_dir):
    return [(event["reason"], event["step"]) for event in events(run_dir, "lineage")]


def contents(run_dir):
    return {path: path.read_bytes() for path in run_dir.rglob("*") if path.is_file()}


def test_a_rollback_is_carried_out_once_for_each_rate(train):
    train(STEADY | {"run.stop_after": 8})
    back = STEADY | {"checkpoint.resume": "step-2"}
    train(back | {"optim.lr": 1e-3, "run.stop_after": 5})
    train(back | {"optim.lr": 1e-3, "run.stop_after": 6})
    run_dir = train(back | {"optim.lr": 2e-3, "run.stop_after": 3})
    assert starts(run_dir) == [("started", 0), ("rolled back", 2), ("resumed", 5), ("rolled back", 2)]
    assert folder.steps_in(run_dir / "checkpoints") == [3, 2]
    aside = sorted(folder.steps_in(home) for home in run_dir.glob("set-aside/*/checkpoints"))
    assert aside == [[6, 5, 4], [8, 6, 4]]
    assert read_history(run_dir, "").column("step").tolist() == [1, 2, 3]


def test_a_rollback_can_be_undone_from_what_was_set_aside(train):
    whole = train(STEADY | {"run.stop_after": 8}, "whole")
    train(STEADY | {"run.stop_after": 6})
    run_dir = train(STEADY | {"checkpoint.resume": "step-2", "optim.lr": 1e-3, "run.stop_after": 4})
    (abandoned,) = run_dir.glob("set-aside/*/checkpoints/step-6")
    train(STEADY | {"checkpoint.resume": abandoned, "run.stop_after": 8})
    assert hashes(run_dir) == hashes(whole)


def test_a_step_that_the_run_lacks_is_refused_with_those_that_it_has(train):
    run_dir = train()
    before = contents(run_dir)
    with pytest.raises(skerry.InputError, match="Its steps are: 4, 6, 8"):
        train({"checkpoint.resume": "step-5"})
    assert contents(run_dir) == before


def test_never_outlives_a_crash_at_start_up_and_a_requeue_goes_on(train, monkeypatch):
    run_dir = train(STEADY | {"run.stop_after": 6, "log.trackers": ["csv"]})
    anew = STEADY | {"checkpoint.resume": "never", "optim.lr": 1e-3, "log.trackers": ["csv"]}
    with monkeypatch.context() as broken:
        broken.setattr("skerry.run.build.build_model", lambda *arguments, **options: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train(anew)
    train(anew | {"checkpoint.resume": "auto", "run.stop_after": 2})
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    train(anew | {"run.stop_after": 4})
    assert [step["step"] for step in events(run_dir, "step")] == [1, 2, 3, 4]
    with open(run_dir / "metrics.csv") as file:
        assert [row["step"] for row in csv.DictReader(file) if row["loss"]] == ["1", "2", "3", "4"]


def test_a_finished_run_refuses_settings_that_nothing_would_come_of(train):
    run_dir = train()
    before = contents(run_dir)
    with pytest.raises(skerry.InputError, match=r"has ended.*optim\.lr was 0\.003 and is now 0\.001"):
        train({"optim.lr": 1e-3})
    assert contents(run_dir) == before


def test_a_second_run_is_kept_out_of_the_first_ones_remote(train, tmp_path):
    remote = STEADY | {"checkpoint.remote": tmp_path / "remote"}
    first = train(remote | {"run.stop_after": 4})
    train(STEADY | {"run.stop_after": 2}, "second")
    before = contents(tmp_path / "remote")
    for name, settings in {"second": {}, "third": {"checkpoint.resume": "never", "optim.lr": 1e-3}}.items():
        with pytest.raises(skerry.InputError, match="holds another history"):
            train(remote | settings, name)
    with pytest.raises(skerry.InputError, match="a run folder's own"):
        train(STEADY | {"checkpoint.remote": first / "checkpoints"}, "second")
    assert contents(tmp_path / "remote") == before


def test_a_job_whose_remote_is_taken_over_leaves_it_alone(train, tmp_path, monkeypatch):
    remote = STEADY | {"checkpoint.remote": tmp_path / "remote", "checkpoint.asynchronous": False}
    train(remote | {"run.stop_after": 2}, "old")
    train(remote | {"run.stop_after": 4, "optim.lr": 1e-3}, "moved")
    theirs = shutil.move(tmp_path / "remote", tmp_path / "theirs")
    before = {path.relative_to(theirs): raw for path, raw in contents(theirs).items()}
    upload = History.begin_upload

    def take_over(history, step):
        if step == 4:
            shutil.rmtree(tmp_path / "remote")
            shutil.move(theirs, tmp_path / "remote")
        upload(history, step)

    monkeypatch.setattr(History, "begin_upload", take_over)
    with pytest.raises(skerry.RunError, match="another job has taken it over"):
        train(remote | {"run.stop_after": 8}, "old")
    assert {path.relative_to(tmp_path / "remote"): raw for path, raw in contents(tmp_path / "remote").items()} == before
    assert open_checkpoint(tmp_path / "old").step == 8


@pytest.mark.parametrize("harm", ["deleted", "cut"])
def test_the_checkpoints_stand_in_for_a_lost_lineage(train, harm):
    train(STEADY | {"run.stop_after": 6})
    run_dir = train(STEADY | {"checkpoint.resume": "step-2", "optim.lr": 1e-3, "run.stop_after": 3})
    (abandoned,) = run_dir.glob("set-aside/*/checkpoints/step-6")
    shutil.copytree(abandoned, run_dir / "checkpoints/step-6")
    lineage = run_dir / "lineage.json"
    assert json.loads(lineage.read_text())["format"] == 4
    if harm == "deleted":
        lineage.unlink()
    else:
        lineage.write_text(lineage.read_text()[:50])
    assert open_checkpoint(run_dir).step == 3
    train(STEADY | {"optim.lr": 1e-3, "run.stop_after": 4})
    assert starts(run_dir)[-1] == ("resumed", 3)


@pytest.mark.slow
def test_a_rollback_holds_in_a_bucket_when_the_disk_is_lost(train, bucket):
    remote = STEADY | {"checkpoint.remote": f"{bucket}/run [1]"}
    train(remote | {"run.stop_after": 6})
    shutil.rmtree(train(remote | {"checkpoint.resume": "step-2", "optim.lr": 1e-3, "run.stop_after": 3}))
    assert starts(train(remote | {"optim.lr": 1e-3, "run.stop_after": 4})) == [("resumed", 3)]
    manifests = [
        path for path in fsspec.filesystem("s3").find(bucket, refresh=True) if path.endswith("checkpoint.json")
    ]
    steps = [(path.split("/")[-2], "set-aside" in path) for path in manifests]
    assert sorted(steps) == [
        ("step-2", False),
        ("step-3", False),
        ("step-4", False),
        ("step-4", True),
        ("step-6", True),
    ]


def test_a_users_own_config_toml_is_set_aside_and_skerrys_is_not(train, tmp_path):
    path = tmp_path / "run/config.toml"
    path.parent.mkdir()
    path.write_text(mine := "[optim]\nlr = 0.001\n")
    train({"run.stop_after": 2})
    train({"run.stop_after": 4})
    path.write_text(annotated := "# Why this learning rate.\n" + path.read_text())
    train({"run.stop_after": 6})
    assert {own.read_text() for own in path.parent.glob("set-aside/*/config.toml")} == {mine, annotated}
