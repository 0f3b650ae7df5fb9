"""File locks, which only save work. On a cluster's shared disk they may hold within one node, or fail outright."""

import fcntl
import functools
import logging
import math
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from skerry.errors import InputError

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


def claim(folder: Path, key: str, stack: ExitStack) -> None:
    """Keeps other jobs out of the folder that a setting names, until `stack` closes."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        stack.enter_context(locked(folder / ".lock", seconds=2))
    except TimeoutError:
        raise InputError(f"another job is writing to {folder}. Stop it, or choose another {key}.") from None
    except OSError as error:
        raise InputError(f"cannot write to {key} = {str(folder)!r}: {error.strerror}. Choose another.") from None


def private(path: Path) -> Path:
    """A name beside it that no other writer has, on any machine. What is written there is then renamed."""
    return path.with_name(f"{path.stem}{PRIVATE}{secrets.token_hex(6)}{path.suffix}")
