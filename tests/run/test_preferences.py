"""Whole runs of DPO."""

import math

import pytest

import skerry
from skerry.checkpoint.load.checkpoint import open_checkpoint
from tests import command
from tests.chats import chat_model, made_up_pairs, write_rows
from tests.command import events, flags, hashes
from tests.ranks import configure

pytestmark = pytest.mark.slow


@pytest.fixture
def settings(tmp_path, chat_tokenizer):
    _, model = chat_model("llama", tmp_path / "base", chat_tokenizer)
    pairs = write_rows(tmp_path / "pairs.jsonl", made_up_pairs(100))
    own = {"data.train": pairs, "data.seq_len": 96, "run.steps": 20, "optim.lr": 3e-3, "run.dir": tmp_path / "run"}
    return model | own | {"model.vocab_size": None}


@pytest.mark.parametrize("tuning", [{}, {"lora.rank": 4}], ids=["in full", "with LoRA"])
def test_a_run_learns_the_preference_resumes_to_the_same_bits_and_is_scored_as_it_ran(settings, tmp_path, tuning):
    settings |= tuning
    skerry.train(configure(settings))
    first, *_, last = events(tmp_path / "run", "eval")
    assert (first["val_loss"], first["margin"]) == (pytest.approx(math.log(2)), 0)
    assert (last["accuracy"], last["targets"]) == (1, 5)
    assert last["val_loss"] < 0.6
    assert events(tmp_path / "run", "step")[-1]["margin"] > 0

    for stop_after in (7, None):
        skerry.train(configure(settings, {"run.dir": tmp_path / "broken", "run.stop_after": stop_after}))
    assert hashes(tmp_path / "broken") == hashes(tmp_path / "run")
    assert skerry.evaluate(tmp_path / "run")["val_loss"] == pytest.approx(last["val_loss"], rel=1e-5)
    with pytest.raises(skerry.InputError, match=r"objective\.name was 'dpo' and is now 'likelihood'"):
        skerry.train(configure(settings, {"objective.name": "likelihood"}))

    # An export has no reference, and so is scored on the chosen answers.
    skerry.export(tmp_path / "run", tmp_path / "export")
    assert skerry.evaluate(tmp_path / "export", settings["data.train"])["val_perplexity"] > 1


def test_an_adapter_that_is_trained_further_is_the_reference(settings, tmp_path):
    supervised = {"objective.name": "likelihood", "lora.rank": 4, "run.dir": tmp_path / "first", "run.steps": 5}
    skerry.train(configure(settings, supervised))
    skerry.export(tmp_path / "first", tmp_path / "adapter", adapter=True)
    skerry.train(configure(settings, {"model.name": tmp_path / "adapter", "run.steps": 2}))
    assert events(tmp_path / "run", "eval")[0]["margin"] == 0
    saved = open_checkpoint(tmp_path / "run")
    assert saved.manifest.provenance.reference != open_checkpoint(tmp_path / "first").manifest.provenance.reference


def test_islands_learn_it_together_and_a_site_with_another_reference_is_refused(settings, tmp_path):
    store = {"diloco.store": tmp_path / "store", "data.share": True, "diloco.insecure": True}
    command.skerry("local", 2, *flags(command.TINY | settings | store))
    last = events(tmp_path / "run/island-0", "eval")[-1]
    assert (last["accuracy"], last["val_loss"] < 0.6) == (1, True)
    assert len(events(tmp_path / "run/island-0", "round")[-1]["members"]) == 2

    # The store has the global weights, but not those that the run began with.
    joiner = ["join", tmp_path / "store", "--run.steps", 30, "--diloco.insecure", "true"]
    assert "DPO's reference" in command.skerry(*joiner, "--run.dir", tmp_path / "late", status=2).stderr
