"""A run that goes wrong is caught, and one that is only noisy is left alone."""

import json
import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

import skerry
from skerry.checkpoint.history import folder
from skerry.checkpoint.load.checkpoint import open_checkpoint
from skerry.data.sampling.loader import Data
from skerry.errors import Diverged
from skerry.launch.watch import Watch
from skerry.run import loop
from skerry.run.health import Health
from skerry.run.step import Stepper
from tests.command import events, hashes
from tests.ranks import configure, on_ranks

STEADY = {"run.steps": 100, "optim.lr": 1e-2, "optim.decay": "none", "optim.warmup_steps": 0, "checkpoint.every": 10}


@pytest.fixture
def settings(tmp_path, corpus):
    return STEADY | {"run.dir": tmp_path / "run", "data.train": corpus, "model.layers": 1}


def train(*layers):
    assert skerry.train(configure(*layers)) == 0


def poisoned(bad_step, factor):
    """A `Stepper.step` in which one batch does harm, if it is trained on."""
    real = Stepper.step

    def step(self, batches, lr, step, update=True):
        result = real(self, batches, lr, step, update)
        if step == bad_step and update:
            self._model.parts["lm_head.weight"].tensor.mul_(factor)
        return result

    return step


@given(st.integers(0, 10**6), st.floats(0.01, 1.5))
def test_no_noise_is_a_spike_while_the_model_is_unharmed(seed, noise):
    chance = random.Random(seed)
    hardness = [chance.expovariate(1 / noise) for _ in range(400)]
    health = Health(untrained=10.0, sound_until=0)
    for step in range(400):
        level = 3 + 7 * math.exp(-step / 30)
        health.judge(step, level + hardness[step], [(step, step + 1)], lambda rows: level + hardness[rows[0][0]])  # noqa: B023
        assert (health.spike, health.sound_until) == (None, step)


@pytest.mark.parametrize("keep", [1, 3])
@pytest.mark.slow
def test_a_blown_up_run_stops_and_then_goes_on_from_its_last_healthy_checkpoint(settings, tmp_path, keep):
    settings |= {"run.steps": 60, "checkpoint.keep": keep, "checkpoint.every": 1}
    train(settings, {"run.stop_after": 30})
    with pytest.raises(Diverged, match="goes on from step 30, the last healthy checkpoint"):
        train(settings, {"optim.lr": 30})
    assert events(tmp_path / "run", "spike")[0]["step"] == 32
    assert open_checkpoint(tmp_path / "run").step == 30
    train(settings)
    train(settings, {"run.dir": tmp_path / "whole", "checkpoint.every": 0})
    assert hashes(tmp_path / "run") == hashes(tmp_path / "whole")


def test_a_run_that_ends_blown_up_does_not_pass_for_finished(settings):
    with pytest.raises(Diverged, match="no checkpoint is known to be healthy"):
        train(settings, {"optim.lr": 30, "run.steps": 6})


def test_with_warn_it_trains_on_and_the_healthy_checkpoint_stays(settings, tmp_path):
    train(settings, {"run.stop_after": 20})
    train(settings, {"optim.lr": 3, "optim.weight_decay": 0, "optim.on_divergence": "warn", "checkpoint.keep": 2})
    assert folder.steps_in(tmp_path / "run/checkpoints") == [100, 90, 20]


def test_a_spike_that_passes_is_only_reported(settings, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Stepper, "step", poisoned(50, 0.05))
    train(settings)
    assert [event["step"] for event in events(tmp_path / "run", "spike")] == [52]
    assert "The loss is back at" in capsys.readouterr().err


def test_much_harder_data_is_no_spike(settings, tmp_path):
    chance = random.Random(0)
    lines = [json.dumps({"text": "".join(chance.choices("QXZ0123456789#%&", k=200))}) for _ in range(200)]
    (tmp_path / "other.jsonl").write_text("\n".join(lines))
    train(settings, {"run.stop_after": 60})
    train(settings, {"data.train": tmp_path / "other.jsonl", "data.allow_change": True})
    losses = [step["loss"] for step in events(tmp_path / "run", "step")]
    assert losses[60] > 3 * losses[59]
    assert not events(tmp_path / "run", "spike")


def test_harder_data_in_mid_stream_is_no_spike(settings, tmp_path, monkeypatch):
    real = Data.batches

    def batches(self, rows, **options):
        step = real(self, rows, **options)
        if rows[0] >= 240:
            for batch in step:
                batch.targets.copy_((batch.targets + 128) % 256)
        return step

    monkeypatch.setattr(Data, "batches", batches)
    train(settings)
    losses = [step["loss"] for step in events(tmp_path / "run", "step")]
    assert losses[60] > 3 * losses[59]
    assert not events(tmp_path / "run", "spike")


def skips_the_bad_batch(world_for, settings):
    Stepper.step = poisoned(34, 1e4)
    with world_for(config := configure(settings)) as world:
        return loop.run(config, world, Watch(None))


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_with_rollback_the_bad_batch_is_skipped_and_the_run_goes_on(settings, tmp_path, ranks):
    settings |= {"optim.on_divergence": "rollback", "run.steps": 70}
    assert on_ranks(ranks, skips_the_bad_batch, settings) == [0] * ranks
    run_dir = tmp_path / "run"
    assert [(event["step"], event["rows"]) for event in events(run_dir, "skip")] == [
        (35, [[136, 140]]),
        (36, [[140, 144]]),
    ]
    assert [event["step"] for event in events(run_dir, "ready")] == [0, 30]
    first, last = events(run_dir, "step")[0], events(run_dir, "step")[-1]
    assert last["step"] == 70
    assert last["loss"] < first["loss"] / 2


@pytest.mark.slow
def test_rollback_gives_up_when_skipping_does_not_help(settings, tmp_path):
    train(settings, {"run.stop_after": 10})
    with pytest.raises(Diverged, match="goes on from step"):
        train(settings, {"optim.lr": 30, "optim.on_divergence": "rollback"})
    assert [event["reason"] for event in events(tmp_path / "run", "lineage")].count("skipped") == 3


def test_a_model_that_collapses_to_even_odds_is_not_taken_for_healthy():
    health = Health(untrained=5.7, sound_until=0)
    for step, loss in enumerate([5.69, 5.68, 4e6, 5.7, 5.7]):
        health.judge(step, loss, [(0, 1)], lambda rows: 5.7)
    assert health.sound_until == 1
    health.judge(5, 5.0, [(0, 1)], lambda rows: 5.0)
    assert health.sound_until == 5
