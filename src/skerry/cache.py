"""The folder for what can be made again: token stores, downloads and compiled kernels."""

import os
from pathlib import Path

from skerry.errors import InputError


def cache_dir() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("SKERRY_CACHE") or home / "skerry")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the cache {folder}: {error.strerror}. Set SKERRY_CACHE.") from None
    return folder
