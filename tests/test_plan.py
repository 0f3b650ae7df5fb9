import json

import numpy as np
import pytest
import torch

from skerry.cli import main
from tests.command import TINY, events, flags
from tests.ranks import assembled, configure, on_ranks

SMALL = {"model.dim": 128, "model.layers": 4, "model.ffn_dim": 384, "model.vocab_size": 4096, "data.seq_len": 128}
RUNS = [
    (1, {"data.batch_size": 8, "optim.name": "adamw"}),
    (
        1,
        {
            "data.batch_size": 16,
            "data.micro_batch_size": 8,
            "compute.activation_checkpoint": "block",
            "compute.loss_chunk": 128,
        },
    ),
    (1, {"data.batch_size": 4, "compute.loss": "plain"}),
    (2, {"data.batch_size": 16}),
    (2, {"data.batch_size": 8, "parallel.tp": 2}),
    (
        2,
        {
            "data.batch_size": 8,
            "parallel.cp": 2,
            "parallel.ep": 2,
            "model.name": "qwen3-moe-debug",
            "optim.name": "adamw",
        },
    ),
]


def planned(capsys, *words):
    assert main(["plan", "--json", *map(str, words)]) == 0
    return json.loads(capsys.readouterr().out)


def peak_tensor_bytes(world_for, settings):
    """By the allocator's own record of every allocation."""
    with world_for(config := configure(settings)) as world, torch.profiler.profile(profile_memory=True) as profiler:  # noqa: SIM117
        with assembled(config, world) as run:
            for step in range(2):
                run.stepper.step(run.data.batches(np.arange(config.data.batch_size)), 0.01, step)
    changes = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return int(np.cumsum([event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns())]).max())


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "settings"), RUNS)
def test_the_plan_is_within_15_percent_of_measured_tensor_memory(ranks, settings, capsys):
    plan = planned(capsys, "--ranks", ranks, *flags(TINY | SMALL | settings))
    assert plan["memory"]["peak"] == pytest.approx(on_ranks(ranks, peak_tensor_bytes, SMALL | settings)[0], rel=0.15)


@pytest.mark.slow
def test_a_run_that_does_not_fit_is_told_what_would(capsys):
    run = ["--model.name", "llama3-405b", "--data.seq_len", 8192, "--data.batch_size", 64]
    plan = planned(capsys, *run, "--ranks", 64, "--islands", 4, "--bandwidth", 1000)
    assert not plan["fits"]
    assert plan["round"]["seconds"] == pytest.approx(405.85e9 * 1.37 / 1e9, rel=1e-3)
    assert planned(capsys, *run, "--ranks", plan["would_fit"]["ranks"], *flags(plan["would_fit"]["settings"]))["fits"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "seq_len", "rows", "ranks", "key"),
    [("qwen3-8b", 131072, 1, 8, "parallel.cp"), ("qwen3-30b-a3b", 4096, 64, 16, "parallel.ep")],
)
def test_the_layouts_found_fit_when_given_as_flags(model, seq_len, rows, ranks, key, capsys):
    run = ["--model.name", model, "--data.seq_len", seq_len, "--data.batch_size", rows, "--ranks", ranks]
    best = planned(capsys, *run)["layouts"]
    times = [layout["relative_time"] for layout in best]
    assert times == sorted(times)
    assert times[0] == 1 < times[-1]
    assert best[0]["settings"][key] > 1
    for layout in best:
        again = planned(capsys, *run, *flags(layout["settings"]))
        assert again["fits"]
        assert again["memory"]["peak"] == layout["peak"]
    assert main(["plan", *map(str, run)]) == 0
    assert capsys.readouterr().out.endswith(f"The best: {' '.join(flags(best[0]['settings']))}\n")


@pytest.mark.slow
def test_the_best_layout_follows_the_memory_and_the_links(capsys):
    def best(*words):
        run = ["--model.name", "llama3-1b", "--data.seq_len", 2048, "--data.batch_size", 32, "--ranks", 4]
        found = planned(capsys, *run, *words)["layouts"]
        return found[0]["settings"] if found else None

    assert "compute.activation_checkpoint" not in best()
    assert best("--memory", "12GiB")["compute.activation_checkpoint"] in ("selective", "block")
    assert best("--memory", "1GiB") is None
    assert "parallel.tp" not in best("--link", 10)


def test_an_island_of_llama3_1b_fits_a_desktop(capsys):
    run = ["--model.name", "llama3-1b", "--diloco.coordinator", "127.0.0.1:1", "--host-memory"]
    assert planned(capsys, *run, "48GB")["host"]["fits"]
    smaller = planned(capsys, *run, "24GB")["host"]
    assert (smaller["fits"], smaller["would_fit"]["settings"]) == (False, {"checkpoint.asynchronous": False})


def test_the_vocabulary_is_the_one_that_the_data_would_get(tmp_path, corpus, capsys):
    run = flags(TINY | {"model.vocab_size": None, "data.train": corpus, "run.steps": 1, "run.dir": tmp_path / "run"})
    assert main(["train", *run]) == 0
    capsys.readouterr()
    trained = events(tmp_path / "run", "ready")[0]["parameters"]
    assert planned(capsys, *run)["parameters"] == trained
    assert planned(capsys, tmp_path / "run")["parameters"] == trained

    assert main(["plan", *run, "--data.train", "elsewhere.jsonl"]) == 0
    assert "That is with the preset's" in capsys.readouterr().out


def test_plan_says_what_islands_are_worth(capsys):
    def worth(*words):
        run = ["--model.name", "llama3-1b", "--run.steps", 7200, "--memory", 80, "--step-seconds", 2]
        return planned(capsys, *run, "--bandwidth", 1000, *words).get("worth")

    four, uneven, slow = worth(), worth("--islands", "2,8"), worth("--bandwidth", 0.5)
    assert worth("--islands", 1) is None
    assert (four["inner_steps"], four["waiting"], four["compute"]) == (50, 0, 4)
    assert 3 < four["times_sooner"] < 3.6
    assert four["bytes_sent"] == pytest.approx(144 * 1.25 * 1.37 / 8 * 1.5e9, rel=0.2)
    assert 1.15 < uneven["times_sooner"] < 1.25
    assert slow["inner_steps"] == 7200 // 16
    assert slow["times_sooner"] < 1
    assert worth("--diloco.max_upload_mbit", 0.5) == slow
    assert worth("--latency", 20_000)["inner_steps"] > 100

    assert main(["plan", "--model.name", "llama3-1b", "--memory", "80", "--islands", "8,8,2"]) == 0
    assert "3 islands should reach a given loss" in capsys.readouterr().out
    assert main(["plan", "--islands", "64", "--run.steps", "20", "--bandwidth", "0.1"]) == 0
    assert "past what was measured" in capsys.readouterr().out
    assert main(["plan", "--islands", "8,0"]) == 2
