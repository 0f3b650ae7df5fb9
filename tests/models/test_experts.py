"""Mixtures of experts on one process: balancing, load, FLOPs and Muon."""

import numpy as np
import pytest
import torch

import skerry
from skerry import Config
from skerry.diloco.merge.lanes import lanes_of
from skerry.models.registry import model_spec
from skerry.optim.merging import Merging
from skerry.optim.muon import Muon
from skerry.parallel.world import open_world
from tests.command import events
from tests.models.references import check_experts
from tests.models.tiny import saved_model, settings_for
from tests.optim.references import plain_newton_schulz
from tests.ranks import assembled, assert_close, configure

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("implementation", ["auto", "transformers"])
def test_the_models_own_coefficient_weighs_transformers_loss_of_each_row_and_block(implementation, corpus, tmp_path):
    from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

    reference = saved_model("qwen3_moe", tmp_path, router_aux_loss_coef=3.0)
    settings = {"model.implementation": implementation, "data.pack": False, "data.micro_batch_size": 4}
    with assembled(configure(settings_for(tmp_path, corpus), settings, {"data.batch_size": 6})) as run:
        batches = run.data.batches(np.arange(6))
        _, grads = run.stepper.gradients(batches)
    assert batches.targets < batches.tokens

    for batch in batches:
        for inputs, targets in zip(batch.inputs, batch.targets, strict=True):
            length = int((targets >= 0).sum())
            output = reference(inputs[None, :length], output_router_logits=True)
            balance = sum(load_balancing_loss_func((logits,), 4, 2) for logits in output.router_logits) / 2
            loss = torch.nn.functional.cross_entropy(output.logits[0], targets[:length])
            ((loss + 3.0 * balance) * length / batches.targets).backward()
    assert_close(grads, {name: parameter.grad for name, parameter in reference.named_parameters()}, 1e-5)


@pytest.mark.parametrize("kind", ["qwen3_moe", "deepseek_v3"])
def test_the_log_has_the_load_that_the_routers_chose(kind, corpus, tmp_path):
    reference = saved_model(kind, tmp_path / "base")
    if kind == "deepseek_v3":  # Its bias sends every token to the last expert, whatever the logits.
        reference.model.layers[1].mlp.gate.e_score_correction_bias[:] = torch.tensor([-9, 0, 0, 9])
        reference.save_pretrained(tmp_path / "base")
    settings = {"run.steps": 1, "run.dir": tmp_path / "run", "log.diagnostics": ["experts"], "data.doc_mask": False}
    config = configure(settings_for(tmp_path / "base", corpus), settings)
    skerry.train(config)

    expected = []
    for name, module in reference.named_modules():
        if name.endswith("mlp.gate"):
            module.register_forward_hook(lambda _, __, out: expected.append(out[2].flatten().bincount(minlength=4)))
    with assembled(config) as run:
        reference(run.data.batches(np.arange(4)).batches[0].inputs)
    loads = torch.stack(expected) / 32
    torch.testing.assert_close(torch.tensor(events(config.run.dir, "experts")[0]["loads"]), loads, atol=1e-4, rtol=0)
    (step,) = events(config.run.dir, "step")
    assert step["expert_load_min"] == pytest.approx(loads.min().item(), abs=1e-4)
    assert step["expert_load_max"] == pytest.approx(loads.max().item(), abs=1e-4)
    assert step["idle_experts"] == (kind == "deepseek_v3")
    chosen = events(config.run.dir, "start")[0]["config"]["optim"].get("balance_loss")
    assert chosen == {"deepseek_v3": 0.001, "qwen3_moe": None}[kind]  # Only Qwen has a weight of its own.


@pytest.mark.parametrize("implementation", ["auto", "transformers"])
def test_flops_count_the_experts_that_a_token_meets(implementation, corpus, tmp_path):
    saved_model("qwen3_moe", tmp_path, num_experts=32)
    spec = model_spec(configure(settings_for(tmp_path, corpus), {"model.implementation": implementation}), None)
    attention = 2 * 32 * 32 + 2 * 16 * 32
    router = 32 * 32
    assert spec.counts.flops(1, attended=0) == 6 * (2 * (attention + router + 2 * 3 * 32 * 24) + 301 * 32)


def test_flops_count_only_the_keys_in_the_window(tmp_path):
    config = configure({"model.window": 4, "run.steps": 1, "run.dir": tmp_path})
    skerry.train(config)
    (step,) = events(tmp_path, "step")
    expected = model_spec(config, None).counts.flops(16, attended=1 + 2 + 3 + 13 * 4) / 16
    assert 1e12 * step["tflops"] / step["tokens_per_s"] == pytest.approx(expected, rel=1e-4)


def test_muon_orthogonalises_each_matrix_of_each_expert():
    with assembled(configure({"model.experts": 3, "optim.weight_decay": 0, "optim.momentum": 0})) as run:
        weights = {name: part.tensor.zero_() for name, part in run.model.parts.items()}
        grads = {name: torch.randn_like(weight) for name, weight in weights.items()}
        muon = Muon(run.config.optim, run.model, run.world)
        copies = {name: grad.clone() for name, grad in grads.items()}
        muon.step(copies, 1.0, torch.ones(()), torch.zeros(()), Merging())
    assert "model.layers.0.mlp.gate.weight" not in muon.momenta
    for name, shape in (("gate_up_proj", (6, 64, 32)), ("down_proj", (3, 32, 64))):
        name = f"model.layers.1.mlp.experts.{name}"
        expected = torch.stack([-0.2 * 8 * plain_newton_schulz(grad, 5) for grad in grads[name].view(shape)])
        assert_close({name: weights[name].view(shape)}, {name: expected}, 1e-4)


@pytest.mark.parametrize(
    ("matmul", "dtype", "keeps_hidden"),
    [("native", torch.float32, True), ("onednn", torch.float32, False), ("blas", torch.bfloat16, True)],
)
def test_tokens_through_experts(matmul, dtype, keeps_hidden):
    torch.manual_seed(0)
    with open_world(configure({"compute.matmul": matmul})):
        check_experts(dtype, 700, 260, 260, keeps_hidden)
        check_experts(dtype, 1, 8, 8, keeps_hidden)


@pytest.mark.parametrize("kind", ["gpt_oss", "deepseek_v3", "mixtral"])
def test_all_that_training_changes_is_in_the_lanes(kind, corpus, tmp_path):
    """One has a router's bias as a parameter, and one as a buffer."""
    saved_model(kind, tmp_path)
    with assembled(configure(settings_for(tmp_path, corpus))) as run:
        tensors = run.model.parts | run.model.buffers
        before = {name: part.tensor.clone() for name, part in tensors.items()}
        run.stepper.step(run.data.batches(np.arange(4)), 0.01, 0)
    changed = {name for name, part in tensors.items() if not torch.equal(part.tensor, before[name])}
    assert changed == {piece.name for lane in lanes_of(run.spec) for piece in lane.pieces}


def test_a_large_expert_is_cut_to_fit_a_lane():
    spec = model_spec(Config(model={"name": "llama3-8b", "experts": 8, "ffn_dim": 14336, "layers": 2}), None)
    lanes = lanes_of(spec)
    assert max(lane.filled for lane in lanes) < 1.01 * 2**24
    assert sum(lane.filled for lane in lanes) == spec.counts.parameters


def test_frozen_experts_leave_the_other_gradients_as_they_are(corpus):
    grads = []
    for freeze in (None, ["gate_up_proj"], ["experts"]):
        with assembled(configure({"data.train": corpus, "model.experts": 4, "model.freeze": freeze})) as run:
            grads.append(run.stepper.gradients(run.data.batches(np.arange(4)))[1])
    whole, *frozen = grads
    assert [len(whole) - len(own) for own in frozen] == [2, 4]
    for own in frozen:
        assert_close(own, {name: whole[name] for name in own}, 1e-6)
