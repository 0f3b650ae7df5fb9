"""Rank 0's heartbeat thread. While the island trains it also watches the others, and for the turn to fall due."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import NamedTuple

from skerry.diloco.plan.messages import Status
from skerry.diloco.store import objects
from skerry.diloco.store.client import Store, in_parallel
from skerry.diloco.store.liveness import Liveness, Sighting
from skerry.diloco.store.objects import Due, Heartbeat, News, State
from skerry.diloco.store.reading import LONGEST_PAUSE
from skerry.storage.bucket import Unavailable

BEATS_A_TIMEOUT = 4
LOOKS_A_BEAT = 3
_FAREWELL_SECONDS = 5.0


class Activity(NamedTuple):
    state: State
    turn: int = 0
    others: tuple[Status, ...] = ()
    """Both only while it trains."""


class Presence:
    """The exchange thread sets `activity` and `problem`, and this thread `due_turn`."""

    def __init__(
        self, store: Store, me: Status, timeout: float, healthy: Callable[[], bool], news: Callable[[], News]
    ) -> None:
        self.activity = Activity("joining")
        self.problem: str | None = None
        self.due_turn = -1
        self._store = store
        self._me = me
        self._timeout = timeout
        self._healthy = healthy
        self._news = news
        self._run = ""
        self._beats = count()
        self._looks = count()
        self._liveness = Liveness(timeout)
        self._lock = threading.Lock()  # Guards `_liveness`.
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._keep_up, daemon=True, name="skerry-heartbeat")

    def start(self, run: str) -> None:
        self._run = run
        self._thread.start()

    def look(self, members: list[Status], give_up: Callable[[], bool]) -> list[Sighting]:
        """Raises Unavailable."""

        def look_at(member: Status) -> Sighting:
            found = self._store.read(objects.heartbeat_key(member.name), Heartbeat)
            with self._lock:
                return self._liveness.note(member, found if isinstance(found, Heartbeat) else None, time.monotonic())

        return in_parallel(look_at, members, 16, give_up)

    def note_trouble(self) -> None:
        with self._lock:
            self._liveness.forget()

    def _beat(self, state: State) -> None:
        me = self._me
        heartbeat = Heartbeat(
            self._run, me.name, me.id, next(self._beats), state, self._timeout, time.time(), self.problem, self._news()
        )
        self._store.write(objects.heartbeat_key(me.name), heartbeat)

    def _keep_up(self) -> None:
        interval = self._timeout / BEATS_A_TIMEOUT
        beat_at = 0.0
        while not self._ended.is_set():
            state, turn, others = self.activity
            try:
                if time.monotonic() >= beat_at and self._healthy():
                    beat_at = time.monotonic() + 0.9 * interval
                    self._beat(state)
                    # So that one who has died is often known to be gone by the time that the turn is due.
                    watched = [others[next(self._looks) % len(others)] for _ in others[:LOOKS_A_BEAT]]
                    self.look(watched, self._ended.is_set)
                can_be_hurried = others and self._me.paces and self.due_turn < turn
                if can_be_hurried and isinstance(self._store.read(objects.due_key(turn), Due), Due):
                    self.due_turn = turn
            except Unavailable:
                beat_at = 0.0
                self.note_trouble()
            self._ended.wait(min(interval, LONGEST_PAUSE))

    def end(self, state: State | None) -> None:
        """Says so, if the store answers soon, so that no one waits for this island. With None it only falls silent."""
        self._ended.set()
        if not self._run or state is None:
            return
        deadline = time.monotonic() + _FAREWELL_SECONDS

        def farewell(state: State) -> None:
            self._thread.join()  # Its last heartbeat must not come after this one.
            for _ in range(2):  # R2 takes one write a second to a key.
                with suppress(Unavailable):
                    return self._beat(state)
                time.sleep(LONGEST_PAUSE)

        with suppress(Unavailable):
            in_parallel(farewell, [state], 1, lambda: time.monotonic() > deadline)
