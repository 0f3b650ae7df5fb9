"""Real models at their real sizes: work, launches and the allocator's peak."""

from typing import NamedTuple

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.loss_memory import added_bytes
from skerry.fitting.machine import device_here
from skerry.fitting.memory import Footprint
from skerry.optim.merging import Merging
from tests.models.tiny import NO_MODEL_KEYS
from tests.null_cuda.device import Record, first_rank_of, on_card, recording, steady_step, take_step

LLAMA_8B = NO_MODEL_KEYS | {"model.name": "llama3-8b", "data.seq_len": 8192, "data.batch_size": 8}
LLAMA_1B = NO_MODEL_KEYS | {"model.name": "llama3-1b", "data.seq_len": 2048, "data.batch_size": 4}
COMPILED = {"compute.compile": True}
FP32 = {"compute.precision": "fp32"}
ADAMW = {"optim.name": "adamw"}
SELECTIVE, BLOCK = ({"compute.activation_checkpoint": kind} for kind in ("selective", "block"))
# llama3-8b's matrices, as (shorter side, longer side).
BLOCK_8B = [(4096, 4096)] * 2 + [(1024, 4096)] * 2 + [(4096, 14336)] * 3


class Measured(NamedTuple):
    step: Record
    allocated: int
    reserved: int
    planned: float


def measured(_, ranks, settings):
    with first_rank_of(ranks, settings) as run:
        step = steady_step(run)
        device = device_here(run.world.device, run.config, run.spec, run.world.mesh, ranks_here=1)
        planned = Footprint(run.config, run.spec, device, run.model.compiled).memory(run.config, run.world.mesh)["peak"]
    return Measured(step, torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved(), planned)


@pytest.mark.parametrize(
    ("card", "ranks", "settings"),
    [
        ("h100", 8, LLAMA_8B | COMPILED),
        ("h100", 8, LLAMA_8B | COMPILED | SELECTIVE),
        ("h100", 8, LLAMA_8B | COMPILED | BLOCK | ADAMW),
        ("a100", 8, LLAMA_8B | SELECTIVE | {"parallel.tp": 2, "data.micro_batch_size": 1}),
        ("h100", 1, LLAMA_1B),
        ("4090", 2, LLAMA_1B | BLOCK | {"data.micro_batch_size": 1}),
        ("t4", 1, NO_MODEL_KEYS | FP32 | {"model.name": "small", "data.seq_len": 2048, "data.batch_size": 2}),
    ],
    ids=lambda value: " ".join(map(str, filter(None, value.values()))) if isinstance(value, dict) else None,
)
def test_the_plan_is_within_a_tenth_of_the_allocators_peak(card, ranks, settings):
    found = on_card(card, measured, ranks, settings)
    assert not found.step.of("sync")
    assert found.planned == pytest.approx(found.allocated, rel=0.1)


QWEN_8B = NO_MODEL_KEYS | {"model.name": "qwen3-8b", "data.seq_len": 131072, "data.batch_size": 1, "parallel.cp": 8}
QWEN_30B = NO_MODEL_KEYS | {
    "model.name": "qwen3-30b-a3b",
    "data.seq_len": 4096,
    "data.batch_size": 32,
    "parallel.ep": 8,
}


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (8, QWEN_8B | COMPILED | SELECTIVE),
        (8, QWEN_8B | BLOCK),
        (16, QWEN_30B | COMPILED),
        (16, QWEN_30B | BLOCK),
        (16, QWEN_30B | BLOCK | COMPILED | {"parallel.ep": 1, "data.batch_size": 64}),
    ],
    ids=["8b compiled", "8b eager", "30b compiled", "30b eager", "30b compiled and checkpointed"],
)
def test_qwen3_with_a_long_context_or_with_experts_fits_80_gb_as_planned(ranks, settings):
    found = on_card("h100", measured, ranks, settings)
    assert not found.step.of("sync")
    assert found.reserved < 80e9
    assert found.planned == pytest.approx(found.allocated, rel=0.15)


def test_the_allocator_reserves_little_more_than_is_used():
    found = on_card("h100", measured, 8, LLAMA_8B | COMPILED | SELECTIVE)
    # FSDP's streams have pools of their own: 3.7 GiB for the gradients' shards, and 2.6 for gathering.
    assert found.reserved - found.allocated < 7 * 2**30


@pytest.mark.parametrize("compiled", [False, True])
def test_selective_checkpointing_recomputes_under_two_fifths_of_the_matmuls(compiled):
    settings = LLAMA_8B | ADAMW | {"compute.compile": compiled}
    plain, selective = (on_card("b200", measured, 8, settings | own).step.flops for own in ({}, SELECTIVE))
    forward = 32 * 2 * 8192 * sum(short * long for short, long in BLOCK_8B)
    assert 0.3 < (selective - plain) / forward <= 0.4


def muons_step(_, settings):
    with first_rank_of(8, settings) as run:
        grads = {name: torch.empty_like(part.tensor) for name, part in run.model.parts.items()}
        one = torch.ones((), device="cuda")
        with recording() as record:
            run.stepper._optimizer._muon.step(grads, 1e-3, one, one, Merging())
    return record


@pytest.mark.parametrize("compiled", [False, True])
def test_muon_is_cheaper_than_the_plain_iteration_and_its_waves_overlap(compiled):
    record = on_card("h100", muons_step, LLAMA_8B | {"compute.compile": compiled})
    plain = 32 * 5 * sum(4 * short * short * long + 2 * short**3 for short, long in BLOCK_8B) / 8
    assert record.flops <= 0.8 * plain
    assert record.launches <= 900
    # Before an owner starts on a wave, the next has been sent for; and it goes on before the last is back.
    order = "".join(call.kind[0] for call in record if call.kind in ("collective", "matmul"))
    assert order.startswith("ccm")
    assert len(record.of("collective")) == 30


class Products(TorchDispatchMode):
    """Notes the memory that matmuls read their second factor from."""

    def __init__(self):
        super().__init__()
        self.addresses = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.mm.default:
            self.addresses.append(args[1].data_ptr())
        return function(*args, **kwargs or {})


def factors_and_weights(_):
    with first_rank_of(8, LLAMA_8B | ADAMW) as run:
        block, weights, products = run.model.network.blocks()[3], [], Products()
        forward = block.forward

        def watched(*arguments):
            weights.extend(weight.data_ptr() for weight in block.parameters() if weight.dim() > 1)
            with products:
                return forward(*arguments)

        block.forward = watched
        take_step(run, 0)
    return products.addresses, weights


def test_products_read_the_gathered_weights_where_they_lie():
    factors, weights = on_card("h100", factors_and_weights)
    assert len(weights) == 7
    assert factors == weights


def test_a_compiled_step_joins_no_weights():
    step = on_card("h100", measured, 8, LLAMA_8B | COMPILED | ADAMW).step
    assert len(step.of("matmul")) == 3 * (32 * 7 + 8192 // 2048)  # The loss takes 2,048 tokens at a time.
    assert len(step.of("kernel", "CatArrayBatchedCopy")) < 32


def loss_bytes(_, compiled):
    return added_bytes(compiled)


@pytest.mark.parametrize("compiled", [False, True])
def test_agpt_2bs_loss_adds_under_2_gb_to_its_gradient(compiled):
    assert 1e9 < on_card("h100", loss_bytes, compiled) < 2e9
