"""Builds a model on the meta device, parallelises it, and fills each rank's shards."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from skerry.config import Config
from skerry.models.network import Network
from skerry.models.on_host import streamed
from skerry.models.quantized.layers import PACKED
from skerry.models.spec import ModelSpec
from skerry.parallel import device as devices
from skerry.parallel.apply import parallelize, shard
from skerry.parallel.budget import memory_choices, needs_fsdp, needs_room
from skerry.parallel.compiler import Compilation, choose_compilation
from skerry.parallel.parts import Part
from skerry.parallel.streaming import Streamer
from skerry.parallel.world import World


def _local(tensor: Any) -> torch.Tensor:
    return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach()


@dataclass
class Model:
    spec: ModelSpec
    network: Network
    parts: dict[str, Part]
    """This rank's weights: fp32 masters of the trained ones, and the frozen ones in `dtype` or as packed bytes.

    Writing to them changes the model.
    """
    trained: dict[str, Part]
    """Those of `parts` that training changes. The others have no gradient and no optimizer state."""
    buffers: dict[str, Part]
    """Tensors that are stored with the weights, but are not parameters."""
    dtype: torch.dtype
    compiled: bool
    keeps_gradients: bool
    """Whether whole gradients are kept until a step's last micro-batch."""
    parameters: dict[str, nn.Parameter]
    sharded: bool
    """Whether FSDP wraps the network. If not, and `dtype` has 16 bits, the trained parameters are copies in it."""

    def ready(self, device: torch.device) -> None:
        """Call once the weights are in place. Collective."""
        self.begin_pass()
        self.network.ready(device)
        self.reshard()

    def begin_pass(self) -> None:
        """Call before a step's micro-batches, and before each of validation's."""
        if not self.sharded and self.dtype != torch.float32:
            copies = [self.parameters[name].detach() for name in self.trained]
            torch._foreach_copy_(copies, [part.tensor for part in self.trained.values()])
        if self.compiled:  # CUDA graphs may now use their memory again.
            torch.compiler.cudagraph_mark_step_begin()

    def take_gradients(self) -> dict[str, torch.Tensor]:
        """This rank's shard of each trained tensor's gradient. The parameters let go of them."""
        grads = {}
        for name, parameter in self.parameters.items():
            if name not in self.trained:
                continue
            if parameter.grad is None:  # The step's tokens did not use it.
                grads[name] = torch.zeros_like(self.trained[name].tensor)
            else:
                grads[name] = _local(parameter.grad)
            parameter.grad = None
        return grads

    def reshard(self) -> None:
        """Drops gathered weights that no backward pass will drop, so that a later change is seen."""
        for unit in (self.network, *self.network.blocks(), *self.network.experts(), self.network.own_head()):
            if hasattr(unit, "reshard"):
                unit.reshard()  # type: ignore[union-attr,operator]


def _allocate(network: Network, device: torch.device, dtype: torch.dtype) -> None:
    """Gives the parameters storage. Unlike `to_empty`, it keeps ties, and the values of buffers."""
    made: dict[int, torch.Tensor] = {}

    def place(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_meta:
            return tensor
        is_packed = tensor.element_size() == 1
        if hasattr(tensor, "to_local"):
            return torch.empty_like(tensor, dtype=torch.uint8 if is_packed else None, device=device)
        return torch.empty(tensor.shape, dtype=torch.uint8 if is_packed else dtype, device=device)

    # `_apply` may make a new parameter in each place where a tied one stands, so they are tied again afterwards.
    slots = [
        (module, key, parameter)
        for module in network.modules()
        for key, parameter in module.named_parameters(recurse=False)
    ]
    first_slot = {id(parameter): (module, key) for module, key, parameter in reversed(slots)}
    network._apply(lambda tensor: made.setdefault(id(tensor), place(tensor)))
    for module, key, parameter in slots:
        first_module, first_key = first_slot[id(parameter)]
        setattr(module, key, getattr(first_module, first_key))


def _leave_on_host(network: Network, config: Config, spec: ModelSpec, device: torch.device) -> dict[str, torch.Tensor]:
    """Gives those frozen tensors their storage. Returns the streamed ones, whose parameters are only their slots."""
    core = network.core
    if config.parallel.host_embedding:
        embedding: Any = core.get_submodule(spec.embedding.removesuffix(".weight"))
        embedding.weight = nn.Parameter(torch.empty_like(embedding.weight, device="cpu"), requires_grad=False)
        network.leave_embedding_on_host()

    places = Counter(id(parameter) for _, parameter in core.named_parameters(remove_duplicate=False))
    blocks = {}
    for number, weights in streamed(spec, config.parallel.host_blocks).items():
        names = [name + PACKED if name in spec.packings else name for name in weights]
        # One that other blocks use too has to stay.
        blocks[network.blocks()[number]] = [name for name in names if places[id(core.get_parameter(name))] == 1]
    on_host = Streamer(core, blocks, device).on_host if blocks else {}
    return {name.removesuffix(PACKED): tensor for name, tensor in on_host.items()}


def _master_weights(spec: ModelSpec, parameters: Mapping[str, torch.Tensor], world: World) -> dict[str, Part]:
    """A parameter in fp32 is its own master. Any other gets one beside it, unless it is frozen."""
    mesh = world.mesh
    parts = {}
    for name, shape in (spec.shapes() | {name: own.shape for name, own in spec.packings.items()}).items():
        cut = spec.sharding.cut(name)
        box = mesh.box(shape, cut, world.rank)
        tensor = _local(parameters[name]).view(box.shape)
        if tensor.dtype != torch.float32 and spec.trains(name):
            tensor = torch.empty_like(tensor, dtype=torch.float32)
            parameters[name].grad_dtype = torch.float32  # Micro-batches then add up in fp32, as they do under FSDP.
        parts[name] = Part(tensor, box, shape, cut, primary=mesh.nearest(cut, world.rank))
    return parts


def _stored_buffers(core: nn.Module, world: World) -> dict[str, Part]:
    """The buffers that belong in a checkpoint. Others, such as RoPE's, follow from the config."""
    buffers = dict(core.named_buffers())
    if not buffers:
        return {}
    stored = core.state_dict().keys()
    return {name: Part.whole(buffer, primary=world.rank == 0) for name, buffer in buffers.items() if name in stored}


def compilation_for(config: Config, spec: ModelSpec, world: World, steps: int) -> Compilation:
    """For a run of so many steps. Collective."""
    tokens = config.data.batch_size * config.data.seq_len * steps
    return choose_compilation(config, world, spec.counts.flops(tokens, attended=0) / world.size)


def build_model(config: Config, spec: ModelSpec, world: World, compilation: Compilation | None = None) -> Model:
    """A model with storage but no values yet: `initialise` it, or load a checkpoint. Collective.

    With no `compilation`, it gets that of a run of one step.
    """
    dtype = devices.compute_dtype(config.compute, world.device)
    compilation = compilation or compilation_for(config, spec, world, steps=1)
    compiled = compilation is not Compilation.EAGER
    # Every rank has to make the same choices, so they all go by the smallest device.
    memory = min(world.host.gather(devices.memory_bytes(world.device)))
    on_cpu = world.device.type == "cpu"
    gathered = spec.counts.gathered(world.mesh)
    reshard, keeps_gradients = memory_choices(config, gathered, dtype.itemsize, memory, on_cpu)

    network = spec.network(config, world, dtype, compiled)
    for name, parameter in network.core.named_parameters():
        if parameter.is_floating_point() and not spec.trains(name):
            parameter.requires_grad_(False)
            parameter.data = parameter.data.to(dtype)
    copies = dtype != torch.float32 and needs_room(spec.counts.trained, spec.counts.parameters)
    sharded = needs_fsdp(config, world.mesh, short_of_memory=reshard and copies)
    parallelize(network.blocks(), config, world, compilation)
    if sharded:
        shard(network, config, world, dtype, reshard)
    on_host = _leave_on_host(network, config, spec, world.device)
    home = torch.device("cpu") if config.parallel.cpu_offload else world.device
    _allocate(network, home, torch.float32 if sharded else dtype)

    parameters = {name.removesuffix(PACKED): own for name, own in network.core.named_parameters()}
    parts = _master_weights(spec, parameters | on_host, world)
    return Model(
        spec=spec,
        network=network,
        parts=parts,
        trained={name: part for name, part in parts.items() if spec.trains(name)},
        buffers=_stored_buffers(network.core, world),
        dtype=dtype,
        compiled=compiled,
        keeps_gradients=keeps_gradients,
        parameters=parameters,
        sharded=sharded,
    )
