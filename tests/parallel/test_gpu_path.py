"""What can be checked of the GPU path on a CPU."""

from collections import Counter
from datetime import timedelta
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.utils._python_dispatch import TorchDispatchMode

import skerry
from skerry.batch import Batch, StepBatches
from skerry.launch.watch import Watch
from skerry.metrics.observer import Observer
from skerry.models import attention
from skerry.models.build import build_model
from skerry.models.native.block import Block
from skerry.models.native.linear import Projector
from skerry.models.native.rope import Turns
from skerry.models.registry import model_spec
from skerry.parallel.channel import Channel
from skerry.parallel.compiler import Compilation, compiler
from skerry.parallel.device import LaterValue, has_float8
from skerry.parallel.mesh import mesh_of
from skerry.parallel.world import arrange
from skerry.run.loop import run as run_loop
from skerry.run.step import Stepper
from tests.command import events
from tests.models.tiny import NO_MODEL_KEYS
from tests.ranks import assembled, assert_close, configure, on_ranks


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(str(function))
        return function(*args, **kwargs or {})

    def count(self, word):
        return sum(word in name for name in self.names)


@pytest.mark.parametrize("optimizer", ["muon", "adamw", "sgd"])
def test_a_step_reads_nothing_back_from_the_device(corpus, optimizer):
    with assembled(configure({"data.train": corpus, "optim.name": optimizer, "compute.attention": "sdpa"})) as run:
        batches = run.data.batches(np.arange(4))
        with Recorder() as recorder:
            run.stepper.step(batches, 0.01, 0)
    assert recorder.count("aten.mm")
    assert not [
        name
        for name in recorder.names
        if any(word in name for word in ("_local_scalar", "nonzero", "unique", "masked_select"))
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{}, {"model.experts": 4}, {"compute.attention": "sdpa", "compute.activation_checkpoint": "selective"}]
)
def test_all_blocks_share_one_graph_whatever_the_documents_and_the_load(corpus, settings, monkeypatch):
    from torch._dynamo.testing import CompileCounterWithBackend

    counter, compile_ = CompileCounterWithBackend("aot_eager"), torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda f, options, dynamic: compile_(f, backend=counter, dynamic=dynamic, fullgraph=True)
    )
    torch._dynamo.reset()
    with assembled(configure({"data.train": corpus, "compute.compile": True, "model.layers": 3}, settings)) as run:
        steps = [run.data.batches(np.arange(4) + 4 * step) for step in range(5)]
        for step, batches in enumerate(steps):
            run.stepper.step(batches, 0.01, step)
    assert len({batches.attended for batches in steps}) > 3
    assert counter.frame_count == 1


@pytest.mark.slow
@pytest.mark.parametrize("window", [None, 3])
def test_flex_attentions_mask_and_varlens_bounds_are_the_documents(corpus, window):
    with assembled(configure({"data.train": corpus})) as run:
        (batch,), (other,) = run.data.batches(np.arange(4)), run.data.batches(np.arange(4, 8))
    q, k, v = torch.randn(64, 4, 10), torch.randn(64, 2, 10), torch.randn(64, 2, 10)
    formula, flex = attention.Math(16, True, window), attention.Flex(16, True, window, fixed_addresses=True)
    with torch.compiler.set_stance("force_eager"), torch.no_grad():
        for own in (other, batch):
            torch.testing.assert_close(*(kernel(q, k, v, kernel.documents(own)) for kernel in (flex, formula)))
    varlen = attention.Varlen(16, True, window)
    assert varlen.documents(batch)[:-1].tolist() == (batch.positions.flatten() == 0).nonzero().flatten().tolist()
    q, k, v = (tensor.to("meta", torch.bfloat16).requires_grad_() for tensor in (q, k, v))
    varlen(q, k, v, varlen.documents(batch).to("meta")).sum().backward()
    assert k.grad.shape == k.shape


def fake_step(_, settings, ranks):
    """One step as a rank in the middle of a large job, with no memory and no peers."""
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.testing._internal.distributed.fake_pg import FakeStore

    config = configure(settings)
    dist.init_process_group("fake", store=FakeStore(), rank=ranks // 2 + 1, world_size=ranks)
    world = arrange(mesh_of(config, ranks), torch.device("cpu"), 0, Channel(1), timedelta(minutes=1))
    LaterValue.read = lambda self: 0
    with FakeTensorMode(allow_non_fake_inputs=True):
        model = build_model(config, model_spec(config, None), world)
        stepper = Stepper(config, model, world, Observer(config, world))
        ids = torch.zeros(1, config.data.seq_len, dtype=torch.int64)
        with Recorder() as recorder:
            result = stepper.step(
                StepBatches([Batch(ids, ids, ids, None)] * config.data.micro_batch_size, 1, 1, 1), 0.01, 1
            )
    owners = [region.owner for region in getattr(stepper._optimizer._muon, "regions", [])]
    return result.loss.shape, sum(part.tensor.numel() for part in model.parts.values()), recorder.names, owners


@pytest.mark.slow
def test_llama3_70b_takes_a_step_on_256_fake_ranks():
    settings = NO_MODEL_KEYS | {
        "model.name": "llama3-70b",
        "parallel.tp": 8,
        "data.seq_len": 8192,
        "data.batch_size": 32,
    }
    settings |= {"compute.precision": "bf16", "data.micro_batch_size": 1, "compute.loss_chunk": 4096}
    ((shape, held, _, owners),) = on_ranks(1, fake_step, settings, 256)
    assert shape == ()
    assert held == pytest.approx(70.554e9 / 256, rel=1e-3)
    assert (len(owners), len(set(owners))) == (80 * 7, 256)


@pytest.mark.slow
@pytest.mark.parametrize("thrifty", [False, True])
def test_a_step_has_the_expected_collectives(thrifty):
    settings = {"parallel.tp": 2, "optim.name": "adamw", "data.micro_batch_size": 3, "model.layers": 4}
    settings |= {"parallel.reshard_after_forward": thrifty, "parallel.reduce_every_micro_batch": thrifty}
    ((_, _, names, _),) = on_ranks(1, fake_step, settings, 4)
    units, micro_batches = 6, 3  # Four blocks, the head, and the rest.
    assert names.count("c10d._reduce_scatter_base_.default") == units * (micro_batches if thrifty else 1)
    assert names.count("c10d._allgather_base_.default") == micro_batches * (units + 3 * thrifty)
    # Two in each block and one around them, and as many again for the other kind's gradients.
    for kind in ("all_gather_into_tensor", "reduce_scatter_tensor"):
        assert names.count(f"_c10d_functional.{kind}.default") == micro_batches * 2 * (2 * 4 + 1)


def leave_rank_0_waiting(world_for):
    """In each kind of subgroup. With torch's own timeout, it would wait for half an hour."""
    for layout, axes in (({"parallel.tp": 2}, ["tp", "shard"]), ({"parallel.replicate": 2}, ["replicate"])):
        with world_for(configure(layout, {"parallel.timeout": 5})) as world:
            for axis in axes if world.rank == 0 else []:
                group = _resolve_process_group(world.tp.group) if axis == "tp" else world.fsdp_mesh.get_group(axis)
                with pytest.raises(RuntimeError, match="Timed out waiting 5000ms"):
                    dist.all_reduce(torch.ones(1), group=group)
            world.host.any(False)


@pytest.mark.slow
def test_the_timeout_reaches_every_subgroup():
    on_ranks(4, leave_rank_0_waiting)


def host_collectives_a_step(world_for, settings, folder):
    counts = []
    for steps in (2, 3):
        config = configure(settings, {"run.steps": steps, "run.dir": folder / str(steps)})
        with world_for(config) as world, Recorder() as recorder:
            run_loop(config, world, Watch(None))
        counts.append(recorder.count("c10d.allreduce_") + recorder.count("c10d.allgather_"))
    return counts[1] - counts[0] - 1  # One sums the loss and the gradients' norm, on the device.


@pytest.mark.slow
def test_a_step_on_documents_has_one_collective_on_the_host_and_still_counts_all_flops(corpus, tmp_path):
    settings = {"data.train": corpus, "log.every": 100, "checkpoint.enabled": False}
    assert on_ranks(2, host_collectives_a_step, settings, tmp_path) == [1, 1]
    skerry.train(configure(settings, {"run.steps": 3, "run.dir": tmp_path / "alone"}))
    lines = [events(tmp_path / name, "step")[-1] for name in ("3", "alone")]
    sharded, alone = (1e12 * line["tflops"] / line["tokens_per_s"] for line in lines)
    assert sharded == pytest.approx(alone, rel=1e-4)


@pytest.mark.parametrize(("architecture", "has"), [("gfx90a:sramecc+:xnack-", False), ("gfx942:sramecc+", True)])
def test_float8_goes_by_an_amd_cards_architecture(architecture, has, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(gcnArchName=architecture))
    assert has_float8(torch.device("cuda")) == has


def overlapped_block(world_for):
    """A block's gradients, eager and rewritten for asynchronous TP, with plain stand-ins for the CUDA operators."""
    from torch.distributed import _symmetric_memory as symmetric

    calls, library = Counter(), torch.library.Library("symm_mem", "IMPL")
    for name in ("fused_all_gather_matmul", "fused_matmul_reduce_scatter"):
        plain = getattr(symmetric, f"_{name}_fallback")
        library.impl(name, lambda *args, n=name, run=plain, **more: calls.update([n]) or run(*args, **more), "CPU")
    with world_for(
        config := configure({"parallel.tp": 2, "parallel.async_tp": True, "compute.compile": True})
    ) as world:
        dist.is_nccl_available = lambda: True
        block = Block(model_spec(config, None), world, attention.Sdpa(16, False, torch.float32, True), Projector())
        x, angles = torch.randn(32, 32, requires_grad=True), torch.randn(64, 1, 4)
        tensors = {"x": x} | {name: torch.nn.init.normal_(weight, std=0.2) for name, weight in block.named_parameters()}
        results = []
        for forward in (block.forward, compiler(config, world, Compilation.COMPILED)(block.forward)):
            loss = forward(x, Turns(angles.cos(), angles.sin()), None, None)[0].square().sum()
            results.append(dict(zip(tensors, torch.autograd.grad(loss, list(tensors.values())), strict=True)))
    return results, dict(calls)


@pytest.mark.slow
def test_asynchronous_tp_fuses_collectives_with_their_matmuls_and_keeps_the_gradients():
    for (eager, overlapped), calls in on_ranks(2, overlapped_block):
        assert_close(overlapped, eager, 1e-5)
        assert calls["fused_all_gather_matmul"] == 4
        assert calls["fused_matmul_reduce_scatter"] >= 2
