import errno
import json
import shutil

import pytest
import torch

import skerry
from skerry.checkpoint.history import folder
from skerry.checkpoint.load.checkpoint import open_checkpoint
from skerry.checkpoint.save import thread
from skerry.launch.watch import Watch
from skerry.run.loop import run as run_loop
from skerry.storage.locks import locked
from tests.command import events, hashes
from tests.ranks import configure, on_ranks


@pytest.mark.parametrize(
    "settings", [{}, {"optim.name": "adamw", "checkpoint.asynchronous": False}, {"run.steps": None, "run.tokens": 500}]
)
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(train, settings):
    whole = train(settings, "whole")
    for stop in (1, 5, None, None):
        parts = train(settings | {"run.stop_after": stop})
    keys = ("step", "loss", "grad_norm", "lr", "tokens")
    assert [[s[k] for k in keys] for s in events(parts, "step")] == [
        [s[k] for k in keys] for s in events(whole, "step")
    ]
    assert hashes(parts) == hashes(whole)
    assert len(events(whole, "step")) == 8


@pytest.mark.parametrize("harm", ["cut", "altered", "missing", "manifest", "unfinished"])
def test_a_damaged_checkpoint_is_passed_over_with_the_reason(train, harm, capsys):
    whole, run_dir = train(name="whole"), train({"run.stop_after": 6})
    shard, manifest = (run_dir / "checkpoints/step-6" / name for name in ("rank-00000.safetensors", "checkpoint.json"))
    raw = shard.read_bytes()
    damage, reason = {
        "cut": (lambda: shard.write_bytes(raw[:-100]), "bytes in place of"),
        "altered": (lambda: shard.write_bytes(raw[:-1] + bytes([raw[-1] ^ 1])), "does not match its checksum"),
        "missing": (shard.unlink, "cannot be read"),
        "manifest": (
            lambda: manifest.write_text(manifest.read_text().replace('"position": 24', '"position": 20')),
            "checksum",
        ),
        "unfinished": (manifest.unlink, "never finished"),
    }[harm]
    damage()
    train()
    assert reason in capsys.readouterr().err
    assert [step["step"] for step in events(run_dir, "step")] == [1, 2, 3, 4, 5, 6, 5, 6, 7, 8]
    assert hashes(run_dir) == hashes(whole)


def test_pruning_keeps_the_newest_and_every_nth(train, tmp_path):
    run_dir = train(
        {
            "checkpoint.every": 1,
            "checkpoint.keep": 2,
            "checkpoint.keep_every": 3,
            "optim.decay": "none",
            "checkpoint.stage_dir": tmp_path / "stage",
        }
    )
    assert sorted(path.name for path in (run_dir / "checkpoints").iterdir()) == ["step-3", "step-6", "step-7", "step-8"]
    assert not list((tmp_path / "stage").iterdir())
    assert all(save["stall_s"] > 0 for save in events(run_dir, "save"))
    assert len(events(train({"checkpoint.every": 0, "checkpoint.minutes": 1e-9}, "timed"), "checkpoint")) == 8


def test_a_resume_that_would_change_the_model_is_refused_and_loses_nothing(train):
    run_dir = train({"run.stop_after": 4})
    before = {path: path.read_bytes() for path in run_dir.rglob("*") if path.is_file()}
    with pytest.raises(skerry.InputError, match=r"model\.rope_theta was 10000\.0 and is now 500\.0"):
        train({"model.rope_theta": 500.0})
    assert before == {path: path.read_bytes() for path in run_dir.rglob("*") if path.is_file()}


def test_never_and_a_path_set_the_old_history_aside(train):
    whole = train(name="whole")
    origin = {"checkpoint.resume": whole / "checkpoints/step-4"}
    train(origin | {"run.stop_after": 5}, "fork")
    fork = train(origin, "fork")
    assert [step["step"] for step in events(fork, "step")] == [5, 6, 7, 8]
    assert hashes(fork) == hashes(whole)
    train({"checkpoint.resume": "never", "run.stop_after": 1}, "whole")
    assert folder.steps_in(whole / "checkpoints") == [1]
    assert folder.steps_in(next(whole.glob("set-aside/*/checkpoints"))) == [8, 6, 4]


@pytest.mark.slow
def test_an_unusable_run_folder_fails_before_the_first_step(train, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(skerry.InputError, match="cannot write"):
        train(name="file/run")
    (tmp_path / "run").mkdir()
    with locked(tmp_path / "run/.lock"), pytest.raises(skerry.InputError, match="another job"):
        train()
    monkeypatch.setattr(shutil, "disk_usage", lambda path: type("Full", (), {"free": 1000}))
    with pytest.raises(skerry.InputError, match="Make room"):
        train()
    assert not events(tmp_path / "run", "step")


def with_a_disk_that_fills(world_for, settings):
    write = thread.write_parts

    def filling(path, parts):
        if "step-2" not in str(path) and "rank-00001" in path.name:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, parts)

    thread.write_parts = filling
    with world_for(config := configure(settings)) as world, pytest.raises(skerry.RunError) as error:
        run_loop(config, world, Watch(None))
    return str(error.value)


@pytest.mark.slow
def test_a_full_disk_on_one_rank_hangs_none_and_dcp_reads_what_was_saved(tmp_path):
    import torch.distributed.checkpoint as dcp

    settings = {"run.dir": tmp_path, "run.steps": 6, "checkpoint.every": 2, "checkpoint.keep": 1, "parallel.tp": 2}
    settings["checkpoint.patience"] = 0.01
    assert all("No space left" in message for message in on_ranks(2, with_a_disk_that_fills, settings))
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-2"]
    saved = open_checkpoint(tmp_path)
    state = {f"model/{name}": torch.zeros_like(saved.weights(name)) for name in saved.names("model/")}
    dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(saved.path)), no_dist=True)
    assert all(torch.equal(tensor, saved.weights(name.removeprefix("model/"))) for name, tensor in state.items())


def test_a_checkpoint_holds_no_pickle_and_a_newer_format_is_named(train):
    path = train() / "checkpoints/step-8"
    assert {file.suffix for file in path.rglob("*") if file.is_file()} == {".json", ".safetensors"}
    (path / "checkpoint.json").write_text(json.dumps({"format": 5}))
    with pytest.raises(skerry.InputError, match="Upgrade Skerry"):
        train()


@pytest.mark.slow
def test_rights_to_a_prefix_are_enough_for_a_remote_and_its_path_is_no_glob(train, bucket, monkeypatch):
    import fsspec

    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "limited")
    train({"checkpoint.remote": f"{bucket}/mine/[a]", "checkpoint.keep": 1})
    found = fsspec.filesystem("s3", skip_instance_cache=True).find(f"{bucket}/mine")
    assert any(path.endswith("mine/[a]/step-8/checkpoint.json") for path in found)
    assert not any("step-2" in path for path in found)


@pytest.mark.slow
def test_a_run_resumes_from_its_remote_copies_alone(train, bucket):
    import fsspec

    remote = {"checkpoint.remote": f"{bucket}/run", "checkpoint.keep": 2}
    shutil.rmtree(train(remote | {"run.stop_after": 5}))
    run_dir = train(remote)
    assert [step["step"] for step in events(run_dir, "step")] == [6, 7, 8]
    assert (
        hashes(run_dir)
        == hashes(train(name="whole"))
        == hashes(train({"checkpoint.resume": f"{bucket}/run/step-6"}, "named"))
    )
    assert [path.rpartition("/")[2] for path in fsspec.filesystem("s3").ls(f"{bucket}/run", refresh=True)] == [
        "lineage.json",
        "step-5",  # The last before the decay.
        "step-6",
        "step-8",
    ]
