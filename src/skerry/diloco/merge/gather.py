"""Between an island's shards and its lanes: gathering weights to the lanes' owners, and scattering results."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch

from skerry.diloco.merge.lanes import Lane
from skerry.parallel.device import host_buffer, synchronize
from skerry.parallel.parts import Part, Region, Route
from skerry.parallel.world import World

LaneValues = Mapping[int, np.ndarray]
"""A flat array for each of some lanes that this rank owns, by the lane's index."""


def views_of(lane: Lane, values: np.ndarray) -> Iterator[torch.Tensor]:
    """A lane's array as views, one for each of its pieces."""
    flat = torch.from_numpy(values)
    start = 0
    for piece in lane.pieces:
        yield flat[start : start + piece.box.numel].view(piece.box.shape)
        start += piece.box.numel


class _Wave(NamedTuple):
    """A lane for each rank, which travel together."""

    own: Lane | None
    route: Route

    def views(self, values: np.ndarray) -> dict[int, torch.Tensor]:
        assert self.own
        return dict(zip(self.route.owned, views_of(self.own, values), strict=True))


class LocalWeights:
    """The weights that the island trains, read and written as lanes. For the training thread.

    Its methods are collective, and work on one of `fragments` fragments; by default, on the whole model. Lanes move
    one for each rank at a time, which bounds the device memory used.
    """

    def __init__(self, lanes: list[Lane], parts: Mapping[str, Part], world: World) -> None:
        self._lanes = lanes
        self._parts = parts
        self._world = world
        self._weights = {name: part.tensor for name, part in parts.items()}
        self._known_waves: dict[tuple[int, int], list[_Wave]] = {}

    def read(self, fragment: int = 0, fragments: int = 1) -> dict[int, np.ndarray]:
        values = {}
        for wave in self._waves(fragment, fragments):
            into = {}
            if lane := wave.own:
                values[lane.index] = host_buffer((lane.length,), torch.float32, self._world.device).numpy()
                values[lane.index][lane.filled :] = 0
                into = wave.views(values[lane.index])
            wave.route.gather(self._weights, torch.float32).copy_into(into)
        synchronize(self._world.device)
        return values

    def write(self, values: LaneValues, fragment: int = 0, fragments: int = 1) -> None:
        for wave in self._waves(fragment, fragments):
            wholes = wave.views(values[wave.own.index]) if wave.own else {}
            wave.route.scatter(wholes, torch.float32).copy_into(self._weights)
        synchronize(self._world.device)

    def add_difference(self, values: LaneValues, base: LaneValues, fragment: int, fragments: int) -> None:
        """Adds `values - base`. It overwrites `base`, so as to need no further memory."""
        for wave in self._waves(fragment, fragments):
            wholes = {}
            if lane := wave.own:
                wholes = wave.views(np.subtract(values[lane.index], base[lane.index], out=base[lane.index]))
            for weight, change in wave.route.scatter(wholes, torch.float32).pairs(self._weights):
                weight.add_(change.to(weight.device, non_blocking=not weight.is_cpu))
        synchronize(self._world.device)

    def _waves(self, fragment: int, fragments: int) -> list[_Wave]:
        if (fragment, fragments) in self._known_waves:
            return self._known_waves[fragment, fragments]
        by_owner: dict[int, list[Lane]] = {}
        for lane in self._lanes:
            if lane.fragment(fragments) == fragment:
                by_owner.setdefault(lane.owner(self._world.size), []).append(lane)
        waves = []
        for number in range(max(map(len, by_owner.values()), default=0)):
            lanes = {owner: own[number] for owner, own in by_owner.items() if number < len(own)}
            regions = [Region(name, box, owner) for owner, lane in lanes.items() for name, box in lane.pieces]
            waves.append(_Wave(lanes.get(self._world.rank), Route(self._world, self._parts, regions)))
        self._known_waves[fragment, fragments] = waves
        return waves
