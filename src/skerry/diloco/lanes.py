"""Lanes: the pieces in which a model crosses the wire. They depend on the model alone, never on a layout."""

import math
from dataclasses import dataclass

from skerry.models.spec import ModelSpec
from skerry.parallel.mesh import Box

BLOCK = 64
"""A lane is padded with zeros to a multiple of this, and cut into shares only there."""


@dataclass(frozen=True)
class Lane:
    index: int
    slot: int
    """Its layer, or outside the layers its own number. Its fragment is this modulo their count."""
    pieces: list[tuple[str, Box]]
    embedding: bool
    """It holds rows of an input embedding that is not also the head."""

    @property
    def length(self) -> int:
        return -(-sum(box.numel for _, box in self.pieces) // BLOCK) * BLOCK

    def owner(self, ranks: int) -> int:
        return self.index % ranks


def lanes_of(spec: ModelSpec) -> list[Lane]:
    """A few whole tensors of one layer each, or a range of a large tensor's rows."""
    bound = min(max(spec.parameters // 64, 1 << 16), 1 << 24)
    layers: dict[tuple[int | None, bool], list[tuple[str, Box]]] = {}
    for name, shape in spec.shapes().items():
        whole = Box.whole(shape)
        count = min(shape[0], -(-math.prod(shape) // bound)) if shape else 1
        boxes = [whole.chunk(0, number, count) for number in range(count)] if count > 1 else [whole]
        group = spec.layer_of(name), name == spec.embedding != spec.head
        layers.setdefault(group, []).extend((name, box) for box in boxes if box.numel)
    lanes: list[Lane] = []
    for (layer, embedding), pieces in layers.items():
        room = 0
        for name, box in sorted(pieces, key=lambda piece: len(piece[1].shape) < 2):
            if box.numel > room and (len(box.shape) > 1 or not room):  # Vectors ride along with a matrix.
                lanes.append(Lane(len(lanes), len(lanes) if layer is None else layer, [], embedding))
                room = bound
            lanes[-1].pieces.append((name, box))
            room = max(1, room - box.numel)
    return lanes
