"""The coordinator, which is torchft's lighthouse, and an island's line to it. Nothing else imports torchft."""

import importlib.util
import os
import queue
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from skerry.errors import InputError, RunError

# Islands end a round at different times, and each is waited for while its heartbeat lasts. One that hangs
# stops its own heartbeat, so the lighthouse needs no deadline of its own.
_JOIN_TIMEOUT = timedelta(days=7)
_CALL_TIMEOUT = timedelta(hours=6)


def require_torchft() -> None:
    if not importlib.util.find_spec("torchft"):
        raise InputError(
            "several islands need torchft, which is not installed; it has wheels for Linux x86-64 only. "
            "One island trains without it: remove diloco.coordinator."
        )


def _torchft() -> Any:
    require_torchft()
    os.environ.setdefault("RUST_LOG", "error")
    os.environ.setdefault("TOKIO_WORKER_THREADS", "2")
    from torchft import coordination

    return coordination


def serve(bind: str, heartbeat_timeout: float) -> Any:
    """Starts a coordinator in this process. It has `address()` and `shutdown()`."""
    try:
        return _torchft().LighthouseServer(
            bind=bind,
            min_replicas=1,
            join_timeout_ms=_JOIN_TIMEOUT // timedelta(milliseconds=1),
            quorum_tick_ms=50,
            heartbeat_timeout_ms=round(heartbeat_timeout * 1000),
        )
    except RuntimeError as error:
        reason = str(error).splitlines()[0]
        raise InputError(f"cannot listen on {bind}: {reason}. Choose another --bind.") from None


class Line:
    """Sends heartbeats for as long as `healthy()`, and joins quorums."""

    def __init__(self, address: str, id: str, stall_timeout: float, limit: float, healthy: Callable[[], bool]) -> None:
        self._torchft = _torchft()
        self._address, self._id, self._limit, self._healthy = address, id, limit, healthy
        self._interval, self._timeout = min(0.5, stall_timeout / 8), timedelta(seconds=stall_timeout)
        self._client: Any = None
        self._last: tuple[int, set[str]] | None = None
        self._heard = time.monotonic()
        self._disturbed = False
        self._outages = 0
        self._closed = threading.Event()
        threading.Thread(target=self._beat, daemon=True, name="skerry-heartbeat").start()

    def _connect(self) -> Any:
        return self._torchft.LighthouseClient(f"http://{self._address}", min(self._timeout, timedelta(seconds=5)))

    def _beat(self) -> None:
        client = None
        while True:
            try:
                if self._healthy():
                    fresh, client = client is None, client or self._connect()
                    client.heartbeat(self._id, self._timeout)
                    self._disturbed |= time.monotonic() - self._heard > max(1.0, 3 * self._interval)
                    self._heard = time.monotonic()
                    if fresh:
                        self._client, self._outages = client, self._outages + 1
            except (RuntimeError, TimeoutError):
                client = self._client = None
                self._disturbed = True
            if self._closed.wait(self._interval):
                return

    def _ask(self, client: Any, fields: dict[str, Any], answers: "queue.SimpleQueue[Any]") -> None:
        try:
            answers.put(client.quorum(replica_id=self._id, timeout=_CALL_TIMEOUT, **fields))
        except (RuntimeError, TimeoutError):
            answers.put(None)

    def quorum(
        self, data: dict[str, Any], round: int, note: str, give_up: Callable[[float, bool], bool]
    ) -> tuple[list[Any], bool] | None:
        """Every member's data, and whether the line was disturbed since the last quorum.

        `round` and `note` are for `skerry status`. `give_up` is asked now and then, with the seconds waited
        and whether the coordinator answers; if it says yes, this returns None.
        """
        fields = {"data": data, "step": round, "store_address": note}
        answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        started, asked = time.monotonic(), None
        while True:
            client = self._client
            if client and asked != self._outages:  # After an outage the earlier request may never return.
                asked = self._outages
                threading.Thread(target=self._ask, args=(client, fields, answers), daemon=True).start()
            try:
                if quorum := answers.get(timeout=0.1):
                    return self._read(quorum)
                asked, self._disturbed = None, True
                time.sleep(self._interval)
            except queue.Empty:
                pass
            now = time.monotonic()
            if give_up(now - started, client is not None):
                return None
            if client is None and now - max(started, self._heard) > self._limit:
                raise RunError(
                    f"the coordinator at {self._address} has not answered for {self._limit:g} s "
                    "(diloco.coordinator_timeout). Start it again, then run the same command to resume."
                )

    def _read(self, quorum: Any) -> tuple[list[Any], bool]:
        members = {member.replica_id for member in quorum.participants}
        # The id goes up whenever the members change, so otherwise the coordinator has restarted.
        restarted = self._last and members != self._last[1] and quorum.quorum_id <= self._last[0]
        silent = time.monotonic() - self._heard > max(1.0, 3 * self._interval)
        disturbed, self._disturbed = self._disturbed or silent or bool(restarted), False
        self._last = quorum.quorum_id, members
        return [member.data for member in quorum.participants], disturbed

    def close(self) -> None:
        self._closed.set()
