"""What a codec is. Encoding may differ between CPUs. Decoding must give the same bits on all."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

Reader = Callable[[int, int], np.ndarray]
"""Gives a payload's values from one multiple of 64 to another, as fp32."""
LARGEST = 1e15
"""A value beyond this counts as not finite: its square would not be."""
STRETCH = 1 << 17
"""Values to work on at a time. Each pass over them stays in the cache, and holds Python's lock for little of it."""


class Codec(ABC):
    """It has no state, so any number of threads may use one."""

    name: str
    """As in `diloco.codec`."""
    memory: float | None
    """How much of the residual is carried into the next update; None if there is no residual."""
    stretch = STRETCH
    """Values to encode at a time. The payload is their bytes end to end."""

    @abstractmethod
    def size(self, count: int) -> int:
        """The most bytes that `count` values take."""

    def usual_size(self, count: int) -> int:
        return self.size(count)

    def needs_buffer(self, resets: bool) -> bool:
        """The weights cannot hold a residual that has to decay, or any if the island `resets` them in each round."""
        return self.memory is not None and (resets or self.memory < 1)

    @abstractmethod
    def encode(self, values: np.ndarray) -> np.ndarray:
        """The bytes of one stretch."""

    @abstractmethod
    def check(self, payload: np.ndarray, count: int) -> None:
        """Raises ValueError unless the payload is `count` finite values."""

    def squared_norm(self, payload: np.ndarray, count: int) -> float:
        """Of a payload that has been checked. It may be an estimate that errs low."""
        read = self.reader(payload, count)
        stretches = (read(start, min(start + STRETCH, count)) for start in range(0, count, STRETCH))
        return sum(float(np.einsum("i,i", values, values)) for values in stretches)

    @abstractmethod
    def reader(self, payload: np.ndarray, count: int) -> Reader:
        """For a payload that is this island's own, or has been checked."""


def to_bf16(values: np.ndarray) -> np.ndarray:
    """Rounds to the nearest, and ties to even."""
    bits = values.view(np.uint32)
    return ((bits + (0x7FFF + ((bits >> 16) & 1))) >> 16).astype("<u2")


def from_bf16(bits: np.ndarray) -> np.ndarray:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def largest_of_blocks(sizes: np.ndarray) -> np.ndarray:
    """Of each row of values that are not negative. Integers order as such floats do, and reduce faster."""
    starts = np.arange(0, sizes.size, sizes.shape[1])
    return np.maximum.reduceat(sizes.view(np.int32).ravel(), starts).view(np.float32)


def check_finite(values: np.ndarray) -> None:
    if len(values) and not (values.max() < LARGEST and values.min() > -LARGEST):
        raise ValueError("it holds values that are not finite")
