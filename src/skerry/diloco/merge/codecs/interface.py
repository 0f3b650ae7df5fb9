"""What a codec is. Encoding may differ between CPUs. Decoding must give the same bits on all."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

Reader = Callable[[int, int], np.ndarray]
"""Gives a payload's values from one multiple of 64 to another, as fp32."""
LARGEST = 1e15
"""A value beyond this counts as not finite: its square would not be."""
STRETCH = 1 << 15
"""Values to work on at a time, so that each pass over them stays in the cache."""


class Codec(ABC):
    memory: float | None
    """How much of the error is carried into the next update; None if there is no error."""
    stretch = STRETCH
    """Values to encode at a time. The payload is their bytes end to end."""

    @abstractmethod
    def size(self, count: int) -> int:
        """The most bytes that `count` values take."""

    @abstractmethod
    def encode(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The bytes, and what they will decode to."""

    @abstractmethod
    def reader(self, payload: np.ndarray, count: int) -> Reader:
        """Raises ValueError unless the payload is `count` finite values."""


def to_bf16(values: np.ndarray) -> np.ndarray:
    """Rounds to the nearest, and ties to even."""
    bits = values.view(np.uint32)
    return ((bits + (0x7FFF + ((bits >> 16) & 1))) >> 16).astype("<u2")


def from_bf16(bits: np.ndarray) -> np.ndarray:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def check_finite(values: np.ndarray) -> None:
    if len(values) and not (values.max() < LARGEST and values.min() > -LARGEST):
        raise ValueError("it holds values that are not finite")
