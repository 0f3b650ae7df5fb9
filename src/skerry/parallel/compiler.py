"""Whether a run compiles its blocks, and with which options."""

import logging
from collections.abc import Callable
from enum import Enum
from functools import partial
from typing import Any

from skerry.config import Config
from skerry.errors import InputError
from skerry.parallel.device import missing_compiler
from skerry.parallel.world import World

log = logging.getLogger(__name__)
# Compiling takes about a minute and saves about a tenth, so it pays from some ten minutes of work on.
_CPU_FLOPS_THAT_REPAY = 4e13
_GPU_FLOPS_THAT_REPAY = 1e16
# Tuning compiles some thirty more attention kernels, for a few percent. This is about an hour of an H100.
_FLOPS_THAT_REPAY_TUNING = 1e18


class Compilation(Enum):
    EAGER = "eager"
    COMPILED = "compiled"
    TUNED = "tuned"
    """Compiled, with FlexAttention's block sizes chosen by timing them."""


def choose_compilation(config: Config, world: World, flops: float) -> Compilation:
    """For a run in which each rank has this many `flops` to do. Collective."""
    compute, on_cpu = config.compute, world.device.type == "cpu"
    if compute.compile is False:
        return Compilation.EAGER
    needing = [f"compute.{key}" for key in compute.changed() if key in ("compile_mode", "memory_budget")]
    if config.parallel.async_tp:
        needing.append("parallel.async_tp")
    missing = missing_compiler(world.device)
    if world.host.any(missing is not None)[0]:
        if needing:
            raise InputError(f"{needing[0]} needs {missing or 'a compiler on every machine'}. Install it.")
        log.warning("torch.compile needs %s, so this run is eager, and slower.", missing or "a compiler")
        return Compilation.EAGER
    if flops > _FLOPS_THAT_REPAY_TUNING and not on_cpu:
        return Compilation.TUNED
    repays = flops > (_CPU_FLOPS_THAT_REPAY if on_cpu else _GPU_FLOPS_THAT_REPAY)
    # Eager, float8's casts cost more than its matmuls save.
    if compute.compile is True or needing or repays or compute.float8:
        return Compilation.COMPILED
    log.info("This run is too short to repay compiling, so it is eager. compute.compile = true insists.")
    return Compilation.EAGER


def compiler(config: Config, world: World, compilation: Compilation) -> Callable[[Any], Any]:
    """`torch.compile` with this run's options."""
    import torch._functorch.config
    import torch._inductor

    compute = config.compute
    options: dict[str, Any] = dict(torch._inductor.list_mode_options(compute.compile_mode))
    if compilation is Compilation.TUNED and not options.get("max_autotune"):
        # Flex is tuned only under this switch. Matmuls stay with the vendor's library, and so cost no time to tune.
        options |= {"max_autotune": True, "max_autotune_gemm_backends": "ATEN"}
    if compute.memory_budget is not None:
        torch._functorch.config.activation_memory_budget = compute.memory_budget
    # A CPU redoes norms and activations in next to no time beside its matmuls, so a block keeps a third less.
    torch._functorch.config.ban_recompute_materialized_backward = world.device.type != "cpu"
    if config.parallel.async_tp:
        _enable_symmetric_memory(world.tp.group)
        options["_micro_pipeline_tp"] = True
    # Shapes vary only in the rows of a short last micro-batch, in training and in validation.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 32)
    return partial(torch.compile, options=options, dynamic=False)


def _enable_symmetric_memory(group: Any) -> None:
    from torch.distributed import _symmetric_memory as symmetric

    # Newer releases have it on for every group. Older ones leave a group without it out of the rewrite, silently.
    if not symmetric.is_symm_mem_enabled_for_group(group):
        symmetric.enable_symm_mem_for_group(group)
