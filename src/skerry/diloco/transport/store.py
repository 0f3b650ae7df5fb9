"""A run's store as typed, sealed objects: it carries out the protocol's requests for small ones."""

import json
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any, TypeVar

from skerry.config.diloco import DilocoConfig
from skerry.diloco.log import effects
from skerry.diloco.log.effects import Refused, Request, Steps
from skerry.diloco.log.keys import run_key
from skerry.diloco.log.reading import Reader, RunIsRefused, pause_after
from skerry.diloco.log.records import FORMAT, Invitation, Run
from skerry.diloco.transport.client import Client
from skerry.diloco.transport.sealing import Sealer, compressed, decompressed, format_of
from skerry.diloco.transport.secret import VARIABLE, credentials_from
from skerry.diloco.transport.threads import in_parallel
from skerry.diloco.transport.upgrade import upgrade
from skerry.errors import InputError, RunError, Unavailable, first_line
from skerry.storage.bucket import Bucket, Objects, folder_of
from skerry.typed_json import from_json, from_plain, to_json

log = logging.getLogger(__name__)
T = TypeVar("T")
_JSON_LIMIT = 1 << 24
_INVITATION_LIMIT = 1 << 28
_SMALL_REQUESTS = 16
"""At a time."""
_FREE_PAUSES = 0.1
"""The part of a pause that is kept where requests cost nothing."""


def drive(steps: Steps[T], carry_out: Callable[[Any], Any]) -> T:
    """Runs one of the protocol's generators to its end. An effect that raises Unavailable is answered with that."""
    answer = None
    with closing(steps):
        while True:
            try:
                effect = steps.send(answer)
            except StopIteration as end:
                return end.value
            try:
                answer = carry_out(effect)
            except Unavailable as error:
                answer = error


class ByteCounter:
    """Counts what a rank moves, and holds its sending to a rate. For any thread."""

    def __init__(self, bytes_a_second: float | None) -> None:
        self.sent = 0
        self.received = 0
        self._rate = bytes_a_second or math.inf
        self._free_at = 0.0  # When the bytes so far will have left, at that rate.
        self._lock = threading.Lock()

    def note_sent(self, size: int) -> None:
        with self._lock:
            self.sent += size

    def note_received(self, content: memoryview | None) -> memoryview | None:
        with self._lock:
            self.received += len(content or b"")
        return content

    @contextmanager
    def paced(self, size: int) -> Iterator[None]:
        """For large objects. It lasts until the rate would have let them out."""
        with self._lock:
            self._free_at = ready = max(self._free_at, time.monotonic()) + size / self._rate
        yield
        self.note_sent(size)
        time.sleep(max(0.0, ready - time.monotonic()))


class Store:
    """For any thread. Its methods raise Unavailable, but for those that try again."""

    def __init__(self, config: DilocoConfig, ranks: int = 1) -> None:
        url = config.store or ""
        self.credentials = credentials_from(config.secret_file)
        self.sealer = Sealer(self.credentials)
        self.bytes = ByteCounter(config.upload_rate(ranks))
        self.coordinator = None
        if address := config.coordinator_address:
            self.coordinator = Client(address, self.credentials, config.stall_timeout)
        self.bucket: Objects = self.coordinator or Bucket(url, config.stall_timeout)
        self.where = self.bucket.where
        self.pause_scale = _FREE_PAUSES if self.coordinator or folder_of(url) else 1.0
        self._timeout = config.stall_timeout
        self._refused: set[str] = set()

    def get(self, key: str, limit: int) -> memoryview | None:
        return self.bytes.note_received(self.bucket.get(key, limit))

    def get_range(self, key: str, start: int, stop: int) -> memoryview | None:
        return self.bytes.note_received(self.bucket.get_range(key, start, stop))

    def _sealed(self, key: str, value: object) -> bytes:
        sealed = self.sealer.seal(key, compressed(to_json(value).encode()))
        self.bytes.note_sent(len(sealed))
        return sealed

    def write(self, key: str, value: object) -> None:
        self.bucket.put(key, self._sealed(key, value))

    def create(self, key: str, value: object) -> bool:
        return self.bucket.create(key, self._sealed(key, value))

    def read(self, key: str, kind: type[T]) -> T | Refused | None:
        limit = _INVITATION_LIMIT if kind is Invitation else _JSON_LIMIT
        try:
            sealed = self.get(key, limit)
            if sealed is None:
                return None
            text = decompressed(self.sealer.open(key, sealed), limit)
            if format_of(sealed) < FORMAT:
                return from_plain(kind, upgrade(kind, json.loads(text)))
            return from_json(kind, text)
        except (ValueError, KeyError, TypeError) as error:
            if key not in self._refused and kind is not Run:
                self._refused.add(key)
                log.warning("the store's %s is refused: %s.", key, first_line(error))
            return Refused(first_line(error))

    def carry_out(self, request: Request, give_up: Callable[[], bool] = lambda: False) -> Any:
        def each(job: Callable[[str], T], keys: list[str]) -> list[T]:
            return in_parallel(job, keys, _SMALL_REQUESTS, give_up)

        match request:
            case effects.Read(keys, kind):
                return each(lambda key: self.read(key, kind), keys)
            case effects.Write(key, value):
                each(lambda key: self.write(key, value), [key])
            case effects.Create(key, value):
                return each(lambda key: self.create(key, value), [key])[0]
            case effects.List(prefix):
                return list(each(self.bucket.sizes, [prefix])[0])
            case effects.Delete(keys):
                each(lambda key: self.bucket.delete([key]), keys)
        return None

    @contextmanager
    def explaining_failures(self) -> Iterator[None]:
        """Turns a failed request into an error that says what to do."""
        try:
            yield
        except RunIsRefused as reason:
            raise InputError(
                f"cannot open the run in {self.where}: {reason}. Check the URL, and give every site the same "
                f"{VARIABLE} or diloco.secret_file."
            ) from None
        except Unavailable as error:
            raise self._error_for(error) from None

    def _error_for(self, error: Unavailable) -> Exception:
        where = self.where
        if self.coordinator and error.denied:
            fix = f"Check the address, and give the coordinator and every island the same {VARIABLE}."
            return InputError(f"cannot use the coordinator at {where}: {error}. {fix}")
        if self.coordinator:
            fix = "Start one with `skerry coordinator`, then run the same command to resume."
            return RunError(f"no coordinator answers at {where}: {error}. {fix}")
        if error.denied:
            fix = "Check the URL, and that the credentials may read, write, list and delete there."
            return InputError(f"cannot use the store {where}: {error}. {fix}")
        return RunError(f"the store {where} does not answer: {error}. Check its endpoint, and any proxy.")

    def answers(self) -> bool:
        try:
            self.read(run_key(0), Run)
        except Unavailable:
            return False
        return True

    # ---- For commands, which give up on a store that stays away

    def retried(self, action: Callable[[], T]) -> T:
        deadline = time.monotonic() + (1.0 if self.coordinator else self._timeout)
        tries = 0
        while True:
            try:
                return action()
            except Unavailable as error:
                if error.denied or time.monotonic() > deadline:
                    raise self._error_for(error) from None
            time.sleep(pause_after(2 * tries))
            tries += 1

    def run_steps(self, steps: Steps[T]) -> T:
        """Of a generator that only makes requests."""
        with self.explaining_failures():
            return drive(steps, lambda request: self.retried(lambda: self.carry_out(request)))

    def find_run(self) -> Run | None:
        return self.run_steps(Reader().run())

    def run(self) -> Run:
        if run := self.find_run():
            return run
        raise InputError(
            f"there is no run in {self.where}. Check the URL; `skerry train --diloco.store` founds one. If it is a "
            "checkpoint.remote, copy it to a folder and name that."
        )

    def invitation(self, run: Run) -> Invitation:
        found = self.retried(lambda: self.read(run.keys.invitation, Invitation))
        if not isinstance(found, Invitation):
            reason = found.reason if found else "it is missing"
            raise InputError(f"cannot read the run's settings in {self.where}: {reason}. Use `skerry train` there.")
        return found
