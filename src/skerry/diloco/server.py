"""Serving blobs to other islands over gRPC.

A request is JSON: the seconds between signs of life, and a list of [key, start, stop]. The answer is a stream
of frames, each a kind and some bytes, with the blobs in the order asked for.
"""

import json
import os
import struct
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from skerry.config.diloco import join_address
from skerry.diloco.secret import Keys
from skerry.errors import InputError

os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
import grpc

METHOD = "/skerry.Blobs/Fetch"
SIZE, DATA, WAITING, LACKING = b"S", b"D", b"W", b"L"
FRAME = 1 << 16
MAX_PROBE = 1 << 22
LIMITS = [("grpc.max_receive_message_length", 1 << 21)]


class Shelf:
    """Blobs by key, each as bytes or as a function that makes them. A key is `group/rest`.

    The blobs of a group whose name starts with "+" may be asked for before they are there.
    """

    def __init__(self) -> None:
        self._groups: dict[str, dict[str, Any]] = {}
        self._open: set[str] = set()
        self._closed: OrderedDict[str, None] = OrderedDict()
        self._changed = threading.Condition()

    def put(self, key: str, blob: Any) -> None:
        group, _, rest = key.partition("/")
        with self._changed:
            self._groups.setdefault(group, {})[rest] = blob
            self._changed.notify_all()

    def expect(self, group: str) -> None:
        with self._changed:
            self._open.add(group)

    def close(self, group: str) -> None:
        """Nothing more will come to this group."""
        with self._changed:
            self._open.discard(group)
            self._closed[group] = None
            if len(self._closed) > 256:
                self._closed.popitem(last=False)
            self._changed.notify_all()

    def keep(self, wanted: Callable[[str], bool]) -> None:
        with self._changed:
            self._groups = {group: blobs for group, blobs in self._groups.items() if wanted(group)}

    def get(self, key: str, seconds: float) -> tuple[Any, bytes | None]:
        """The blob; or else LACKING, WAITING if it is being worked on, or None if the work has not begun."""
        group, _, rest = key.partition("/")

        def settled() -> bool:
            return rest in self._groups.get(group, ()) or group[:1] != "+" or group in self._closed

        with self._changed:
            if not self._changed.wait_for(settled, seconds):
                return None, WAITING if group in self._open else None
            blob = self._groups.get(group, {}).get(rest)
        return blob() if callable(blob) else blob, LACKING


class Server:
    def __init__(self, shelf: Shelf, host: str, port: int, keys: Keys | None, bytes_a_second: float | None) -> None:
        self._shelf, self._rate = shelf, bytes_a_second
        self.bytes_sent, self._free_at, self._lock = 0, 0.0, threading.Lock()
        self._pool = ThreadPoolExecutor(1024, "skerry-serve")
        handler = grpc.method_handlers_generic_handler(
            "skerry.Blobs", {"Fetch": grpc.unary_stream_rpc_method_handler(self._serve)}
        )
        options = [*LIMITS, ("grpc.so_reuseport", 0), ("grpc.keepalive_time_ms", 60_000)]
        self._server = grpc.server(self._pool, [handler], options=options, maximum_concurrent_rpcs=1024)
        address = join_address(host, port)
        try:
            if keys:
                authority, key, certificate = keys.certificates()
                credentials = grpc.ssl_server_credentials([(key, certificate)], authority, require_client_auth=True)
                self.port = self._server.add_secure_port(address, credentials)
            else:
                self.port = self._server.add_insecure_port(address)
        except RuntimeError:
            raise InputError(
                f"cannot listen on {address}. Check that diloco.bind is this machine's, and that diloco.port is free."
            ) from None
        self._server.start()
        shelf.put("probe/", bytes(MAX_PROBE))

    def _serve(self, request: bytes, context: Any) -> Iterator[bytes]:
        pulse, wanted = json.loads(request)
        for key, start, stop in wanted:
            blob, state = self._shelf.get(key, min(max(pulse, 0.05), 10))
            while blob is None and state != LACKING and context.is_active():
                if state:
                    yield state
                blob, state = self._shelf.get(key, min(max(pulse, 0.05), 10))
            if blob is None:
                yield LACKING
                return
            view = memoryview(blob)[start:stop]
            head = SIZE + struct.pack("<Q", len(view))
            for at in range(0, max(1, len(view)), FRAME):
                frame = b"".join([DATA if at else head, view[at : at + FRAME]])
                self._count(len(frame))
                yield frame

    def _count(self, size: int) -> None:
        with self._lock:
            self.bytes_sent += size
            now = time.monotonic()
            self._free_at = ready = max(self._free_at, now) + (size / self._rate if self._rate else 0)
        if self._rate:
            time.sleep(ready - now)

    def close(self) -> None:
        self._server.stop(0).wait(5)
        self._pool.shutdown(wait=False, cancel_futures=True)
