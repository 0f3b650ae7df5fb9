"""Between an island's shards and its lanes: gathering weights to their owners, and landing results."""

from collections.abc import Iterator, Mapping

import numpy as np
import torch

from skerry.diloco.lanes import Lane
from skerry.parallel.device import host_buffer, synchronize
from skerry.parallel.parts import Part, Region, Route
from skerry.parallel.world import World

Values = Mapping[int, np.ndarray]
"""A flat array for each of some lanes that this rank owns."""


def pieces(lane: Lane, values: np.ndarray) -> Iterator[torch.Tensor]:
    """A lane's array as views, one for each of its pieces."""
    flat, start = torch.from_numpy(values), 0
    for _, box in lane.pieces:
        yield flat[start : start + box.numel].view(box.shape)
        start += box.numel


class Bridge:
    """Its methods are collective. Lanes move one for each rank at a time, which bounds the device memory used."""

    def __init__(self, lanes: list[Lane], parts: Mapping[str, Part], world: World) -> None:
        self._lanes, self._parts, self._world = lanes, parts, world
        self._weights = {name: part.tensor for name, part in parts.items()}
        self._routes: dict[tuple[int, int], list[tuple[Lane | None, Route]]] = {}

    def _waves(self, fragment: int, count: int) -> list[tuple[Lane | None, Route]]:
        if (fragment, count) not in self._routes:
            world, owners = self._world, dict[int, list[Lane]]()
            for lane in self._lanes:
                if lane.slot % count == fragment:
                    owners.setdefault(lane.owner(world.size), []).append(lane)
            waves = self._routes[fragment, count] = []
            for number in range(max(map(len, owners.values()), default=0)):
                wave = {owner: lanes[number] for owner, lanes in owners.items() if number < len(lanes)}
                regions = [Region(*piece, owner) for owner, lane in wave.items() for piece in lane.pieces]
                waves.append((wave.get(world.rank), Route(world, self._parts, regions)))
        return self._routes[fragment, count]

    def read(self, fragment: int = 0, count: int = 1) -> dict[int, np.ndarray]:
        """The island's own weights, for this rank's lanes of one of `count` fragments."""
        values = {}
        for lane, route in self._waves(fragment, count):
            into = {}
            if lane:
                own = values[lane.index] = host_buffer((lane.length,), torch.float32, self._world.device).numpy()
                own[sum(box.numel for _, box in lane.pieces) :] = 0
                into = dict(zip(route.owned, pieces(lane, own), strict=True))
            route.gather(self._weights, torch.float32).copy_into(into)
        synchronize(self._world.device)
        return values

    def write(self, values: Values, fragment: int = 0, count: int = 1, minus: Values | None = None) -> None:
        """Sets the island's weights to `values`; or, given `minus`, adds the difference to them."""
        for lane, route in self._waves(fragment, count):
            wholes = {}
            if lane:
                own = values[lane.index]
                if minus is not None:
                    own = np.subtract(own, minus[lane.index], out=minus[lane.index])
                wholes = dict(zip(route.owned, pieces(lane, own), strict=True))
            transfer = route.scatter(wholes, torch.float32)
            if minus is None:
                transfer.copy_into(self._weights)
                continue
            for weight, piece in transfer.pairs(self._weights):
                weight.add_(piece.to(weight.device, non_blocking=not weight.is_cpu))
        synchronize(self._world.device)
