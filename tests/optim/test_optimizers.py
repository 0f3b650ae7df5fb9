import math

import numpy as np
import pytest
import torch

import skerry
from skerry.checkpoint.load.checkpoint import open_checkpoint
from skerry.config.optim import OptimConfig
from skerry.diloco.log.defaults import muon_momentum
from skerry.optim.schedule import Schedule
from skerry.run.step import Stepper
from tests.optim.references import plain_newton_schulz
from tests.ranks import assembled, assert_close, configure


def plain_muon(weight, grad, momentum, lr, beta=0.9, nesterov=True):
    momentum.mul_(beta).add_(grad)
    x = plain_newton_schulz(grad + beta * momentum if nesterov else momentum, 5)
    weight.mul_(1 - lr * 0.1).sub_(lr * 0.2 * math.sqrt(max(weight.shape)) * x)


@pytest.mark.parametrize(
    ("settings", "kind", "options"),
    [
        ({"optim.name": "adamw"}, torch.optim.AdamW, {"betas": (0.9, 0.95)}),
        ({"optim.name": "adam"}, torch.optim.Adam, {"betas": (0.9, 0.95)}),
        ({"optim.name": "sgd"}, torch.optim.SGD, {}),
        (
            {"optim.name": "sgd", "optim.momentum": 0.8, "optim.nesterov": True},
            torch.optim.SGD,
            {"momentum": 0.8, "nesterov": True},
        ),
        ({"optim.name": "muon"}, torch.optim.AdamW, {"betas": (0.9, 0.95)}),
        ({"optim.name": "muon", "optim.nesterov": False}, torch.optim.AdamW, {"betas": (0.9, 0.95)}),
        ({"optim.name": "muon", "optim.momentum": 0}, torch.optim.AdamW, {"betas": (0.9, 0.95)}),
    ],
)
def test_clipped_updates_equal_torchs_and_a_bad_step_changes_nothing(settings, kind, options):
    with assembled(configure(settings, {"optim.clip": 0.5})) as run:
        own = {name: part.tensor for name, part in run.model.parts.items()}
        plain = {name: tensor.clone() for name, tensor in own.items()}
        hidden = {n: torch.zeros_like(t) for n, t in plain.items() if "proj" in n and settings["optim.name"] == "muon"}
        groups = [{"params": [t], "weight_decay": 0.1 * (t.dim() > 1)} for n, t in plain.items() if n not in hidden]
        optimizer = kind(groups, lr=0.01, **options)
        for step in range(3):
            batches = run.data.batches(np.arange(4) + 4 * step)
            for name, grad in run.stepper.gradients(batches)[1].items():
                plain[name].grad = grad
            norm = torch.nn.utils.get_total_norm([tensor.grad for tensor in plain.values()])
            for tensor in plain.values():
                tensor.grad *= 0.5 / norm
            optimizer.step()
            for name, momentum in hidden.items():
                beta, nesterov = settings.get("optim.momentum", 0.9), settings.get("optim.nesterov", True)
                plain_muon(plain[name], plain[name].grad, momentum, 0.01, beta, nesterov)
            assert norm > 0.5
            assert run.stepper.step(batches, 0.01, step).grad_norm.item() == pytest.approx(norm.item(), rel=1e-5)
            assert_close(own, plain, 2e-5)

            before = {name: part.tensor.clone() for name, part in run.stepper.state().items()}
            with run.model.parameters["model.layers.0.mlp.up_proj.weight"].register_hook(lambda grad: grad * math.nan):
                assert run.stepper.step(batches, 0.01, step).loss_if_finite.isnan()
            assert run.stepper.step(batches, 0.01, step, update=False).loss_if_finite.isfinite()
            assert all(torch.equal(part.tensor, before[name]) for name, part in run.stepper.state().items())


@pytest.mark.slow
def test_among_islands_the_global_weights_decay_as_much_as_one_islands_would(tmp_path, monkeypatch):
    """With no gradient, only the decay moves them. The embedding's outer step is the longest."""
    gradients = Stepper.gradients

    def none(stepper, batches):
        loss, grads = gradients(stepper, batches)
        return loss, {name: grad.zero_() for name, grad in grads.items()}

    monkeypatch.setattr(Stepper, "gradients", none)
    settings = {"run.dir": tmp_path, "run.steps": 40, "optim.lr": 0.02, "optim.weight_decay": 0.1}
    settings |= {"optim.warmup_steps": 0, "optim.decay": "none", "diloco.store": tmp_path / "store"}
    settings |= {"diloco.inner_steps": 1, "diloco.codec": "none", "diloco.outer_embedding_scale": 2}
    with assembled(configure()) as first:
        skerry.train(configure(settings))
        last = open_checkpoint(str(tmp_path))
        for name in ("model.embed_tokens.weight", "lm_head.weight", "model.layers.0.mlp.up_proj.weight"):
            shrunk = last.weights(name).norm() / first.model.parts[name].tensor.norm()
            assert -shrunk.log().item() == pytest.approx(40 * 0.02 * 0.1, rel=0.03)


def test_muons_momentum_among_islands_grows_with_the_run():
    assert [muon_momentum(steps) for steps in (720, 5000, 10_000, 10**6)] == [0.8, 0.8, 0.9, 0.95]


def test_steps_in_a_row_that_are_not_finite_stop_the_run_and_spare_the_checkpoints(tmp_path):
    settings = {"run.dir": tmp_path, "run.steps": 30, "checkpoint.every": 1, "optim.name": "sgd", "optim.clip": 0}
    skerry.train(configure(settings, {"run.stop_after": 2}))
    with pytest.raises(skerry.RunError, match="5 steps in a row"):
        skerry.train(configure(settings, {"optim.lr": 1e38, "optim.warmup_steps": 0, "log.diagnostics": ["nonfinite"]}))
    assert (tmp_path / "checkpoints/step-2").exists()
    assert not (tmp_path / "checkpoints/step-6").exists()


@pytest.mark.parametrize(
    ("decay", "halfway"),
    [("linear", 0.6), ("cosine", 0.6), ("sqrt", 1 - 0.8 * 0.5**0.5), ("quarter_sine", 1 - 0.8 * math.sin(math.pi / 4))],
)
def test_the_schedule_warms_holds_and_decays(decay, halfway):
    optim = OptimConfig(lr=1, end_lr=0.2, warmup_steps=4, decay_steps=10, decay=decay)
    rates = [Schedule(optim, 20).lr(done, 20) for done in range(21)]
    assert rates[:11] == [0.25, 0.5, 0.75] + [1] * 8
    assert (rates[15], rates[20]) == pytest.approx((halfway, 0.2))
    assert rates[10:] == sorted(rates[10:], reverse=True)


def test_a_founder_warms_up_as_the_islands_do_that_shorten_its_run():
    founder, joiner = (Schedule(OptimConfig(lr=1), steps) for steps in (8000, 1000))
    assert founder.lr(0, 8000) == 1 / 400
    for schedule in (founder, joiner):
        assert [schedule.lr(done, 1000) for done in (9, 49)] == [0.2, 1]
