"""One file of token ids, read in place at any width.

Reads are `pread`s and not a memory map: a shuffled run touches every page, and mapped pages would count
as the process's memory until it was as large as the data.
"""

import os
import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np

from skerry.arithmetic import ceil_div
from skerry.errors import InputError


@dataclass(frozen=True)
class IdFormat:
    """How ids lie in a file. A width that is no integer type is packed, most significant bit first."""

    bits: int
    order: Literal["little", "big"] = "little"
    offset: int = 0

    def __str__(self) -> str:
        return f"{self.bits}-bit {self.order}-endian"

    def span(self, start: int, stop: int) -> tuple[int, int]:
        """The first byte and the number of bytes that hold tokens [start, stop)."""
        first = start * self.bits // 8
        end = ceil_div(stop * self.bits, 8)
        return self.offset + first, end - first

    def decode(self, raw: bytes, start: int, count: int) -> np.ndarray:
        """Tokens [start, start + count), from the bytes that `span` names."""
        if self.bits in (8, 16, 32, 64):
            endian = "<" if self.order == "little" else ">"
            return np.frombuffer(raw, f"{endian}u{self.bits // 8}", count)
        # Each token lies inside the 64-bit word that starts at its first byte.
        first_bits = np.arange(count, dtype=np.int64) * self.bits + start * self.bits % 8
        word_at_each_byte = np.ndarray(len(raw) + 1, ">i8", raw + bytes(8), strides=(1,))
        words = word_at_each_byte[first_bits >> 3]
        bits_after = 64 - self.bits - (first_bits & 7)
        return (words >> bits_after) & ((1 << self.bits) - 1)


class TokenFile:
    """An open file of ids. It closes when the last reference goes.

    `ends` is where each document stops, if the format says; otherwise a document stops after `eos_id`.
    """

    def __init__(
        self, path: str, layout: IdFormat, tokens: int, eos_id: int | None, ends: np.ndarray | None = None
    ) -> None:
        self.path = path
        self.layout = layout
        self.tokens = tokens
        self.eos_id = eos_id
        self.ends = ends
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def read(self, start: int, stop: int) -> np.ndarray:
        first, size = self.layout.span(start, stop)
        raw = os.pread(self._descriptor, size, first)
        if len(raw) < size:
            raise InputError(f"{self.path} ends before token {stop:,}. It was cut short: restore it.")
        return self.layout.decode(raw, start, stop - start)

    def document(self, index: int) -> tuple[int, int]:
        """The first token of a document, and the one after its last."""
        assert self.ends is not None
        start = int(self.ends[index - 1]) if index else 0
        return start, int(self.ends[index])

    def mark_ends(self, start: int, ids: np.ndarray, marks: np.ndarray) -> None:
        """Set `marks` where `ids`, read from `start`, are the last of a document."""
        if self.eos_id is not None:
            np.equal(ids, self.eos_id, out=marks)
        elif self.ends is not None:
            low, high = self.ends.searchsorted([start, start + len(ids)], side="right")
            marks[self.ends[low:high] - start - 1] = True
        if start + len(ids) == self.tokens:  # No document runs on into another file.
            marks[-1] = True


class Shard(Hashable, Protocol):
    """Consecutive documents of a source. A streamed one may have to be fetched to answer."""

    name: str
    bytes: int

    def size(self, packed: bool) -> int:
        """Its tokens if `packed`, else its documents."""

    def has_conversations(self) -> bool: ...

    def open(self, packed: bool) -> TokenFile:
        """Its ids; with `ends` unless `packed`."""

    def fingerprint(self) -> str:
        """Changes with its content."""
