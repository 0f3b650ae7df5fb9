"""Conversations, adapters and frozen tensors, against transformers and PEFT."""

import json
import re

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import skerry
from skerry.checkpoint.load.checkpoint import open_checkpoint
from skerry.models.peft import ROWS as TOKEN_ROWS
from skerry.models.peft import STORED_ROWS
from skerry.models.registry import model_spec
from tests.chats import chat_model
from tests.command import events, hashes
from tests.models.tiny import document_by_document
from tests.ranks import assembled, assert_close, configure, joined, on_ranks

pytestmark = pytest.mark.slow
ROWS = np.arange(4)
TIED_ROWS = {"trainable_token_indices": [2, 3, 200]}
BOTH_ROWS = {"trainable_token_indices": {"embed_tokens": [2, 3, 200], "lm_head": [2, 3, 200]}}
TOKENS = torch.arange(4, 36)[None]


def with_adapter(model, folder, **options):
    """Its B is not zero, or A would have no gradient."""
    import peft

    options = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "init_lora_weights": False} | options
    adapted = peft.get_peft_model(model, peft.LoraConfig(fan_in_fan_out=model.config.model_type == "gpt2", **options))
    with torch.no_grad():
        for name, rows in adapted.named_parameters():
            rows += 0.1 * torch.randn_like(rows) if "trainable_tokens" in name else 0
    adapted.save_pretrained(folder)
    return adapted


def by_our_names(grads):
    """Without a key's bias, which has no effect on attention, so that its gradient is only rounding."""
    return {
        re.sub(r"^base_model.model.|.default|.modules_to_save", "", name).replace(STORED_ROWS, TOKEN_ROWS): grad
        for name, grad in grads.items()
        if grad is not None and not name.endswith("k_proj.bias")
    }


def gradients_on(world_for, cases):
    results = []
    for settings in cases:
        with world_for(config := configure(settings)) as world, assembled(config, world) as run:
            loss, grads = run.stepper.gradients(run.data.batches(ROWS))
            parts = {name: part.holding(grads[name]) for name, part in run.model.trained.items()}
            results.append((loss.item() * world.speaks_for_its_rows, parts))
    return results


def reference_for(kind, options, folder, chats, chat_tokenizer):
    """The settings of a case, with its loss and its gradients. `options` are PEFT's, or None for no LoRA."""
    model, settings = chat_model(kind, folder / "base", chat_tokenizer)
    settings |= {"data.train": chats}
    if options is not None:
        model = with_adapter(model, folder / "adapter", **options)
        settings |= {"lora.adapter": folder / "adapter"}
    with assembled(configure(settings)) as run:
        loss, grads = document_by_document(model, run.data.batches(ROWS))
    return settings, loss, by_our_names(grads)


@pytest.mark.parametrize(
    ("kind", "options", "settings"),
    [
        ("llama", None, {"data.micro_batch_size": 3}),
        ("qwen3", None, {}),
        ("llama", {}, {"data.micro_batch_size": 3}),
        ("llama", {"use_rslora": True}, {"compute.activation_checkpoint": "selective", "compute.matmul": "auto"}),
        ("llama", {"target_modules": ["v_proj", "down_proj"], "modules_to_save": ["norm"]}, {"compute.loss": "plain"}),
        ("gpt2", {}, {"compute.activation_checkpoint": "block"}),
        ("gemma2", TIED_ROWS, {}),
        ("llama", TIED_ROWS, {"compute.loss": "chunked"}),
        ("mistral", BOTH_ROWS, {}),
        ("phi", {"modules_to_save": ["lm_head"]}, {}),
    ],
    ids=str,
)
def test_one_process_has_the_references_loss_and_gradients(kind, options, settings, chats, chat_tokenizer, tmp_path):
    case, expected_loss, expected = reference_for(kind, options, tmp_path, chats, chat_tokenizer)
    with assembled(configure(case, settings)) as run:
        loss, grads = run.stepper.gradients(run.data.batches(ROWS))
    assert loss.item() == pytest.approx(expected_loss, rel=1e-6)
    assert_close(by_our_names(grads), expected, 2e-5)


def test_fsdp_tp_and_compile_have_them_too(chats, chat_tokenizer, tmp_path):
    layouts = [
        ("llama", None, {}),
        ("llama", None, {"parallel.tp": 2}),
        ("llama", {}, {"data.micro_batch_size": 1}),
        ("llama", {}, {"parallel.replicate": 2}),
        ("llama", {}, {"parallel.tp": 2, "compute.compile": True}),
        ("llama", TIED_ROWS, {"parallel.tp": 2}),
        ("mistral", BOTH_ROWS, {}),
        ("qwen3", BOTH_ROWS, {}),
        ("qwen3", BOTH_ROWS, {"parallel.tp": 2}),
        ("phi", {}, {"parallel.tp": 2}),
    ]
    references = [
        reference_for(kind, options, tmp_path / str(number), chats, chat_tokenizer)
        for number, (kind, options, _) in enumerate(layouts)
    ]
    cases = [settings | layout for (settings, _, _), (_, _, layout) in zip(references, layouts, strict=True)]
    for (_, loss, grads), *ranks in zip(references, *on_ranks(2, gradients_on, cases), strict=True):
        assert sum(own for own, _ in ranks) == pytest.approx(loss, rel=1e-6)
        assert_close(by_our_names(joined([parts for _, parts in ranks])), grads, 2e-5)


def test_the_frozen_base_has_no_gradient_no_state_and_no_wide_copy(chats, chat_tokenizer, tmp_path):
    _, settings = chat_model("llama", tmp_path, chat_tokenizer)
    with assembled(configure(settings, {"data.train": chats, "lora.rank": 2, "compute.precision": "bf16"})) as run:
        run.stepper.step(run.data.batches(ROWS), 1e-3, 0)
        frozen = run.model.parts.keys() - run.model.trained.keys()
        assert frozen == run.spec.untuned.shapes().keys()
        assert {run.model.parts[name].tensor.dtype for name in frozen} == {torch.bfloat16}
        assert not any(run.model.parameters[name].requires_grad for name in frozen)
        assert all(".lora_" in key or key == "optim/count" for key in run.stepper.state() if key.startswith("optim/"))


@pytest.mark.parametrize(
    ("kind", "more"), [("llama", {"lora.also_train": ["embed_tokens"]}), ("gpt2", {}), ("qwen3", {})], ids=str
)
def test_both_exports_compute_what_was_trained_and_the_adapter_trains_on(kind, more, chats, chat_tokenizer, tmp_path):
    import peft
    from transformers import AutoModelForCausalLM

    base, settings = chat_model(kind, tmp_path / "base", chat_tokenizer)
    data = {"data.train": chats, "data.val": chats, "data.seq_len": 64}
    settings |= data | {"lora.rank": 4, "optim.lr": 1e-2, "run.steps": 4} | more
    run_dir = tmp_path / "run"
    assert skerry.train(configure(settings, {"run.dir": run_dir, "run.stop_after": 2})) == 0
    assert skerry.train(run_dir) == 0
    assert skerry.train(configure(settings, {"run.dir": tmp_path / "unbroken"})) == 0
    assert hashes(run_dir) == hashes(tmp_path / "unbroken")
    assert all(".lora_" in name or "embed" in name for name in open_checkpoint(run_dir).names("model/"))

    first, *_, last = events(run_dir, "eval")
    assert last["val_loss"] < first["val_loss"]
    whole = AutoModelForCausalLM.from_pretrained(skerry.export(run_dir, tmp_path / "merged"))
    adapter = skerry.export(run_dir, tmp_path / "adapter", adapter=True)
    logits = whole(TOKENS).logits
    assert not torch.allclose(base.eval()(TOKENS).logits, logits, atol=1e-3)
    for other in (peft.PeftModel.from_pretrained(base, adapter), skerry.load_model(adapter)[0]):
        torch.testing.assert_close(other(TOKENS).logits, logits)
    for where in (tmp_path / "merged", adapter):
        scores = skerry.evaluate(where, {"val": chats, "seq_len": 64}, compute={"precision": "fp32"})
        assert scores["val_loss"] == pytest.approx(last["val_loss"], rel=1e-5)

    further = dict.fromkeys(settings) | data | {"model.name": adapter, "run.steps": 2, "run.dir": tmp_path / "further"}
    assert skerry.train(configure(further)) == 0
    assert events(tmp_path / "further", "eval")[0]["val_loss"] == pytest.approx(last["val_loss"], rel=1e-5)


def test_a_base_that_has_moved_is_found_and_one_that_has_changed_is_refused(chats, chat_tokenizer, tmp_path):
    base, settings = chat_model("llama", tmp_path / "base", chat_tokenizer)
    config = configure(settings, {"data.train": chats, "lora.rank": 2, "run.steps": 2, "run.dir": tmp_path / "run"})
    assert skerry.train(config.replace(run={"stop_after": 1})) == 0
    moved = (tmp_path / "base").rename(tmp_path / "moved")
    with pytest.raises(skerry.InputError, match="give it as --base"):
        skerry.export(tmp_path / "run", tmp_path / "out")
    skerry.export(tmp_path / "run", tmp_path / "out", base=moved)
    with torch.no_grad():
        base.model.norm.weight += 1
    base.save_pretrained(moved, max_shard_size="40KB")
    with pytest.raises(skerry.InputError, match="not those that this run began with"):
        skerry.train(config.replace(model={"name": str(moved)}))


def test_frozen_tensors_stay_as_they_are_under_weight_decay(chats, chat_tokenizer, tmp_path):
    base, settings = chat_model("qwen3", tmp_path / "base", chat_tokenizer)
    settings |= {"data.train": chats, "model.freeze": "layers.0,embed_*", "optim.weight_decay": 0.5, "run.steps": 2}
    assert skerry.train(configure(settings, {"run.dir": tmp_path / "run"})) == 0
    exported = load_file(skerry.export(tmp_path / "run", tmp_path / "out") / "model.safetensors")
    same = {name for name, tensor in base.state_dict().items() if torch.equal(tensor, exported[name])}
    assert same == {name for name in exported if name.startswith(("model.layers.0.", "model.embed_tokens"))}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lora.alpha": 8}, "does nothing without lora.rank"),
        ({"lora.rank": 2, "lora.targets": "query"}, "there are q_proj, k_proj"),
        ({"model.freeze": "layer.0"}, "matches none of the model's tensors"),
        ({"model.freeze": "*"}, "leaves nothing to train"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(settings, message):
    with pytest.raises(skerry.InputError, match=message):
        model_spec(configure(settings), None)


def test_an_adapter_of_another_kind_is_refused(chat_tokenizer, tmp_path):
    _, settings = chat_model("llama", tmp_path / "base", chat_tokenizer)
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "use_dora": True}))
    with pytest.raises(skerry.InputError, match="use_dora = True"):
        model_spec(configure(settings, {"lora.adapter": tmp_path}), None)


@pytest.mark.parametrize(
    ("options", "edits", "words"),
    [
        ({"modules_to_save": ["lm_head"]}, {}, "trained the embedding and the head apart"),
        ({"modules_to_save": ["embed_tokens"]}, {}, "trained the embedding and the head apart"),
        ({"target_modules": ["embed_tokens"]}, {}, "adapts model.embed_tokens"),
        ({}, {"some_new_variant": {"rank": 2}}, "some_new_variant"),
        ({}, {"init_lora_weights": "nora"}, "init_lora_weights"),
    ],
    ids=str,
)
def test_an_adapter_that_would_have_another_loss_than_in_peft_is_refused(
    options, edits, words, chats, chat_tokenizer, tmp_path
):
    model, _ = chat_model("llama", tmp_path / "base", chat_tokenizer)
    with_adapter(model, tmp_path / "adapter", **options)
    config = tmp_path / "adapter/adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | edits))
    with pytest.raises(skerry.InputError, match=words):
        skerry.evaluate(tmp_path / "adapter", chats, base=tmp_path / "base")
