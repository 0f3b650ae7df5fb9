"""Lanes: the pieces in which a model crosses the wire. They depend on the model alone, never on a layout."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from skerry.arithmetic import ceil_div, round_up
from skerry.diloco.log.fragments import fragments_of
from skerry.models.spec import ModelSpec
from skerry.parallel.mesh import Box

BLOCK = 64
"""A lane is padded with zeros to a multiple of this."""


class Piece(NamedTuple):
    name: str
    box: Box


@dataclass(frozen=True)
class Lane:
    index: int
    slot: int
    """Its layer, or outside the layers its own number."""
    pieces: list[Piece]
    embedding: bool
    """It holds rows of an input embedding that is not also the head."""
    all_slots: tuple[int, ...]
    """Of the model's lanes, in order."""

    @property
    def filled(self) -> int:
        return sum(piece.box.numel for piece in self.pieces)

    @property
    def length(self) -> int:
        return round_up(self.filled, BLOCK)

    @property
    def vectors(self) -> slice:
        """They follow the matrices."""
        return slice(sum(piece.box.numel for piece in self.pieces if not _is_vector(piece)), self.filled)

    def fragment(self, fragments: int) -> int:
        return fragments_of(self.all_slots, fragments)[self.index]

    def owner(self, ranks: int) -> int:
        """The rank of an island that holds this lane's shared state, and sends it."""
        return self.index % ranks


class _LaneKind(NamedTuple):
    """Only tensors of one group share a lane."""

    layer: int | None
    embedding: bool


def lanes_of(spec: ModelSpec) -> list[Lane]:
    """The trained tensors in about 64 lanes: a few whole tensors of one layer each, or a range of one's rows."""
    shapes = spec.trained_shapes()
    most = min(max(sum(map(math.prod, shapes.values())) // 64, 1 << 16), 1 << 24)
    groups: dict[_LaneKind, list[Piece]] = {}
    for name, shape in shapes.items():
        whole = Box.whole(shape)
        cuts = min(shape[0], ceil_div(whole.numel, most)) if shape else 1
        boxes = [whole.chunk(0, number, cuts) for number in range(cuts)] if cuts > 1 else [whole]
        if spec.sharding.spreads_experts(name):  # One expert alone may be too large for a lane.
            slices = ceil_div(math.prod(shape[1:]), most)
            boxes = [box.chunk(1, number, slices) for box in boxes for number in range(slices)]
        group = _LaneKind(spec.layer_of(name), embedding=name == spec.embedding and name != spec.head)
        groups.setdefault(group, []).extend(Piece(name, box) for box in boxes if box.numel)

    filled: list[tuple[_LaneKind, list[Piece]]] = []
    for group, pieces in groups.items():
        room = 0  # Stays at least 1 once the group has a lane.
        for piece in sorted(pieces, key=_is_vector):
            rides_along = _is_vector(piece) and room > 0  # A vector is too small to be worth a lane.
            if piece.box.numel > room and not rides_along:
                filled.append((group, []))
                room = most
            filled[-1][1].append(piece)
            room = max(1, room - piece.box.numel)
    slots = tuple(index if group.layer is None else group.layer for index, (group, _) in enumerate(filled))
    return [Lane(index, slots[index], pieces, group.embedding, slots) for index, (group, pieces) in enumerate(filled)]


def _is_vector(piece: Piece) -> bool:
    return len(piece.box.shape) < 2
