"""One input file, here or at any fsspec URL: its format, its bytes and its fingerprint."""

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
from skerry.redaction import HIDDEN
from skerry.storage import bucket
from skerry.storage.bucket import is_url
from skerry.storage.locks import PRIVATE, private
from skerry.storage.retrying import retried

_SILENT_SECONDS = 60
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


def without_query(path: str) -> tuple[str, str]:
    """A URL up to its query or fragment, and those. In a path or a bucket's key they are ordinary characters."""
    match = re.fullmatch(r"(https?://[^?#]*)(.*)", path, re.IGNORECASE)
    return (match[1], match[2]) if match else (path, "")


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
    """What changes with the content: a remote store's word for it, or the times of a file here."""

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

    if f":{HIDDEN}@" in url or f"={HIDDEN}" in url:
        raise InputError(f"a run's folder keeps no password, so {url} lacks its own. Give that URL again.")
    scheme = url.partition("://")[0]
    if scheme in ("http", "https"):
        import aiohttp

        # Unless it is told, aiohttp gives a whole download five minutes, and ignores the proxy's variables.
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=_SILENT_SECONDS, sock_read=_SILENT_SECONDS)
        return fsspec.filesystem(scheme, client_kwargs={"timeout": timeout, "trust_env": True}), url
    try:
        return fsspec.core.url_to_fs(url)
    except ImportError:
        if scheme not in bucket.SCHEMES:
            raise
    from obstore.fsspec import FsspecStore

    kind = type("FsspecStore", (FsspecStore,), {"protocol": scheme})
    filesystem = kind(scheme, **bucket.options_for(url))
    return filesystem, filesystem._strip_protocol(url)


def _fetch_rest(filesystem: Any, url: str, target: Path) -> None:
    with open(target, "ab") as file:
        # A range counts the bytes as they are sent, so they must not be packed on the way.
        headers = {"Accept-Encoding": "identity"}
        if file.tell():  # With the last byte again, as a server refuses a range that is empty.
            file.truncate(file.seek(file.tell() - 1))
            headers["Range"] = f"bytes={file.tell()}-"
        # With no blocks and a size given, this is one plain request.
        with filesystem.open(url, block_size=0, size=1, headers=headers) as remote:
            if remote.r.status != 206:
                file.truncate(0)
            shutil.copyfileobj(remote, file, 1 << 20)


def download(url: str, target: Path, retries: int) -> None:
    """From a web server, it goes on from what `target` holds. Other stores' libraries do so within one call."""
    filesystem, path = retried(lambda: filesystem_of(url), url, 0)
    if not url.startswith(("http://", "https://")):
        retried(lambda: filesystem.get_file(path, str(target)), url, retries)
        return

    def fetch() -> bool:
        """False if it was cut off after getting further, which uses up no try."""
        before = target.stat().st_size if target.exists() else 0
        try:
            _fetch_rest(filesystem, url, target)
        except Exception:
            if target.stat().st_size <= before:
                raise
            return False
        return True

    while not retried(fetch, url, retries):
        pass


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
