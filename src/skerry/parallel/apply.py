"""Activation checkpointing, compile and FSDP, applied in that order to a model on the meta device."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from skerry.config import Config
from skerry.errors import InputError
from skerry.parallel.world import World


def _selective_contexts() -> tuple[Any, Any]:
    """Keeps attention's output, what ranks have summed, and every other matmul's output."""
    from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

    products = {False: 0, True: 0}

    def policy(context: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        name = str(op)
        keep = any(word in name for word in ("attention", "attend", "varlen_attn", "reduce_scatter"))
        if name in ("aten.mm.default", "aten.addmm.default", "skerry.project.default"):
            products[context.is_recompute] += 1
            keep = products[context.is_recompute] % 2 == 0
        return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


def _recomputed(forward: Callable[..., Any], selective: bool) -> Callable[..., Any]:
    from torch.utils.checkpoint import checkpoint

    options: dict[str, Any] = {"context_fn": _selective_contexts} if selective else {}

    def run(*args: Any, **kwargs: Any) -> Any:
        return checkpoint(forward, *args, use_reentrant=False, **options, **kwargs)

    return run


def _float8(blocks: list[nn.Module], device: torch.device) -> None:
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 9):
        raise InputError("compute.float8 needs a GPU with float8 units (H100, L40S, MI300). Remove it.")
    try:
        from torchao.float8 import convert_to_float8_training
    except ImportError:
        raise InputError("compute.float8 needs torchao. Run `pip install torchao`.") from None
    for block in blocks:
        convert_to_float8_training(
            block, module_filter_fn=lambda module, _: all(size % 16 == 0 for size in module.weight.shape)
        )


def _compiler(config: Config, world: World) -> Callable[[Any], Any]:
    import torch._functorch.config
    import torch._inductor

    compute = config.compute
    options: dict[str, Any] = dict(torch._inductor.list_mode_options(compute.compile_mode))
    if compute.memory_budget is not None:
        torch._functorch.config.activation_memory_budget = compute.memory_budget
    # A CPU redoes norms and activations in next to no time beside its matmuls, so a block keeps a third less.
    torch._functorch.config.ban_recompute_materialized_backward = world.device.type != "cpu"
    if config.parallel.async_tp:
        from torch.distributed._symmetric_memory import enable_symm_mem_for_group

        enable_symm_mem_for_group(world.tp_group.group_name)
        options["_micro_pipeline_tp"] = True
    # Shapes vary only in the rows of a short last micro-batch, in training and in validation.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 32)
    return partial(torch.compile, options=options, dynamic=False)


def _shard(
    root: nn.Module, blocks: list[nn.Module], config: Config, world: World, dtype: torch.dtype, reshard: bool
) -> None:
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

    reduce = torch.bfloat16 if config.parallel.reduce_dtype == "bf16" else torch.float32
    options: dict[str, Any] = {
        "mesh": world.fsdp_mesh,
        "mp_policy": MixedPrecisionPolicy(dtype, reduce, cast_forward_inputs=False),
    }
    if config.parallel.cpu_offload:
        options["offload_policy"] = CPUOffloadPolicy(pin_memory=world.device.type != "cpu")
    # The last block and the root are needed again at once, when the backward pass begins.
    units: list[Any] = [
        fully_shard(block, reshard_after_forward=reshard and block is not blocks[-1], **options) for block in blocks
    ]
    units.append(fully_shard(root, reshard_after_forward=False, **options))
    # The loss is divided by the island's targets already, so gradients are summed. A lone rank would spend a
    # pass over them on dividing by one.
    if world.dp_size > 1:
        for unit in units:
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
    if world.device.type != "cpu":
        for unit, following in zip([units[-1], *units[:-2]], units[:-1], strict=True):
            unit.set_modules_to_forward_prefetch([following])


def parallelize(
    root: nn.Module,
    blocks: list[nn.Module],
    config: Config,
    world: World,
    *,
    dtype: torch.dtype,
    compiled: bool,
    reshard: bool,
) -> None:
    """Changes the model in place. Wrapping `forward`, and not the block, keeps the parameters' names."""
    compute = config.compute
    if config.parallel.async_tp and world.device.type != "cuda":
        raise InputError("parallel.async_tp needs CUDA devices joined by NVLink. Remove it.")
    if compute.float8:
        _float8(blocks, world.device)
    if compute.activation_checkpoint != "none":
        for block in blocks[compute.activation_checkpoint_every - 1 :: compute.activation_checkpoint_every]:
            block.forward = _recomputed(block.forward, compute.activation_checkpoint == "selective")
    if compiled:
        compile_ = _compiler(config, world)
        for block in blocks:
            block.forward = compile_(block.forward)
    if world.fsdp_mesh is not None:
        _shard(root, blocks, config, world, dtype, reshard)
