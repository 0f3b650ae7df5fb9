"""Fetching blobs from other islands: over several connections, with sizes checked, and never for ever."""

import json
import queue
import struct
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from skerry.diloco.secret import SERVER_NAME, Keys
from skerry.diloco.server import DATA, LACKING, LIMITS, METHOD, SIZE, WAITING, grpc

_A_CONNECTION = 1 << 18
"""Bytes that are worth opening another stream for."""


class Want(NamedTuple):
    address: str
    key: str
    limit: int
    """The most bytes to accept."""
    start: int = 0
    stop: int | None = None
    tag: Any = None


class FetchError(Exception):
    def __init__(self, address: str, reason: str, lacking: bool = False) -> None:
        super().__init__(f"{address}: {reason}")
        self.address, self.lacking = address, lacking


def _blobs(frames: Iterator[bytes], wants: Sequence[Want], heard: dict[str, float]) -> Iterator[tuple[Want, Any]]:
    for want in wants:
        blob, filled = None, 0
        while blob is None or filled < len(blob):
            frame = next(frames, b"")
            heard[want.address] = time.monotonic()
            kind, body = frame[:1], memoryview(frame)[1:]
            if kind == LACKING:
                raise FetchError(want.address, f"it does not have {want.key}", lacking=True)
            if kind == WAITING:
                continue
            if kind == SIZE and blob is None and len(body) >= 8:
                size, body = struct.unpack("<Q", body[:8])[0], body[8:]
                if size > want.limit:
                    raise FetchError(want.address, f"{want.key} is {size} bytes, and may be {want.limit}")
                blob = np.empty(size, np.uint8)
            elif kind != DATA or blob is None:
                raise FetchError(want.address, "its answer is cut or malformed")
            if len(body) > len(blob) - filled:
                raise FetchError(want.address, f"{want.key} is longer than announced")
            blob[filled : filled + len(body)] = np.frombuffer(body, np.uint8)
            filled += len(body)
        yield want, blob


class Client:
    """For any number of threads."""

    def __init__(self, keys: Keys | None, connections: int, stall_timeout: float) -> None:
        self._connections, self._timeout = connections, stall_timeout
        self._credentials = keys and grpc.ssl_channel_credentials(*keys.certificates())
        self._channels: dict[tuple[str, int], Any] = {}
        self._lock = threading.Lock()
        self._closed = False

    def _channel(self, address: str, number: int) -> Any:
        options = [
            *LIMITS,
            ("grpc.use_local_subchannel_pool", 1),  # Otherwise the channels would share one connection.
            ("grpc.enable_http_proxy", 0),
            ("grpc.http2.lookahead_bytes", 1 << 23),
        ]
        with self._lock:
            if (address, number) not in self._channels:
                target = f"dns:///{address}"
                self._channels[address, number] = (
                    grpc.secure_channel(
                        target, self._credentials, [*options, ("grpc.ssl_target_name_override", SERVER_NAME)]
                    )
                    if self._credentials
                    else grpc.insecure_channel(target, options)
                )
            return self._channels[address, number]

    def keep(self, wanted: Callable[[str], bool]) -> None:
        """Closes the connections to all other addresses."""
        with self._lock:
            gone = [key for key in self._channels if not wanted(key[0])]
            channels = [self._channels.pop(key) for key in gone]
        for channel in channels:
            channel.close()

    def fetch(self, *batches: Sequence[Want]) -> Iterator[tuple[Want, np.ndarray]]:
        """Yields the blobs as they arrive. Within a batch each peer's come in order; batches run side by side.

        Raises FetchError when a peer fails, or has sent nothing for the stall timeout.
        """
        arrived: queue.SimpleQueue[Any] = queue.SimpleQueue()
        heard: dict[str, float] = {}
        owed: dict[str, int] = {}
        calls = []

        def receive(call: Any, wants: Sequence[Want]) -> None:
            try:
                for item in _blobs(call, wants, heard):
                    arrived.put(item)
                next(call, None)
            except (FetchError, grpc.RpcError) as error:
                code = error.code().name.lower() if isinstance(error, grpc.RpcError) else ""
                arrived.put(FetchError(wants[0].address, code) if code else error)

        try:
            for number, wants in (stream for batch in batches for stream in self._streams(batch)):
                address = wants[0].address
                request = json.dumps([self._timeout / 4, [[want.key, want.start, want.stop] for want in wants]])
                heard[address], owed[address] = time.monotonic(), owed.get(address, 0) + len(wants)
                try:
                    calls.append(self._channel(address, number).unary_stream(METHOD)(request.encode()))
                except ValueError:
                    raise FetchError(address, "the connection was closed") from None
                threading.Thread(target=receive, args=(calls[-1], wants), daemon=True, name="skerry-fetch").start()
            while any(owed.values()):
                item = self._next(arrived, heard, owed)
                owed[item[0].address] -= 1
                yield item
            calls.clear()
        except FetchError as error:
            if not error.lacking:  # gRPC would wait ever longer before it tried this address again.
                self.keep(error.address.__ne__)
            raise
        finally:
            for call in calls:
                call.cancel()

    def _next(self, arrived: "queue.SimpleQueue[Any]", heard: dict[str, float], owed: dict[str, int]) -> Any:
        while True:
            before = time.monotonic()
            try:
                item = arrived.get(timeout=self._timeout / 10)
            except queue.Empty:
                item = None
            if isinstance(item, FetchError):
                raise item
            now = time.monotonic()
            if now - before > self._timeout / 2:  # This process was frozen; that is not the peers' silence.
                heard |= dict.fromkeys(heard, now)
            if item:
                return item
            for address, count in owed.items():
                if count and (self._closed or now - heard[address] > self._timeout):
                    raise FetchError(address, f"nothing came for {self._timeout:g} s")

    def _streams(self, wants: Sequence[Want]) -> Iterator[tuple[int, list[Want]]]:
        peers: dict[str, list[Want]] = {}
        for want in wants:
            peers.setdefault(want.address, []).append(want)
        for own in peers.values():
            count = max(1, min(self._connections, len(own), sum(want.limit for want in own) // _A_CONNECTION))
            yield from ((number, own[number::count]) for number in range(count))

    def get(self, address: str, key: str, limit: int, stop: int | None = None) -> np.ndarray:
        ((_, blob),) = self.fetch([Want(address, key, limit, 0, stop)])
        return blob

    def close(self) -> None:
        self._closed = True
        self.keep(lambda address: False)
