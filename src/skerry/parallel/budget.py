"""What `auto` trades between memory and speed. Training and `skerry plan` both go by these."""

from skerry.config import Config
from skerry.parallel.mesh import Mesh


def memory_choices(config: Config, parameters: int, element: int, memory: int, on_cpu: bool) -> tuple[bool, bool]:
    """Whether to free gathered weights after forward, and whether to keep whole gradients in a step.

    Keeping either saves traffic. `auto` keeps what takes less than a tenth of the device's `memory`.
    """
    parallel, count = config.parallel, parameters // config.parallel.tp
    reshard, reduce = parallel.reshard_after_forward, parallel.reduce_every_micro_batch
    if config.compute.records_graphs and not on_cpu:
        reshard = False  # Their memory has to stay where it is, so there is nothing to gain.
    elif reshard == "auto":
        reshard = count * element > memory / 10
    if reduce == "auto":
        reduce = count * 4 > memory / 10
    return bool(reshard), not reduce


def needs_fsdp(config: Config, mesh: Mesh, short_of_memory: bool) -> bool:
    """A lone rank does without, unless it has no room to keep a bf16 copy of the whole model.

    FSDP's hooks would take its host about as long as the step takes an H100.
    """
    return mesh.size > 1 or config.parallel.cpu_offload or short_of_memory


def chunk_tokens(config: Config, vocab_size: int, on_cpu: bool) -> int:
    """Enough tokens for the head's matmuls to run at full speed, and few enough to keep the logits small."""
    logits, least = (1 << 24, 256) if on_cpu else (1 << 28, 1024)
    fitting = logits * config.parallel.tp // vocab_size
    return config.compute.loss_chunk or max(least, 1 << (max(fitting, 1).bit_length() - 1))
