"""Measuring the link from another island: by a probe, and later from the updates that come over it."""

import math
import time
from collections.abc import Sequence

from skerry.diloco.direct.all_reduce import Traffic
from skerry.diloco.direct.blobs import MAX_PROBE, PROBE_KEY
from skerry.diloco.direct.network import Fetcher, Request, fetch_one
from skerry.diloco.plan.messages import Link

_LEAST_BYTES = 1 << 16
"""Fewer say more about the hosts than about the link."""
_LEAST_SECONDS = 1e-4


def probe(fetcher: Fetcher, address: str, most_bytes: int) -> Link:
    """Fetches ever more, until that takes a quarter of a second."""

    def timed(size: int) -> float:
        started = time.monotonic()
        fetch_one(fetcher, Request(address, PROBE_KEY, size, stop=size))
        return time.monotonic() - started

    round_trip = min(timed(0) for _ in range(4))
    size = _LEAST_BYTES
    while True:
        seconds = max(timed(size) - round_trip, _LEAST_SECONDS)
        if seconds >= 0.25 or 4 * size > min(most_bytes, MAX_PROBE):
            return Link(round(size / seconds), round(round_trip, 4))
        size *= 4


def revised(link: Link | None, ranks: Sequence[Traffic]) -> Link | None:
    """A link after a turn in which the island's ranks had this traffic over it."""
    rate, round_trip = link or Link(0.0, 0.0)
    size = sum(traffic.bytes for traffic in ranks)
    if size >= _LEAST_BYTES:
        seconds = max(traffic.seconds for traffic in ranks) - round_trip
        seen = size / max(seconds, _LEAST_SECONDS)
        rate = round(math.sqrt(seen * (rate or seen)))  # Half-way, so that one odd turn does not move the shares.
    return Link(rate, round_trip) if rate else None
