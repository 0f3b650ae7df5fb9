"""Whether a run compiles its blocks, and with which options."""

import logging
from collections.abc import Callable
from enum import Enum
from functools import partial
from typing import Any

from skerry.config import Config
from skerry.errors import InputError
from skerry.parallel.budget import keys_that_compile, repays_compiling
from skerry.parallel.toolchain import missing_tool
from skerry.parallel.world import World

log = logging.getLogger(__name__)
# Tuning compiles some thirty more attention kernels, for a few percent. This is about an hour of an H100.
_FLOPS_THAT_REPAY_TUNING = 1e18


class Compilation(Enum):
    EAGER = "eager"
    COMPILED = "compiled"
    TUNED = "tuned"
    """Compiled, with FlexAttention's block sizes chosen by timing them."""


def choose_compilation(config: Config, world: World, flops: float) -> Compilation:
    """For a run in which each rank has this many `flops` to do. Collective."""
    compute = config.compute
    on_cpu = world.device.type == "cpu"
    wanted = repays_compiling(config, flops, on_cpu)
    needing = keys_that_compile(config) if wanted else []
    # These two compile a function of their own, in an eager run too.
    if compute.attention == "flex":
        needing.append("compute.attention = 'flex'")
    if compute.loss == "compiled":
        needing.append("compute.loss = 'compiled'")

    missing = None
    if wanted or needing:
        missing = next(filter(None, world.host.gather(missing_tool(world.device))), None)
    if missing and needing:
        raise InputError(f"{needing[0]} needs the compiler. Install {missing}, or remove it.")
    if missing:
        if world.rank == 0:
            log.warning("this run is eager, and slower. For torch.compile, install %s.", missing)
        return Compilation.EAGER
    if not wanted:
        if compute.compile == "auto":
            log.info("This run is too short to repay compiling, so it is eager. compute.compile = true insists.")
        return Compilation.EAGER
    return Compilation.TUNED if flops > _FLOPS_THAT_REPAY_TUNING and not on_cpu else Compilation.COMPILED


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
