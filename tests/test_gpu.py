"""The GPU path against fp32 on the CPU. `python benchmarks/gpu.py` runs these first."""

import numpy as np
import pytest
import torch

import skerry
from skerry.parallel.world import open_world
from tests.command import events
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
    ],
)
def test_gradients(corpus, settings, tolerance):
    results = []
    for own in (GPU | settings, {}):
        config = configure(SIZES, {"data.train": corpus}, own)
        with open_world(config) as world, assembled(config, world) as run:
            results.append({n: g.cpu() for n, g in run.stepper.gradients(run.data.batches(np.arange(4)))[1].items()})
    assert_close(*results, tolerance)


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_a_step_does_not_wait_for_the_device(corpus, optimizer):
    config = configure(SIZES, GPU, {"data.train": corpus, "optim.name": optimizer})
    with open_world(config) as world, assembled(config, world) as run:
        run.stepper.step(run.data.batches(np.arange(4)), 0.01, 0)
        batches = run.data.batches(np.arange(4, 8))
        run.stepper.reset()  # Otherwise it reads the step before, which is allowed but would count here.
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
