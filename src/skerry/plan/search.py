"""The layouts that fit some ranks, in the order of a rough estimate of their step time.

The estimate counts FLOPs and bytes at nominal rates. It serves to compare layouts, and is no forecast.
"""

from collections.abc import Iterator
from itertools import product
from operator import attrgetter
from typing import NamedTuple, TypedDict

from pydantic import JsonValue

from skerry.arithmetic import attended_keys, ceil_div
from skerry.config import Config
from skerry.config.changes import dotted
from skerry.errors import InputError
from skerry.models.spec import ModelSpec
from skerry.parallel.mesh import Mesh, divisors, mesh_of
from skerry.plan.memory import FP32, Footprint, work_of

_SHOWN = 5
_SEARCHED = (
    "parallel.replicate",
    "parallel.shard",
    "parallel.cp",
    "parallel.tp",
    "parallel.ep",
    "data.micro_batch_size",
    "compute.activation_checkpoint",
    "compute.activation_checkpoint_every",
)
# Matmuls on this many tokens run at half their speed.
_TOKENS_OF_HALF_SPEED = 256
# FSDP's traffic runs beside the matmuls, but this share of it is not hidden by them.
_EXPOSED_SHARE = 0.1
# The share of the forward pass's matmuls that each kind of checkpointing runs again.
_REDONE = {"none": 0.0, "selective": 3 / 8, "block": 1.0}


class Hardware(NamedTuple):
    machine_ranks: int
    flops: float
    """What one rank's large matmuls reach, a second."""
    inside: float
    between: float
    """A rank's bytes a second to the others of its machine, and to other machines."""

    def seconds(self, size: float, ranks: int, stride: int) -> float:
        """To gather or scatter `size` bytes among `ranks` whose numbers lie `stride` apart."""
        on_one_machine = max(1, self.machine_ranks // stride)
        # A ring leaves a machine once, and so has the links of all its ranks there.
        rate = self.inside if ranks <= on_one_machine else min(self.inside, self.between * on_one_machine)
        return size * (ranks - 1) / ranks / rate


class Layout(TypedDict):
    settings: dict[str, JsonValue]
    """By dotted key."""
    peak: float
    relative_time: float
    """Its estimated step time, over the best one's."""


def attended_in_a_row(config: Config, spec: ModelSpec) -> int:
    """At most: where the row is one document."""
    seq_len = config.data.seq_len
    return attended_keys(seq_len, min(seq_len, spec.window or seq_len))


def _compute_seconds(config: Config, spec: ModelSpec, mesh: Mesh, hardware: Hardware) -> float:
    """Rows that are padding cost as much as real ones."""
    compute = config.compute
    rows = ceil_div(config.data.batch_size, mesh.data_size)
    tokens = rows * config.data.seq_len
    blocks = spec.flops(tokens, attended=0, targets=0)
    head = spec.flops(0, attended=0, targets=tokens)
    attention = spec.flops(0, rows * attended_in_a_row(config, spec))
    redone = _REDONE[compute.activation_checkpoint] * blocks
    if compute.activation_checkpoint == "block":
        redone += attention
    # The forward pass is a third of a step's FLOPs.
    flops = blocks + head + attention + redone / 3 / compute.activation_checkpoint_every

    tokens_a_matmul = work_of(config, mesh).tokens / mesh.tp
    if spec.experts:
        tokens_a_matmul *= mesh.ep * spec.experts_per_token / spec.experts
    if mesh.ep > 1:
        flops += blocks / 8  # Each expert's first product again.
    return flops / (mesh.cp * mesh.tp) / hardware.flops * (1 + _TOKENS_OF_HALF_SPEED / tokens_a_matmul)


def _activation_seconds(config: Config, footprint: Footprint, mesh: Mesh, hardware: Hardware) -> float:
    """Nothing runs beside these collectives."""
    spec = footprint.spec
    work = work_of(config, mesh)
    token_bytes = work.tokens * footprint.device.element
    tp = (2 if spec.experts else 4) * hardware.seconds(token_bytes * spec.dim, mesh.tp, stride=1)
    ep = 2 * hardware.seconds(token_bytes * spec.dim * mesh.ep / mesh.tp, mesh.ep, stride=1)
    cp = 3 * hardware.seconds(token_bytes * spec.attention_width / mesh.tp, mesh.cp, stride=mesh.tp)
    passes = 2 if config.compute.activation_checkpoint == "none" else 3
    return work.micro_batches * spec.layers * passes * (tp + ep + cp)


def _weight_seconds(config: Config, footprint: Footprint, mesh: Mesh, hardware: Hardware) -> float:
    spec = footprint.spec
    micro_batches = work_of(config, mesh).micro_batches
    reshard, keeps_gradients = footprint.choices(config, mesh)
    gathers = micro_batches * (2 if reshard else 1) * footprint.device.element
    reductions = (1 if keeps_gradients else micro_batches) * FP32
    own = spec.gathered_parameters(mesh)
    experts = spec.expert_parameters
    expert_bytes = (gathers * experts.parameters + reductions * experts.trained) / mesh.ep
    other_bytes = gathers * own.parameters + reductions * own.trained - expert_bytes
    replica_bytes = 2 * reductions * spec.trained_parameters / mesh.replica_size
    return (
        hardware.seconds(other_bytes, mesh.shard * mesh.cp, stride=mesh.tp)
        + hardware.seconds(expert_bytes, mesh.expert_shards, stride=mesh.ep)
        + hardware.seconds(replica_bytes, mesh.replicate, stride=mesh.replica_size)
    )


def step_seconds(config: Config, footprint: Footprint, mesh: Mesh, hardware: Hardware) -> float:
    blocking = _compute_seconds(config, footprint.spec, mesh, hardware)
    blocking += _activation_seconds(config, footprint, mesh, hardware)
    weights = _weight_seconds(config, footprint, mesh, hardware)
    return max(blocking, weights) + _EXPOSED_SHARE * min(blocking, weights)


def _meshes(config: Config, spec: ModelSpec, ranks: int, machine_ranks: int) -> Iterator[tuple[Config, Mesh]]:
    for tp, cp, ep in product(divisors(ranks), repeat=3):
        if tp > machine_ranks or ranks % (tp * cp) or (spec.experts or 1) % ep:
            continue
        for replicate in divisors(ranks // (tp * cp)):
            axes = {"replicate": replicate, "shard": ranks // (replicate * cp * tp), "cp": cp, "tp": tp, "ep": ep}
            try:
                laid_out = config.replace(parallel=axes)
                spec.check(laid_out)
                yield laid_out, mesh_of(laid_out, ranks)
            except (InputError, ValueError):
                continue  # The model, the batch or another setting rules it out.


def _variants(config: Config, mesh: Mesh) -> Iterator[Config]:
    """Each kind of checkpointing, with each micro-batch that divides a rank's rows."""
    rows = ceil_div(config.data.batch_size, mesh.data_size)
    for kind, size in product(_REDONE, divisors(rows)):
        compute = config.compute.model_copy(update={"activation_checkpoint": kind, "activation_checkpoint_every": 1})
        data = config.data.model_copy(update={"micro_batch_size": size})
        yield config.model_copy(update={"compute": compute, "data": data})


def _flags(given: Config, chosen: Config) -> dict[str, JsonValue]:
    """On top of the given config."""
    before = dotted(given.model_dump())
    after = dotted(chosen.model_dump())
    return {key: after[key] for key in _SEARCHED if after[key] != before[key]}


class _Candidate(NamedTuple):
    seconds: float
    peak: float
    config: Config


def best_layouts(config: Config, footprint: Footprint, ranks: int, hardware: Hardware) -> list[Layout]:
    """For each of the best few meshes, its best micro-batch and checkpointing. The batch stays as it is."""
    in_order = attrgetter("seconds", "peak")
    found = []
    for laid_out, mesh in _meshes(config, footprint.spec, ranks, hardware.machine_ranks):
        fitting = []
        for variant in _variants(laid_out, mesh):
            memory = footprint.memory(variant, mesh)
            peak = memory["peak"]
            # FSDP's gradients have a pool of their own. The allocator can free it, but then waits for the device.
            pooled = memory["gradients"] if ranks > 1 and work_of(variant, mesh).micro_batches == 1 else 0
            if footprint.device.holds(peak + pooled):
                fitting.append(_Candidate(step_seconds(variant, footprint, mesh, hardware), peak, variant))
        if fitting:
            found.append(min(fitting, key=in_order))
    found.sort(key=in_order)
    return [
        Layout(settings=_flags(config, own), peak=peak, relative_time=round(seconds / found[0].seconds, 3))
        for seconds, peak, own in found[:_SHOWN]
    ]
