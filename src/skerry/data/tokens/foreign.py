"""Other tools' token files, read in place: zeroband's, nanoGPT's, llm.c's, NumPy's and Megatron's."""

import itertools
import os
import struct
from collections.abc import Iterator

import numpy as np
import xxhash

from skerry.config.data import SourceConfig
from skerry.data.files import readable
from skerry.data.tokens.tokenfile import IdFormat, TokenFile
from skerry.data.tokens.tokenizer import Tokenizer
from skerry.errors import InputError
from skerry.storage.urls import without_query

_LLMC_BITS = {20240520: 16, 20240801: 32}
"""By the magic number of llm.c's header."""
_LLMC_HEADER_BYTES = 1024
_MEGATRON_BITS = {1: 8, 2: 8, 3: 16, 4: 32, 5: 64, 8: 16}
"""By the code that a Megatron index gives its dtype."""
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_COMPRESSED_MAGIC = (b"\x1f\x8b\x08", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ")
_CHUNK = 1 << 22
_SAMPLE_PLACES = 16
_SAMPLE_TOKENS = 1024


def index_of(path: str) -> str:
    name, query = without_query(path)
    return os.path.splitext(name)[0] + ".idx" + query


class TokenisedShard:
    """One such file, as a `tokenfile.Shard`. Opening it reads only its header and index."""

    def __init__(self, path: str, format: str, settings: SourceConfig, tokenizer: Tokenizer | None) -> None:
        self.name = path
        self.bytes = os.path.getsize(path)
        self.eos_id = tokenizer.eos_id if tokenizer and settings.eos_id is None else settings.eos_id
        """The id that ends a document, if anything says."""
        self._ends: np.ndarray | None = None
        """Where its documents end: from an index, or else from a scan when first needed."""

        with readable(path) as file:
            head = file.peek(12)[:12].ljust(12, b"\0")
        if head.startswith(_COMPRESSED_MAGIC):
            raise InputError(f"{path} is compressed, and token files are read in place. Unpack it.")
        magic, _version, llmc_tokens = struct.unpack("<3I", head)

        if format == "npy":
            self._layout, self.tokens = self._numpy()
        elif format == "megatron" or (format == "bin" and os.path.exists(index_of(path))):
            self._layout, self._ends = self._megatron(index_of(path))
            self.tokens = self.bytes * 8 // self._layout.bits
            self.eos_id = None  # The index says where documents end.
        elif format != "zeroband" and magic in _LLMC_BITS:
            self._layout = IdFormat(_LLMC_BITS[magic], "little", _LLMC_HEADER_BYTES)
            self.tokens = llmc_tokens
        else:
            self._layout = self._headerless(format, settings)
            self.tokens = self.bytes * 8 // self._layout.bits
        self._check_length()

    def _check_length(self) -> None:
        layout = self._layout
        first, size = layout.span(0, self.tokens)
        if first + size > self.bytes:
            raise InputError(f"{self.name} is too short for its {self.tokens:,} tokens. Fetch it again.")
        if layout.bits % 8 == 0 and (self.bytes - layout.offset) % (layout.bits // 8):
            raise InputError(f"{self.name} is not a whole number of {layout} tokens. Check data.token_bits.")

    def _headerless(self, format: str, settings: SourceConfig) -> IdFormat:
        """The layout that the settings give, or that the format implies."""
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
        return IdFormat(bits, "big" if order == "big" else "little")

    def _numpy(self) -> tuple[IdFormat, int]:
        """Its layout, and how many tokens it holds."""
        try:
            array = np.load(self.name, mmap_mode="r", allow_pickle=False)
        except (ValueError, EOFError) as error:
            raise InputError(f"{self.name} is not a NumPy array of ids: {error}") from None
        if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
            raise InputError(f"{self.name} must hold integers in C order, and holds {array.dtype}.")
        layout = IdFormat(array.itemsize * 8, "big" if array.dtype.byteorder == ">" else "little", array.offset)
        return layout, array.size

    def _megatron(self, index: str) -> tuple[IdFormat, np.ndarray]:
        """Its layout, and where its documents end.

        After its header, an index has each sequence's length in tokens (int32), each sequence's first byte (int64),
        and each document's first sequence (int64).
        """
        with readable(index) as file:
            header = file.read(_MEGATRON_HEADER.size).ljust(_MEGATRON_HEADER.size, b"\0")
        magic, _version, dtype_code, sequences, documents = _MEGATRON_HEADER.unpack(header)
        starts_at = _MEGATRON_HEADER.size + 4 * sequences
        documents_at = starts_at + 8 * sequences
        whole = os.path.getsize(index) >= documents_at + 8 * documents
        if magic != b"MMIDIDX\0\0" or dtype_code not in _MEGATRON_BITS or not whole:
            raise InputError(f"{index} is not a whole Megatron index of integer ids. Check data.format.")

        bits = _MEGATRON_BITS[dtype_code]
        tokens = self.bytes * 8 // bits
        starts = np.fromfile(index, "<i8", sequences, offset=starts_at) // (bits // 8)
        first_sequences = np.fromfile(index, "<i8", documents, offset=documents_at)
        if sequences:
            last_length = np.fromfile(index, "<i4", 1, offset=starts_at - 4)[0]
            if starts[-1] + last_length > tokens:
                raise InputError(f"{self.name} is shorter than {index} says. Fetch it again.")
        sequence_bounds = np.append(starts, tokens)
        document_bounds = np.unique(sequence_bounds[np.append(first_sequences, sequences)])
        return IdFormat(bits), document_bounds[document_bounds > 0]

    @property
    def knows_documents(self) -> bool:
        return self.eos_id is not None or self._ends is not None

    def lacks_ends(self) -> bool:
        """Whether no document ends in its first four million tokens."""
        return self.eos_id is not None and any(self.eos_id not in ids for ids, _ in itertools.islice(self.chunks(), 1))

    def chunks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """All its ids, a stretch at a time, each with the ends of the documents that end in it."""
        file = self.open(packed=True)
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

    def has_conversations(self) -> bool:
        return False

    def open(self, packed: bool) -> TokenFile:
        ends = self._ends if packed else self._document_ends()
        return TokenFile(self.name, self._layout, self.tokens, self.eos_id, ends)

    def sample(self) -> np.ndarray:
        """Ids from places spread evenly over the file."""
        file = self.open(packed=True)
        last_start = max(0, self.tokens - _SAMPLE_TOKENS)
        starts = np.linspace(0, last_start, _SAMPLE_PLACES).astype(np.int64).tolist()
        return np.concatenate([file.read(start, min(start + _SAMPLE_TOKENS, self.tokens)) for start in starts])

    def fingerprint(self) -> str:
        """Of all its ids if it is small, and else of its length and a sample."""
        hasher = xxhash.xxh3_128(str(self.tokens).encode())
        if self.tokens <= _CHUNK:
            for ids, _ in self.chunks():
                hasher.update(ids.astype("<u4").data)
        else:
            hasher.update(self.sample().astype("<u4").data)
        return hasher.hexdigest()
