"""A rank's parts of canonical tensors, and moving whole regions of them to one owner and back."""

import heapq
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from skerry.parallel.mesh import Box, Shape
from skerry.parallel.world import World


class Part(NamedTuple):
    """`tensor` holds `box` of a canonical tensor of this `shape`."""

    tensor: torch.Tensor
    box: Box
    shape: Shape
    tp_dim: int | None = None
    primary: bool = True
    """Of the ranks that hold this box, exactly one is its primary: the one that counts it and saves it."""

    @classmethod
    def whole(cls, tensor: torch.Tensor, primary: bool = True) -> "Part":
        return cls(tensor, Box.whole(tuple(tensor.shape)), tuple(tensor.shape), None, primary)

    def holding(self, tensor: torch.Tensor) -> "Part":
        """The same box of another tensor of the same shape."""
        return self._replace(tensor=tensor)

    def fill_from(self, source: object, box: Box) -> int:
        """Copies in what overlaps `box`, which `source` holds and can be sliced for. Returns the count."""
        common = self.box.overlap(box)
        if common is None:
            return 0
        self.tensor[common.within(self.box)] = source[common.within(box)]  # type: ignore[index]
        return common.numel


class Region(NamedTuple):
    """A box of a canonical tensor, and the rank that needs all of it."""

    name: str
    box: Box
    owner: int


def balance(costs: Sequence[float], ranks: int) -> list[int]:
    """An owner for each job: the dearest first, each to the rank with the least to do."""
    loads, owners = [(0.0, rank) for rank in range(ranks)], [0] * len(costs)
    for job in sorted(range(len(costs)), key=lambda job: -costs[job]):
        load, owners[job] = loads[0]
        heapq.heapreplace(loads, (load + costs[job], owners[job]))
    return owners


class _Move(NamedTuple):
    region: int
    slices: tuple[slice, ...]
    shape: Shape
    gathered: bool


class Route:
    """How some regions travel between their holders and their owners: one all-to-all each way."""

    def __init__(self, world: World, parts: Mapping[str, Part], regions: Sequence[Region]) -> None:
        self._world, self._regions = world, regions
        mesh, me = world.mesh, world.rank
        self.owned = [number for number, region in enumerate(regions) if region.owner == me]
        # What this rank holds for each owner, and what each rank holds of this rank's regions.
        self._held: list[list[_Move]] = [[] for _ in range(world.size)]
        self._theirs: list[list[_Move]] = [[] for _ in range(world.size)]
        for number, (name, box, owner) in enumerate(regions):
            part = parts[name]
            if common := box.overlap(part.box):
                nearest = mesh.nearest(part.tp_dim, me, owner)
                self._held[owner].append(_Move(number, common.within(part.box), common.shape, nearest))
            for rank in range(world.size) if owner == me else ():
                if common := box.overlap(mesh.box(part.shape, part.tp_dim, rank)):
                    nearest = mesh.nearest(part.tp_dim, rank, me)
                    self._theirs[rank].append(_Move(number, common.within(box), common.shape, nearest))

    def _swap(
        self, outgoing: list[list[torch.Tensor]], incoming: list[list[_Move]], dtype: torch.dtype
    ) -> list[tuple[_Move, torch.Tensor]]:
        moves = [move for moves in incoming for move in moves]
        if self._world.size == 1:
            return list(zip(moves, outgoing[0], strict=True))
        pieces = [piece for pieces in outgoing for piece in pieces]
        sent = torch.empty(sum(piece.numel() for piece in pieces), dtype=dtype, device=self._world.device)
        for slot, piece in zip(sent.split([piece.numel() for piece in pieces]), pieces, strict=False):
            slot.view(piece.shape).copy_(piece, non_blocking=True)
        sizes = [[Box.whole(move.shape).numel for move in moves] for moves in incoming]
        received = sent.new_empty(sum(map(sum, sizes)))
        counts = [sum(piece.numel() for piece in pieces) for pieces in outgoing]
        dist.all_to_all_single(received, sent, list(map(sum, sizes)), counts)
        slots = received.split([size for own in sizes for size in own])
        return [(move, slot.view(move.shape)) for move, slot in zip(moves, slots, strict=False)]

    def gather(self, tensors: Mapping[str, torch.Tensor], into: Mapping[int, torch.Tensor], dtype: torch.dtype) -> None:
        """Fills `into`, a tensor for each owned region, from every rank's `tensors`. Collective.

        Copies from a device to the host may still be under way when it returns.
        """
        outgoing = [
            [tensors[self._regions[move.region].name][move.slices] for move in moves if move.gathered]
            for moves in self._held
        ]
        incoming = [[move for move in moves if move.gathered] for moves in self._theirs]
        for move, piece in self._swap(outgoing, incoming, dtype):
            into[move.region][move.slices].copy_(piece, non_blocking=True)

    def scatter(
        self, wholes: Mapping[int, torch.Tensor], tensors: Mapping[str, torch.Tensor], dtype: torch.dtype
    ) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Sends the owners' `wholes` to every holder. Collective.

        Returns views of this rank's `tensors`, each paired with the values that belong in it.
        """
        outgoing = [[wholes[move.region][move.slices] for move in moves] for moves in self._theirs]
        pairs = []
        for move, piece in self._swap(outgoing, self._held, dtype):
            view = tensors[self._regions[move.region].name][move.slices]
            pairs.append((view, piece.to(view.device, non_blocking=view.device.type != "cpu")))
        return pairs
