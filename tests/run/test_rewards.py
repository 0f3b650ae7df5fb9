"""Whole runs with rewards, on a toy task: a model that mostly copies four digits is to reverse them."""

import re
import signal

import pytest
import torch
import transformers

import skerry
from benchmarks.reversal import GRPO, taught_model, write_prompts
from skerry.checkpoint.load.checkpoint import open_checkpoint
from skerry.checkpoint.load.choosing import best_checkpoint
from skerry.errors import Diverged
from tests.chats import write_rows
from tests.command import events, hashes, wait_for
from tests.diloco.fleet import Fleet
from tests.models.tiny import NO_MODEL_KEYS
from tests.run.vllm_stand_in import StandIn

pytestmark = pytest.mark.slow
REVERSED = """def reversed_(prompts, completions):
    return [said == asked[3::-1] for asked, said in zip(prompts, completions)]
"""


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return taught_model(tmp_path_factory.mktemp("reversal"))


@pytest.fixture
def settings(base, tmp_path):
    prompts = write_prompts(tmp_path / "prompts.jsonl")
    return GRPO | {"model.name": base, "data.train": prompts, "run.dir": tmp_path / "run", "log.every": 1}


def with_file(path, source=REVERSED):
    path.write_text(source)
    return {"objective.rewards": f"{path}:reversed_"}


def rewards(run_dir):
    return [step["reward"] for step in skerry.read_metrics(run_dir, "step")]


def test_one_island_learns_it_resumes_to_the_same_bits_and_its_export_scores_the_same(settings, tmp_path):
    settings |= {"run.steps": 60}
    skerry.train(settings)
    by_step = rewards(tmp_path / "run")
    assert sum(by_step[-10:]) / 10 > 0.85
    first, *_, last = events(tmp_path / "run", "eval")
    assert first["reward"] < 0.3 < 0.85 < last["reward"]
    step = events(tmp_path / "run", "step")[0]
    assert step["rewards"] == {"exact": step["reward"]}
    assert (step["mismatch"] < 1e-4, 0.05 < step["entropy"] < 1, 4.5 < step["answer_tokens"] < 5.5) == (True,) * 3
    shown = events(tmp_path / "run", "answers")[0]
    assert shown["best"]["text"] == shown["best"]["prompt"][3::-1] != shown["worst"]["text"]

    for stop_after in (7, None):
        skerry.train(settings | {"run.dir": tmp_path / "broken", "run.stop_after": stop_after})
    assert hashes(tmp_path / "broken") == hashes(tmp_path / "run")
    assert skerry.evaluate(tmp_path / "run")["reward"] == last["reward"]

    skerry.export(tmp_path / "run", tmp_path / "export", dtype="fp32")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    asked = [f"{number:04}=" for number in range(0, 10_000, 33)]
    said = model.generate(torch.tensor([list(own.encode()) for own in asked]), max_new_tokens=5, do_sample=False)
    right = [ids[5:] == [*own[3::-1].encode(), 256] for own, ids in zip(asked, said.tolist(), strict=True)]
    found = skerry.evaluate(
        tmp_path / "export", [{"prompt": own, "answer": own[3::-1]} for own in asked], rewards="exact"
    )
    assert (found["reward"], found["prompts"]) == (pytest.approx(sum(right) / len(right)), len(asked))


def fleet_for(settings, tmp_path):
    own = NO_MODEL_KEYS | {"diloco.inner_steps": None, "data.seq_len": None, "diloco.insecure": True}
    return Fleet(tmp_path, own | settings, store=tmp_path / "store")


def test_two_islands_learn_it_though_one_is_killed_and_a_joiner_needs_the_runs_own_reward(settings, tmp_path):
    # The islands wait at step 10 until the test lets them go on, so that the kill falls within the run.
    gate = tmp_path / "gate"
    waits = f"""completions, trainer_state):
    import os, time
    while trainer_state.global_step >= 10 and not os.path.exists({str(gate)!r}):
        time.sleep(0.05)"""
    source = REVERSED.replace("completions):", waits)
    copy = with_file(tmp_path / "copy.py", source.replace("\n", "\r\n"))
    settings |= {"run.steps": 80, "data.batch_size": 4, "data.share": True, "diloco.min_islands": 2}
    with fleet_for(settings | with_file(tmp_path / "mine.py", source), tmp_path) as fleet:
        fleet.start("founder", {"diloco.carry_on": False})
        for name, own in (("bare", {}), ("stranger", with_file(tmp_path / "other.py"))):
            fleet.join(name, own)
            fleet.wait(name, status=2)
        assert "runs a file only if you name it" in fleet.log("bare")
        assert "Get the run's reward files" in fleet.log("stranger")

        fleet.join("guest", copy)
        wait_for(lambda: any(step["step"] >= 8 for step in events(tmp_path / "guest", "step")))
        fleet.signal("guest", signal.SIGKILL)
        fleet.wait("guest", status=-signal.SIGKILL)
        gate.touch()
        fleet.join("guest", copy)
        fleet.wait("founder", "guest")
        fleet.assert_one_history("founder", "guest")
        assert fleet.rounds("guest")[-1]["islands"] == ["founder", "guest"]
    first, *_, last = events(tmp_path / "founder", "eval")
    assert first["reward"] < 0.3 < 0.85 < last["reward"]
    assert sum(rewards(tmp_path / "guest")[-20:]) / 20 > 0.85
    with pytest.raises(skerry.InputError, match="runs a file only if you name it"):
        skerry.evaluate(tmp_path / "founder")


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_reward_that_fails_loses_no_step_and_the_run_goes_on_once_it_is_mended(settings, tmp_path, ranks):
    broken = REVERSED.replace("completions):", "completions, trainer_state):\n    1 / (trainer_state.global_step - 5)")
    settings |= {"run.steps": 8, "parallel.nproc": ranks, "log.eval_every": 0}
    with pytest.raises(skerry.InputError, match=r"reversed_ raised ZeroDivisionError at line 2.*that of line \d+"):
        skerry.train(settings | with_file(tmp_path / "mine.py", broken))
    assert open_checkpoint(tmp_path / "run").step == 5
    if ranks == 1:
        skerry.train(settings | with_file(tmp_path / "mine.py"))
        skerry.train(settings | {"run.dir": tmp_path / "whole"})
        assert hashes(tmp_path / "run") == hashes(tmp_path / "whole")


def test_the_best_checkpoint_outlives_a_change_of_the_reward(settings, tmp_path, caplog):
    settings |= {"run.steps": 16, "log.eval_every": 2, "checkpoint.every": 2, "checkpoint.keep": 1}
    settings |= {"objective.val_prompts": 32, "optim.decay_steps": 0}
    falling = "def reversed_(prompts, trainer_state):\n    return [-abs(trainer_state.global_step - 2)] * len(prompts)"
    skerry.train(settings | with_file(tmp_path / "mine.py", falling) | {"run.stop_after": 5})
    skerry.train(settings | with_file(tmp_path / "mine.py", falling + "  # A comment."))
    assert best_checkpoint(str(tmp_path / "run")).name == "step-6"
    assert "validated with other data or rewards: step 2." in caplog.text
    assert open_checkpoint(tmp_path / "run/checkpoints/step-2").step == 2


def test_rows_without_an_answer_and_a_reward_that_never_applies_are_reported(settings, tmp_path):
    (tmp_path / "rows.csv").write_text("prompt,result\n" + "".join(f"{n:04}=,{n % 3 or ''}\n" for n in range(90)))
    never = with_file(tmp_path / "mine.py", "def reversed_(completions):\n    return [None] * len(completions)")
    settings |= {"data.train": tmp_path / "rows.csv", "data.columns": {"completion": "result"}, "run.steps": 5}
    skerry.train(settings | {"objective.rewards": ["number", never["objective.rewards"]]})
    rows, reward = (own["message"] for own in events(tmp_path / "run", "warning") if "appl" in own["message"])
    assert int(re.search(r"no reward applies to .* such as that of line (\d+)", rows)[1]) % 3 == 2
    assert "the reward reversed_ has applied to none of" in reward


def test_a_policy_that_collapses_stops_the_run_and_keeps_its_healthy_checkpoint(settings, tmp_path):
    settings |= {"run.steps": 120, "checkpoint.every": 10, "checkpoint.keep": 2}
    skerry.train(settings | {"run.stop_after": 45})
    with pytest.raises(Diverged, match=r"the mean reward has fallen from 0\.[789]\d* to .* from step [34]\d, the last"):
        skerry.train(settings | {"optim.lr": 0.3})
    assert skerry.evaluate(tmp_path / "run")["reward"] > 0.7


def test_an_island_whose_policy_collapses_is_left_out_and_the_other_learns(settings, tmp_path):
    with fleet_for(settings | {"run.steps": 112, "diloco.inner_steps": 16}, tmp_path) as fleet:
        fleet.start("sound", {"run.stop_after": 48})
        fleet.wait("sound")
        fleet.start("sound", {"diloco.min_islands": 2})
        fleet.join("wild", {"optim.lr": 0.3})
        fleet.wait("wild", status=1)
        fleet.wait("sound")
        assert "the answers are noise" in fleet.log("wild")
        assert "wild's update is left out, as its training has diverged" in fleet.log("sound")
    assert events(tmp_path / "sound", "eval")[-1]["reward"] > 0.85


def test_a_supervised_run_is_scored_and_its_best_checkpoint_and_patience_go_by_that(base, tmp_path):
    """It learns to reverse, and is rewarded for copying. So its loss falls, and so does its reward."""
    rows = [{"prompt": f"{n:04}=", "completion": f"{n:04}"[::-1], "answer": f"{n:04}"} for n in range(0, 10_000, 17)]
    settings = {"model.name": base, "data.train": write_rows(tmp_path / "rows.jsonl", rows), "optim.lr": 3e-4}
    settings |= {"objective.rewards": "exact", "log.eval_every": 2, "run.steps": 60, "run.dir": tmp_path / "run"}
    skerry.train(settings | {"objective.best_by": "reward", "run.patience": 8, "objective.max_tokens": 6})
    found = events(tmp_path / "run", "eval")
    assert found[-1]["step"] == 16
    assert found[-1]["val_loss"] < found[0]["val_loss"]
    assert found[-1]["reward"] < 0.5 < found[0]["reward"]
    again = skerry.evaluate(tmp_path / "run", rewards="exact")
    assert (again["reward"], again["val_loss"]) == (found[-1]["reward"], pytest.approx(found[-1]["val_loss"]))
    assert "reward" not in skerry.evaluate(tmp_path / "run")


def test_a_server_samples_with_each_steps_adapters_and_may_go_away(settings, base, tmp_path):
    settings |= {"lora.rank": 8, "optim.lr": 3e-3, "run.steps": 12, "log.eval_every": 0, "objective.temperature": 0.8}
    with StandIn(base, fails_at_load=6) as server:
        skerry.train(settings | {"objective.server": server.url})
    steps = events(tmp_path / "run", "step")
    assert max(step["mismatch"] for step in steps) < 1e-4
    assert steps[-1]["grad_norm"] > 0
    assert (len(set(server.names)), server.loaded) == (11, {})
    (warning,) = (own["message"] for own in events(tmp_path / "run", "warning") if "server" in own["message"])
    assert "the run samples by itself" in warning
    assert not (tmp_path / "run/served").exists()

    with (
        StandIn(base, shifts_log_probs=True) as server,
        pytest.raises(skerry.InputError, match="differ from this model"),
    ):
        skerry.train(settings | {"objective.server": server.url, "run.dir": tmp_path / "other"})
    with pytest.raises(skerry.InputError, match="does not answer"):
        skerry.train(settings | {"objective.server": server.url, "run.dir": tmp_path / "other"})
