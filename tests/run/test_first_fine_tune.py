"""A fine-tune with few settings: its length, its best checkpoint, ending early, and going on."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import skerry
from skerry.cli import main
from skerry.cli.stores import config_to_join
from skerry.config import load_config
from tests.chats import chat_model, made_up, turns, write_chats
from tests.command import events, hashes
from tests.models.tiny import saved_model

pytestmark = pytest.mark.slow


@pytest.fixture
def settings(chats, chat_tokenizer, tmp_path):
    chat_model("llama", tmp_path / "base", chat_tokenizer)
    return {
        "model.name": tmp_path / "base",
        "data.train": chats,
        "run.dir": tmp_path / "run",
        "lora.rank": 4,
        "compute": {"precision": "fp32", "compile": False},
        "log.peak_tflops": 1,
    }


def steps_kept(run_dir):
    return sorted(int(path.name[5:]) for path in run_dir.glob("checkpoints/step-*"))


def losses_in(run_dir):
    return {event["step"]: event["val_loss"] for event in skerry.read_metrics(run_dir, "eval")}


def test_the_defaults_follow_the_data_and_stay_through_a_resume_and_an_extension(settings, tmp_path, capsys):
    run = tmp_path / "run"
    assert skerry.train(settings) == 0
    steps = events(run, "step")[-1]["step"]
    config = load_config(run / "config.toml")
    size = f"{config.run.epochs:g} epochs, {steps} steps of {config.data.batch_size} x {config.data.seq_len} tokens"
    assert f"It trains on 57 examples, with 3 more held out: {size}" in capsys.readouterr().err
    assert 100 <= steps <= 150
    losses = losses_in(run)
    assert 10 <= len(losses) <= 12
    assert skerry.evaluate(run)["val_loss"] == pytest.approx(losses[steps], rel=1e-5)

    broken = tmp_path / "broken"
    skerry.train(settings, {"run.dir": broken, "run.stop_after": 17})
    skerry.train(broken)
    assert hashes(broken) == hashes(run)

    skerry.train(run, {"run.steps": steps + 5})
    assert events(run, "step")[-1]["step"] == steps + 5
    skerry.train(run, {"run.epochs": config.run.epochs + 1})
    assert events(run, "step")[-1]["step"] > steps + 5


def test_held_out_data_is_not_scored_from_a_file_that_has_changed(settings, tmp_path):
    path = write_chats(tmp_path / "edited.jsonl", made_up(40))
    skerry.train(settings, {"data.train": path, "run.steps": 1, "run.seed": 5})
    assert skerry.evaluate(tmp_path / "run")["step"] == 1
    write_chats(path, made_up(80))
    with pytest.raises(skerry.InputError, match="that has changed since"):
        skerry.evaluate(tmp_path / "run")


@pytest.fixture
def overfitting(settings, tmp_path):
    """Three conversations, learnt by heart."""
    data = {"data.train": write_chats(tmp_path / "few.jsonl", made_up(3)), "data.val": settings["data.train"]}
    return settings | data | {"lora.rank": None, "optim.lr": 0.01, "run.steps": 60, "log.eval_every": 3}


def test_the_best_checkpoint_stays_and_is_exported(overfitting, tmp_path, capsys):
    run = tmp_path / "run"
    skerry.train(overfitting, {"checkpoint.every": 10, "checkpoint.keep": 2, "optim.decay": "none"})
    losses = losses_in(run)
    best = min(losses, key=losses.get)
    assert 3 < best < 50
    assert steps_kept(run) == [best, 50, 60]
    assert f"Step {best} had the best validation loss" in capsys.readouterr().err

    for name, choice, step in (("best", ["--best"], best), ("chosen", ["--step", "60"], 60)):
        assert main(["export", str(run), "--out", str(tmp_path / name), *choice]) == 0
        found = skerry.evaluate(tmp_path / name, overfitting["data.val"])["val_loss"]
        assert found == pytest.approx(losses[step], rel=1e-5)
    with pytest.raises(skerry.InputError, match=f"no checkpoint of step 1. It has {best}, 50, 60"):
        skerry.export(run, tmp_path / "none", step=1)


def test_patience_ends_a_run_at_the_same_step_through_a_resume_until_it_is_raised(overfitting, tmp_path):
    run = tmp_path / "run"
    patient = overfitting | {"run.patience": 3}
    assert skerry.train(patient) == 0
    losses = losses_in(run)
    end = max(losses)
    assert end == min(losses, key=losses.get) + 9 < 60

    broken = tmp_path / "broken"
    skerry.train(patient, {"run.dir": broken, "run.stop_after": end - 3})
    for _ in range(2):
        assert skerry.train(patient, {"run.dir": broken}) == 0
        assert hashes(broken) == hashes(run)
    skerry.train(patient, {"run.patience": 4})
    assert max(losses_in(run)) == end + 3


def test_a_run_saves_by_the_clock_unless_told_not_to(settings, tmp_path, monkeypatch):
    from skerry.checkpoint.save import saver

    ticks = iter(range(0, 10**9, 400))
    clock = type("Clock", (), {"monotonic": staticmethod(lambda: next(ticks))})
    monkeypatch.setattr(saver, "time", clock)
    short = settings | {"run.steps": 8, "data.val_fraction": 0}
    skerry.train(short)
    skerry.train(short, {"run.dir": tmp_path / "off", "checkpoint.minutes": 0})
    assert [[own["step"] for own in events(tmp_path / name, "save")] for name in ("run", "off")] == [[3, 6, 8], [8]]


def test_eval_holds_whole_conversations_that_are_longer_than_the_runs(settings, tmp_path):
    skerry.train(settings, {"run.steps": 1})
    assert load_config(tmp_path / "run/config.toml").data.seq_len < 200
    assert skerry.evaluate(tmp_path / "run", [{"messages": turns("a", " sea" * 200)}])["targets"] > 200


@pytest.mark.parametrize("is_tied", [False, True])
def test_lora_learns_to_stop_with_chat_tokens_that_were_never_trained(is_tied, settings, tmp_path):
    import peft
    from transformers import AutoModelForCausalLM, AutoTokenizer

    base = tmp_path / "base"
    model = saved_model("llama", base, tie_word_embeddings=is_tied)
    with torch.no_grad():
        for table in (model.lm_head.weight, model.model.embed_tokens.weight):
            table[[2, 3, *range(296, 301)]] = table[2].clone()
    model.save_pretrained(base, max_shard_size="40KB")
    rows = [{"messages": turns(f"a {number}", "sea")} for number in range(40)]
    skerry.train(settings, {"data.train": rows, "run.steps": 60, "optim.lr": 0.03, "run.stop_after": 30})
    skerry.train(tmp_path / "run")

    ids = AutoTokenizer.from_pretrained(base).apply_chat_template(rows[0]["messages"], return_tensors="pt")["input_ids"]
    merged = AutoModelForCausalLM.from_pretrained(skerry.export(tmp_path / "run", tmp_path / "merged"))
    logits = merged(ids).logits
    assert ids[0, -2] == 3
    assert logits[0, -3].softmax(0)[3] > 3 / 7  # With its row frozen it could have 1 / 7, like each of its twins.

    adapter = skerry.export(tmp_path / "run", tmp_path / "adapter", adapter=True)
    assert sum(path.stat().st_size for path in adapter.glob("*.safetensors")) < 301 * 32 * 4
    adapted = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter)
    torch.testing.assert_close(adapted(ids).logits, logits, atol=1e-4, rtol=1e-4)
    found = [skerry.evaluate(own, rows)["val_loss"] for own in (adapter, tmp_path / "run")]
    assert found[0] == pytest.approx(found[1], abs=1e-5)


def test_trained_chat_tokens_get_no_rows(settings, tmp_path):
    skerry.train(settings, {"run.steps": 1})
    adapter = skerry.export(tmp_path / "run", tmp_path / "adapter", adapter=True)
    assert "trainable_token_indices" not in json.loads((adapter / "adapter_config.json").read_text())


def test_dropout_changes_training_alone_and_resumes_to_the_same_bits(settings, tmp_path):
    short = settings | {"run.steps": 4, "optim.lr": 0.01}
    runs = {name: tmp_path / name for name in ("plain", "dropped", "broken")}
    skerry.train(short, {"run.dir": runs["plain"]})
    short |= {"lora.dropout": 0.5}
    skerry.train(short, {"run.dir": runs["dropped"]})
    skerry.train(short, {"run.dir": runs["broken"], "run.stop_after": 2})
    skerry.train(short, {"run.dir": runs["broken"]})
    assert hashes(runs["broken"]) == hashes(runs["dropped"]) != hashes(runs["plain"])
    assert skerry.evaluate(runs["dropped"])["val_loss"] == pytest.approx(losses_in(runs["dropped"])[4], rel=1e-5)


def test_a_folder_goes_before_the_preset_of_its_name(settings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "base").rename("Llama3-8B")
    skerry.train(settings, {"model.name": "Llama3-8B", "run.steps": 1, "data.val": settings["data.train"]})
    expected = skerry.evaluate(tmp_path / "Llama3-8B", settings["data.train"])["val_loss"]
    assert losses_in(tmp_path / "run")[0] == pytest.approx(expected, rel=1e-5)


QUERY = "model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda own: {f"{QUERY}.weight": own[f"{QUERY}.weight"].to(torch.float8_e4m3fn)}, "are quantised"),
        (lambda own: {f"{QUERY}.weight_scale": torch.ones(())}, "q_proj.weight_scale, for which"),
        (lambda own: {f"{QUERY}.bias": torch.ones(32)}, "q_proj.bias, for which"),
        (lambda own: {"mtp.fc.weight": torch.ones(2), "model.layers.0.rotary_emb.inv_freq": torch.ones(2)}, None),
    ],
)
def test_a_tensor_that_would_go_unread_is_refused_or_named(change, words, settings, tmp_path, capsys):
    base = tmp_path / "base"
    weights = {}
    for path in base.glob("model*.safetensors*"):
        weights |= load_file(path) if path.suffix == ".safetensors" else {}
        path.unlink()
    save_file(weights | change(weights), base / "model.safetensors")
    if words is None:
        skerry.train(settings, {"run.steps": 1})
        assert "does not pass through 1 of its tensors, in mtp.fc." in capsys.readouterr().err
        return
    uses = [lambda: skerry.train(settings), lambda: skerry.evaluate(base, settings["data.train"])]
    for use in (*uses, lambda: skerry.generate(base, "a")):
        with pytest.raises(skerry.InputError, match=words):
            use()


def test_a_joiner_gets_the_founders_choices_with_room_for_its_ranks_and_its_conversations(settings, tmp_path):
    store = tmp_path / "store"
    skerry.train(settings, {"diloco.store": store, "diloco.inner_steps": 2, "run.stop_after": 2})
    founders = load_config(tmp_path / "run/config.toml")
    site = [("run.dir", str(tmp_path / "site"))]
    same = config_to_join(str(store), site)
    assert (same.data, same.run.epochs) == (founders.data.model_copy(update={"tokenizer": same.data.tokenizer}), 3)

    own = write_chats(tmp_path / "long.jsonl", [turns(str(number), " sea" * 200) for number in range(4)])
    other = config_to_join(str(store), [*site, ("data.train", str(own)), ("parallel.nproc", "7")])
    assert other.data.batch_size == 7 > founders.data.batch_size
    assert other.data.seq_len > 200 > founders.data.seq_len
