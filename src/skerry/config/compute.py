"""The `parallel` and `compute` sections."""

import re
from collections.abc import Iterator
from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from skerry.config.section import Section

Precision = Literal["fp32", "bf16", "fp16"]
Checkpointing = Literal["none", "selective", "block"]

_DEVICE = re.compile(r"auto|cpu|(cuda|rocm|xpu)(:\d+(,\d+)*)?")
# ezpz's names for two of the losses.
_LOSS_ALIASES = {"eager": "plain", "loss-parallel": "vocab-parallel"}


class ParallelConfig(Section):
    """How an island's ranks share the model. The number of ranks is replicate x shard x cp x tp."""

    nproc: PositiveInt | None = None
    """The number of ranks to start on this machine, unless a launcher has started them. The default is as many as the
    other keys need, or one for each GPU."""
    replicate: PositiveInt = 1
    """The number of copies of the sharded model (HSDP)."""
    shard: PositiveInt | None = None
    """The number of ranks that one copy is sharded over (FSDP). The default is all the remaining ranks."""
    tp: PositiveInt = 1
    """The number of tensor-parallel ranks. The native model also uses sequence parallelism over them."""
    cp: PositiveInt = 1
    """The number of context-parallel ranks, which split a sequence's tokens. The weights are sharded over them too."""
    ep: PositiveInt = 1
    """The number of ranks that a layer's experts are spread over. They are taken from shard x cp x tp."""
    reshard_after_forward: bool | Literal["auto"] = "auto"
    """Free a block's gathered weights until the backward pass. `auto` keeps them if they are small."""
    reduce_every_micro_batch: bool | Literal["auto"] = "auto"
    """With false, whole gradients are kept and reduced once a step. `auto` does that if they are small."""
    reduce_dtype: Literal["fp32", "bf16"] = "fp32"
    """The precision in which ranks sum their gradients."""
    cpu_offload: bool | None = None
    """Keep the sharded weights, gradients and optimizer in host memory. By default this is a last resort on a GPU."""
    host_blocks: NonNegativeInt | None = None
    """With one rank, keep the frozen matrices of this many blocks in host memory, and copy each in as it is needed. By
    default a GPU does so for as few as will make the run fit."""
    host_embedding: bool | None = None
    """With one rank, keep a frozen embedding in host memory. By default a GPU does so if the run needs the room."""
    async_tp: bool = False
    """Overlap tensor-parallel collectives with their matmuls. This needs the compiler, and CUDA with NVLink."""
    timeout: PositiveFloat = 1800.0
    """A rank waits this many seconds for the others, at start-up and in each collective of a step."""

    def _problems(self) -> Iterator[str]:
        if self.async_tp and self.tp == 1:
            yield "parallel.async_tp does nothing with parallel.tp = 1. Remove it, or raise tp."
        if self.cpu_offload and self.streams:
            yield "parallel.cpu_offload leaves all the weights on the host. Remove host_blocks and host_embedding."

    @property
    def streams(self) -> bool:
        """Whether some frozen weights are on the host."""
        return bool(self.host_blocks or self.host_embedding)


class ComputeConfig(Section):
    """How a step is computed."""

    device: str = "auto"
    """The kind of device (`auto`, `cpu`, `cuda`, `rocm` or `xpu`), or particular devices, as in `cuda:2,3`."""
    threads: PositiveInt | None = Field(None, le=4096)
    """The number of CPU threads for each rank, in steps and in merges. By default the ranks share out the cores."""
    host_memory_gb: PositiveFloat | None = None
    """The host memory that the run may use on each machine, in GB. The default is what is free."""
    device_memory_gb: PositiveFloat | None = None
    """The device memory that each rank may use, in GB of 10^9 bytes. On a GPU the default is its share of what is
    free."""
    precision: Literal["auto", Precision] = "auto"
    """`auto` computes in bf16 if the hardware is fast at it, in fp16 with loss scaling on a T4 or a V100, and otherwise
    in fp32. The master weights are always in fp32."""
    float8: bool = False
    """Run the blocks' matmuls in float8, with torchao. This needs a GPU that supports it, and the `float8` extra."""
    float8_scaling: Literal["tensorwise", "rowwise"] = "tensorwise"
    """`tensorwise` has one scale for each tensor, and is faster. `rowwise` is safer when there are outliers."""
    compile: bool | Literal["auto"] = "auto"
    """Use `torch.compile` on each block. `auto` does if there is a compiler and the run is long enough to repay it."""
    compile_mode: Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"] = "default"
    """The mode that is passed to `torch.compile`."""
    memory_budget: float | None = Field(None, ge=0, le=1)
    """The fraction of a block's activations that the compiler may keep. It recomputes the rest."""
    activation_checkpoint: Checkpointing | None = None
    """Gradient checkpointing. `block` recomputes whole blocks, `selective` everything except attention and every second
    matmul, and `none` nothing. The default is the fastest that fits the device."""
    activation_checkpoint_every: PositiveInt = 1
    """Apply activation checkpointing only to every Nth block."""
    attention: Literal["auto", "sdpa", "flex", "varlen", "math"] = "auto"
    """The attention kernel. `auto` chooses the fastest available one that keeps documents apart."""
    loss: Literal["auto", "plain", "chunked", "chunked-backward", "compiled", "fused-linear", "vocab-parallel"] = "auto"
    """How the output head and the loss are computed. `auto` means `fused-linear`."""
    loss_chunk: PositiveInt | None = None
    """The number of tokens whose logits are held at once. The default depends on the vocabulary and the device."""
    matmul: Literal["auto", "blas", "onednn", "native"] = "auto"
    """The library for fp32 matmuls on a CPU. `native` means Skerry's own kernels, for attention and the loss too.
    `auto` chooses `onednn` on AMD with AVX-512, `native` on AMD with AVX2, and `blas` (torch's) elsewhere."""
    gc_every: PositiveInt = 100
    """Run Python's garbage collector every this many steps, on all ranks at the same step."""

    @property
    def records_graphs(self) -> bool:
        """Whether the compile mode replays CUDA graphs."""
        return self.compile_mode in ("reduce-overhead", "max-autotune")

    @property
    def recomputes(self) -> bool:
        return self.activation_checkpoint in ("selective", "block")

    @field_validator("device")
    @classmethod
    def _known_device(cls, value: str) -> str:
        if not _DEVICE.fullmatch(value):
            raise ValueError("use auto, cpu, cuda, rocm or xpu, or name devices as in cuda:2,3")
        indices = [int(index) for index in re.findall(r"\d+", value)]
        if len(set(indices)) < len(indices):
            raise ValueError("name each device once")
        return value

    @field_validator("loss", "compile_mode", mode="before")
    @classmethod
    def _either_dash(cls, value: object) -> object:
        if not isinstance(value, str):
            return value
        dashed = value.replace("_", "-")
        return _LOSS_ALIASES.get(dashed, dashed)

    def _problems(self) -> Iterator[str]:
        changed = self.changed()
        for key in ("compile_mode", "memory_budget"):
            if key in changed and self.compile is False:
                yield f"compute.{key} needs the compiler. Remove it, or set compute.compile = true."
        if self.activation_checkpoint_every > 1 and not self.recomputes:
            yield (
                "compute.activation_checkpoint_every does nothing on its own. "
                "Set compute.activation_checkpoint to block or selective."
            )
        if self.loss_chunk and self.loss in ("plain", "compiled", "vocab-parallel"):
            yield (
                f"compute.loss_chunk does nothing with compute.loss = {self.loss!r}, which holds "
                "all the logits. Remove it, or use chunked or fused-linear."
            )
        if "float8_scaling" in changed and not self.float8:
            yield "compute.float8_scaling does nothing on its own. Set compute.float8 = true."
        if self.float8 and self.precision not in ("auto", "bf16"):
            yield f"compute.float8 computes the rest in bf16. Remove compute.precision = {self.precision!r}."
