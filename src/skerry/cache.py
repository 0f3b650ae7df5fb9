"""The folder for what can be made again: token stores, downloads and compiled kernels."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from skerry.errors import InputError
from skerry.hashing import digest, hash_stream


def cache_dir() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("SKERRY_CACHE") or home / "skerry")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the cache {folder}: {error.strerror}. Set SKERRY_CACHE.") from None
    return folder


def remembered(stamp: str, find_hash: Callable[[], str]) -> str:
    """A hash that is worked out only once for each `stamp`."""
    note = cache_dir() / "hashes" / stamp
    with suppress(OSError):
        known = note.read_text()
        if len(known) == 32:  # Otherwise another process is still writing it.
            return known
    hashed = find_hash()
    note.parent.mkdir(exist_ok=True)
    note.write_text(hashed)
    return hashed


def version_of(status: os.stat_result) -> str:
    """Changes when a file does. Empty for one that is new, as a change within the clock's resolution would not show."""
    return str(status.st_mtime_ns + status.st_ctime_ns) if time.time() - status.st_ctime > 2 else ""


def file_hash(path: str | Path) -> str:
    """Of its content. A large file is read once, and again only after it has been touched."""

    def read() -> str:
        try:
            with open(path, "rb") as file:
                return hash_stream(file)
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}. Check the path and its permissions.") from None

    status = os.stat(path)
    if status.st_size > 1 << 24 and (version := version_of(status)):
        return remembered(digest(os.path.realpath(path), status.st_size, version), read)
    return read()
