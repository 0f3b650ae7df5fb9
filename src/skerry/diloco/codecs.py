"""Updates as bytes. Decoding is one exact product a value, so every CPU gets the same bits from them.

A dense codec's payload is a row of equal records, one for each block of 64 values, so a share of it is a
range of bytes.
"""

from collections.abc import Callable

import numpy as np

from skerry.diloco.lanes import BLOCK

Reader = Callable[[int, int], np.ndarray]
"""Gives a payload's values from one multiple of 64 to another, as fp32."""
LARGEST = 1e15
"""A value beyond this counts as not finite: its square would not be."""


def to_bf16(values: np.ndarray) -> np.ndarray:
    bits = values.view(np.uint32)
    return ((bits + (0x7FFF + ((bits >> 16) & 1))) >> 16).astype("<u2")


def from_bf16(bits: np.ndarray) -> np.ndarray:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def check_finite(values: np.ndarray) -> None:
    if len(values) and not (values.max() < LARGEST and values.min() > -LARGEST):
        raise ValueError("it holds values that are not finite")


class Codec:
    """`none`: fp32 as it is."""

    record = 4 * BLOCK
    memory: float | None = None
    """How much of the error is carried into the next update; None if there is no error."""
    stretch = 1 << 15
    """Values to encode at a time, so that each pass over them stays in the cache."""

    def size(self, count: int) -> int:
        """The most bytes that `count` values take."""
        return count // BLOCK * self.record

    def encode(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The bytes, and what they will decode to."""
        return values.view(np.uint8), values

    def _decode(self, raw: np.ndarray) -> np.ndarray:
        return raw.view("<f4")

    def _sizes(self, raw: np.ndarray) -> np.ndarray:
        """Numbers that are finite if all the values are."""
        return self._decode(raw)

    def reader(self, payload: np.ndarray, count: int) -> Reader:
        """Raises ValueError unless the payload is `count` finite values."""
        if len(payload) != self.size(count):
            raise ValueError(f"it has {len(payload)} bytes in place of {self.size(count)}")
        check_finite(self._sizes(payload))
        return lambda start, stop: self._decode(payload[self.size(start) : self.size(stop)])


class Bf16(Codec):
    record, memory = 2 * BLOCK, 1.0

    def encode(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        bits = to_bf16(values)
        return bits.view(np.uint8), from_bf16(bits)

    def _decode(self, raw: np.ndarray) -> np.ndarray:
        return from_bf16(raw.view("<u2"))


class Int8(Codec):
    """A block's record is its values as whole multiples of a step, then that step in bf16."""

    record, memory, levels = BLOCK + 2, 1.0, 127

    def _pack(self, codes: np.ndarray) -> np.ndarray:
        return codes.view(np.uint8)

    def _unpack(self, packed: np.ndarray) -> np.ndarray:
        return packed.view(np.int8).astype(np.float32)

    def encode(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        blocks = values.reshape(-1, BLOCK)
        work = np.abs(blocks)
        # Integers order as positive floats do, and reduce faster. Rounding the step up keeps codes in range.
        largest = np.maximum.reduceat(work.view(np.int32).ravel(), np.arange(0, len(values), BLOCK))
        wanted = np.maximum(largest.view(np.float32) / np.float32(self.levels), np.float32(1e-30))
        bits = ((wanted.view(np.uint32) + 0xFFFF) >> 16).astype("<u2")
        step = from_bf16(bits)[:, None]
        np.rint(np.multiply(blocks, 1 / step, out=work), out=work)
        records = np.empty((len(blocks), self.record), np.uint8)
        records[:, :-2] = self._pack(work.astype(np.int8))
        records[:, -2:].view("<u2")[:, 0] = bits
        return records.ravel(), np.multiply(work, step, out=work).ravel()

    def _sizes(self, raw: np.ndarray) -> np.ndarray:
        return from_bf16(raw.reshape(-1, self.record)[:, -2:].view("<u2")[:, 0])

    def _decode(self, raw: np.ndarray) -> np.ndarray:
        codes = self._unpack(raw.reshape(-1, self.record)[:, :-2])
        return np.multiply(codes, self._sizes(raw)[:, None], out=codes).ravel()


class Int4(Int8):
    """Two values a byte, the first in the low half, each in two's complement."""

    record, levels = BLOCK // 2 + 2, 7

    def _pack(self, codes: np.ndarray) -> np.ndarray:
        pairs = codes.view("<u2") & 0x0F0F
        return (pairs | (pairs >> 4)).astype(np.uint8)

    def _unpack(self, packed: np.ndarray) -> np.ndarray:
        wide = packed.astype("<u2")
        pairs = ((wide << 4) | (wide << 8)) & 0xF0F0  # Each half at the top of a byte, to shift down with its sign.
        return (pairs.view(np.int8) >> 4).astype(np.float32)


def make_codec(name: str, topk: int = 224) -> Codec:
    from skerry.diloco.topk import TopK

    return TopK(topk) if name == "topk" else {"none": Codec, "bf16": Bf16, "int8": Int8, "int4": Int4}[name]()
