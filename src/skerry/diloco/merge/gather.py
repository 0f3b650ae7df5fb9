"""Between an island's shards and its lanes: gathering weights to the lanes' owners, and scattering results."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from skerry.diloco.merge.lanes import Lane
from skerry.parallel.device import Fence, host_buffers, synchronize
from skerry.parallel.parts import Part, Region, Route
from skerry.parallel.world import World

LaneValues = Mapping[int, np.ndarray] | Mapping[int, torch.Tensor]
"""A flat array for each of some lanes that this rank owns, by the lane's index."""


def views_of(lane: Lane, values: np.ndarray | torch.Tensor) -> Iterator[torch.Tensor]:
    """A lane's array as views, one for each of its pieces."""
    flat = torch.as_tensor(values)
    start = 0
    for piece in lane.pieces:
        yield flat[start : start + piece.box.numel].view(piece.box.shape)
        start += piece.box.numel


@dataclass(frozen=True)
class Transit:
    """A merge's buffer on the host. The island's weights arrive in it, and the change to land leaves from it."""

    lanes: dict[int, torch.Tensor]
    arrived: Fence | None = None

    def arrays(self) -> dict[int, np.ndarray]:
        """Waits for the device. For any thread."""
        if self.arrived:
            self.arrived.wait()
        return {index: values.numpy() for index, values in self.lanes.items()}


class _Wave(NamedTuple):
    """A lane for each rank, which travel together."""

    own: Lane | None
    route: Route

    def views(self, values: np.ndarray | torch.Tensor) -> dict[int, torch.Tensor]:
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
        self._weights = {name: parts[name].tensor for lane in lanes for name, _ in lane.pieces}
        self._known_waves: dict[tuple[int, int], list[_Wave]] = {}

    def new_transit(self, fragment: int, fragments: int) -> Transit:
        lanes = [wave.own for wave in self._waves(fragment, fragments) if wave.own]
        buffers = host_buffers([((lane.length,), torch.float32) for lane in lanes], self._world.device)
        for lane, buffer in zip(lanes, buffers, strict=True):
            buffer[lane.filled :] = 0
        return Transit({lane.index: buffer for lane, buffer in zip(lanes, buffers, strict=True)})

    def start_reading(self, fragment: int, fragments: int) -> Transit:
        """Only queues the copies."""
        transit = self.new_transit(fragment, fragments)
        self._gather(transit.lanes, fragment, fragments)
        return Transit(transit.lanes, Fence(self._world.device))

    def read_into(self, values: LaneValues) -> None:
        self._gather(values, 0, 1)
        synchronize(self._world.device)

    def _gather(self, values: LaneValues, fragment: int, fragments: int) -> None:
        for wave in self._waves(fragment, fragments):
            into = wave.views(values[wave.own.index]) if wave.own else {}
            wave.route.gather(self._weights, torch.float32).copy_into(into)

    def write(self, values: LaneValues, fragment: int = 0, fragments: int = 1) -> None:
        for wave in self._waves(fragment, fragments):
            wholes = wave.views(values[wave.own.index]) if wave.own else {}
            wave.route.scatter(wholes, torch.float32).copy_into(self._weights)
        synchronize(self._world.device)

    def add(self, change: Transit, fragment: int, fragments: int) -> None:
        """Only queues the copies and the additions."""
        for wave in self._waves(fragment, fragments):
            wholes = wave.views(change.lanes[wave.own.index]) if wave.own else {}
            for weight, piece in wave.route.scatter(wholes, torch.float32).pairs(self._weights):
                weight.add_(piece.to(weight.device, non_blocking=not weight.is_cpu))

    @contextmanager
    def replaced_by(self, values: LaneValues, on_host: bool) -> Iterator[None]:
        """Meanwhile the island's own weights wait in the memory that a step's gradients take, or else `on_host`."""
        own = {name: held.to("cpu" if on_host else held.device, copy=True) for name, held in self._weights.items()}
        self.write(values)
        try:
            yield
        finally:  # A run whose validation fails is saved.
            for name, weight in self._weights.items():
                weight.copy_(own[name])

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
