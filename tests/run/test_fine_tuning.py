"""Whole runs from a pretrained model: their defaults, what they show of their learning, and their islands."""

import csv
import io
import shutil

import numpy as np
import pytest
import torch

import skerry
from skerry.checkpoint.load.checkpoint import open_checkpoint
from skerry.cli import main
from skerry.config import load_config
from skerry.ranges import rows_in
from skerry.report.history import read_history
from skerry.report.plots import plot_data
from tests.chats import chat_model, made_up, turns, write_chats
from tests.command import events
from tests.diloco.fleet import Fleet
from tests.ranks import assembled, configure

pytestmark = pytest.mark.slow


@pytest.fixture
def settings(chats, chat_tokenizer, tmp_path):
    _, model = chat_model("llama", tmp_path / "base", chat_tokenizer)
    return model | {"data.train": chats, "run.steps": 4, "run.dir": tmp_path / "run"}


def train(*layers):
    assert skerry.train(configure(*layers)) == 0


def optimizer_in(run_dir):
    optim = load_config(run_dir / "config.toml").optim
    return optim.name, optim.lr, optim.weight_decay


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, ("adamw", 1e-4, 0)),
        ({"lora.rank": 2}, ("adamw", 1e-3, 0)),
        ({"optim.name": "muon", "optim.lr": 3e-3}, ("muon", 3e-3, 0)),
        ({"model.pretrained": False}, ("muon", 3e-3, 0.1)),
    ],
    ids=str,
)
def test_pretrained_weights_get_defaults_of_their_own(given, expected, settings, tmp_path, capsys):
    train(settings, given)
    assert optimizer_in(tmp_path / "run") == expected
    assert max(step["lr"] for step in events(tmp_path / "run", "step")) == expected[1]
    assert ("This run fine-tunes" in capsys.readouterr().err) == ("model.pretrained" not in given)


def test_a_run_that_began_on_other_defaults_keeps_them(settings, tmp_path):
    train(settings, {"optim.name": "muon", "optim.lr": 3e-3, "optim.weight_decay": 0.1, "run.stop_after": 2})
    train(settings)
    assert optimizer_in(tmp_path / "run") == ("muon", 3e-3, 0.1)


@pytest.mark.parametrize(("lr", "is_worse"), [(1e-3, False), (0.3, True)])
def test_a_run_that_ends_above_its_first_loss_says_so_after_a_resume(lr, is_worse, settings, chats, tmp_path, capsys):
    settings |= {"data.val": chats, "optim.lr": lr, "optim.on_divergence": "warn", "log.eval_every": 0}
    train(settings, {"run.stop_after": 2})
    capsys.readouterr()
    train(settings)
    assert [event["step"] for event in events(tmp_path / "run", "eval")] == [0, 2, 4]
    assert ("has made the model worse" in capsys.readouterr().err) == is_worse


def test_each_validation_source_has_its_own_loss(settings, chats, corpus, tmp_path):
    sources = {"talk": chats, "prose": corpus}
    skerry.train(
        configure(settings).replace(data={"val": [{"name": name, "path": path} for name, path in sources.items()]})
    )
    pooled = events(tmp_path / "run", "eval")[-1]
    alone = {
        name: skerry.evaluate(tmp_path / "run", path, compute={"precision": "fp32"}) for name, path in sources.items()
    }
    assert pooled["sets"] == pytest.approx({name: own["val_loss"] for name, own in alone.items()}, rel=1e-5)
    total = sum(own["val_loss"] * own["targets"] for own in alone.values())
    assert pooled["val_loss"] == pytest.approx(total / pooled["targets"], rel=1e-5)


@pytest.mark.parametrize("layout", [{}, {"parallel.tp": 2, "lora.rank": 8, "lora.also_train": "embed_tokens"}], ids=str)
def test_a_model_learns_to_answer_and_to_stop(layout, settings, tmp_path, capsys, monkeypatch):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    question = "=the <b>sea"
    settings["data.train"] = write_chats(tmp_path / "task.jsonl", [turns(question, "a gull", "of", "tide,")] * 8)
    watched = {"log.prompts": [question], "log.sample_every": 20, "log.sample_tokens": 8, "log.trackers": ["csv"]}
    train(settings, layout, watched, {"run.steps": 40, "optim.lr": 2e-2, "log.every": 20})

    first, _, last = events(tmp_path / "run", "sample")
    assert first["samples"][0]["text"] != "a gull"
    assert last["samples"] == [{"prompt": question, "text": "a gull", "stopped": True}]
    with open(tmp_path / "run/samples.csv", newline="") as file:
        assert list(csv.reader(file))[-1] == ["40", f"'{question}", "a gull", "True"]
    assert plot_data([read_history(tmp_path / "run", "run")])["runs"][0]["sample"][-1]["samples"] == last["samples"]

    out = skerry.export(tmp_path / "run", tmp_path / "out")
    tokenizer = AutoTokenizer.from_pretrained(out)
    prompt = tokenizer.apply_chat_template(turns(question), add_generation_prompt=True, return_tensors="pt")
    ids = AutoModelForCausalLM.from_pretrained(out).generate(**prompt, max_new_tokens=20)
    assert tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :]) == "a gull<end>"
    capsys.readouterr()
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{question}\nof\n"))
    assert main(["generate", str(out), "--chat", "--temperature", "0"]) == 0
    assert capsys.readouterr().out == "a gull\ntide,\n"


def test_islands_merge_only_the_adapter_by_their_targets_and_the_store_exports_it(settings, tmp_path):
    store = tmp_path / "store"
    settings |= {"lora.rank": 2, "run.steps": 8, "diloco.min_islands": 2, "diloco.pacing": False}
    settings["data.train"] = write_chats(tmp_path / "many.jsonl", made_up(400))
    with Fleet(tmp_path, settings, store=store) as fleet:
        fleet.start("a")
        fleet.join("b", {"data.batch_size": 2})
        fleet.wait("a", "b")
        fleet.assert_one_history("a", "b")
    members = fleet.rounds("a")[0]["members"]
    with assembled(configure(settings, {"data.val_fraction": 0.05})) as run:  # As a fine-tune holds out.
        targets = {name: run.data.batches(np.array(rows_in(own["rows"]))).targets for name, own in members.items()}
    assert members["a"]["weight"] == pytest.approx(targets["a"] / sum(targets.values()))
    assert all(".lora_" in name for name in open_checkpoint(tmp_path / "b").names("diloco/global/"))
    base_bytes = sum(path.stat().st_size for path in (tmp_path / "base").glob("*.safetensors"))
    assert sum(path.stat().st_size for path in store.glob("snapshots/0/*")) < base_bytes / 2

    from_folder = skerry.load_model(tmp_path / "b")[0].state_dict()
    shutil.rmtree(tmp_path / "a")
    torch.testing.assert_close(skerry.load_model(skerry.export(store, tmp_path / "out"))[0].state_dict(), from_folder)
