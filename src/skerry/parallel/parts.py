"""A rank's parts of canonical tensors, and moving whole regions of them to one owner and back."""

import heapq
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from skerry.parallel.mesh import Box, Cut, Shape
from skerry.parallel.world import World


class Part(NamedTuple):
    """`tensor` holds `box` of a canonical tensor of this `shape`."""

    tensor: torch.Tensor
    box: Box
    shape: Shape
    cut: Cut = Cut()
    primary: bool = True
    """Of the ranks that hold this box, exactly one is its primary: the one that counts it and saves it."""

    @classmethod
    def whole(cls, tensor: torch.Tensor, primary: bool = True) -> "Part":
        shape = tuple(tensor.shape)
        return cls(tensor, Box.whole(shape), shape, primary=primary)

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
    loads = [(0.0, rank) for rank in range(ranks)]  # A heap.
    owners = [0] * len(costs)
    for job in sorted(range(len(costs)), key=lambda job: -costs[job]):
        load, rank = loads[0]
        owners[job] = rank
        heapq.heapreplace(loads, (load + costs[job], rank))
    return owners


class _Move(NamedTuple):
    """A piece that two ranks have in common, as one of them sees it."""

    key: str | int
    """For a holder, the tensor's name. For an owner, the region's number."""
    slices: tuple[slice, ...]
    shape: Shape
    gathered: bool
    """Several ranks may hold a piece. All get it back, but only the nearest sends it."""


class _Buffer(NamedTuple):
    """One side of an all-to-all."""

    flat: torch.Tensor
    slots: list[torch.Tensor]
    """A view of `flat` for each move."""
    counts: list[int]
    """The number of its elements for each rank."""


def _copy_all(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Copies each pair's second tensor into its first, in few launches. It does not wait for the device."""
    # One piece with gaps in it would send the whole list down torch's slow path.
    dense = [to.is_contiguous() and source.is_contiguous() for to, source in pairs]
    for wanted in (True, False):
        if chosen := [pair for pair, is_dense in zip(pairs, dense, strict=True) if is_dense == wanted]:
            torch._foreach_copy_([to for to, _ in chosen], [source for _, source in chosen], non_blocking=True)


@dataclass(frozen=True)
class AllToAll:
    """An all-to-all that is under way. Work that is queued before its pieces are taken runs beside it."""

    moves: list[_Move]
    pieces: list[torch.Tensor]
    work: dist.Work | None = None

    def pairs(self, tensors: Mapping[Any, torch.Tensor]) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Views of `tensors`, each with the piece that has arrived for it."""
        if self.work is not None:
            self.work.wait()
        return [(tensors[move.key][move.slices], piece) for move, piece in zip(self.moves, self.pieces, strict=True)]

    def copy_into(self, tensors: Mapping[Any, torch.Tensor]) -> None:
        """Copies from a device to the host may still be under way when it returns."""
        _copy_all(self.pairs(tensors))


class Route:
    """How some regions travel between their holders and their owners: one all-to-all each way."""

    def __init__(self, world: World, parts: Mapping[str, Part], regions: Sequence[Region]) -> None:
        self._world = world
        self.regions = regions
        mesh = world.mesh
        me = world.rank
        self.owned = [number for number, region in enumerate(regions) if region.owner == me]
        # What this rank holds for each owner, and what each rank holds of this rank's regions.
        self._held: list[list[_Move]] = [[] for _ in range(world.size)]
        self._theirs: list[list[_Move]] = [[] for _ in range(world.size)]
        for number, (name, box, owner) in enumerate(regions):
            part = parts[name]
            if common := box.overlap(part.box):
                nearest = mesh.nearest(part.cut, me, owner)
                self._held[owner].append(_Move(name, common.within(part.box), common.shape, nearest))
            if owner != me:
                continue
            for rank in range(world.size):
                if common := box.overlap(mesh.box(part.shape, part.cut, rank)):
                    nearest = mesh.nearest(part.cut, rank, me)
                    self._theirs[rank].append(_Move(number, common.within(box), common.shape, nearest))

    def gather(self, tensors: Mapping[str, torch.Tensor], dtype: torch.dtype) -> AllToAll:
        """Starts sending every rank's `tensors` to the owners, who take them by region number. Collective."""
        outgoing = [[move for move in moves if move.gathered] for moves in self._held]
        incoming = [[move for move in moves if move.gathered] for moves in self._theirs]
        return self._swap(tensors, outgoing, incoming, dtype)

    def scatter(self, wholes: Mapping[int, torch.Tensor], dtype: torch.dtype) -> AllToAll:
        """Starts sending the owners' `wholes` to every holder, who takes them by name. Collective."""
        return self._swap(wholes, self._theirs, self._held, dtype)

    def _swap(
        self,
        tensors: Mapping[Any, torch.Tensor],
        outgoing: list[list[_Move]],
        incoming: list[list[_Move]],
        dtype: torch.dtype,
    ) -> AllToAll:
        """`outgoing` and `incoming` have a list for each rank."""
        pieces = [tensors[move.key][move.slices] for move in chain(*outgoing)]
        if self._world.size == 1:
            return AllToAll(incoming[0], pieces)
        sent = self._buffer(outgoing, dtype)
        received = self._buffer(incoming, dtype)
        _copy_all(list(zip(sent.slots, pieces, strict=True)))
        work = dist.all_to_all_single(received.flat, sent.flat, received.counts, sent.counts, async_op=True)
        return AllToAll(list(chain(*incoming)), received.slots, work)

    def _buffer(self, by_rank: list[list[_Move]], dtype: torch.dtype) -> _Buffer:
        counts = [sum(math.prod(move.shape) for move in moves) for moves in by_rank]
        flat = torch.empty(sum(counts), dtype=dtype, device=self._world.device)
        shapes = [move.shape for move in chain(*by_rank)]
        pieces = flat.split([math.prod(shape) for shape in shapes])
        slots = [piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)]
        return _Buffer(flat, slots, counts)
