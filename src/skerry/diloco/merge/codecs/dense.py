"""The codecs that keep every value. Decoding is one exact product a value.

A payload is a row of equal records, one for each block of 64 values. They encode to the same bits on any CPU.
"""

import numpy as np

from skerry.diloco.merge.codecs.interface import Codec, Reader, check_finite, from_bf16, largest_of_blocks, to_bf16
from skerry.diloco.merge.lanes import BLOCK


class Fp32(Codec):
    """The values as they are."""

    name = "none"
    record = 4 * BLOCK
    """Bytes a block."""
    memory: float | None = None

    def size(self, count: int) -> int:
        return count // BLOCK * self.record

    def encode(self, values: np.ndarray) -> np.ndarray:
        return values.view(np.uint8)

    def _decode(self, raw: np.ndarray) -> np.ndarray:
        return raw.view("<f4")

    def _sizes(self, raw: np.ndarray) -> np.ndarray:
        """Numbers that are finite if all the values are."""
        return self._decode(raw)

    def check(self, payload: np.ndarray, count: int) -> None:
        if len(payload) != self.size(count):
            raise ValueError(f"it has {len(payload)} bytes in place of {self.size(count)}")
        check_finite(self._sizes(payload))

    def reader(self, payload: np.ndarray, count: int) -> Reader:
        return lambda start, stop: self._decode(payload[self.size(start) : self.size(stop)])


class Bf16(Fp32):
    name = "bf16"
    record = 2 * BLOCK
    memory = 1.0

    def encode(self, values: np.ndarray) -> np.ndarray:
        return to_bf16(values).view(np.uint8)

    def _decode(self, raw: np.ndarray) -> np.ndarray:
        return from_bf16(raw.view("<u2"))


class Int8(Fp32):
    """A block's record is its values as whole multiples of a step, then that step in bf16."""

    name = "int8"
    record = BLOCK + 2
    memory = 1.0
    levels = 127

    def _pack(self, codes: np.ndarray) -> np.ndarray:
        return codes.view(np.uint8)

    def _unpack(self, packed: np.ndarray) -> np.ndarray:
        return packed.view(np.int8).astype(np.float32)

    def encode(self, values: np.ndarray) -> np.ndarray:
        blocks = values.reshape(-1, BLOCK)
        work = np.abs(blocks)
        wanted = np.maximum(largest_of_blocks(work) / np.float32(self.levels), np.float32(1e-30))
        bits = ((wanted.view(np.uint32) + 0xFFFF) >> 16).astype("<u2")  # Rounding the step up keeps codes in range.
        step = from_bf16(bits)[:, None]
        np.rint(np.multiply(blocks, 1 / step, out=work), out=work)
        records = np.empty((len(blocks), self.record), np.uint8)
        records[:, :-2] = self._pack(work.astype(np.int8))
        records[:, -2:].view("<u2")[:, 0] = bits
        return records.ravel()

    def _sizes(self, raw: np.ndarray) -> np.ndarray:
        return from_bf16(raw.reshape(-1, self.record)[:, -2:].view("<u2")[:, 0])

    def _decode(self, raw: np.ndarray) -> np.ndarray:
        codes = self._unpack(raw.reshape(-1, self.record)[:, :-2])
        return np.multiply(codes, self._sizes(raw)[:, None], out=codes).ravel()


class Int4(Int8):
    """Two values a byte, the first in the low half, each in two's complement."""

    name = "int4"
    record = BLOCK // 2 + 2
    levels = 7

    def _pack(self, codes: np.ndarray) -> np.ndarray:
        pairs = codes.view("<u2") & 0x0F0F
        return (pairs | (pairs >> 4)).astype(np.uint8)

    def _unpack(self, packed: np.ndarray) -> np.ndarray:
        wide = packed.astype("<u2")
        pairs = ((wide << 4) | (wide << 8)) & 0xF0F0  # Each half at the top of a byte, to shift down with its sign.
        return (pairs.view(np.int8) >> 4).astype(np.float32)
