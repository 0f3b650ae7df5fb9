"""The `parallel` and `compute` sections."""

from typing import Literal

from pydantic import PositiveInt

from skerry.config.section import Section


class ParallelConfig(Section):
    """How an island's ranks share the model: a mesh of replicate x shard x tp."""

    nproc: PositiveInt | None = None
    """Ranks to start on this machine, unless a launcher already did."""
    replicate: PositiveInt = 1
    """Copies of the sharded model (HSDP)."""
    shard: PositiveInt | None = None
    """Ranks that one copy is sharded over (FSDP). Unset, all that are left."""
    tp: PositiveInt = 1
    """Ranks of tensor parallelism."""


class ComputeConfig(Section):
    """How a step is computed."""

    device: str = "auto"
    """A kind (`auto`, `cpu`, `cuda`, `rocm`, `xpu`), or which ones (`cuda:2,3`)."""
    threads: PositiveInt | None = None
    """CPU threads for each rank. Unset, the cores are shared out."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """`auto` computes in bf16 where the hardware is fast at it. Master weights are always fp32."""
    compile: bool | Literal["auto"] = "auto"
    """Compile each block. `auto` does when there is a compiler and the run is long enough to repay it."""
    activation_checkpoint: Literal["none", "block", "selective"] = "none"
    """What to recompute in the backward pass."""
    loss: Literal["auto", "plain"] = "auto"
    """How the head and the loss are computed."""
