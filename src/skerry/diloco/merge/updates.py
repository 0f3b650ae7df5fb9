"""A lane's updates: encoding one, summing several, and the result that every island takes the outer step with.

Sums use NumPy's separately rounded fp32 operations in a fixed order, and no reduction, so that different CPUs get the
same bits.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from skerry.diloco.log.records import OuterStep
from skerry.diloco.merge import fused
from skerry.diloco.merge.codecs.entropy import Entropy
from skerry.diloco.merge.codecs.interface import LARGEST, STRETCH, Codec, Reader

f32 = np.float32
_SAMPLE = 1 << 14
_NOTHING = np.zeros(0, np.uint8)


def stretches(count: int, size: int = STRETCH) -> Iterator[slice]:
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def squared_norm_of(values: np.ndarray) -> float:
    return float(np.einsum("i,i", values, values))


class Update(NamedTuple):
    codec: Codec
    payload: np.ndarray
    squared_norm: float
    """Infinite, with no payload, if the update is not finite."""
    sent: np.ndarray
    """The island's weights that it came of. Merging it turns them into the change to land."""


def add_error(values: np.ndarray, error: np.ndarray, codec: Codec) -> None:
    values += error if codec.memory == 1 else error * f32(codec.memory or 0)


def _encode_stretch(
    codec: Codec, weights: np.ndarray, sent: np.ndarray, error: np.ndarray | None
) -> tuple[np.ndarray, float]:
    """Its bytes, and its squared norm."""
    if isinstance(codec, Entropy) and error is None and (library := fused.kernels()):
        return fused.encode(library, codec, weights, sent)
    values = weights - sent
    squared_norm = squared_norm_of(values)
    if not squared_norm < LARGEST:
        return _NOTHING, math.inf
    if error is not None:
        add_error(values, error, codec)
        squared_norm = squared_norm_of(values)
    return codec.encode(values), squared_norm


def encode_update(codec: Codec, weights: np.ndarray, sent: np.ndarray, error: np.ndarray | None) -> Update:
    """The global `weights` minus the island's own, with an error buffer's content added."""
    pieces = []
    squared_norm = 0.0
    with np.errstate(all="ignore"):
        for part in stretches(len(weights), codec.stretch):
            piece, squares = _encode_stretch(codec, weights[part], sent[part], None if error is None else error[part])
            pieces.append(piece)
            squared_norm += squares
            if not squared_norm < LARGEST:
                return Update(codec, _NOTHING, math.inf, sent)
    return Update(codec, np.concatenate(pieces), squared_norm, sent)


def sample_of(weights: np.ndarray, sent: np.ndarray) -> np.ndarray:
    """The start of a lane's update."""
    return weights[:_SAMPLE] - sent[:_SAMPLE]


def agreement_of(update: Update, true: np.ndarray) -> np.ndarray:
    """The dot products of a `true` sample with what others will decode of it, and of each of the two with itself."""
    decoded = update.codec.reader(update.payload, len(update.sent))(0, len(true))
    return np.array([np.einsum("i,i", true, decoded), squared_norm_of(true), squared_norm_of(decoded)], np.float64)


class Summand(NamedTuple):
    """`weight` times a lane's payload. It stays encoded."""

    codec: Codec
    weight: float
    payload: np.ndarray


def reader_of_sum(summands: Sequence[Summand], length: int) -> Reader:
    """It adds them in the order given."""
    terms = [(own.weight, own.codec.reader(own.payload, length)) for own in summands]

    def read(start: int, stop: int) -> np.ndarray:
        summed = np.zeros(stop - start, np.float32)
        for weight, read_term in terms:
            summed += read_term(start, stop) * f32(weight)
        return summed

    return read


def encode_sum(codec: Codec, summands: Sequence[Summand], length: int) -> np.ndarray:
    read = reader_of_sum(summands, length)
    return np.concatenate([codec.encode(read(part.start, part.stop)) for part in stretches(length, codec.stretch)])


class Result(NamedTuple):
    """All that it takes to move a lane on by one version. The step's learning rate is the lane's own."""

    step: OuterStep
    summands: list[Summand]
    vectors: slice = slice(0)
    """Where the lane has its vectors."""
