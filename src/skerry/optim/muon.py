"""Muon: momentum on the shards, then each matrix orthogonalised whole, by one rank."""

import math
from collections.abc import Mapping
from itertools import groupby

import torch

from skerry.config.optim import OptimConfig
from skerry.models.build import Model
from skerry.parallel.mesh import Shape
from skerry.parallel.parts import Region, Route, balance
from skerry.parallel.world import World

_QUINTIC = (3.4445, -4.7750, 2.0315)
# Elements that an owner works on at once. A CPU is fastest when they stay in its cache.
WAVE = {"cpu": 1 << 21, "gpu": 1 << 26}


def orthogonalise(x: torch.Tensor, steps: int) -> torch.Tensor:
    """Newton-Schulz on a stack of wide matrices: their singular values end near 1."""
    a, b, c = _QUINTIC
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(steps):
        gram = torch.bmm(x, x.mT)
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, factor, x, beta=a)
    return x


def flops(shape: Shape) -> int:
    """Of one Newton-Schulz iteration."""
    short, long = sorted(shape[-2:])
    return math.prod(shape[:-2]) * (4 * short * short * long + 2 * short**3)


class Muon:
    def __init__(self, config: OptimConfig, model: Model, world: World) -> None:
        self._config, self._dtype, self._device = config, model.dtype, world.device
        found = [(name, box) for name, p in model.parts.items() for box in model.spec.matrices(name, p.shape)]
        self._weights = {name: model.parts[name].tensor for name, _ in found}
        self.momenta = {name: torch.zeros_like(weight) for name, weight in self._weights.items()}
        owners = balance([flops(box.shape) for _, box in found], world.size)
        self.regions = [Region(name, box, owner) for (name, box), owner in zip(found, owners, strict=True)]
        self.regions.sort(key=lambda region: (-flops(region.box.shape), sorted(region.box.shape[-2:])))

        waves: dict[int, list[Region]] = {}
        limit, filled = WAVE.get(world.device.type, WAVE["gpu"]), [(0, 0)] * world.size
        for region in self.regions:
            wave, size = filled[region.owner]
            if size and size + region.box.numel > limit:
                wave, size = wave + 1, 0
            filled[region.owner] = wave, size + region.box.numel
            waves.setdefault(wave, []).append(region)
        self._waves = [(regions, Route(world, model.parts, regions)) for regions in waves.values()]

    def step(self, grads: Mapping[str, torch.Tensor], lr: float, divisor: torch.Tensor, skip: torch.Tensor) -> None:
        """Collective. A skipped step does the same work on zeros, and changes nothing."""
        config = self._config
        if not self._weights:
            return
        beta, go = 0.9 if config.momentum is None else config.momentum, 1 - skip
        momenta, own = list(self.momenta.values()), [grads[name] for name in self.momenta]
        torch._foreach_mul_([grad.nan_to_num_(0, 0, 0) for grad in own], go / divisor)
        torch._foreach_mul_(momenta, beta * go + skip)
        torch._foreach_add_(momenta, own)
        directions: Mapping[str, torch.Tensor] = self.momenta
        if config.nesterov is not False:
            torch._foreach_add_(own, momenta, alpha=beta)
            directions = grads
        if config.weight_decay:
            torch._foreach_mul_(list(self._weights.values()), 1 - lr * config.weight_decay * go)
        for regions, route in self._waves:
            self._update(regions, route, directions, (-lr * go).to(self._device))

    def _update(
        self, regions: list[Region], route: Route, directions: Mapping[str, torch.Tensor], rate: torch.Tensor
    ) -> None:
        stacks, views = [], {}
        for (short, long), group in groupby(route.owned, lambda n: sorted(regions[n].box.shape[-2:])):
            shapes = {number: regions[number].box.shape for number in group}
            counts = [math.prod(shape[:-2]) for shape in shapes.values()]
            stack = torch.empty(sum(counts), short, long, dtype=self._dtype, device=self._device)
            for (number, shape), slot in zip(shapes.items(), stack.split(counts), strict=True):
                slot = slot if len(shape) == 3 else slot[0]
                views[number] = slot if shape[-2] == short else slot.mT
            stacks.append(stack)
        route.gather(directions, views, self._dtype)
        for stack in stacks:
            # An orthogonal matrix's elements have a size of 1/sqrt(long); AdamW's update has about 0.2.
            size = 0.2 * math.sqrt(stack.shape[2])
            torch.mul(orthogonalise(stack, self._config.muon_steps), rate * size, out=stack)
        for weight, change in route.scatter(views, self._weights, self._dtype):
            weight.add_(change)
