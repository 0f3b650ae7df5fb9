"""One input file, here or at any fsspec URL: its format, its bytes and its fingerprint."""

import bz2
import gzip
import io
import logging
import lzma
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TypeVar

from skerry import bucket
from skerry.bucket import is_url
from skerry.cache import file_hash
from skerry.errors import InputError, RunError
from skerry.hashing import digest

log = logging.getLogger(__name__)
T = TypeVar("T")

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


def suffix(path: str) -> str:
    """A file's extension in lower case, behind any that only says it is compressed."""
    stem, last = os.path.splitext(path.lower())
    return os.path.splitext(stem)[1] if last in _COMPRESSED else last


def format_of(path: str) -> str | None:
    if re.search(r"idx3[-.]ubyte(\.\w+)?$", path.lower()):
        return "mnist"
    return _FORMATS.get(suffix(path))


def retried(action: Callable[[], T], what: str, retries: int) -> T:
    """Runs a remote read until it works. Each storage library has errors of its own, so any counts."""
    for attempt in range(retries + 1):
        try:
            return action()
        except (InputError, RunError):
            raise
        except ImportError as error:
            raise InputError(f"cannot read {what}: {error}.") from None
        except (FileNotFoundError, PermissionError) as error:
            reason = "there is no such file" if isinstance(error, FileNotFoundError) else "access is denied"
            raise InputError(f"cannot read {what}: {reason}. Check the URL and your credentials.") from None
        except Exception as error:
            if attempt == retries:
                raise RunError(f"cannot read {what}, after {attempt + 1} tries: {error}") from None
            pause = min(60.0, 0.5 * 2**attempt)
            log.warning("reading %s failed (%s). Trying again in %g s.", what, error, pause)
            time.sleep(pause)
    raise AssertionError


@dataclass(frozen=True)
class File:
    path: str
    size: int
    format: str
    version: str = ""
    """What a remote store says changes with the content."""

    def fingerprint(self) -> str:
        """Changes with the content."""
        return digest(self.path, self.size, self.version) if is_url(self.path) else file_hash(self.path)


def readable(path: str) -> io.BufferedReader:
    try:
        return open(path, "rb")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path and its permissions.") from None


def filesystem_of(url: str) -> tuple[Any, str]:
    """fsspec's file system for a URL, and the path in it. A bucket is read even without s3fs, gcsfs or adlfs."""
    import fsspec

    scheme = url.partition("://")[0]
    try:
        return fsspec.core.url_to_fs(url)
    except ImportError:
        if scheme not in bucket.SCHEMES:
            raise
    from obstore.fsspec import FsspecStore

    kind = type("FsspecStore", (FsspecStore,), {"protocol": scheme})
    filesystem = kind(scheme, **bucket.options_for(url))
    return filesystem, filesystem._strip_protocol(url)


def download(url: str, target: Path, retries: int) -> None:
    def fetch() -> None:
        filesystem, path = filesystem_of(url)
        filesystem.get_file(path, str(target))

    retried(fetch, url, retries)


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
        self._frame: Any = None
        self._left = memoryview(b"")
        """Decompressed, and not yet read."""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._left:
            between_frames = self._frame is None or self._frame.eof
            data = b""
            if between_frames and self._frame is not None:
                data = self._frame.unused_data
            if not data:
                data = self._raw.read(1 << 13)
            if not data:
                if between_frames:
                    return 0
                raise EOFError("it ends inside a frame")
            if between_frames:
                self._frame = self._decompressor.decompressobj()
            self._left = memoryview(self._frame.decompress(data))
        count = min(len(buffer), len(self._left))
        buffer[:count] = self._left[:count]
        self._left = self._left[count:]
        return count
