"""One input file, here or at a URL: its format, its bytes and its fingerprint."""

import bz2
import gzip
import io
import lzma
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple
from urllib.parse import parse_qsl, unquote

from skerry.cache import file_hash
from skerry.errors import InputError
from skerry.hashing import digest
from skerry.storage.bucket import is_url
from skerry.storage.locks import PRIVATE, private
from skerry.storage.urls import download, without_query

_ABANDONED_SECONDS = 24 * 3600

_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst", ".py"), "text"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather", ".ipc"), "arrow"),
    ".bin": "bin",
    ".npy": "npy",
}


def _names_in(path: str) -> list[str]:
    """What may be a file's name, the likeliest first: a web address may have it in its query."""
    name, query = without_query(path.partition("::")[0] if is_url(path) else path)
    return [unquote(name) if is_url(name) else name, *(value for _, value in parse_qsl(query[1:]))]


def suffix(path: str) -> str:
    """A file's extension in lower case, behind any that only says it is compressed."""
    suffixes = []
    for name in _names_in(path):
        stem, last = os.path.splitext(name.lower())
        suffixes.append(os.path.splitext(stem)[1] if last in _COMPRESSED else last)
    return next((own for own in suffixes if own in _FORMATS), suffixes[0])


def format_of(path: str) -> str | None:
    if (plain := _FORMATS.get(path[path.rfind(".") :])) and "://" not in path:  # A folder may have a million.
        return plain
    if "ubyte" in path and re.search(r"idx3[-.]ubyte(\.\w+)?$", without_query(path)[0].lower()):
        return "mnist"
    return _FORMATS.get(suffix(path))


class File(NamedTuple):
    path: str
    size: int
    format: str
    version: str = ""
    """What changes with the content: a server's word for it, or the times of a file here."""

    def fingerprint(self) -> str:
        """Changes with the content."""
        return digest(self.path, self.size, self.version) if is_url(self.path) else file_hash(self.path)


def readable(path: str) -> io.BufferedReader:
    try:
        return open(path, "rb")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path and its permissions.") from None


@contextmanager
def fetched(file: File, folder: Path, retries: int) -> Iterator[Path]:
    """A remote file, in `folder` for as long as this is open. A download that was killed or failed is taken up."""
    name = f".download-{file.fingerprint()}"
    own = private(folder / name).with_suffix(".bin")
    with suppress(OSError, ValueError):
        # Its process may be alive on another machine, so the file is copied.
        earlier = max(folder.glob(f"{name}{PRIVATE}*.bin"), key=os.path.getsize)
        shutil.copyfile(earlier, own)
    download(file.path, own, retries)
    try:
        yield own
    finally:
        for path in folder.glob(".download-*"):
            with suppress(FileNotFoundError):
                if path.stem == own.stem or time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                    path.unlink()


@contextmanager
def unpacked(path: str, name: str) -> Iterator[io.BufferedReader]:
    """A local file's bytes, decompressed if its first ones say that it is compressed."""
    import zlib

    import zstandard

    with readable(path) as raw:
        head = raw.peek(10)
        file: Any = raw
        if head.startswith(b"\x1f\x8b"):
            file = gzip.open(raw)  # noqa: SIM115
        elif head.startswith(b"\x28\xb5\x2f\xfd") or head[1:4] == b"\x2a\x4d\x18":  # A frame, or a skippable one.
            file = _Zstd(raw, zstandard.ZstdDecompressor(max_window_size=1 << 31))
        elif re.match(rb"BZh[1-9](1AY&SY|\x17rE8P)", head):
            file = bz2.open(raw)  # noqa: SIM115
        elif head.startswith(b"\xfd7zXZ\0"):
            file = lzma.open(raw)  # noqa: SIM115
        try:
            yield raw if file is raw else io.BufferedReader(file, 1 << 16)
        except (EOFError, OSError, zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
            raise InputError(f"{name} is cut short or damaged: {error}. Fetch it again.") from None


class _Zstd(io.RawIOBase):
    """zstandard's own reader takes a cut file for a whole one."""

    def __init__(self, raw: IO[bytes], decompressor: Any) -> None:
        self._raw = raw
        self._decompressor = decompressor
        self._frame = decompressor.decompressobj()
        self._left = memoryview(b"")
        """Decompressed, and not yet read."""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._left:
            data = self._frame.unused_data or self._raw.read(1 << 13)  # Only an ended frame leaves data unused.
            if self._frame.eof:
                if not data:
                    return 0
                self._frame = self._decompressor.decompressobj()
            elif not data:
                raise EOFError("it ends inside a frame")
            self._left = memoryview(self._frame.decompress(data))
        count = min(len(buffer), len(self._left))
        buffer[:count] = self._left[:count]
        self._left = self._left[count:]
        return count
