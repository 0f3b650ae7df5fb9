"""Builds a model on the meta device, parallelises it, and fills each rank's shards."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from skerry.config import Config
from skerry.models.network import Network
from skerry.models.spec import ModelSpec
from skerry.parallel import device as devices
from skerry.parallel.apply import parallelize
from skerry.parallel.budget import memory_choices
from skerry.parallel.compiler import Compilation, choose_compilation
from skerry.parallel.parts import Part
from skerry.parallel.world import World


def _local(tensor: Any) -> torch.Tensor:
    return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach()


@dataclass
class Model:
    spec: ModelSpec
    network: Network
    parts: dict[str, Part]
    """This rank's fp32 master weights. Writing to them changes the model."""
    buffers: dict[str, Part]
    """Tensors that are stored with the weights, but not trained."""
    dtype: torch.dtype
    compiled: bool
    keeps_gradients: bool
    """Whether whole gradients are kept until a step's last micro-batch."""
    parameters: dict[str, nn.Parameter]

    def begin_pass(self) -> None:
        """Call before a step's micro-batches, and before each of validation's. CUDA graphs then reuse their memory."""
        if self.compiled:
            torch.compiler.cudagraph_mark_step_begin()

    def take_gradients(self) -> dict[str, torch.Tensor]:
        """This rank's shard of each gradient. The parameters let go of them."""
        grads = {}
        for name, parameter in self.parameters.items():
            unused = parameter.grad is None
            grads[name] = torch.zeros_like(self.parts[name].tensor) if unused else _local(parameter.grad)
            parameter.grad = None
        return grads

    def reshard(self) -> None:
        """Drops gathered weights that no backward pass will drop, so that a later change is seen."""
        for unit in (self.network, *self.network.blocks()):
            if hasattr(unit, "reshard"):
                unit.reshard()  # type: ignore[operator]


def _allocate(network: Network, device: torch.device) -> None:
    """Gives the parameters storage. Unlike `to_empty`, it keeps ties, and the values of buffers."""
    made: dict[int, torch.Tensor] = {}

    def place(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_meta:
            return tensor
        if hasattr(tensor, "to_local"):
            return torch.empty_like(tensor, device=device)
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=device)

    slots = [(m, key, p) for m in network.modules() for key, p in m.named_parameters(recurse=False)]
    first = {id(parameter): (module, key) for module, key, parameter in reversed(slots)}
    network._apply(lambda tensor: made.setdefault(id(tensor), place(tensor)))
    for module, key, parameter in slots:
        setattr(module, key, getattr(*first[id(parameter)]))


def build_model(config: Config, spec: ModelSpec, world: World, steps: int) -> Model:
    """A model with storage but no values yet: `initialise` it, or load a checkpoint. Collective."""
    dtype = devices.compute_dtype(config.compute, world.device)
    tokens = config.data.batch_size * config.data.seq_len * steps
    compilation = choose_compilation(config, world, 6 * spec.matmul_params * tokens / world.size)
    compiled = compilation is not Compilation.EAGER
    memory = min(world.host.gather(devices.memory_bytes(world.device)))
    on_cpu = world.device.type == "cpu"
    reshard, keeps_gradients = memory_choices(config, spec.parameters, dtype.itemsize, memory, on_cpu)
    network = spec.network(config, world, dtype, compiled)
    parallelize(network, network.blocks(), config, world, dtype=dtype, compilation=compilation, reshard=reshard)
    _allocate(network, torch.device("cpu") if config.parallel.cpu_offload else world.device)

    mesh, parameters, parts = world.mesh, dict(network.core.named_parameters()), {}
    for name, shape in spec.shapes().items():
        tp_dim = spec.tp_dim(name) if mesh.tp > 1 else None
        box = mesh.box(shape, tp_dim, world.rank)
        tensor = _local(parameters[name]).view(box.shape)
        parts[name] = Part(tensor, box, shape, tp_dim, mesh.nearest(tp_dim, world.rank))
    stored = network.core.state_dict().keys() if next(network.core.buffers(), None) is not None else ()
    buffers = {n: Part.whole(b, world.rank == 0) for n, b in network.core.named_buffers() if n in stored}
    return Model(spec, network, parts, buffers, dtype, compiled, keeps_gradients, parameters)
