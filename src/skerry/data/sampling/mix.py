"""Data mixes: the source that each position of the order falls to, also after the mix has changed."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple


class Proportions:
    """Deals positions to sources in exact proportion.

    The sources are halved again and again, and each fork sends its nth position left whenever the left
    side's rounded share of n goes up. So after any number of positions, a source is off its share by at
    most half a row for each fork above it, and by nothing at multiples of the weights' period.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        # By way of its decimal spelling, so that 0.1 is exactly a tenth.
        shares = [Fraction(str(weight)) for weight in weights]
        scale = math.lcm(*(share.denominator for share in shares))
        self.weights = [int(share * scale) for share in shares]
        self._sums = [sum(self.weights[:i]) for i in range(len(weights) + 1)]

    def _left(self, count: int, low: int, middle: int, high: int) -> int:
        """Of `count` positions that reach the fork of sources [low, high), how many go to [low, middle)."""
        part = self._sums[middle] - self._sums[low]
        whole = self._sums[high] - self._sums[low]
        return (2 * count * part + whole) // (2 * whole)  # count * part / whole, with halves rounded up.

    def place(self, position: int) -> tuple[int, int]:
        """The source that a position falls to, and how many earlier positions fell to it."""
        low = 0
        high = len(self.weights)
        while high - low > 1:
            middle = (low + high) // 2
            went_left = self._left(position, low, middle, high)
            goes_left = self._left(position + 1, low, middle, high) > went_left
            if goes_left:
                position = went_left
                high = middle
            else:
                position -= went_left
                low = middle
        return low, position

    def counts(self, positions: int) -> list[int]:
        """How many of the first `positions` fall to each source."""
        return self._counts(positions, 0, len(self.weights))

    def _counts(self, positions: int, low: int, high: int) -> list[int]:
        if high - low == 1:
            return [positions]
        middle = (low + high) // 2
        left = self._left(positions, low, middle, high)
        return self._counts(left, low, middle) + self._counts(positions - left, middle, high)


class MixSource(NamedTuple):
    name: str
    content: str
    """Digests, both. A source is the same one as before if either is."""
    weight: int
    shuffle: int
    """The number that its shuffles are drawn with. It keeps that when it moves in the list."""
    read: int = 0
    """Its rows that came before the mix's start."""


@dataclass(frozen=True)
class DataMix:
    sources: list[MixSource]
    start: int = 0
    """The position from which these weights hold."""
    dropped: list[MixSource] = field(default_factory=list)
    """Those of earlier mixes, in case they come back."""

    @functools.cached_property
    def _proportions(self) -> Proportions:
        return Proportions([source.weight for source in self.sources])

    def place(self, position: int) -> tuple[int, int]:
        """The number of the source that a position falls to, and the row's index in that source's order."""
        if position < self.start:  # A few rows may have been owed when the mix changed.
            return self._proportions.place(position)
        number, index = self._proportions.place(position - self.start)
        return number, self.sources[number].read + index

    def counts(self, positions: int) -> list[int]:
        """How many of the first `positions` fall to each source."""
        since = self._proportions.counts(max(0, positions - self.start))
        return [source.read + count for source, count in zip(self.sources, since, strict=True)]

    def followed_by(self, new: "DataMix", position: int) -> "DataMix | None":
        """`new` from a position on, with each source going on from where it was. None if it has no source of this."""
        counts = self.counts(position)
        earlier = [source._replace(read=count) for source, count in zip(self.sources, counts, strict=True)]
        earlier += self.dropped
        known = len(earlier)
        sources = []
        for number, source in enumerate(new.sources):
            alike = [own for own in earlier if own.content == source.content]
            alike += [own for own in earlier if own.name == source.name]
            if alike:
                earlier.remove(alike[0])
                sources.append(source._replace(shuffle=alike[0].shuffle, read=alike[0].read))
            else:
                sources.append(source._replace(shuffle=number, read=0))
        return DataMix(sources, position, dropped=earlier) if len(earlier) < known else None
