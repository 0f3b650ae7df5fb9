"""What `auto` trades between memory, start-up and speed. Training and `skerry plan` both go by these."""

from typing import NamedTuple

from skerry.config import Config
from skerry.parallel.mesh import Mesh

# Compiling takes about a minute and saves about a tenth, so it pays from some ten minutes of work on.
_CPU_FLOPS_THAT_REPAY = 4e13
_GPU_FLOPS_THAT_REPAY = 1e16


class MemoryChoices(NamedTuple):
    reshard: bool
    """Whether a block frees its gathered weights after forward."""
    keeps_gradients: bool
    """Whether whole gradients are kept until a step's last micro-batch."""


class Gathered(NamedTuple):
    """The parameters that one rank computes with, and those of them that are trained."""

    parameters: int
    trained: int


def memory_choices(config: Config, gathered: Gathered, element: int, memory: int, on_cpu: bool) -> MemoryChoices:
    """Keeping weights or gradients saves traffic. `auto` keeps what takes less than a tenth of the device.

    `element` is the bytes of a gathered weight, and `memory` those of the device.
    """
    reshard = config.parallel.reshard_after_forward
    reduce = config.parallel.reduce_every_micro_batch
    if config.compute.records_graphs and not on_cpu:
        reshard = False  # Their memory has to stay where it is, so there is nothing to gain.
    elif reshard == "auto":
        reshard = gathered.parameters * element > memory / 10
    if reduce == "auto":
        reduce = gathered.trained * 4 > memory / 10
    return MemoryChoices(reshard=bool(reshard), keeps_gradients=not reduce)


def needs_room(trained: int, parameters: int) -> bool:
    """Whether bf16 copies of the trained tensors count for much. Frozen ones have no copies."""
    return trained > parameters / 10


def needs_fsdp(config: Config, mesh: Mesh, short_of_memory: bool) -> bool:
    """A lone rank does without, unless it has no room to keep a bf16 copy of the whole model.

    FSDP's hooks would take its host about as long as the step takes an H100.
    """
    return mesh.size > 1 or bool(config.parallel.cpu_offload) or (short_of_memory and not config.parallel.streams)


def chunk_tokens(config: Config, vocab_size: int, on_cpu: bool) -> int:
    """Enough tokens for the head's matmuls to run at full speed, and few enough to keep the logits small."""
    if config.compute.loss_chunk:
        return config.compute.loss_chunk
    most_logits = 1 << 24 if on_cpu else 1 << 28
    fewest_tokens = 256 if on_cpu else 1024
    fitting = max(1, most_logits * config.parallel.tp // vocab_size)
    power_of_two = 1 << (fitting.bit_length() - 1)
    return max(fewest_tokens, power_of_two)


def keys_that_compile(config: Config) -> list[str]:
    """Those that are set, and cannot work without the compiler."""
    compute = config.compute
    keys = [f"compute.{key}" for key in compute.changed() if key in ("compile_mode", "memory_budget")]
    if config.parallel.async_tp:
        keys.append("parallel.async_tp")
    return keys


def repays_compiling(config: Config, flops: float, on_cpu: bool) -> bool:
    """Whether a run in which each rank has this many `flops` to do is compiled, if it can be."""
    compute = config.compute
    if compute.compile != "auto":
        return compute.compile
    is_long = flops > (_CPU_FLOPS_THAT_REPAY if on_cpu else _GPU_FLOPS_THAT_REPAY)
    # Eager, float8's casts cost more than its matmuls save.
    return is_long or compute.float8 or bool(keys_that_compile(config))
