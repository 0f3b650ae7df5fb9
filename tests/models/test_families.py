"""The native decoder's families, against transformers."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import skerry
from skerry import Config, InputError
from skerry.cli import main
from skerry.models.native.hf_config import fields_in
from skerry.models.native.spec import DecoderSpec
from skerry.models.registry import model_spec, spec_from
from tests.command import events
from tests.models.tiny import NATIVE, document_by_document, saved_model, settings_for
from tests.ranks import assembled, assert_close, configure


def assert_same_logits(run, reference, batch):
    with torch.no_grad():
        hidden, _ = run.model.network.features(batch)
        documents = batch.inputs.flatten().split(batch.bounds.diff().tolist())
        expected = torch.cat([reference(ids[None]).logits[0] for ids in documents])
    torch.testing.assert_close(run.model.network.head().logits(hidden), expected, rtol=1e-5, atol=2e-6)


@pytest.mark.slow
@pytest.mark.parametrize("kind", NATIVE)
def test_logits_loss_and_every_gradient_equal_those_of_transformers(kind, corpus, tmp_path):
    reference = saved_model(kind, tmp_path, router_aux_loss_coef=0.0)
    with assembled(configure(settings_for(tmp_path, corpus))) as run:
        assert isinstance(run.spec, DecoderSpec)
        assert spec_from(json.loads(json.dumps(run.spec.describe()))) == run.spec
        batches = run.data.batches(np.arange(4))
        assert_same_logits(run, reference, batches.batches[0])
        loss, grads = run.stepper.gradients(batches)
    expected_loss, expected = document_by_document(reference, batches)
    assert loss.item() == pytest.approx(expected_loss, rel=1e-6)
    assert_close(grads, expected, 1e-5)


def tensors_in(folder):
    return {key: tensor for path in folder.glob("*.safetensors") for key, tensor in load_file(path).items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("base", "settings", "model_type"),
    [
        (None, {"model.name": "qwen3-moe-debug", "model.yarn_factor": 2, "model.yarn_positions": 8}, "qwen3_moe"),
        (None, {"model.name": "qwen3-debug", "model.window": 4, "model.head_dim": 16}, "qwen3"),
        (None, {"model.experts": 3, "model.window": 5}, "mixtral"),
        (None, {"model.window": 5}, "mistral"),
        ("mixtral", {"model.yarn_factor": 2, "model.yarn_positions": 8}, "mixtral"),
        ("qwen2", {"model.window": 4, "lora.rank": 2}, "qwen2"),
    ],
)
def test_an_export_is_in_the_published_form_and_computes_the_same(base, settings, model_type, corpus, tmp_path):
    from transformers import AutoModelForCausalLM

    if base:
        saved_model(base, tmp_path / "base")
        settings = settings_for(tmp_path / "base", corpus) | settings
    common = {"data.train": corpus, "data.val": corpus, "data.val_tokens": 128, "log.prompts": ["the"]}
    config = configure(common, settings, {"run.dir": tmp_path / "run", "run.steps": 4, "log.sample_tokens": 2})
    skerry.train(config)
    assert main(["export", config.run.dir, "--out", str(tmp_path / "out")]) == 0
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert model.config.model_type == model_type
    assert not any(report.values())
    model.save_pretrained(tmp_path / "again")
    assert_close(tensors_in(tmp_path / "out"), tensors_in(tmp_path / "again"), 0)

    with assembled(config) as run:
        batches = type("All", (list,), {})(run.data.val_batches())
    batches.targets = sum(int((batch.targets >= 0).sum()) for batch in batches)
    logged = events(config.run.dir, "eval")[-1]["val_loss"]
    assert document_by_document(model, batches)[0] == pytest.approx(logged, rel=1e-6)


@pytest.mark.slow
def test_a_missing_expert_is_refused(corpus, tmp_path):
    saved_model("qwen3_moe", tmp_path / "base").config.save_pretrained(tmp_path)
    tensors = tensors_in(tmp_path / "base")
    del tensors["model.layers.1.mlp.experts.2.up_proj.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    with (
        pytest.raises(InputError, match="lacks some of the experts"),
        assembled(configure(settings_for(tmp_path, corpus))),
    ):
        pass


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen2", "qwen3_moe"])
def test_a_run_that_began_in_transformers_stays_there(kind, corpus, tmp_path):
    saved_model(kind, tmp_path / "base")
    common = settings_for(tmp_path / "base", corpus) | {"run.steps": 4, "optim.lr": 1e-2}
    skerry.train(configure(common, {"run.dir": tmp_path / "native"}))
    old = {"run.dir": tmp_path / "old"}
    skerry.train(configure(common, old, {"model.implementation": "transformers", "run.stop_after": 2}))
    skerry.train(configure(common, old))
    skerry.train(configure(common, {"run.dir": tmp_path / "next", "checkpoint.init_from": tmp_path / "old"}))
    kinds = [events(tmp_path / name, "ready")[-1]["shape"]["kind"] for name in ("native", "old", "next")]
    assert kinds == ["llama", "transformers", "transformers"]
    native, resumed = ([step["loss"] for step in events(tmp_path / name, "step")] for name in ("native", "old"))
    assert resumed == pytest.approx(native, rel=1e-5)


@pytest.mark.parametrize(
    ("name", "billions", "active"),
    [
        ("qwen3-0.6b", 0.596, 0.596),
        ("qwen3-1.7b", 1.721, 1.721),
        ("qwen3-4b", 4.022, 4.022),
        ("qwen3-8b", 8.191, 8.191),
        ("qwen3-14b", 14.768, 14.768),
        ("qwen3-32b", 32.762, 32.762),
        ("Qwen3-30B-A3B", 30.532, 3.353),
    ],
)
def test_qwen3s_presets_have_their_published_sizes(name, billions, active):
    spec = model_spec(Config(model={"name": name}), None)
    assert (round(spec.counts.parameters / 1e9, 3), round(spec.counts.active / 1e9, 3)) == (billions, active)


def test_a_downloaded_folder_goes_before_the_preset_of_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small = model_spec(Config(model={"name": "qwen3-debug"}), None)
    (tmp_path / "Qwen3-8B").mkdir()
    (tmp_path / "Qwen3-8B/config.json").write_text(json.dumps(small.files.hf_config()))
    spec = model_spec(Config(model={"name": "Qwen3-8B"}), None)
    assert spec == small
    assert spec.weights


@pytest.mark.parametrize(
    ("preset", "change"),
    [
        ("qwen3-debug", {"attention_bias": True}),
        ("qwen3-debug", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 2}),
        ("qwen3-debug", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}),
        ("qwen3-moe-debug", {"mlp_only_layers": [0]}),
        ("qwen3-moe-debug", {"decoder_sparse_step": 2}),
        ("qwen3-moe-debug", {"model_type": "mixtral", "intermediate_size": 8, "router_jitter_noise": 0.1}),
    ],
)
def test_a_config_that_asks_for_more_is_left_to_transformers(preset, change):
    settings = model_spec(Config(model={"name": preset}), None).files.hf_config()
    assert fields_in(settings)
    assert fields_in(settings | change) is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"parallel.ep": 2}, "no experts"),
        ({"optim.balance_loss": 0.1}, "no experts"),
        ({"model.experts_per_token": 2}, "no experts"),
        ({"log.diagnostics": ["experts"]}, "has none"),
        ({"model.experts": 6, "parallel.ep": 4}, "Use 1, 2, 3 or 6"),
        ({"model.experts": 2, "model.experts_per_token": 3}, "more than model.experts"),
        ({"parallel.cp": 3}, "does not divide data.seq_len = 16"),
        ({"model.yarn_factor": 4}, "Set model.yarn_positions"),
        ({"model.head_dim": 7}, "is odd"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        model_spec(configure(settings), 257)
