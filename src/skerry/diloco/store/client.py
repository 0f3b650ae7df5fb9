"""A run's store as typed, sealed objects: it carries out the protocol's requests for small ones."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from skerry.config.diloco import DilocoConfig
from skerry.diloco.plan.messages import from_json, to_json
from skerry.diloco.secret import VARIABLE, read_secret
from skerry.diloco.store import effects, objects
from skerry.diloco.store.effects import Refused, Request, Steps, Trouble
from skerry.diloco.store.objects import Invitation, Run
from skerry.diloco.store.reading import pause_after
from skerry.diloco.store.sealing import Sealer, compressed, decompressed
from skerry.errors import InputError, RunError
from skerry.storage.bucket import Bucket, Unavailable

log = logging.getLogger(__name__)
T = TypeVar("T")
Item = TypeVar("Item")
_JSON_LIMIT = 1 << 24
_INVITATION_LIMIT = 1 << 28
_SMALL_REQUESTS = 16
"""At a time."""


def in_parallel(
    job: Callable[[Item], T], items: Sequence[Item], threads: int, give_up: Callable[[], bool] = lambda: False
) -> list[T]:
    """Raises the first error. An executor's threads would hold the process up at its exit, until a request ends."""
    todo = iter(list(enumerate(items)))
    outcomes: queue.SimpleQueue[tuple[int, T | None, Exception | None]] = queue.SimpleQueue()
    ended = threading.Event()

    def work() -> None:
        for number, item in todo:
            if ended.is_set():
                return
            try:
                outcomes.put((number, job(item), None))
            except Exception as error:
                outcomes.put((number, None, error))

    for _ in range(min(threads, len(items))):
        threading.Thread(target=work, daemon=True, name="skerry-request").start()
    answers: dict[int, Any] = {}
    try:
        while len(answers) < len(items):
            try:
                number, answers[number], error = outcomes.get(timeout=0.1)
            except queue.Empty:
                error = Unavailable("the island is stopping") if give_up() else None
            if error:
                raise error
    finally:
        ended.set()
    return [answers[number] for number in range(len(items))]


class Store:
    """For any thread. Its methods raise Unavailable, but for `carry_out` and those that try again."""

    def __init__(self, config: DilocoConfig) -> None:
        assert config.store
        self.where = config.store
        self.bucket = Bucket(config.store, config.stall_timeout)
        self.sealer = Sealer(read_secret(config.secret_file))
        self.bytes_sent = 0
        self._timeout = config.stall_timeout
        self._run: str | None = None  # Its id, once that has been read.
        self._lock = threading.Lock()
        self._refused: set[str] = set()

    def put(self, key: str, sealed: bytes) -> None:
        self.bucket.put(key, sealed)
        self._count(sealed)

    def _count(self, sealed: bytes) -> None:
        with self._lock:
            self.bytes_sent += len(sealed)

    def _sealed(self, key: str, value: object) -> bytes:
        return self.sealer.seal(key, compressed(to_json(value).encode()))

    def write(self, key: str, value: object) -> None:
        self.put(key, self._sealed(key, value))

    def create(self, key: str, value: object) -> bool:
        sealed = self._sealed(key, value)
        self._count(sealed)
        return self.bucket.create(key, sealed)

    def read(self, key: str, kind: type[T]) -> T | Refused | None:
        limit = _INVITATION_LIMIT if kind is Invitation else _JSON_LIMIT
        try:
            sealed = self.bucket.get(key, limit)
            if sealed is None:
                return None
            value = from_json(kind, decompressed(self.sealer.open(key, sealed), limit))
            if isinstance(value, Run):
                self._run = value.id
            elif self._run and getattr(value, "run", self._run) != self._run:
                raise ValueError("it is of another run")
        except ValueError as error:
            return self._refuse(key, str(error).partition("\n")[0])
        return value

    def _refuse(self, key: str, reason: str) -> Refused:
        if key not in self._refused and key != objects.RUN:
            self._refused.add(key)
            log.warning("the store's %s is refused: %s.", key, reason)
        return Refused(reason)

    def carry_out(self, request: Request, give_up: Callable[[], bool] = lambda: False) -> Any:
        def each(job: Callable[[str], T], keys: list[str]) -> list[T]:
            return in_parallel(job, keys, _SMALL_REQUESTS, give_up)

        try:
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
        except Unavailable as error:
            return Trouble(str(error))
        return None

    # ---- For a start, and for commands, which give up on a store that stays away

    def retried(self, action: Callable[[], T]) -> T:
        deadline = time.monotonic() + self._timeout
        tries = 0
        while True:
            try:
                return action()
            except Unavailable as error:
                if error.denied:
                    raise InputError(
                        f"cannot use the store {self.where}: {error}. Check the URL, and that the credentials may "
                        "read, write, list and delete there."
                    ) from None
                if time.monotonic() > deadline:
                    raise RunError(
                        f"the store {self.where} does not answer: {error}. Check its endpoint, and any proxy."
                    ) from None
            time.sleep(pause_after(2 * tries))
            tries += 1

    def run_steps(self, steps: Steps[T]) -> T:
        """Of a generator that only makes requests."""

        def answer_to(request: Any) -> Any:
            if isinstance(answer := self.carry_out(request), Trouble):
                raise Unavailable(answer.reason)
            return answer

        answer = None
        while True:
            try:
                request = steps.send(answer)
            except StopIteration as end:
                return end.value
            answer = self.retried(lambda: answer_to(request))  # noqa: B023

    def find_run(self) -> Run | None:
        run = self.retried(lambda: self.read(objects.RUN, Run))
        if isinstance(run, Refused):
            raise InputError(
                f"cannot open the run in {self.where}: {run.reason}. Check the URL, and give every site the same "
                f"{VARIABLE} or diloco.secret_file."
            )
        return run

    def run(self) -> Run:
        if run := self.find_run():
            return run
        raise InputError(f"there is no run in {self.where}. Check the URL; `skerry train --diloco.store` founds one.")

    def invitation(self, run: Run) -> Invitation:
        found = self.retried(lambda: self.read(objects.invitation_key(run.id), Invitation))
        if not isinstance(found, Invitation):
            reason = found.reason if found else "it is missing"
            raise InputError(f"cannot read the run's settings in {self.where}: {reason}. Use `skerry train` there.")
        return found
