"""File locks, which only save work. On a cluster's shared disk they may hold within one node, or fail outright."""

import fcntl
import functools
import logging
import math
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

log = logging.getLogger(__name__)
PRIVATE = "~"


@functools.cache
def _warn_once(folder: Path, reason: str | None) -> None:
    log.warning("%s has no file locks (%s), so Skerry does without.", folder, reason)


@contextmanager
def locked(path: Path, seconds: float = math.inf) -> Iterator[None]:
    """Raises TimeoutError if another process has it for longer than `seconds`."""
    deadline = time.monotonic() + seconds
    with open(path, "a") as file:
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise TimeoutError from None
                time.sleep(0.05)
            except OSError as error:
                _warn_once(path.parent, error.strerror)
                break
        yield


def private(path: Path) -> Path:
    """A name beside it that no other writer has, on any machine. What is written there is then renamed."""
    return path.with_name(f"{path.stem}{PRIVATE}{secrets.token_hex(6)}{path.suffix}")
