"""The GPU path against fp32 on the CPU. `python benchmarks/gpu.py` runs these first."""

import numpy as np
import pytest
import torch

import skerry
from skerry.optim.newton_schulz import orthogonalise
from skerry.parallel.world import open_world
from tests.command import events
from tests.models.references import check_experts
from tests.optim.references import plain_newton_schulz
from tests.ranks import assembled, assert_close, configure

pytestmark = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
SIZES = {"model.dim": 256, "model.ffn_dim": 512, "data.seq_len": 256, "model.vocab_size": 1024}
GPU = {"compute.device": "cuda", "compute.precision": "bf16", "compute.matmul": "auto"}


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({"compute.precision": "fp32"}, 1e-4),
        ({"compute.attention": "varlen"}, 5e-2),
        ({"compute.compile": True, "compute.activation_checkpoint": "selective", "compute.loss_chunk": 100}, 5e-2),
        ({"parallel.cpu_offload": True, "compute.attention": "sdpa"}, 5e-2),
        ({"model.dim": 80}, 5e-2),
        ({"compute.precision": "fp16", "model.vocab_size": 50257}, 1e-2),
        ({"model.dim": 1024, "compute.compile": True, "compute.attention": "flex"}, 5e-2),
        ({"model.name": "qwen3-debug", "model.window": 9}, 5e-2),
        ({"model.window": 9, "compute.compile": True}, 5e-2),
        ({"model.name": "qwen3-moe-debug", "compute.precision": "fp32"}, 1e-4),  # In bf16 some choices would differ.
    ],
)
def test_gradients(corpus, settings, tolerance):
    results = []
    for own in (GPU | settings, {key: value for key, value in settings.items() if key.startswith("model.")}):
        config = configure(SIZES, {"data.train": corpus}, own)
        with open_world(config) as world, assembled(config, world) as run:
            results.append({n: g.cpu() for n, g in run.stepper.gradients(run.data.batches(np.arange(4)))[1].items()})
    assert_close(*results, tolerance)


@pytest.mark.parametrize("shape", [(2, 1000, 3600), (1, 3600, 1000), (3, 640, 640)])
def test_newton_schulz_with_the_symmetric_kernel(shape):
    from skerry.kernels.gpu import symmetric_product

    stack = torch.randn(shape, device="cuda", dtype=torch.bfloat16)
    found = orthogonalise(stack, 5, 1.0, torch.float16, symmetric_product)
    expected = [plain_newton_schulz(matrix, 5) for matrix in stack]
    assert_close(dict(enumerate(found)), dict(enumerate(expected)), 1e-2)
    assert found.any()


@pytest.mark.parametrize("keeps_hidden", [False, True])
def test_the_grouped_kernels(keeps_hidden):
    with torch.device("cuda"):
        check_experts(torch.bfloat16, 3001, 1032, 520, keeps_hidden)


@pytest.mark.parametrize("offload", [False, True])
def test_muons_updates(offload):
    updates = []
    for own in (GPU | {"compute.precision": "fp32", "parallel.cpu_offload": offload}, {}):
        config = configure(SIZES, own)
        with open_world(config) as world, assembled(config, world) as run:
            weights = {name: part.tensor for name, part in run.model.parts.items() if "proj" in name}
            before = {name: weight.clone() for name, weight in weights.items()}
            for step in range(2):
                run.stepper.step(run.data.batches(np.arange(4) + 4 * step), 1e-3, step)
            updates.append({name: (weight - before[name]).cpu() for name, weight in weights.items()})
    assert_close(*updates, 1e-2)


@pytest.mark.parametrize("settings", [{}, {"optim.name": "adamw"}, {"model.experts": 4}])
def test_a_step_does_not_wait_for_the_device(corpus, settings):
    config = configure(SIZES, GPU, {"data.train": corpus}, settings)
    with open_world(config) as world, assembled(config, world) as run:
        run.stepper.step(run.data.batches(np.arange(4)), 0.01, 0)
        batches = run.data.batches(np.arange(4, 8))
        torch.cuda.set_sync_debug_mode("error")
        try:
            result = run.stepper.step(batches, 0.01, 1)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert result.loss.isfinite()


def test_a_run_moves_between_the_gpu_and_the_cpu(corpus, tmp_path):
    common = SIZES | {"data.train": corpus, "run.steps": 6, "checkpoint.every": 1}
    skerry.train(configure(common, {"run.dir": tmp_path / "cpu"}))
    for own in (GPU | {"run.stop_after": 2}, {"run.stop_after": 4}, GPU):
        skerry.train(configure(common, own, {"run.dir": tmp_path / "both"}))
    found, expected = ([step["loss"] for step in events(tmp_path / name, "step")] for name in ("both", "cpu"))
    assert found == pytest.approx(expected, rel=2e-2)
