import json

import numpy as np
import pytest
import torch

import skerry
from skerry.batch import Batch
from skerry.cli import main
from skerry.models.hf.apart import in_own_rows
from skerry.models.native.spec import DecoderSpec
from skerry.models.registry import model_spec
from skerry.parallel.channel import Channel
from tests.command import events
from tests.models.tiny import KINDS, OTHERS, document_by_document, saved_model, settings_for, without_noise
from tests.ranks import assembled, assert_close, configure, joined, on_ranks

pytestmark = pytest.mark.slow


# These have more to their attention than a mask, look across documents, or cannot be tried on the meta device.
WITH_THEIR_OWN_ATTENTION = ("gemma2", "bloom", "gpt_oss", "lfm2", "llama dynamic")


@pytest.mark.parametrize("kind", KINDS | OTHERS)
def test_loss_and_gradients_equal_those_of_transformers_on_each_document_alone(kind, corpus, tmp_path):
    reference = saved_model(kind, tmp_path)
    unbalanced = {"optim.balance_loss": 0} if kind in ("olmoe", "gpt_oss", "deepseek_v3") else {}
    with assembled(configure(settings_for(tmp_path, corpus), {"data.micro_batch_size": 3}, unbalanced)) as run:
        assert isinstance(run.spec, DecoderSpec) == (kind == "llama")
        if kind != "llama":
            has_native_kernel = run.model.network.core.config._attn_implementation == "skerry"
            assert has_native_kernel == (kind not in WITH_THEIR_OWN_ATTENTION)
        batches = run.data.batches(np.arange(4))
        loss, grads = run.stepper.gradients(batches)
    expected_loss, expected = document_by_document(reference, batches)
    assert loss.item() == pytest.approx(expected_loss, rel=1e-6)
    assert_close(without_noise(grads), without_noise(expected), 2e-5)


def gradients_on(world_for, cases):
    results = []
    for settings in cases:
        with world_for(config := configure(settings)) as world, assembled(config, world) as run:
            grads = run.stepper.gradients(run.data.batches(np.arange(4)))[1]
            results.append({name: part.holding(grads[name]) for name, part in run.model.parts.items()})
    return results


def test_sharding_checkpointing_and_compile_leave_the_gradients_alone(corpus, tmp_path):
    layouts = [
        ("qwen3", {"parallel.tp": 2, "compute.activation_checkpoint": "selective"}),
        ("gemma2", {"parallel.tp": 2, "model.pretrained": False}),
        ("phi", {"parallel.tp": 2}),
        ("lfm2", {"data.micro_batch_size": 1}),
        ("olmoe", {"optim.balance_loss": 1, "data.micro_batch_size": 1, "compute.activation_checkpoint": "block"}),
        ("gpt2", {"compute.activation_checkpoint": "block", "compute.compile": True}),
    ]
    cases = []
    for kind, layout in layouts:
        saved_model(kind, tmp_path / kind)
        cases.append(settings_for(tmp_path / kind, corpus) | layout)
    ranks = on_ranks(2, gradients_on, cases)
    for number, case in enumerate(cases):
        with assembled(
            configure(case, {"parallel.tp": 1, "compute.compile": False, "data.micro_batch_size": 4})
        ) as run:
            expected = run.stepper.gradients(run.data.batches(np.arange(4)))[1]
        assert_close(without_noise(joined([rank[number] for rank in ranks])), without_noise(expected), 1e-5)


def test_a_hybrids_passes_are_no_larger_than_a_micro_batch_and_have_little_padding():
    lengths = torch.tensor([512, *[8] * 32, 200, 56])
    bounds = torch.cat([torch.zeros(1), lengths.cumsum(0)]).int()
    ids = torch.arange(1024).view(2, 512)
    passes = in_own_rows([Batch(ids, ids, ids, bounds)], Channel(1))
    assert all(own.inputs.numel() <= 1024 and (own.targets < 0).sum() <= 128 for own in passes)
    rows = [row[row >= 0].tolist() for own in passes for row in own.targets]
    assert sorted(rows) == [own.tolist() for own in ids.flatten().split(lengths.tolist())]


@pytest.mark.parametrize("kind", ["llama", "gpt2", "preset"])
def test_an_export_loads_in_transformers_and_scores_the_same(kind, corpus, documents, tokenizer_dir, tmp_path, capsys):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    settings = {"data.train": corpus, "data.val": corpus, "data.tokenizer": tokenizer_dir, "model.vocab_size": None}
    if kind != "preset":
        saved_model(kind, tmp_path / "base")
        settings = settings_for(tmp_path / "base", corpus) | settings
    run_dir, out = str(tmp_path / "run"), tmp_path / "out"
    config = configure(settings, {"run.dir": run_dir, "run.steps": 8})
    assert skerry.train(config) == 0
    assert main(["export", run_dir, "--out", str(out), "--shard-gb", "0.00005"]) == 0
    assert main(["export", run_dir, "--out", str(out)]) == 2
    assert main(["export", run_dir, "--out", str(tmp_path / "half"), "--dtype", "bf16"]) == 0
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "half").dtype == torch.bfloat16

    model, report = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
    tokenizer = AutoTokenizer.from_pretrained(out)
    with assembled(config) as run:
        assert tokenizer(documents[0]).input_ids == [0, *run.data.tokenizer.encode(documents[0])]
        batches = type("All", (list,), {})(run.data.val_batches())
    batches.targets = sum(int((batch.targets >= 0).sum()) for batch in batches)
    _, logged = events(run_dir, "eval")
    assert document_by_document(model, batches)[0] == pytest.approx(logged["val_loss"], rel=1e-5)

    samples = []
    for where in (run_dir, str(out)):
        capsys.readouterr()
        assert (
            main(
                ["eval", where, "--data", str(corpus), "--data.seq_len", "16", "--compute.precision", "fp32", "--json"]
            )
            == 0
        )
        scores = json.loads(capsys.readouterr().out)
        assert scores["val_loss"] == pytest.approx(logged["val_loss"], rel=1e-5)
        size = sum(len(text.encode()) for text in documents)
        assert scores["bits_per_byte"] == pytest.approx(scores["val_loss"] * batches.targets / np.log(2) / size)
        assert main(["generate", where, "--prompt", "the sea", "--tokens", "6", "--temperature", "0"]) == 0
        samples.append(capsys.readouterr().out)
    ids = tokenizer("the sea").input_ids
    while len(ids) < len(tokenizer("the sea").input_ids) + 6 and ids[-1] != 1:
        ids.append(int(model(torch.tensor([ids])).logits[0, -1, : len(tokenizer)].argmax()))
    assert samples == [tokenizer.decode(ids, skip_special_tokens=True) + "\n"] * 2


def test_remote_code_and_missing_plans_are_refused(corpus, tmp_path):
    saved_model("gpt2", tmp_path)
    with pytest.raises(skerry.InputError, match="no tensor-parallel plan"):
        model_spec(configure(settings_for(tmp_path, corpus), {"parallel.tp": 2}), None)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    with pytest.raises(skerry.InputError, match="trust_remote_code"):
        model_spec(configure(settings_for(tmp_path, corpus)), None)
    assert not (tmp_path / "ran").exists()


def test_a_gated_model_says_how_to_set_the_token(monkeypatch):
    import huggingface_hub as hub

    def refuse(*arguments, **options):
        raise hub.errors.GatedRepoError.__new__(hub.errors.GatedRepoError)

    monkeypatch.setattr(hub, "hf_hub_download", refuse)
    with pytest.raises(skerry.InputError, match="export HF_TOKEN="):
        model_spec(skerry.Config(model={"name": "some/model"}), None)
