"""Shuffles and data mixes as pure functions of a seed and an index. None holds a table or any state.

Checkpoints rely on these values, so they use no library's random generator: those change between versions.
"""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

_ROUNDS = 6


def scramble(values: np.ndarray) -> np.ndarray:
    """SplitMix64's output function, on uint64."""
    values = values * np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def permute(indices: np.ndarray, size: int, key: int) -> np.ndarray:
    """Where `indices` go under one permutation of range(size).

    A Feistel network permutes a square just above `size`; a value that lands outside goes through again.
    """
    side = np.uint64(math.isqrt(size - 1) + 1)
    keys = scramble(np.arange(_ROUNDS, dtype=np.uint64) + np.uint64(key))
    values = np.asarray(indices).astype(np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        left, right = np.divmod(values[pending], side)
        for round_key in keys:
            mixed = (left + scramble(right ^ round_key) % side) % side
            left = right
            right = mixed
        values[pending] = left * side + right
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)


class DataMix:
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
