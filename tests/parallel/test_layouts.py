"""Every layout against one process."""

import numpy as np
import pytest
import torch

import skerry
from skerry.checkpoint.load.checkpoint import open_checkpoint
from skerry.launch.watch import Watch
from skerry.run.loop import run as run_loop
from tests.command import events
from tests.ranks import assembled, assert_close, configure, joined, on_ranks

pytestmark = pytest.mark.slow
# Five rows, in uneven micro-batches, and a vocabulary that no layout divides.
AWKWARD = {"model.vocab_size": 301, "data.batch_size": 5, "data.micro_batch_size": 2}
EVEN = {"data.batch_size": 4, "data.micro_batch_size": 1, "compute.compile": True}
BLOCK, SELECTIVE = ({"compute.activation_checkpoint": kind} for kind in ("block", "selective"))
QWEN = {"model.name": "qwen3-debug"}
MOE = {"model.name": "qwen3-moe-debug", "model.experts": 4, "model.ffn_dim": 24, "optim.balance_loss": 0.5}
MOE["optim.eps"] = 1e-6  # Adam would magnify the rounding of a gradient as small as its usual epsilon.
CP, EP, TP = ({f"parallel.{axis}": 2} for axis in ("cp", "ep", "tp"))
THRIFTY = {"parallel.reshard_after_forward": True, "parallel.reduce_every_micro_batch": True}
EAGER = {
    2: [
        {},
        {"parallel.reshard_after_forward": True, "parallel.reduce_every_micro_batch": True, **SELECTIVE},
        {"parallel.replicate": 2, "data.pack": False, "compute.matmul": "onednn"},
        {"parallel.cpu_offload": True, "model.tie_embeddings": True},
        {"parallel.tp": 2},
        {"parallel.tp": 2, "model.tie_embeddings": True, "compute.loss": "plain", **BLOCK},
        QWEN | CP | {"data.pack": False, "data.seq_len": 64},
        CP | {"model.dim": 24, "model.heads": 3, "model.kv_heads": 1, "model.window": 5},
        MOE | EP | THRIFTY | SELECTIVE,
        MOE | TP | {"data.pack": False, "parallel.cpu_offload": True},
    ],
    4: [
        {"parallel.replicate": 2, "compute.activation_checkpoint_every": 2, **BLOCK},
        {"parallel.tp": 2, "model.tie_embeddings": True, **SELECTIVE},
        {"parallel.tp": 2, "parallel.replicate": 2},
        QWEN | {"parallel.cp": 4},
        QWEN | CP | SELECTIVE | {"lora.rank": 2, "parallel.replicate": 2},
        MOE | CP | TP | {"parallel.ep": 4} | BLOCK,
        MOE | EP | CP | THRIFTY,
        MOE | EP | {"parallel.replicate": 2},
        MOE | {"model.experts": 2},
        MOE | TP | {"model.experts": 3},
    ],
}
COMPILED = {
    2: [MOE | EP | BLOCK, {"parallel.tp": 2, "compute.memory_budget": 0.5, "compute.matmul": "onednn"}],
    4: [MOE | EP | CP | TP | SELECTIVE],
}


def one_step(config, world=None):
    with assembled(config, world) as run:
        batches, parts = run.data.batches(np.arange(config.data.batch_size)), run.model.parts
        found = {"initial": {name: part.tensor.clone() for name, part in parts.items()}}
        found["gradients"] = run.stepper.gradients(batches)[1]
        scalars = [value.item() for value in run.stepper.step(batches, 0.01, 0).scalars.values()]
        found["updated"] = {name: part.tensor for name, part in parts.items()}
        scalars += run.stepper.evaluate(run.data.val_batches())[:2]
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


@pytest.mark.parametrize(
    ("model", "on_two", "on_four"),
    [({}, [{}, TP], [{"parallel.replicate": 2}, TP]), (MOE, [EP, CP], [EP | CP, TP | {"parallel.ep": 4}])],
    ids=["dense", "mixture"],
)
def test_a_checkpoint_passes_through_every_layout_and_follows_the_unbroken_run(
    model, on_two, on_four, corpus, tmp_path
):
    diagnostics = ["hash", "batch", "stats", "layers", "histograms"]
    common = AWKWARD | model | {"data.train": corpus, "run.steps": 12, "log.diagnostics": diagnostics}
    common |= {"log.prompts": ["the sea"], "log.sample_tokens": 3, "log.sample_every": 2}
    skerry.train(configure(common, {"run.dir": tmp_path / "whole"}))
    common["run.dir"] = tmp_path / "parts"
    skerry.train(configure(common, {"run.stop_after": 2}))
    for ranks, layouts, stops in ((2, on_two, (4, 6)), (4, on_four, (8, 10))):
        cases = [common | layout | {"run.stop_after": stop} for layout, stop in zip(layouts, stops, strict=True)]
        on_ranks(ranks, train_in_turn, cases)
    skerry.train(configure(common))

    def both(event):
        return zip(events(tmp_path / "parts", event), events(tmp_path / "whole", event), strict=True)

    for found, expected in both("step"):
        for key in ("step", "loss", "grad_norm", "lr", "tokens", "expert_load_max"):
            assert found.get(key, 0) == pytest.approx(expected.get(key, 0), rel=1e-4)
    for found, expected in both("diagnostics"):
        for key in ("grad", "param", "layer_grad_norms", "min_id", "max_id", "targets"):
            assert found[key] == pytest.approx(expected[key], rel=1e-3)
    for found, expected in both("sample"):
        assert found["samples"] == expected["samples"]
    saved = [open_checkpoint(tmp_path / name) for name in ("parts", "whole")]
    assert_close(*({name: own.weights(name) for name in own.names("model/")} for own in saved), 1e-3)
