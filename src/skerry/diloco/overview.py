"""The whole run as its store shows it: for `skerry status`, and as run folders for `skerry report`."""

import json
import threading
import time
from pathlib import Path
from typing import Any, TypedDict, TypeVar

from skerry.arithmetic import ceil_div
from skerry.diloco.log.effects import List, Read
from skerry.diloco.log.keys import slug
from skerry.diloco.log.reading import Reader
from skerry.diloco.log.records import ENDED, Heartbeat, Member, News, Record, Run, StartEvent
from skerry.diloco.transport.store import Store
from skerry.metrics.events import METRICS, Event
from skerry.text import known

T = TypeVar("T")
_MOST_RECORDS = 2000
"""A longer log is sampled."""


class IslandStatus(TypedDict):
    island: str
    state: str
    round: int | None
    """The last that it has seen through."""
    step: int | None
    loss: float | None
    tokens_per_s: int | None
    heard_s_ago: float
    """By the island's clock against the reader's."""
    ranks: int | None
    address: str | None
    """Where it serves its updates. Both are None once the run has gone on without it."""
    problem: str | None


class StoreStatus(TypedDict):
    round: int
    step: int
    steps: int
    tokens: int
    done: bool
    remaining_s: int | None
    """None while no island is at work, and at the end."""
    members: list[IslandStatus]


def _read_all(store: Store, keys: list[str], kind: type[T]) -> list[T]:
    return [own for own in store.run_steps(Reader().insist(Read(keys, kind))) if isinstance(own, kind)]


def _heartbeats(store: Store, run: Run) -> list[Heartbeat]:
    keys = store.run_steps(Reader().insist(List(run.keys.heartbeats)))
    return sorted(_read_all(store, keys, Heartbeat), key=lambda heartbeat: heartbeat.name)


def _latest(news: News, kind: str) -> Event:
    return next((event for event in news if event.get("event") == kind), {})


def _rounded(value: Any, places: int | None = None) -> Any:
    return round(value, places) if known(value) else None


def _island_status(heartbeat: Heartbeat, member: Member | None) -> IslandStatus:
    step = _latest(heartbeat.news, "step")
    age = max(0.0, time.time() - heartbeat.time)
    is_silent = age > heartbeat.timeout and heartbeat.state not in ENDED
    # A warning stands until the island has had a whole round without one.
    warning = _latest(heartbeat.news, "warning")
    ended = _latest(heartbeat.news, "round")
    is_recent = warning and warning["time"] > ended.get("time", 0) - ended.get("exchange_s", 0) - heartbeat.timeout
    return IslandStatus(
        island=heartbeat.name,
        state="silent" if is_silent else heartbeat.state,
        round=ended.get("round"),
        step=step.get("step"),
        loss=_rounded(step.get("loss"), 4),
        tokens_per_s=_rounded(step.get("tokens_per_s")),
        heard_s_ago=round(age, 1),
        ranks=member.speed.ranks if member else None,
        address=member.addresses[0] if member and member.addresses else None,
        problem=heartbeat.problem or (warning["message"] if is_recent else None),
    )


def status_of(store: Store) -> StoreStatus:
    run = store.find_run() if store.coordinator else store.run()
    if run is None:
        return StoreStatus(round=0, step=0, steps=0, tokens=0, done=False, remaining_s=None, members=[])
    last = store.run_steps(Reader().last_record(run))
    header = last.after if last else run.origin
    listed = {member.name: member for member in last.members} if last else {}
    members = [_island_status(heartbeat, listed.get(heartbeat.name)) for heartbeat in _heartbeats(store, run)]
    remaining = None
    at_work = [member for member in members if member["state"] in ("training", "merging")]
    if at_work and header.chosen and header.chosen.step_s and not header.done:
        step = max(header.step, *(member["step"] or 0 for member in at_work))
        remaining = round((header.steps - step) * header.chosen.step_s)
    return StoreStatus(
        round=header.round_at(header.step) if header.founded else 0,
        step=header.step,
        steps=header.steps,
        tokens=header.tokens,
        done=header.done,
        remaining_s=remaining,
        members=members,
    )


def _last_word(heartbeat: Heartbeat) -> Event:
    if heartbeat.state not in ENDED:
        return {"event": "heard", "time": heartbeat.time}
    return {"event": "end", "time": heartbeat.time, "error": heartbeat.problem if heartbeat.state == "failed" else None}


class Mirror:
    """Writes a folder for each island, with the metrics that it has put into the log and its heartbeat."""

    def __init__(self, store: Store, folder: Path) -> None:
        self._store = store
        self._folder = folder
        self._records: dict[int, Record] = {}
        self._starts: dict[str, Event] = {}
        self._lock = threading.Lock()
        self._run = store.run()

    def refresh(self) -> None:
        """For any thread."""
        with self._lock:
            self._read_log()
            by_island = self._events(_heartbeats(self._store, self._run))
            unknown = [name for name in by_island if name not in self._starts]
            for name in unknown:
                starts = _read_all(self._store, [self._run.keys.start(name)], StartEvent)
                self._starts[name] = starts[0].event if starts else {}
            for name, events in by_island.items():
                start = self._starts[name] | {"event": "start", "island": name}
                start["time"] = min(event["time"] for event in [start, *events] if known(event.get("time")))
                self._write(name, [start, *events])

    def _read_log(self) -> None:
        last = self._store.run_steps(Reader().last_record(self._run))
        if last is None:
            return
        # A stride that only ever doubles keeps what was read before.
        stride = 1 << (ceil_div(last.number + 1, _MOST_RECORDS) - 1).bit_length()
        wanted = range(0, last.number, stride)
        keys = [self._run.keys.record(number) for number in wanted if number not in self._records]
        kept = {number: record for number, record in self._records.items() if number in wanted}
        self._records = kept | {record.number: record for record in [*_read_all(self._store, keys, Record), last]}

    def _events(self, heartbeats: list[Heartbeat]) -> dict[str, list[Event]]:
        """By island, in the order of their times."""
        merges = [record.merge for record in self._records.values() if record.merge]
        news = [item for merge in merges for item in merge.news.items()]
        news += [(heartbeat.name, heartbeat.news) for heartbeat in heartbeats]
        found: dict[str, dict[str, Event]] = {}  # By their text, since several records may have the same one.
        for name, events in [*news, *self._changes(), *((own.name, [_last_word(own)]) for own in heartbeats)]:
            found.setdefault(name, {}).update({json.dumps(own): own for own in events})
        return {name: sorted(own.values(), key=lambda event: event["time"]) for name, own in found.items() if own}

    def _changes(self) -> list[tuple[str, list[Event]]]:
        """Who joined and left, as `member` events."""
        changes = []
        before: dict[str, str] = {}
        for _, record in sorted(self._records.items()):
            header = record.after
            members = {member.name: member for member in record.members}
            for name in sorted(before.keys() | members.keys()):
                if name not in members or members[name].id != before.get(name):
                    at = max(header.merged_time, members[name].started if name in members else 0)
                    change = "joined" if name in members else "left"
                    event = {"event": "member", "time": at, "island": name, "change": change, "step": header.step}
                    changes.append((name, [event]))
            before = {name: member.id for name, member in members.items()}
        return changes

    def _write(self, name: str, events: list[Event]) -> None:
        folder = self._folder / slug(name)
        folder.mkdir(parents=True, exist_ok=True)
        partial = folder / f".{METRICS}"
        partial.write_text("".join(json.dumps(event) + "\n" for event in events))
        partial.replace(folder / METRICS)
