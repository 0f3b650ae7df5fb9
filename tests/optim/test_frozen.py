import numpy as np
import pytest
import torch

from skerry.metrics.diagnostics import Diagnostics
from skerry.models.native.spec import DecoderSpec
from tests.ranks import assembled, configure

# Something of each kind: the two ends, a vector, and matrices that share a product with trained ones or do not.
FROZEN = {
    "model.embed_tokens.weight",
    "model.layers.0.input_layernorm.weight",
    "model.layers.0.self_attn.k_proj.weight",
    "model.layers.1.mlp.down_proj.weight",
    "lm_head.weight",
}


def freeze(monkeypatch):
    monkeypatch.setattr(DecoderSpec, "trains", lambda self, name: name not in FROZEN)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_frozen_tensors_keep_their_bits_and_leave_the_other_gradients_alone(optimizer, precision, monkeypatch):
    decay = {"optim.weight_decay": 0.1, "optim.decay_vectors": True}
    config = configure(decay, {"optim.name": optimizer, "compute.precision": precision})
    with assembled(config) as run:
        _, unfrozen = run.stepper.gradients(run.data.batches(np.arange(4)))
    expected = {name: grad for name, grad in unfrozen.items() if name not in FROZEN}

    freeze(monkeypatch)
    with assembled(config) as run:
        model = run.model
        batches = run.data.batches(np.arange(4))
        assert model.parts.keys() - model.trained.keys() == FROZEN
        assert {name for name, parameter in model.parameters.items() if not parameter.requires_grad} == FROZEN

        _, grads = run.stepper.gradients(batches)
        torch.testing.assert_close(grads, expected, rtol=0, atol=0)

        before = {name: part.tensor.clone() for name, part in model.parts.items()}
        first, _ = (run.stepper.step(batches, 0.01, step) for step in range(2))
        assert first.grad_norm.item() == pytest.approx(torch.nn.utils.get_total_norm(expected.values()).item(), 1e-5)
        assert {name for name, part in model.parts.items() if torch.equal(part.tensor, before[name])} == FROZEN

        state = run.stepper.state()
        for name in FROZEN:
            assert [key for key in state if key.endswith(name)] == [f"model/{name}"]


def test_diagnostics_leave_out_frozen_tensors(monkeypatch):
    freeze(monkeypatch)
    config = configure({"log.diagnostics": ["stats", "layers", "hash"]})
    events = []
    with assembled(config) as run:
        diagnostics = Diagnostics(config.log, run.model, run.world, lambda kind, **fields: events.append(fields))
        batches = run.data.batches(np.arange(4))
        with diagnostics.watching(1):
            _, grads = run.stepper.gradients(batches)
        diagnostics.gradients(grads, torch.tensor(True))
        diagnostics.stepped(1, batches)
        norm = torch.nn.utils.get_total_norm([part.tensor for part in run.model.trained.values()])
    (fields,) = events
    assert fields["layer_grad_norms"].keys() == {"layer 0", "layer 1", "model.norm"}
    assert fields["param"]["norm"] == pytest.approx(norm.item(), rel=1e-5)
