"""Which lanes are merged together."""

import functools
from collections.abc import Sequence
from typing import NamedTuple


class LaneSize(NamedTuple):
    slot: int
    values: int


@functools.cache
def fragments_of(slots: tuple[int, ...], fragments: int) -> list[int]:
    """Each lane's. The fragments take turns at the layers. If some would get none, each has a run of lanes."""
    by_slot = [slot % fragments for slot in slots]
    if len(set(by_slot)) == fragments:
        return by_slot
    return [index * fragments // len(slots) for index in range(len(slots))]


def lanes_in(lanes: Sequence[LaneSize], fragment: int, fragments: int) -> list[int]:
    places = fragments_of(tuple(lane.slot for lane in lanes), fragments)
    return [index for index, place in enumerate(places) if place == fragment]


def largest_part(lanes: Sequence[LaneSize], fragments: int) -> float:
    """Of the model, that one merge has."""
    sizes = [sum(lanes[index].values for index in lanes_in(lanes, number, fragments)) for number in range(fragments)]
    return max(sizes) / sum(sizes)
