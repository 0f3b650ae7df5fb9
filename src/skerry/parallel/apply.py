"""float8, activation checkpointing, compile and FSDP, applied in that order to a model on the meta device."""

import logging
from dataclasses import replace
from functools import partial
from itertools import chain, pairwise
from typing import Any

import torch
from torch import nn

from skerry.config import Config
from skerry.errors import InputError
from skerry.parallel.compiler import Compilation, compiler
from skerry.parallel.float8 import use_float8
from skerry.parallel.recompute import recomputed
from skerry.parallel.world import World

log = logging.getLogger(__name__)


def _keep_addresses(unit: Any) -> None:
    """Has a unit gather its weights into the same memory each time. A CUDA graph is recorded again if they move."""
    if hasattr(unit, "set_keep_unsharded_storage"):
        unit.set_keep_unsharded_storage(True)
        return
    for parameter in unit._get_fsdp_state()._fsdp_param_group.fsdp_params:  # Older releases have no switch.
        parameter.free_unsharded_param = lambda: None


def _gather_bytes_as_they_are(unit: Any, precision: Any) -> None:
    """torch 2.11 would cast packed weights to the precision of the others."""
    group = unit._get_fsdp_state()._fsdp_param_group
    for parameter in group.fsdp_params if group else []:
        if parameter.sharded_param.element_size() == 1:
            uncast = partial(parameter.init_dtype_attrs, replace(precision, param_dtype=None))
            parameter.init_dtype_attrs = lambda _, uncast=uncast: uncast()


def _call_around(block: nn.Module, inner: nn.Module) -> None:
    """Has a block's forward pass run as that of a module inside it, whose own is never called.

    FSDP then gathers that module's weights outside the block's compiled and checkpointed code.
    """
    inner.forward = block.forward
    block.forward = inner.__call__


def shard(root: Any, config: Config, world: World, dtype: torch.dtype, reshard: bool) -> None:
    """Applies FSDP in place to a `Network`, after `parallelize`.

    Its units are each block, each block's experts, an untied head, and the root with all that is in no other.
    With `reshard`, a block frees its weights until backward.
    """
    from torch.distributed.fsdp import (
        CPUOffloadPolicy,
        MixedPrecisionPolicy,
        OffloadPolicy,
        fully_shard,
        register_fsdp_forward_method,
    )

    blocks: list[nn.Module] = root.blocks()
    experts: list[nn.Module] = root.experts()
    reduce = torch.bfloat16 if config.parallel.reduce_dtype == "bf16" else torch.float32
    offload = OffloadPolicy()
    if config.parallel.cpu_offload:
        offload = CPUOffloadPolicy(pin_memory=world.device.type != "cpu")

    def unit_of(module: nn.Module, mesh: Any, reshards: bool, casts_inputs: bool = False) -> Any:
        precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=reduce, cast_forward_inputs=casts_inputs)
        unit: Any = fully_shard(
            module, mesh=mesh, reshard_after_forward=reshards, mp_policy=precision, offload_policy=offload
        )
        _gather_bytes_as_they_are(unit, precision)
        # The loss is divided by the island's targets already, so gradients are summed. A lone rank would spend a
        # pass over them on dividing by one.
        if mesh.size() > 1:
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
        return unit

    for parameter in root.parameters():
        # torch 2.11 shards only floats. Packed weights get their own dtype again with their storage.
        if parameter.dtype == torch.uint8:
            parameter.data = parameter.data.view(torch.float8_e4m3fn)

    layers = []  # The units of each block, in the order in which they are gathered.
    for number, block in enumerate(blocks):
        # The last block, the head and the root are needed again at once, when the backward pass begins.
        reshards = reshard and block is not blocks[-1]
        inner = []
        if experts and world.expert_mesh is not None:
            _call_around(block, experts[number])
            inner = [unit_of(experts[number], world.expert_mesh, reshards)]
        layers.append([unit_of(block, world.fsdp_mesh, reshards), *inner])
    if config.compute.records_graphs and world.device.type == "cuda":
        if config.parallel.reshard_after_forward is True:
            log.warning("parallel.reshard_after_forward is off, since CUDA graphs need the weights to stay in place.")
        for unit in chain(*layers):
            _keep_addresses(unit)
    head = root.own_head()
    if head is not None:
        # Its gradient, the largest of all, is then summed while the blocks' are formed, and not after them.
        # Some models cast its input to the dtype of its weight, which until it is gathered is fp32.
        layers.append([unit_of(head, world.fsdp_mesh, reshards=False, casts_inputs=True)])
        head.read_out = root.read_out
        register_fsdp_forward_method(head, "read_out")
        root.read_out = head.read_out
    root_unit = unit_of(root, world.fsdp_mesh, reshards=False)
    if world.device.type != "cpu":
        for layer, following in pairwise([[root_unit], *layers]):
            layer[0].set_modules_to_forward_prefetch(following)
        for layer, following in pairwise(layers):
            if len(layer) > 1:  # Left to itself, FSDP would fetch only one unit ahead.
                following[-1].set_modules_to_backward_prefetch(layer)


def parallelize(blocks: list[nn.Module], config: Config, world: World, compilation: Compilation) -> None:
    """Changes the model in place. Wrapping `forward`, and not the block, keeps the parameters' names."""
    compute = config.compute
    if config.parallel.async_tp and world.device.type != "cuda":
        raise InputError("parallel.async_tp needs CUDA devices joined by NVLink. Remove it.")
    if compute.float8:
        use_float8(blocks, config, world.device)
    if compute.recomputes:
        every = compute.activation_checkpoint_every
        selective = compute.activation_checkpoint == "selective"
        for block in blocks[every - 1 :: every]:
            block.forward = recomputed(block.forward, selective)
    if compilation is not Compilation.EAGER:
        compile_ = compiler(config, world, compilation)
        for block in blocks:
            block.forward = compile_(block.forward)
