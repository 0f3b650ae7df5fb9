"""Bytes from island to island. Objects never change and are sealed, so any source is as good as the store."""

import ipaddress
import logging
import math
import socket
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TypeVar

from skerry.config.diloco import DilocoConfig, join_address
from skerry.diloco.log.records import Link
from skerry.diloco.transport.client import Client
from skerry.diloco.transport.probe import LEAST_BYTES, LEAST_SECONDS, MOST_BYTES, revised
from skerry.diloco.transport.secret import VARIABLE, read_secret
from skerry.diloco.transport.store import Store
from skerry.errors import InputError, Unavailable

log = logging.getLogger(__name__)
T = TypeVar("T")
_ZEROS = "zeros"
"""The key of what a link is measured with."""
_PEER_TIMEOUT = 5.0
"""Seconds with no progress, after which the store is asked instead."""
_SECONDS_TO_MEASURE_AGAIN = 600.0
_SECONDS_TO_DIAL_AGAIN = 60.0
_ALLOWANCE = 1.25
"""An island may be this many times slower than the store, since reading from it leaves the store's link to others."""


def endpoint(config: DilocoConfig) -> tuple[str, str]:
    """The address to listen on, and the host to tell the others. Refuses what is unsafe or unreachable."""
    import psutil

    bind = config.bind
    interfaces = psutil.net_if_addrs()
    if bind in interfaces:
        found = sorted((a.family, a.address) for a in interfaces[bind] if a.family in (socket.AF_INET, socket.AF_INET6))
        bind = found[0][1] if found else bind
    try:
        address = ipaddress.ip_address(bind)
    except ValueError:
        raise InputError(
            f"diloco.bind = {config.bind!r} is neither an IP address nor an interface that has one. "
            f"The interfaces here are {', '.join(interfaces)}."
        ) from None

    if not address.is_loopback and not read_secret(config.secret_file) and not config.insecure:
        raise InputError(
            f"diloco.bind = {config.bind!r} would let anyone who can reach it read the model's updates. "
            f"Give every island the same {VARIABLE}, or set diloco.insecure = true."
        )
    if address.is_unspecified and not config.advertise:
        raise InputError(f"diloco.bind = {bind!r} is no address to connect to. Set diloco.advertise as well.")
    return bind, config.advertise or bind


class Serving:
    """Serves a rank's objects of the latest merge. For any thread."""

    def __init__(self, config: DilocoConfig, store: Store, rank: int) -> None:
        from skerry.diloco.transport.server import Server, listen, range_routes  # Other islands do without aiohttp.

        self._bytes = store.bytes
        self._objects: dict[str, bytes] = {}
        bind, advertised = endpoint(config)
        fix = "Check that diloco.bind is this machine's, and that diloco.port is free."
        listener = listen(bind, config.port + rank if config.port else 0, fix)
        self.address = join_address(advertised, listener.getsockname()[1])
        self._server = Server(listener, range_routes(self._read), store.credentials)

    def add(self, key: str, sealed: bytes) -> None:
        self._objects[key] = sealed

    def clear(self) -> None:
        self._objects = {}

    def _read(self, key: str, start: int, stop: int) -> memoryview | None:
        sealed = bytes(min(stop, MOST_BYTES)) if key == _ZEROS else self._objects.get(key)
        if sealed is None:
            return None
        content = memoryview(sealed)[start:stop]
        with self._bytes.paced(len(content)):
            return content

    def close(self) -> None:
        self._server.close()


def measure(remote: Client, most_bytes: int) -> Link:
    """Fetches ever more, until that takes a quarter of a second. Raises Unavailable."""

    def timed(size: int) -> float:
        started = time.monotonic()
        if remote.get_range(_ZEROS, 0, size) is None:
            raise Unavailable("what answers there is no island")
        return time.monotonic() - started

    round_trip = min(timed(0) for _ in range(3))
    size = LEAST_BYTES
    while True:
        seconds = max(timed(size) - round_trip, LEAST_SECONDS)
        if seconds >= 0.25 or 4 * size > min(most_bytes, MOST_BYTES):
            return Link(0, size / seconds, round_trip)
        size *= 4


def _seconds(link: Link, size: int) -> float:
    return link.round_trip + size / max(1.0, link.down)


def _after_reading(link: Link, size: int, started: float) -> Link:
    return link._replace(down=revised(link.down, size, time.monotonic() - started, link.round_trip))


@dataclass
class _Peer:
    remote: Client
    link: Link | None = None
    """None until it is measured, and while it cannot be reached."""
    measure_at: float = 0.0
    was_reported: bool = False


class Sources:
    """Reads each object from its island or from the store, whichever has been quicker. For any thread.

    Links are measured in the background, so an island that cannot be reached holds up no merge.
    """

    def __init__(self, config: DilocoConfig, store: Store, update_bytes: int) -> None:
        self.store_link = Link(1.0, 1.0, 0.0)
        self._store = store
        self._config = config
        self._update_bytes = update_bytes
        self._peers: dict[str, _Peer] = {}

    def meet(self, addresses: Collection[str]) -> None:
        """Call with those of all who serve now."""
        timeout = min(_PEER_TIMEOUT, self._config.stall_timeout)
        self._peers = {
            address: self._peers.get(address) or _Peer(Client(address, self._store.credentials, timeout))
            for address in addresses
        }
        for peer in self._peers.values():
            if time.monotonic() >= peer.measure_at:
                peer.measure_at = math.inf
                threading.Thread(target=self._measure, args=(peer,), daemon=True, name="skerry-measure").start()

    def _measure(self, peer: _Peer) -> None:
        try:
            peer.link = measure(peer.remote, self._update_bytes)
            peer.measure_at = time.monotonic() + _SECONDS_TO_MEASURE_AGAIN
        except (Unavailable, ValueError) as error:
            self._give_up_on(peer, error)

    def _give_up_on(self, peer: _Peer, error: Exception) -> None:
        peer.link = None
        peer.measure_at = time.monotonic() + _SECONDS_TO_DIAL_AGAIN
        if not peer.was_reported:
            peer.was_reported = True
            log.info("The island at %s is read through the store: %s.", peer.remote.where, error)

    def read(self, address: str | None, key: str, start: int, stop: int, check: Callable[[memoryview], T]) -> T:
        """`check` opens the bytes, and raises ValueError for bad ones. Only the store's failures are raised."""
        peer = self._peers.get(address or "")
        link = peer.link if peer else None
        if peer and link and self._is_quicker(link, stop - start):
            started = time.monotonic()
            try:
                if (raw := self._store.bytes.note_received(peer.remote.get_range(key, start, stop))) is not None:
                    peer.link = _after_reading(link, len(raw), started)
                    return check(raw)
            except (Unavailable, ValueError) as error:
                self._give_up_on(peer, error)

        started = time.monotonic()
        raw = self._store.get_range(key, start, stop)
        if raw is None:
            raise ValueError(f"{key} is missing")
        self.store_link = _after_reading(self.store_link, len(raw), started)
        return check(raw)

    def _is_quicker(self, link: Link, size: int) -> bool:
        return not self._config.follow_links or _seconds(link, size) < _ALLOWANCE * _seconds(self.store_link, size)
