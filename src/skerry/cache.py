"""The folder for what can be made again: token stores, downloads and compiled kernels."""

import os
import time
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


def file_hash(path: str | Path) -> str:
    """Of its content. A large file is read once, and again only after it has been touched."""
    status = os.stat(path)
    stamp = (os.path.realpath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    note = cache_dir() / "hashes" / digest(*stamp)
    # A change within the clock's resolution would leave the stamp the same.
    settled = time.time() - status.st_ctime > 2
    remember = settled and status.st_size > 1 << 24
    if remember:
        with suppress(OSError):
            known = note.read_text()
            if len(known) == 32:  # Otherwise another process is still writing it.
                return known
    try:
        with open(path, "rb") as file:
            hashed = hash_stream(file)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path and its permissions.") from None
    if remember:
        note.parent.mkdir(exist_ok=True)
        note.write_text(hashed)
    return hashed
