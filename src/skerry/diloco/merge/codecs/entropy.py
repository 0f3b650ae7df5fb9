"""The entropy codec: coarse uniform steps that follow each block's RMS, and a Huffman code for what they give.

A payload is a frame for each stretch: the length of its codes, a byte for each block's step, and the codes as one
zstandard frame. Before that, a byte holds two codes: one from each half of the stretch, the first in its low bits.
"""

import struct
import threading
from typing import NamedTuple

import numpy as np
import zstandard

from skerry.arithmetic import ceil_div, round_up
from skerry.diloco.merge.codecs.interface import STRETCH, Codec, Reader, largest_of_blocks

COARSENESS = 2.0
_USUAL_BITS = {0.5: 3.16, 1.0: 2.2, 1.5: 1.68, 2.0: 1.37, 4.0: 0.68}
"""A value, by coarseness, as measured on normal values."""
BLOCK = 128
_LARGEST_CODE = 7
_LENGTH = struct.Struct("<I")
_ZSTD_OVERHEAD = 32
"""At most, since zstandard stores what it cannot shrink."""

# Steps are a quarter of a power of two apart. Written out, since `pow` differs between machines in its last bit.
_QUARTERS = np.array([1.0, 1.1892071, 1.4142135, 1.6817929], np.float32)
_STEP_OF_ONE = 160
STEPS = np.ldexp(np.tile(_QUARTERS, 64), (np.arange(256, dtype=np.int32) - _STEP_OF_ONE) // 4)


class _Coders(threading.local):
    """zstandard's are not for two threads at once."""

    def __init__(self) -> None:
        # The codes hardly repeat, so the search for matches is all but off, which leaves the Huffman stage.
        huffman = zstandard.ZstdCompressionParameters(
            strategy=zstandard.STRATEGY_FAST, window_log=17, hash_log=6, min_match=7, write_content_size=True
        )
        self.compressor = zstandard.ZstdCompressor(compression_params=huffman)
        self.decompressor = zstandard.ZstdDecompressor()


_coders = _Coders()


class Frame(NamedTuple):
    steps: np.ndarray
    """Indices into `STEPS`."""
    compressed: np.ndarray

    def pairs(self) -> np.ndarray:
        """Raises ValueError, before it allocates, unless there is a code for each value of its blocks."""
        try:
            size = zstandard.frame_content_size(self.compressed.data)
            if size != len(self.steps) * BLOCK // 2:
                raise ValueError(f"it has {size} bytes of codes for {len(self.steps)} blocks")
            return np.frombuffer(_coders.decompressor.decompress(self.compressed.data), np.int8)
        except zstandard.ZstdError as error:
            raise ValueError(f"its codes cannot be read: {error}") from None

    def values(self) -> np.ndarray:
        pairs = self.pairs()
        values = np.empty((2, len(pairs)), np.float32)
        # Each code goes to the top of a byte, where it keeps its sign and is 16 times as large.
        values[0] = pairs * np.int8(16)
        values[1] = pairs & np.int8(-16)
        blocks = values.reshape(-1, BLOCK)
        blocks *= STEPS[self.steps][:, None] / 16
        return values.ravel()


def frame_bytes(steps: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    compressed = _coders.compressor.compress(pairs.data)
    return np.frombuffer(b"".join([_LENGTH.pack(len(compressed)), steps.data, compressed]), np.uint8)


def frames_of(payload: np.ndarray, count: int) -> list[Frame]:
    frames = []
    at = 0
    for start in range(0, count, STRETCH):
        steps_at = at + _LENGTH.size
        codes_at = steps_at + ceil_div(min(STRETCH, count - start), BLOCK)
        if codes_at > len(payload):
            raise ValueError("it is cut short")
        at = codes_at + _LENGTH.unpack_from(payload.data, at)[0]
        frames.append(Frame(payload[steps_at:codes_at], payload[codes_at:at]))
    if at != len(payload):
        raise ValueError(f"it has {len(payload)} bytes in place of {at}")
    return frames


class Entropy(Codec):
    name = "entropy"
    memory = 1.0

    def __init__(self, coarseness: float) -> None:
        """A block's step is `coarseness` times its RMS."""
        self.coarseness = coarseness

    def size(self, count: int) -> int:
        blocks = ceil_div(count, BLOCK)
        return blocks * (1 + BLOCK // 2) + ceil_div(count, STRETCH) * (_LENGTH.size + _ZSTD_OVERHEAD)

    def usual_size(self, count: int) -> int:
        bits = np.interp(self.coarseness, list(_USUAL_BITS), list(_USUAL_BITS.values()))
        return round(count * float(bits) / 8)

    def _choose_steps(self, blocks: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        rms = np.sqrt(np.einsum("ij,ij->i", blocks, blocks) / BLOCK)
        # Without this bound, a block whose values are all of one size would round to zero in every round.
        wanted = np.minimum(self.coarseness * rms, 1.5 * largest_of_blocks(sizes))
        quarters = np.rint(4 * np.log2(np.maximum(wanted, STEPS[0])))
        return np.minimum(quarters + _STEP_OF_ONE, 255).astype(np.uint8)

    def encode(self, values: np.ndarray) -> np.ndarray:
        if len(values) % BLOCK:
            values = np.pad(values, (0, round_up(len(values), BLOCK) - len(values)))
        blocks = values.reshape(-1, BLOCK)
        work = np.abs(blocks)
        steps = self._choose_steps(blocks, work)
        np.rint(np.multiply(blocks, 1 / STEPS[steps][:, None], out=work), out=work)
        low, high = work.astype(np.int8).clip(-_LARGEST_CODE, _LARGEST_CODE).reshape(2, -1)
        return frame_bytes(steps, (low & 15) | (high * np.int8(16)))

    def check(self, payload: np.ndarray, count: int) -> None:
        for frame in frames_of(payload, count):
            frame.pairs()

    def squared_norm(self, payload: np.ndarray, count: int) -> float:
        """The steps follow the values' RMS, so they give it away. This is for the coarsest steps, and errs low."""
        steps = STEPS[np.concatenate([frame.steps for frame in frames_of(payload, count)])].astype(np.float64)
        return float(steps @ steps) * BLOCK / max(_USUAL_BITS) ** 2

    def reader(self, payload: np.ndarray, count: int) -> Reader:
        frames = frames_of(payload, count)

        def read(start: int, stop: int) -> np.ndarray:
            first = start // STRETCH
            stretches = [frame.values() for frame in frames[first : ceil_div(stop, STRETCH)]]
            values = stretches[0] if len(stretches) == 1 else np.concatenate([np.zeros(0, np.float32), *stretches])
            return values[start - first * STRETCH : stop - first * STRETCH]

        return read
