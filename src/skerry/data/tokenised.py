"""Other tools' token files, read in place: zeroband's, nanoGPT's, llm.c's, NumPy's and Megatron's."""

import os
import struct
from collections.abc import Iterator

import numpy as np
import xxhash

from skerry.config.data import SourceConfig
from skerry.data.files import readable
from skerry.data.tokenfile import Layout, TokenFile
from skerry.errors import InputError

_LLMC_BITS = {20240520: 16, 20240801: 32}
_MEGATRON_BITS = {1: 8, 2: 8, 3: 16, 4: 32, 5: 64, 8: 16}
_CHUNK = 1 << 22


def index_of(path: str) -> str:
    return os.path.splitext(path)[0] + ".idx"


class TokenisedShard:
    def __init__(self, path: str, format: str, settings: SourceConfig, eos_id: int | None) -> None:
        self.name, self.bytes, self.eos_id = path, os.path.getsize(path), eos_id
        self._ends: np.ndarray | None = None
        with readable(path) as file:
            head = file.peek(12)[:12].ljust(12, b"\0")
            magic, _, count = struct.unpack("<3I", head)
            if head.startswith((b"\x1f\x8b\x08", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ")):
                raise InputError(f"{path} is compressed, and token files are read in place. Unpack it.")
            if format == "npy":
                self._layout, self.tokens = self._numpy()
            elif format == "megatron" or (format == "bin" and os.path.exists(index_of(path))):
                self._layout, self.tokens = self._megatron(index_of(path))
            elif format != "zeroband" and magic in _LLMC_BITS:
                self._layout, self.tokens = Layout(_LLMC_BITS[magic], "little", 1024), count
            else:
                self._layout = self._asked(format, settings)
                self.tokens = self.bytes * 8 // self._layout.bits
        if sum(self._layout.span(0, self.tokens)) > self.bytes:
            raise InputError(f"{path} is too short for its {self.tokens:,} tokens. Fetch it again.")
        if self._layout.bits % 8 == 0 and (self.bytes - self._layout.offset) % (self._layout.bits // 8):
            raise InputError(f"{path} is not a whole number of {self._layout} tokens. Check data.token_bits.")

    def _asked(self, format: str, settings: SourceConfig) -> Layout:
        bits = settings.token_bits or (16 if format == "nanogpt" else None)
        order = settings.byte_order or {"nanogpt": "little", "zeroband": "big"}.get(format)
        if bits and bits not in (16, 32):
            if order == "little" and bits != 8:
                raise InputError(f"{bits}-bit tokens are packed most significant bit first. Use byte_order big.")
            order = "big"
        if not bits or not order:
            raise InputError(
                f"{self.name} has no header. How wide are its tokens, and in which byte order? "
                "For zeroband set data.format = 'zeroband' and data.token_bits (16, or 17 for Llama 3). "
                "For nanoGPT set data.format = 'nanogpt'. Otherwise set data.token_bits and data.byte_order."
            )
        return Layout(bits, "big" if order == "big" else "little")

    def _numpy(self) -> tuple[Layout, int]:
        try:
            array = np.load(self.name, mmap_mode="r", allow_pickle=False)
        except (ValueError, EOFError) as error:
            raise InputError(f"{self.name} is not a NumPy array of ids: {error}") from None
        if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
            raise InputError(f"{self.name} must hold integers in C order, and holds {array.dtype}.")
        return Layout(array.itemsize * 8, "big" if array.dtype.byteorder == ">" else "little", array.offset), array.size

    def _megatron(self, index: str) -> tuple[Layout, int]:
        with readable(index) as file:
            magic, _, code, sequences, documents = struct.unpack("<9sQBQQ", file.read(34).ljust(34, b"\0"))
        whole = os.path.getsize(index) >= 34 + 12 * sequences + 8 * documents
        if magic != b"MMIDIDX\0\0" or code not in _MEGATRON_BITS or not whole:
            raise InputError(f"{index} is not a whole Megatron index of integer ids. Check data.format.")
        bits = _MEGATRON_BITS[code]
        tokens = self.bytes * 8 // bits
        starts = np.fromfile(index, "<i8", sequences, offset=34 + 4 * sequences) // (bits // 8)
        firsts = np.fromfile(index, "<i8", documents, offset=34 + 12 * sequences)
        if sequences and starts[-1] + np.fromfile(index, "<i4", 1, offset=30 + 4 * sequences)[0] > tokens:
            raise InputError(f"{self.name} is shorter than {index} says. Fetch it again.")
        ends = np.unique(np.append(starts, tokens)[np.append(firsts, sequences)])
        self._ends, self.eos_id = ends[ends > 0], None
        return Layout(bits), tokens

    @property
    def knows_documents(self) -> bool:
        return self.eos_id is not None or self._ends is not None

    def chunks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """All its ids, a stretch at a time, each with the ends of the documents that end in it."""
        file = self.open(True)
        for start in range(0, self.tokens, _CHUNK):
            ids = file.read(start, min(start + _CHUNK, self.tokens))
            marks = np.zeros(len(ids), bool)
            file.mark_ends(start, ids, marks)
            yield ids, np.flatnonzero(marks) + 1

    def _document_ends(self) -> np.ndarray:
        if self._ends is None:
            found = [ends + number * _CHUNK for number, (_, ends) in enumerate(self.chunks())]
            self._ends = np.concatenate([np.zeros(0, np.int64), *found])
        return self._ends

    def size(self, packed: bool) -> int:
        return self.tokens if packed else len(self._document_ends())

    def open(self, packed: bool) -> TokenFile:
        ends = self._ends if packed else self._document_ends()
        return TokenFile(self.name, self._layout, self.tokens, self.eos_id, ends)

    def sample(self) -> np.ndarray:
        """Ids from 16 places spread over the file."""
        file, starts = (
            self.open(True),
            np.linspace(0, max(0, self.tokens - 1024), 16).astype(np.int64).tolist(),
        )
        return np.concatenate([file.read(start, min(start + 1024, self.tokens)) for start in starts])

    def fingerprint(self) -> str:
        """Of all its ids if it is small, and else of its length and a sample."""
        hasher = xxhash.xxh3_128(str(self.tokens).encode())
        for ids in (ids for ids, _ in self.chunks()) if self.tokens <= _CHUNK else [self.sample()]:
            hasher.update(ids.astype("<u4").data)
        return hasher.hexdigest()
