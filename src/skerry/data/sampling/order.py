"""Shuffles as pure functions of a seed and an index. None holds a table or any state.

Checkpoints rely on these values, so they use no library's random generator: those change between versions.
"""

import math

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
