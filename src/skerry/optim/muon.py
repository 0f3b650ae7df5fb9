"""Muon: momentum on the shards, then each matrix orthogonalised whole, by one rank."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby

import torch
from torch.optim.sgd import sgd

from skerry.config.optim import OptimConfig
from skerry.models.build import Model
from skerry.optim.merging import Merging
from skerry.optim.newton_schulz import SymmetricProduct, flops, orthogonalise, plain_product
from skerry.parallel.device import is_ampere_or_later, synchronize
from skerry.parallel.mesh import Box, Mesh
from skerry.parallel.parts import AllToAll, Part, Region, Route, balance
from skerry.parallel.world import World

# Elements that an owner works on at once. A CPU is fastest when they stay in its cache.
_CPU_WAVE = 1 << 21
_GPU_WAVE = 1 << 26
# An orthogonal matrix's elements have a size of 1/sqrt(its longer side). AdamW's update has about this.
_UPDATE_SIZE = 0.2


@dataclass(frozen=True)
class _MatrixWave:
    """Matrices that travel together, a few to each owner."""

    route: Route
    stacks: list[list[int]]
    """This rank's regions, by their numbers in the route. Those of one shape are orthogonalised together."""


class Muon:
    def __init__(self, config: OptimConfig, model: Model, world: World) -> None:
        self._config = config
        self._device = world.device
        on_cpu = world.device.type == "cpu"
        # Directions travel in bf16 for its range. Once normalised they fit fp16, which is as fast and finer.
        is_narrow = model.dtype != torch.float32
        self._travel_dtype = torch.bfloat16 if is_narrow else torch.float32
        self._dtype = torch.float16 if is_narrow and not on_cpu else model.dtype
        self._product: SymmetricProduct = plain_product
        if model.compiled and self._dtype == torch.float16 and is_ampere_or_later(world.device):
            from skerry.kernels.gpu import symmetric_product

            self._product = symmetric_product

        found = [(name, box) for name, part in model.trained.items() for box in model.spec.matrices(name, part.shape)]
        self._weights = {name: model.trained[name].tensor for name, _ in found}
        self.momenta = {name: torch.zeros_like(weight) for name, weight in self._weights.items()}
        single = [(name, box) for name, box in found if len(box.shape) == 2]
        owners = balance([self.flops(box.shape) for _, box in single], world.size)
        self.regions = [Region(name, box, owner) for (name, box), owner in zip(single, owners, strict=True)]
        self.regions += _with_their_holders([own for own in found if len(own[1].shape) == 3], model.trained, world.mesh)
        self.regions.sort(key=lambda region: (-self.flops(region.box.shape), region.box.shape[-2:]))
        self._waves = []
        for regions in _in_waves(self.regions, _CPU_WAVE if on_cpu else _GPU_WAVE):
            route = Route(world, model.trained, regions)
            alike = groupby(route.owned, lambda number: regions[number].box.shape[-2:])  # noqa: B023
            self._waves.append(_MatrixWave(route, [list(numbers) for _, numbers in alike]))

    def flops(self, shape: tuple[int, ...]) -> int:
        return flops(shape, self._config.muon_steps, self._dtype)

    def step(
        self, grads: Mapping[str, torch.Tensor], lr: float, divisor: torch.Tensor, skip: torch.Tensor, merging: Merging
    ) -> None:
        """Collective. A skipped step does the same work, and changes nothing.

        The gradients' memory is used again: for the directions, and then for the updates.
        """
        scratch = {name: grads[name].contiguous() for name in self._weights}
        held = [name for name, weight in self._weights.items() if weight.numel()]
        own = [scratch[name] for name in held]
        if own:
            torch._foreach_div_(own, divisor)
            beta = merging.muon_momentum if self._config.momentum is None else self._config.momentum
            self._add_momentum(own, [self.momenta[name] for name in held], beta, skip)
        self._orthogonalise(scratch)
        if own and own[0].device != self._device:
            synchronize(self._device)  # Offloaded, the updates are still on their way to the host.
        if own:
            # With no momentum, SGD's weight decay is the decoupled one.
            weight_decay = self._config.weight_decay / merging.gain
            _sgd([self._weights[name] for name in held], own, skip, lr=lr, weight_decay=weight_decay)

    def _add_momentum(
        self, grads: list[torch.Tensor], momenta: list[torch.Tensor], beta: float, skip: torch.Tensor
    ) -> None:
        """Updates the momenta, and turns the gradients into the directions to go in."""
        if not beta:
            return
        # With the gradients in the weights' place, one pass of SGD sets m = beta m + g and then g = g + beta m,
        # which is Nesterov's direction.
        _sgd(grads, grads, skip, lr=-beta, momentum=beta, momenta=momenta)
        if self._config.nesterov is False:
            torch._foreach_copy_(grads, momenta)

    def _orthogonalise(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """In place. While the owners work on a wave, the next is on its way to them, and the last on its way back."""
        if not self._waves:
            return
        arriving = self._waves[0].route.gather(tensors, self._travel_dtype)
        returning: AllToAll | None = None
        for wave, following in zip(self._waves, [*self._waves[1:], None], strict=True):
            arrived = arriving
            if following:
                arriving = following.route.gather(tensors, self._travel_dtype)
            updates = self._updates(wave, arrived)
            if returning:
                returning.copy_into(tensors)
            returning = wave.route.scatter(updates, self._dtype)
        assert returning
        returning.copy_into(tensors)

    def _updates(self, wave: _MatrixWave, directions: AllToAll) -> dict[int, torch.Tensor]:
        """The update of each region that this rank owns."""
        shapes = [{number: wave.route.regions[number].box.shape for number in numbers} for numbers in wave.stacks]
        stacks = []
        slots: dict[int, torch.Tensor] = {}
        for own in shapes:
            rows, columns = next(iter(own.values()))[-2:]
            flat = torch.empty(sum(map(math.prod, own.values())), dtype=self._travel_dtype, device=self._device)
            stacks.append(flat.view(-1, rows, columns))
            slots |= _unstacked(stacks[-1], own)
        directions.copy_into(slots)

        updates: dict[int, torch.Tensor] = {}
        for stack, own in zip(stacks, shapes, strict=True):
            scale = _UPDATE_SIZE * math.sqrt(max(stack.shape[1:]))
            updates |= _unstacked(orthogonalise(stack, self._config.muon_steps, scale, self._dtype, self._product), own)
        return updates


def _with_their_holders(stacks: list[tuple[str, Box]], parts: Mapping[str, Part], mesh: Mesh) -> Iterator[Region]:
    """A stack's matrices stay with a rank that holds them. Several that do take turns."""
    for turn, (name, stack) in enumerate(stacks):
        holders: dict[tuple[int, int], list[int]] = {}
        for rank in range(mesh.size):
            held = mesh.box(parts[name].shape, parts[name].cut, rank)
            if held.numel:
                holders.setdefault((held.offset[0], held.shape[0]), []).append(rank)
        for (first, count), ranks in holders.items():
            for number in range(min(count, len(ranks))):
                share = stack.narrow(0, first, count).chunk(0, number, len(ranks))
                if share.numel:
                    yield Region(name, share, ranks[(turn * count + number) % len(ranks)])


def _in_waves(regions: list[Region], limit: int) -> list[list[Region]]:
    """Deals each owner's regions out in order. A wave gives an owner at most `limit` elements, or else one region."""
    waves: dict[int, list[Region]] = {}
    wave_of: dict[int, int] = {}
    filled: dict[int, int] = {}
    for region in regions:
        owner = region.owner
        if owner not in filled or filled[owner] + region.box.numel > limit:
            wave_of[owner] = wave_of.get(owner, -1) + 1
            filled[owner] = 0
        filled[owner] += region.box.numel
        waves.setdefault(wave_of[owner], []).append(region)
    return list(waves.values())


def _unstacked(stack: torch.Tensor, shapes: Mapping[int, tuple[int, ...]]) -> dict[int, torch.Tensor]:
    """Views of a stack, one for each region. A region of three dimensions takes several matrices."""
    slices = stack.split([math.prod(shape[:-2]) for shape in shapes.values()])
    return {number: own.view(shape) for (number, shape), own in zip(shapes.items(), slices, strict=True)}


def _sgd(
    weights: list[torch.Tensor],
    grads: list[torch.Tensor],
    skip: torch.Tensor,
    *,
    lr: float,
    weight_decay: float = 0.0,
    momentum: float = 0.0,
    momenta: list[torch.Tensor] | None = None,
) -> None:
    """torch's fused kernel, which takes many tensors a launch, and does nothing if `skip` is 1."""
    buffers: list = momenta or [None] * len(weights)
    options: dict = {"dampening": 0.0, "nesterov": False, "maximize": False, "fused": True, "found_inf": skip}
    sgd(weights, grads, buffers, lr=lr, weight_decay=weight_decay, momentum=momentum, **options)
