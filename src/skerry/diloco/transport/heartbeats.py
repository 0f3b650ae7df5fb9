"""Rank 0's heartbeat thread. It also watches the others, the log for a stop, and for a merge to fall due."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import NamedTuple

from skerry.diloco.log.header import Header
from skerry.diloco.log.keys import RunKeys
from skerry.diloco.log.liveness import Liveness, Sighting
from skerry.diloco.log.reading import LONGEST_PAUSE
from skerry.diloco.log.records import Due, Heartbeat, IslandState, Member, News, Record
from skerry.diloco.transport.store import Store
from skerry.diloco.transport.threads import in_parallel
from skerry.errors import Unavailable

BEATS_A_TIMEOUT = 4
LOOKS_A_BEAT = 3
_FAREWELL_SECONDS = 5.0


class Activity(NamedTuple):
    state: IslandState
    next_merge: int = 0
    others: tuple[Member, ...] = ()
    """Both only while it trains."""


class Heartbeats:
    """The exchange thread sets `activity` and `problem`, and this thread `due_merge`. Either may find a stop."""

    def __init__(
        self, store: Store, me: Member, timeout: float, is_healthy: Callable[[], bool], news: Callable[[], News]
    ) -> None:
        self.activity = Activity("joining")
        self.problem: str | None = None
        self.due_merge = -1
        self.is_told_to_stop = False
        """By the run's owner, since this island started."""
        self._stops = 0  # Those from before.
        self._records = 0  # That it has seen.
        self._store = store
        self._me = me
        self._is_healthy = is_healthy
        self._news = news
        self._keys: RunKeys | None = None
        self._beats = count()
        self._looks = count()
        self._lock = threading.Lock()  # Guards `_liveness`.
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._keep_up, daemon=True, name="skerry-heartbeat")
        self.set_timeout(timeout)

    def set_timeout(self, seconds: float) -> None:
        """Before `start`."""
        self._timeout = seconds
        self._liveness = Liveness(seconds)

    def start(self, keys: RunKeys, latest: Header) -> None:
        """Or moves to another run."""
        is_running = self._keys is not None
        self._stops = latest.stops
        self._records = latest.records
        self._keys = keys
        self.due_merge = -1
        if not is_running:
            self._thread.start()

    def note_header(self, header: Header) -> None:
        if self._keys:
            self._records = max(self._records, header.records)
            self.is_told_to_stop |= header.stops > self._stops

    def look(self, keys: RunKeys, members: list[Member], give_up: Callable[[], bool]) -> list[Sighting]:
        """Raises Unavailable."""

        def look_at(member: Member) -> Sighting:
            found = self._store.read(keys.heartbeat(member.name), Heartbeat)
            with self._lock:
                return self._liveness.note(member, found if isinstance(found, Heartbeat) else None, time.monotonic())

        return in_parallel(look_at, members, 16, give_up)

    def note_trouble(self) -> None:
        with self._lock:
            self._liveness.forget()

    def _beat(self, state: IslandState) -> None:
        assert self._keys
        heartbeat = Heartbeat(
            name=self._me.name,
            id=self._me.id,
            number=next(self._beats),
            state=state,
            timeout=self._timeout,
            time=time.time(),
            problem=self.problem,
            news=self._news(),
        )
        self._store.write(self._keys.heartbeat(self._me.name), heartbeat)

    def _read_log(self, keys: RunKeys) -> None:
        while isinstance(record := self._store.read(keys.record(self._records), Record), Record):
            self.note_header(record.after)

    def _keep_up(self) -> None:
        pause = LONGEST_PAUSE * self._store.pause_scale
        interval = max(self._timeout * self._store.pause_scale, min(self._timeout, BEATS_A_TIMEOUT)) / BEATS_A_TIMEOUT
        beat_at = 0.0
        was_joining = True
        while not self._ended.is_set():
            assert self._keys
            state, next_merge, others = self.activity
            if was_joining and state != "joining":  # Those who watch should not have to wait for that news.
                was_joining = False
                beat_at = 0.0
            try:
                if time.monotonic() >= beat_at and self._is_healthy():
                    beat_at = time.monotonic() + 0.9 * interval
                    self._beat(state)
                    # So that one who has died is often known to be gone by the time that the merge is due.
                    watched = [others[next(self._looks) % len(others)] for _ in others[:LOOKS_A_BEAT]]
                    self.look(self._keys, watched, self._ended.is_set)
                    if state == "training":  # Otherwise the exchange thread is reading the log.
                        self._read_log(self._keys)
                can_be_hurried = others and self.due_merge < next_merge
                if can_be_hurried and isinstance(self._store.read(self._keys.due(next_merge), Due), Due):
                    self.due_merge = next_merge
            except Unavailable:
                beat_at = 0.0
                self.note_trouble()
            self._ended.wait(min(interval, pause))

    def end(self, state: IslandState | None) -> None:
        """Says so, if the store answers soon, so that no one waits for this island. With None it only falls silent."""
        self._ended.set()
        if not self._keys or state is None:
            return
        deadline = time.monotonic() + _FAREWELL_SECONDS

        def farewell(state: IslandState) -> None:
            self._thread.join()  # Its last heartbeat must not come after this one.
            for _ in range(2):  # R2 takes one write a second to a key.
                with suppress(Unavailable):
                    return self._beat(state)
                time.sleep(LONGEST_PAUSE)

        with suppress(Unavailable):
            in_parallel(farewell, [state], 1, lambda: time.monotonic() > deadline)
