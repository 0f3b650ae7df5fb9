"""A rough estimate of a step's time.

It counts FLOPs and bytes at nominal rates. It serves to compare settings, and is no forecast.
"""

from typing import NamedTuple

from skerry.arithmetic import attended_keys, ceil_div
from skerry.config import Config
from skerry.fitting.host import FP32
from skerry.fitting.memory import Footprint, work_of
from skerry.models.spec import ModelSpec
from skerry.parallel.mesh import Mesh

# Matmuls on this many tokens run at half their speed.
_GPU_TOKENS_OF_HALF_SPEED = 256
_CPU_TOKENS_OF_HALF_SPEED = 32
# Between a host and its device, over PCIe.
_HOST_BYTES_A_SECOND = 20e9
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


USUAL_HARDWARE = Hardware(machine_ranks=8, flops=500e12, inside=300e9, between=25e9)
"""Machines of eight H100s."""


def attended_in_a_row(config: Config, spec: ModelSpec) -> int:
    """At most: where the row is one document."""
    seq_len = config.data.seq_len
    return attended_keys(seq_len, min(seq_len, spec.window or seq_len))


def _compute_seconds(config: Config, footprint: Footprint, mesh: Mesh, hardware: Hardware) -> float:
    """Rows that are padding cost as much as real ones."""
    spec = footprint.spec
    compute = config.compute
    rows = ceil_div(config.data.batch_size, mesh.data_size)
    tokens = rows * config.data.seq_len
    blocks = spec.counts.flops(tokens, attended=0, targets=0)
    head = spec.counts.flops(0, attended=0, targets=tokens)
    attention = spec.counts.flops(0, rows * attended_in_a_row(config, spec))
    redone = _REDONE[compute.activation_checkpoint or "none"] * blocks
    if compute.activation_checkpoint == "block":
        redone += attention
    # The forward pass is a third of a step's FLOPs.
    flops = blocks + head + attention + redone / 3 / compute.activation_checkpoint_every

    tokens_a_matmul = work_of(config, mesh).tokens / mesh.tp
    if spec.experts:
        tokens_a_matmul *= mesh.ep * spec.experts_per_token / spec.experts
    if mesh.ep > 1:
        flops += blocks / 8  # Each expert's first product again.
    tokens_of_half_speed = _CPU_TOKENS_OF_HALF_SPEED if footprint.device.is_cpu else _GPU_TOKENS_OF_HALF_SPEED
    return flops / (mesh.cp * mesh.tp) / hardware.flops * (1 + tokens_of_half_speed / tokens_a_matmul)


def _activation_seconds(config: Config, footprint: Footprint, mesh: Mesh, hardware: Hardware) -> float:
    """Nothing runs beside these collectives."""
    spec = footprint.spec
    work = work_of(config, mesh)
    token_bytes = work.tokens * footprint.device.element
    tp = (2 if spec.experts else 4) * hardware.seconds(token_bytes * spec.dim, mesh.tp, stride=1)
    ep = 2 * hardware.seconds(token_bytes * spec.dim * mesh.ep / mesh.tp, mesh.ep, stride=1)
    cp = 3 * hardware.seconds(token_bytes * spec.attention_width / mesh.tp, mesh.cp, stride=mesh.tp)
    passes = 3 if config.compute.recomputes else 2
    return work.micro_batches * spec.layers * passes * (tp + ep + cp)


def _weight_seconds(config: Config, footprint: Footprint, mesh: Mesh, hardware: Hardware) -> float:
    spec = footprint.spec
    micro_batches = work_of(config, mesh).micro_batches
    reshard, keeps_gradients = footprint.choices(config, mesh)
    gathers = micro_batches * (2 if reshard else 1) * footprint.device.element
    reductions = (1 if keeps_gradients else micro_batches) * FP32
    own = spec.counts.gathered(mesh)
    experts = spec.counts.experts
    expert_bytes = (gathers * experts.parameters + reductions * experts.trained) / mesh.ep
    other_bytes = gathers * own.parameters + reductions * own.trained - expert_bytes
    replica_bytes = 2 * reductions * spec.counts.trained / mesh.replica_size
    offloaded_bytes = (other_bytes + expert_bytes) / (mesh.shard * mesh.cp) if config.parallel.cpu_offload else 0
    return (
        offloaded_bytes / _HOST_BYTES_A_SECOND
        + hardware.seconds(other_bytes, mesh.shard * mesh.cp, stride=mesh.tp)
        + hardware.seconds(expert_bytes, mesh.expert_shards, stride=mesh.ep)
        + hardware.seconds(replica_bytes, mesh.replicate, stride=mesh.replica_size)
    )


def step_seconds(config: Config, footprint: Footprint, mesh: Mesh, hardware: Hardware) -> float:
    blocking = _compute_seconds(config, footprint, mesh, hardware)
    blocking += _activation_seconds(config, footprint, mesh, hardware)
    weights = _weight_seconds(config, footprint, mesh, hardware)
    return max(blocking, weights) + _EXPOSED_SHARE * min(blocking, weights)
