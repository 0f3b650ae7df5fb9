"""Every layout against one process."""

import numpy as np
import pytest
import torch

import skerry
from skerry.checkpoint.store import open_checkpoint
from skerry.launch.watch import Watch
from skerry.training.loop import run as run_loop
from tests.command import events
from tests.ranks import assembled, assert_close, configure, joined, on_ranks

pytestmark = pytest.mark.slow
# Five rows, in uneven micro-batches, and a vocabulary that no layout divides.
AWKWARD = {"model.vocab_size": 301, "data.batch_size": 5, "data.micro_batch_size": 2}
EVEN = {"data.batch_size": 4, "data.micro_batch_size": 1, "compute.compile": True}
BLOCK, SELECTIVE = ({"compute.activation_checkpoint": kind} for kind in ("block", "selective"))
EAGER = {
    2: [
        {},
        {"parallel.reshard_after_forward": True, "parallel.reduce_every_micro_batch": True, **SELECTIVE},
        {"parallel.replicate": 2, "data.pack": False, "compute.matmul": "onednn"},
        {"parallel.cpu_offload": True, "model.tie_embeddings": True},
        {"parallel.tp": 2},
        {"parallel.tp": 2, "model.tie_embeddings": True, "compute.loss": "plain", **BLOCK},
    ],
    4: [
        {"parallel.replicate": 2, "compute.activation_checkpoint_every": 2, **BLOCK},
        {"parallel.tp": 2, "model.tie_embeddings": True, **SELECTIVE},
        {"parallel.tp": 2, "parallel.replicate": 2},
    ],
}
COMPILED = {
    2: [BLOCK, {"parallel.tp": 2, "compute.memory_budget": 0.5, "compute.matmul": "onednn"}],
    4: [{"parallel.replicate": 2, **BLOCK}, {"parallel.tp": 2, **SELECTIVE}],
}


def one_step(config, world=None):
    with assembled(config, world) as run:
        batches, parts = run.data.batches(np.arange(config.data.batch_size)), run.model.parts
        found = {"initial": {name: part.tensor.clone() for name, part in parts.items()}}
        found["gradients"] = run.stepper.gradients(batches)[1]
        scalars = [value.item() for value in run.stepper.step(batches, 0.01, 0)]
        found["updated"] = {name: part.tensor for name, part in parts.items()}
        scalars += run.stepper.evaluate(run.data.val_batches())
        return {kind: {n: parts[n].holding(t) for n, t in own.items()} for kind, own in found.items()}, scalars


def each_layout(world_for, cases):
    results = []
    for settings in cases:
        torch._dynamo.reset()
        with world_for(config := configure(settings)) as world:
            results.append(one_step(config, world))
    return results


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_loss_and_every_gradient_equal_those_of_one_process(size, compiled, corpus):
    common = AWKWARD | {"data.train": corpus, "data.val": corpus, "data.val_tokens": 133} | (EVEN if compiled else {})
    cases = [common | case for case in (COMPILED if compiled else EAGER)[size]]
    ranks = on_ranks(size, each_layout, cases)
    for number, case in enumerate(cases):
        plain = {key: value for key, value in case.items() if not key.startswith(("parallel", "compute", "data.micro"))}
        expected, scalars = one_step(configure(plain))
        for kind, tolerance in (("initial", 0), ("gradients", 1e-5), ("updated", 1e-4)):
            assert_close(joined([rank[number][0][kind] for rank in ranks]), joined([expected[kind]]), tolerance)
        for rank in ranks:
            assert rank[number][1] == pytest.approx(scalars, rel=1e-5), case


def test_a_lone_rank_in_bf16_takes_the_same_steps_with_and_without_fsdp(corpus):
    common = AWKWARD | {"data.train": corpus, "data.val": corpus, "data.val_tokens": 133, "compute.precision": "bf16"}
    cases = [common | {"parallel.reshard_after_forward": with_fsdp} | BLOCK for with_fsdp in (False, True)]
    (((copied, scalars), (sharded, expected_scalars)),) = on_ranks(1, each_layout, cases)
    assert scalars == pytest.approx(expected_scalars, rel=1e-4)
    found, expected = joined([copied["gradients"]]), joined([sharded["gradients"]])
    for name, grad in expected.items():  # Under FSDP a norm's gradient is rounded to bf16 once more.
        assert_close({name: found[name]}, {name: grad}, 0 if grad.dim() > 1 else 2**-8)


def train_in_turn(world_for, cases):
    for settings in cases:
        with world_for(config := configure(settings)) as world:
            run_loop(config, world, Watch(None))


def test_a_checkpoint_passes_through_every_layout_and_follows_the_unbroken_run(corpus, tmp_path):
    diagnostics = ["hash", "batch", "stats", "layers", "histograms"]
    common = AWKWARD | {"data.train": corpus, "run.steps": 12, "log.diagnostics": diagnostics}
    skerry.train(configure(common, {"run.dir": tmp_path / "whole"}))
    common["run.dir"] = tmp_path / "parts"
    skerry.train(configure(common, {"run.stop_after": 2}))
    on_ranks(2, train_in_turn, [common | {"run.stop_after": 4}, common | {"run.stop_after": 6, "parallel.tp": 2}])
    last = [{"run.stop_after": 8, "parallel.replicate": 2}, {"run.stop_after": 10, "parallel.tp": 2}]
    on_ranks(4, train_in_turn, [common | layout for layout in last])
    skerry.train(configure(common))

    def both(event):
        return zip(events(tmp_path / "parts", event), events(tmp_path / "whole", event), strict=True)

    for found, expected in both("step"):
        for key in ("step", "loss", "grad_norm", "lr", "tokens"):
            assert found[key] == pytest.approx(expected[key], rel=1e-4)
    for found, expected in both("diagnostics"):
        for key in ("grad", "param", "layer_grad_norms", "min_id", "max_id", "targets"):
            assert found[key] == pytest.approx(expected[key], rel=1e-3)
    saved = [open_checkpoint(tmp_path / name) for name in ("parts", "whole")]
    assert_close(*({name: own.weights(name) for name in own.names("model/")} for own in saved), 1e-3)
