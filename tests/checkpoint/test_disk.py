"""A disk that is tight, or full."""

import errno
import shutil
from types import SimpleNamespace

import pytest

import skerry
from skerry.checkpoint.history import folder
from skerry.checkpoint.save import thread
from skerry.checkpoint.save.saver import Saver
from skerry.fitting.host import checkpoint_bytes
from skerry.models.registry import model_spec
from tests.command import events, hashes
from tests.ranks import configure, on_ranks

pytestmark = pytest.mark.slow

LONG = {"run.steps": 20, "optim.decay": "none", "checkpoint.patience": 0}


def limit_disk(monkeypatch, run_dir, room, is_honest=True):
    """Only tensors count. Under a quota, a disk claims to have room that it lacks."""
    write = thread.write_parts

    def free():
        return room - sum(path.stat().st_size for path in run_dir.rglob("*.safetensors"))

    def write_if_room(path, parts):
        facts = write(path, parts)
        if free() < 0:
            raise OSError(errno.ENOSPC if is_honest else errno.EDQUOT, "No space left on device")
        return facts

    monkeypatch.setattr(thread, "write_parts", write_if_room)
    if is_honest:
        monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free()))


@pytest.mark.parametrize("is_honest", [True, False])
def test_with_room_for_exactly_keep_every_save_succeeds(train, tmp_path, monkeypatch, is_honest):
    whole = train(LONG, "whole")
    limit_disk(monkeypatch, tmp_path / "run", 3.1 * events(whole, "checkpoint")[0]["bytes"], is_honest)
    run_dir = train(LONG)
    assert [event["step"] for event in events(run_dir, "checkpoint") if "bytes" in event] == list(range(2, 21, 2))
    assert folder.steps_in(run_dir / "checkpoints") == [20, 18, 16]
    assert hashes(run_dir) == hashes(whole)


def test_room_for_one_checkpoint_is_refused_at_the_start(train, tmp_path, monkeypatch):
    limit_disk(monkeypatch, tmp_path / "run", 1.5 * events(train(name="whole"), "checkpoint")[0]["bytes"])
    with pytest.raises(skerry.InputError, match=r"the last one stays until the next is whole.*checkpoint.every = 0"):
        train()
    assert not events(tmp_path / "run", "step")
    monkeypatch.setattr(Saver, "due", lambda *steps: True)  # As if each step took a quarter of an hour.
    assert len(events(train({"checkpoint.every": 0}), "save")) == 1


def test_a_run_that_cannot_save_stops_and_keeps_what_it_has(train, tmp_path, monkeypatch):
    run_dir = train(LONG | {"run.stop_after": 2})
    limit_disk(monkeypatch, run_dir, 0, is_honest=False)
    with pytest.raises(skerry.RunError, match="stops at step 8 rather than train on unsaved"):
        train(LONG)
    assert [path.name for path in (run_dir / "checkpoints").iterdir()] == ["step-2"]


@pytest.mark.parametrize("optim", ["muon", "adamw", "sgd"])
def test_the_estimate_is_a_checkpoints_size(train, optim):
    settings = {"optim.name": optim, "model.dim": 128, "run.steps": 1}
    config = configure(settings)
    (saved,) = events(train(settings), "checkpoint")
    assert checkpoint_bytes(config, model_spec(config, None)) == pytest.approx(saved["bytes"], rel=0.03)


def fail_on_one_rank(world_for):
    with world_for(configure()) as world, pytest.raises(skerry.RunError) as error:
        world.host.on_all_ranks(lambda: {0: "fine"}[world.rank])
    return str(error.value)


def test_an_unforeseen_error_on_one_rank_reaches_all():
    assert on_ranks(2, fail_on_one_rank) == ["KeyError: 1"] * 2
