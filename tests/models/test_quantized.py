"""Quantised bases, adapters on stacks of experts, and frozen weights on the host, against PEFT and bitsandbytes."""

import json
import re

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import skerry
from skerry.cli import main
from skerry.models.quantized import codes
from skerry.models.quantized.formats import FORMATS, Packing
from skerry.models.registry import model_spec
from tests.chats import chat_model
from tests.command import events, flags
from tests.models.quantised import as_bitsandbytes_rounds, as_transformers_decodes, publish, round_blocks
from tests.models.test_lora import by_our_names, gradients_on, with_adapter
from tests.models.tiny import document_by_document
from tests.ranks import assembled, assert_close, configure, joined, on_ranks

ROWS = np.arange(4)
STACKS = {"target_modules": ["q_proj", "o_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
NF4 = {"model.quantize": "nf4"}
ON_HOST = {"parallel.host_blocks": 3, "parallel.host_embedding": True}
TRANSFORMERS = {"model.implementation": "transformers"}


def round_trip(matrix, format):
    outputs, inputs = matrix.shape
    packing = Packing(format, FORMATS[format].block or inputs, 1, outputs, inputs)
    blocks = codes.rounded(codes.in_blocks(matrix, packing), format)
    assert blocks.shape == packing.shape
    return codes.as_canonical(blocks, packing, torch.float32)


@pytest.mark.slow
@settings(max_examples=30, deadline=None)
@given(st.sampled_from(["nf4", "int8"]), st.integers(2, 40), st.integers(1, 70), st.integers(-20, 10))
def test_a_matrix_of_any_shape_is_rounded_as_bitsandbytes_rounds_it(format, outputs, half_inputs, exponent):
    matrix = torch.randn(outputs, 2 * half_inputs, generator=torch.Generator().manual_seed(0)) * 2.0**exponent
    torch.testing.assert_close(round_trip(matrix, format), as_bitsandbytes_rounds(matrix, format), rtol=3e-7, atol=0)


@pytest.mark.parametrize(
    ("format", "error"), {"nf4": 0.1, "fp4": 0.13, "mxfp4": 0.11, "fp8": 0.03, "int8": 0.007}.items()
)
def test_each_format_keeps_zeros_and_is_near_the_rest(format, error):
    matrix = torch.randn(64, 128, generator=torch.Generator().manual_seed(0))
    matrix[0] = 0
    found = round_trip(matrix, format)
    assert not found[0].any()
    assert error / 2 < (found - matrix).norm() / matrix.norm() < error


def stacks_by_our_names(grads, experts):
    """PEFT has one wide matrix for all the experts, and wraps their module once for each stack."""
    renamed = {}
    for name, grad in by_our_names(grads).items():
        if found := re.fullmatch(r"(.*\.experts)(\.base_layer)?\.(lora_[AB])\.weight", name):
            module, is_inner, matrix = found.groups()
            name = f"{module}.{matrix}.{'gate_up_proj' if is_inner else 'down_proj'}"
            is_down = matrix == "lora_A"
            grad = grad.unflatten(0, (experts, -1)) if is_down else grad.unflatten(1, (-1, experts)).permute(2, 0, 1)
        renamed[name] = grad
    return renamed


def reference_for(model, case, folder, chats):
    """The settings of a case with an adapter, and its loss and gradients in PEFT."""
    has_stacks = any(name.endswith(".experts") for name, _ in model.named_modules())
    adapted = with_adapter(model, folder / "adapter", **(STACKS if has_stacks else {}))
    case |= {"data.train": chats, "lora.adapter": folder / "adapter", "optim.balance_loss": 0 if has_stacks else None}
    with assembled(configure(case)) as run:
        loss, grads = document_by_document(adapted, run.data.batches(ROWS))
    return case, loss, stacks_by_our_names(grads, experts=4)


def rounded_reference(kind, own, folder, chats, chat_tokenizer):
    layers = {"num_hidden_layers": 4} if "parallel.host_blocks" in own else {}
    model, case = chat_model(kind, folder / "base", chat_tokenizer, **layers)
    if "model.quantize" in own:
        round_blocks(model, own["model.quantize"])
    case, loss, grads = reference_for(model, case, folder, chats)
    return case | own, loss, grads


def assert_as_reference(case, expected_loss, expected):
    with assembled(configure(case)) as run:
        for _ in range(2):
            loss, grads = run.stepper.gradients(run.data.batches(ROWS))
            assert loss.item() == pytest.approx(expected_loss, rel=1e-6)
            assert_close(by_our_names(grads), expected, 2e-5)
    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "own"),
    [
        ("llama", NF4),
        ("qwen2", {"model.quantize": "int8", "compute.activation_checkpoint": "selective"}),
        ("gpt2", NF4),
        ("qwen3_5_text", NF4 | {"compute.activation_checkpoint": "block"}),
        ("qwen3_moe", {}),
        ("qwen3_moe", NF4 | ON_HOST | {"compute.activation_checkpoint": "block"}),
        ("mixtral", ON_HOST | {"data.micro_batch_size": 1}),
        ("qwen3_moe", NF4 | ON_HOST | TRANSFORMERS),
        ("gpt_oss", {}),
        ("gpt_oss", {"model.quantize": "int8"}),
        ("qwen3_5_moe_text", NF4),
        ("glm4_moe", NF4),
        ("gemma4_text", NF4),
    ],
    ids=str,
)
def test_one_process_has_pefts_loss_and_gradients(kind, own, chats, chat_tokenizer, tmp_path):
    run = assert_as_reference(*rounded_reference(kind, own, tmp_path, chats, chat_tokenizer))
    is_packed = {run.model.parts[name].tensor.dtype == torch.uint8 for name in run.spec.frozen_matrices[1][:2]}
    assert is_packed == {"model.quantize" in own}


@pytest.mark.slow
def test_several_ranks_have_them_too(chats, chat_tokenizer, tmp_path):
    layouts = [
        ("llama", NF4 | {"compute.compile": True, "compute.activation_checkpoint": "block"}),
        ("qwen3_moe", NF4 | {"parallel.cp": 2}),
        ("qwen3_moe", {"parallel.ep": 2}),
        ("qwen3_moe", {"parallel.tp": 2}),
        ("gpt_oss", {"model.quantize": "int8", "parallel.cpu_offload": True}),
    ]
    references = [
        rounded_reference(kind, own, tmp_path / str(number), chats, chat_tokenizer)
        for number, (kind, own) in enumerate(layouts)
    ]
    cases = [case for case, _, _ in references]
    for (_, loss, grads), *ranks in zip(references, *on_ranks(2, gradients_on, cases), strict=True):
        assert sum(own for own, _ in ranks) == pytest.approx(loss, rel=1e-6)
        assert_close(by_our_names(joined([parts for _, parts in ranks])), grads, 2e-5)


@pytest.mark.slow
def test_no_decoded_weight_is_kept_for_the_backward_pass(chats, chat_tokenizer, tmp_path):
    _, case = chat_model("qwen3_moe", tmp_path, chat_tokenizer, intermediate_size=80)
    with assembled(configure(case, NF4, {"data.train": chats, "lora.rank": 2, "data.seq_len": 70})) as run:
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda own: kept.append(own) or own, lambda own: own):
            run.stepper.gradients(run.data.batches(ROWS))
    matrices = {tuple(sorted(run.spec.shapes()[name][-2:])) for name in run.spec.packings}
    assert sum(own.dtype == torch.uint8 for own in kept) >= len(run.spec.packings) - 3
    assert not [own.shape for own in kept if own.is_floating_point() and tuple(sorted(own.shape[-2:])) in matrices]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "form", "own"),
    [
        ("llama", "nf4", {}),
        ("qwen3", "fp4", {}),
        ("qwen3_moe", "fp8", {}),
        ("qwen3_moe", "fp8", TRANSFORMERS),
        ("gpt_oss", "mxfp4", {}),
    ],
    ids=str,
)
def test_a_published_form_is_what_transformers_decodes(kind, form, own, chats, chat_tokenizer, tmp_path):
    _, case = chat_model(kind, tmp_path / "base", chat_tokenizer, moe_intermediate_size=32)
    publish(tmp_path / "base", form)
    model = as_transformers_decodes(tmp_path / "base", form)
    case |= own | {"data.train": chats}
    with assembled(configure(case)) as run:
        assert not run.spec.packings
        assert_close(
            {name: part.tensor for name, part in run.model.parts.items()}, dict(model.named_parameters()), 1e-7
        )

    run = assert_as_reference(*reference_for(model, case, tmp_path, chats))
    assert {packing.format for packing in run.spec.packings.values()} == {form}
    assert "model.layers.0.self_attn.o_proj.weight" not in run.spec.packings


def logits_of(model):
    return model(torch.arange(4, 36)[None]).logits


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "form"), [("qwen3_moe", None), ("glm4_moe", None), ("gpt_oss", "mxfp4")])
def test_a_run_resumes_and_every_way_out_has_its_model(kind, form, chats, chat_tokenizer, tmp_path, capsys):
    import peft
    from transformers import AutoModelForCausalLM

    base, case = chat_model(kind, tmp_path / "base", chat_tokenizer)
    if form:
        publish(tmp_path / "base", form)
        base = as_transformers_decodes(tmp_path / "base", form)
    else:
        round_blocks(base, "nf4")
    case |= {"data.train": chats, "data.val": chats, "lora.rank": 4, "run.steps": 4, "optim.lr": 0.02}
    case |= {} if form else NF4
    run, broken = tmp_path / "run", tmp_path / "broken"
    skerry.train(configure(case, {"run.dir": run}))
    for more in ({"run.stop_after": 2}, {"parallel.host_blocks": 2}):
        skerry.train(configure(case, {"run.dir": broken}, more))
    loss = events(run, "eval")[-1]["val_loss"]
    assert events(broken, "eval")[-1]["val_loss"] == loss

    capsys.readouterr()
    for words in (["--out", tmp_path / "merged", "--dtype", "fp32"], ["--out", tmp_path / "adapter", "--adapter"]):
        assert main(["export", str(run), *map(str, words)]) == 0
        assert f"base in {form or 'nf4'}" in capsys.readouterr().out
    scoring = {"data.val": chats, "data.seq_len": 64, "compute.precision": "fp32"}
    for place in (run, tmp_path / "merged", tmp_path / "adapter"):
        assert main(["eval", str(place), "--json", *flags(scoring)]) == 0
        said = capsys.readouterr()
        assert json.loads(said.out)["val_loss"] == pytest.approx(loss, rel=1e-5)
    assert f"The base is in {form or 'nf4'}" in said.err
    assert main(["eval", str(tmp_path / "adapter"), "--json", *flags(scoring | {"model.quantize": "none"})]) == 0
    assert (json.loads(capsys.readouterr().out)["val_loss"] == pytest.approx(loss, rel=1e-5)) == bool(form)
    further = {"model.name": tmp_path / "adapter", "model.quantize": None, "lora.rank": None, "run.steps": 1}
    skerry.train(configure(case, further, {"run.dir": tmp_path / "further"}))
    assert events(tmp_path / "further", "eval")[0]["val_loss"] == pytest.approx(loss, rel=1e-6)
    assert events(tmp_path / "further", "ready")[0]["dtypes"]["base"] == (form or "nf4")

    merged = logits_of(AutoModelForCausalLM.from_pretrained(tmp_path / "merged"))
    assert (merged - logits_of(base)).abs().max() > 0.1
    torch.testing.assert_close(logits_of(peft.PeftModel.from_pretrained(base, tmp_path / "adapter")), merged)
    for place in (run, tmp_path / "adapter"):
        sampled = skerry.inference.load(skerry.inference.ModelLocation(str(place)), "cpu").model
        assert any(own.dtype == torch.uint8 for own in sampled.parameters())
        torch.testing.assert_close(logits_of(sampled), merged)


@pytest.mark.slow
def test_pefts_own_choice_of_ranks_for_stacks_is_read(chats, chat_tokenizer, tmp_path):
    model, case = chat_model("qwen3_moe", tmp_path / "base", chat_tokenizer)
    adapted = with_adapter(model, tmp_path / "adapter", target_modules=["q_proj", "gate_proj", "up_proj", "down_proj"])
    case |= {"data.train": chats, "lora.adapter": tmp_path / "adapter", "optim.balance_loss": 0}
    with assembled(configure(case)) as run:
        assert run.spec.lora.expert_rank == 8
        loss, _ = run.stepper.gradients(run.data.batches(ROWS))
        assert loss.item() == pytest.approx(document_by_document(adapted, run.data.batches(ROWS))[0], rel=1e-6)


@pytest.mark.slow
def test_a_checkpoint_with_no_base_holds_the_packed_weights(tmp_path):
    case = NF4 | {"lora.rank": 2, "run.steps": 2, "data.val": "random", "data.val_tokens": 256}
    skerry.train(configure(case, {"run.dir": tmp_path / "first"}))
    skerry.export(tmp_path / "first", tmp_path / "merged")
    loss = events(tmp_path / "first", "eval")[-1]["val_loss"]
    for name, more in {"same": {}, "whole": dict.fromkeys(["model.quantize", "lora.rank"])}.items():
        skerry.train(configure(case, more, {"run.dir": tmp_path / name, "checkpoint.init_from": tmp_path / "first"}))
        assert events(tmp_path / name, "eval")[0]["val_loss"] == pytest.approx(loss, rel=1e-6)
    with pytest.raises(skerry.InputError, match=r"quantize was 'nf4' and is now unset\. Change"):
        skerry.train(configure(case, {"run.dir": tmp_path / "first", "model.quantize": None, "run.steps": 3}))


@pytest.mark.parametrize(
    ("own", "words"),
    [
        ({"lora.rank": None}, "this run has none. Set lora.rank"),
        ({"parallel.tp": 2}, "parallel.tp does not work with weights that are held in nf4"),
        ({"parallel.ep": 2, "model.experts": 4, "model.experts_per_token": 2}, "parallel.ep does not work"),
        ({"parallel.host_blocks": 3}, "2 of the model's blocks have frozen"),
        ({"parallel.host_embedding": True, "model.tie_embeddings": True}, "is not the head"),
        ({"lora.expert_rank": 2}, "no stack of experts is adapted"),
    ],
    ids=str,
)
def test_what_cannot_work_is_refused_by_name(own, words):
    with pytest.raises(skerry.InputError, match=words):
        model_spec(configure(NF4, {"lora.rank": 2}, own), None)


@pytest.mark.parametrize("method", [{"quant_method": "awq"}, {"quant_method": "bitsandbytes", "load_in_8bit": True}])
def test_another_published_form_is_refused_by_name(method, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "quantization_config": method}))
    with pytest.raises(skerry.InputError, match=f"quantised with {method['quant_method']}.*Use the original"):
        model_spec(configure({"model.name": tmp_path}), None)
