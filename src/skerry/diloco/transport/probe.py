"""Trying a store before a run is trusted to it, and measuring the link to it."""

import math
import os
import secrets
import threading
import time
from contextlib import suppress

from skerry.diloco.log.records import Link
from skerry.diloco.transport.threads import in_parallel
from skerry.errors import InputError, Unavailable
from skerry.storage.bucket import Objects

_RACES = 3
_RACERS = 6
_TINY_OBJECTS = 4
LEAST_BYTES = 1 << 16
"""Fewer say more about the hosts than about the link."""
MOST_BYTES = 1 << 22
LEAST_SECONDS = 1e-4


def _has_one_winner(bucket: Objects, key: str) -> bool:
    """Some servers check and then write, with no lock. Others ignore the condition."""
    start = threading.Barrier(_RACERS)

    def race(number: int) -> bool:
        start.wait()
        with suppress(Unavailable):  # R2 throttles the losers.
            return bucket.create(key, bytes([number]))
        return False

    winners = [number for number, won in enumerate(in_parallel(race, range(_RACERS), _RACERS)) if won]
    if not winners:
        bucket.create(key, b"alone")  # If none can win, this raises the reason.
    first = bucket.get(key, LEAST_BYTES)
    if first is None:
        raise Unavailable("an object that was written cannot be read")
    is_taken = True
    with suppress(Unavailable):
        is_taken = not bucket.create(key, b"late")
    return is_taken and (not winners or winners == list(first)) and bucket.get(key, LEAST_BYTES) == first


def _measure(bucket: Objects, key: str, most_bytes: int) -> Link:
    """Sends ever more, until that takes a quarter of a second."""

    def timed(size: int) -> tuple[float, float]:
        started = time.monotonic()
        bucket.put(f"{key}-{size}", os.urandom(size))
        stored = time.monotonic()
        bucket.get(f"{key}-{size}", size)
        return stored - started, time.monotonic() - stored

    # The round trip sets the delay for the whole job, so one slow request on a busy host must not count.
    least_up, least_down = map(min, zip(*map(timed, range(1, _TINY_OBJECTS + 1)), strict=True))
    size = LEAST_BYTES
    while True:
        up, down = timed(size)
        up = max(up - least_up, LEAST_SECONDS)
        down = max(down - least_down, LEAST_SECONDS)
        if up >= 0.25 or 4 * size > min(most_bytes, MOST_BYTES):
            return Link(round(size / up), round(size / down), round((least_up + least_down) / 2, 4))
        size *= 4


def probe(bucket: Objects, most_bytes: int) -> Link:
    """Uses every right that a run needs. Raises Unavailable, or InputError."""
    no_condition = InputError(
        f"the store {bucket.where} cannot create an object only if it is absent, and islands agree by that. "
        "Use S3, R2, GCS, Azure, MinIO or a folder."
    )
    prefix = f"probes/{secrets.token_hex(6)}"
    bucket.put(f"{prefix}/plain", b"")
    try:
        if not all(_has_one_winner(bucket, f"{prefix}/race-{number}") for number in range(_RACES)):
            raise no_condition
        return _measure(bucket, f"{prefix}/link", most_bytes)
    except Unavailable as error:
        raise no_condition if error.denied and str(error).startswith(("400", "501")) else error from None
    finally:
        bucket.delete(list(bucket.sizes(prefix)))


def revised(rate: float, size: int, seconds: float, round_trip: float) -> float:
    """A rate after a transfer. It goes half-way, so that one odd merge does not move the delay."""
    if size < LEAST_BYTES:
        return rate
    return round(math.sqrt(rate * size / max(seconds - round_trip, LEAST_SECONDS)))
