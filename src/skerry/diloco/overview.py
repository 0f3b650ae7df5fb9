"""The whole run as its store shows it: for `skerry status`, and as run folders for `skerry report`."""

import json
import threading
import time
from pathlib import Path
from typing import Any, Literal, TypedDict, TypeVar

from skerry.arithmetic import ceil_div
from skerry.diloco import past
from skerry.diloco.log import length
from skerry.diloco.log.effects import List, Read
from skerry.diloco.log.header import Header
from skerry.diloco.log.keys import slug
from skerry.diloco.log.reading import Reader, gap_at
from skerry.diloco.log.records import ENDED, Heartbeat, Member, News, Record, Rollback, Run, StartEvent
from skerry.diloco.log.retention import best_state
from skerry.diloco.news import last_word
from skerry.diloco.transport.store import Store
from skerry.metrics.events import METRICS, Event
from skerry.metrics.fields import Sample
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
    val_loss: float | None
    reward: float | None
    val_reward: float | None
    epochs: float | None
    """The merged passes over its data, by all the islands that have the same."""
    tokens_per_s: int | None
    heard_s_ago: float
    """By the island's clock against the reader's."""
    ranks: int | None
    address: str | None
    """Where it serves its updates. Both are None once the run has gone on without it."""
    problem: str | None


class StoreStatus(TypedDict):
    state: Literal["going", "waiting", "done"]
    round: int
    step: int
    steps: int
    tokens: int
    epochs: float | None
    """Over all the run's data."""
    done: bool
    val_loss: float | None
    val_reward: float | None
    val_step: int | None
    """All of the latest validation."""
    best_val_loss: float | None
    """In a run that goes by its rewards, it is minus the reward."""
    best_step: int | None
    remaining_s: int | None
    """None while no island is at work, and at the end."""
    problem: str | None
    """What the run waits for, or what is wrong with its store."""
    members: list[IslandStatus]
    samples: list[Sample]
    """The latest."""


def _read_all(store: Store, keys: list[str], kind: type[T]) -> list[T]:
    return [own for own in store.run_steps(Reader().insist(Read(keys, kind))) if isinstance(own, kind)]


def _heartbeats(store: Store, run: Run) -> list[Heartbeat]:
    keys = store.run_steps(Reader().insist(List(run.keys.heartbeats)))
    return sorted(_read_all(store, keys, Heartbeat), key=lambda heartbeat: heartbeat.name)


def _latest(news: News, kind: str) -> Event:
    return next((event for event in news if event.get("event") == kind), {})


def _rounded(value: Any, places: int | None = None) -> Any:
    return round(value, places) if known(value) else None


def _epochs(header: Header, island: str | None = None) -> float | None:
    pools = (
        {data: pool for data, pool in header.pools.items() if island in pool.islands} if island else header.wanted_pools
    )
    rows = sum(pool.rows_per_epoch or 0 for pool in pools.values())
    merged = sum(header.leases.merged(data) for data, pool in pools.items() if pool.rows_per_epoch)
    return round(merged / rows, 3) if rows else None


def _island_status(heartbeat: Heartbeat, member: Member | None, header: Header) -> IslandStatus:
    step = _latest(heartbeat.news, "step")
    age = max(0.0, time.time() - heartbeat.time)
    is_silent = age > heartbeat.timeout and heartbeat.state not in ENDED
    state = "expelled" if heartbeat.name in header.expelled else "silent" if is_silent else heartbeat.state
    if state == "finished" and (not header.done or length.unread(header)):
        state = "left"
    # A warning stands until the island has had a whole round without one.
    warning = _latest(heartbeat.news, "warning")
    ended = _latest(heartbeat.news, "round")
    is_recent = warning and warning["time"] > ended.get("time", 0) - ended.get("exchange_s", 0) - heartbeat.timeout
    return IslandStatus(
        island=heartbeat.name,
        state=state,
        round=ended.get("round"),
        step=step.get("step"),
        loss=_rounded(step.get("loss"), 4),
        val_loss=_rounded(_latest(heartbeat.news, "eval").get("val_loss"), 4),
        reward=_rounded(step.get("reward"), 4),
        val_reward=_rounded(_latest(heartbeat.news, "eval").get("reward"), 4),
        epochs=_epochs(header, heartbeat.name),
        tokens_per_s=_rounded(step.get("tokens_per_s")),
        heard_s_ago=round(age, 1),
        ranks=member.speed.ranks if member else None,
        address=member.addresses[0] if member and member.addresses else None,
        problem=heartbeat.problem or (warning["message"] if is_recent and state != "finished" else None),
    )


def _newest(heartbeats: list[Heartbeat], kind: str, header: Header) -> Event:
    """Of any island, unless a rollback has come since."""
    events = [event for heartbeat in heartbeats if (event := _latest(heartbeat.news, kind))]
    living = [event for event in events if event["time"] > header.rolled_back_at or event["step"] <= header.step]
    return max(living, key=lambda event: event["time"], default={})


def _waits_for(header: Header, members: list[IslandStatus]) -> str | None:
    """None while it is going, and once it is done."""
    unread = ", ".join(sorted(pool.islands[-1] for pool in length.unread(header).values()))
    states = {member["state"] for member in members}
    if header.done:
        return f"{unread}, whose own data has yet to be read for run.epochs" if unread else None
    if states & {"training", "merging"}:
        return None
    return "islands that are joining" if "joining" in states else "an island to be started"


def status_of(store: Store) -> StoreStatus:
    run = store.find_run() if store.coordinator else store.run()
    last = store.run_steps(Reader().last_record(run)) if run else None
    header = last.after if last else run.origin if run else Header([])
    heartbeats = _heartbeats(store, run) if run else []
    best = store.run_steps(best_state(Reader(), run, header)) if run else None
    gap = past.first_gap(store, run, header) if run else None
    gaps = [gap_at(run, gap)] if run and gap is not None else []

    listed = {member.name: member for member in last.members} if last else {}
    members = [_island_status(heartbeat, listed.get(heartbeat.name), header) for heartbeat in heartbeats]
    remaining = None
    at_work = [member for member in members if member["state"] in ("training", "merging")]
    if at_work and header.chosen and header.chosen.step_s and not header.done:
        step = max(header.step, *(member["step"] or 0 for member in at_work))
        remaining = round(max(0, header.steps - step) * header.chosen.step_s)
    validation = _newest(heartbeats, "eval", header)
    awaited = _waits_for(header, members)
    return StoreStatus(
        state="waiting" if awaited else "done" if header.done else "going",
        round=header.round_at(header.step) if header.founded else 0,
        step=header.step,
        steps=header.steps,
        tokens=header.tokens,
        epochs=_epochs(header),
        done=header.done and not awaited,
        val_loss=_rounded(validation.get("val_loss"), 4),
        val_reward=_rounded(validation.get("reward"), 4),
        val_step=validation.get("step"),
        best_val_loss=round(best.loss, 4) if best else None,
        best_step=best.step if best else None,
        remaining_s=remaining,
        problem="; ".join([*gaps, *([f"it waits for {awaited}"] if awaited else [])]) or None,
        members=members,
        samples=_newest(heartbeats, "sample", header).get("samples", []),
    )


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
            status = status_of(self._store)
            run = {"event": "run"} | {key: status[key] for key in ("state", "epochs", "best_step", "best_val_loss")}
            for name, events in by_island.items():
                if events[0]["event"] != "start":  # Its first record is not among those that were read.
                    events = [{"event": "start", "time": events[0]["time"]}, *events]
                start = self._starts[name] | {"island": name}
                events = [start | event if event["event"] == "start" else event for event in events]
                self._write(name, [*events, run | {"time": events[-1]["time"]}])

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
        for name, events in [*self._changes(), *news, *((own.name, [last_word(own)]) for own in heartbeats)]:
            found.setdefault(name, {}).update({json.dumps(own): own for own in events})
        return {name: sorted(own.values(), key=lambda event: event["time"]) for name, own in found.items() if own}

    def _changes(self) -> list[tuple[str, list[Event]]]:
        """Who started, joined, left or was left out, and the rollbacks."""
        changes: list[tuple[str, list[Event]]] = []
        before: dict[str, str] = {}
        names: set[str] = set()
        for _, record in sorted(self._records.items()):
            header = record.after
            members = {member.name: member for member in record.members}
            names |= members.keys()
            changes += [(name, [{"event": "start", "time": member.started}]) for name, member in members.items()]
            event: Event = {"event": "member", "time": max(header.merged_time, header.rolled_back_at)}
            event["step"] = header.step
            if isinstance(record.change, Rollback):
                event |= {"change": "rolled back", "shared_step": header.step}
                changes += [(name, [event | {"island": name}]) for name in names]
            else:
                for name in sorted(before.keys() - members.keys()):
                    changes.append((name, [event | {"island": name, "change": "left"}]))
            for name in record.merge.refused if record.merge else []:
                changes.append((name, [event | {"island": name, "change": "left out"}]))
            for name, member in members.items():
                if member.id != before.get(name):
                    joined = {"island": name, "change": "joined", "time": max(event["time"], member.started)}
                    changes.append((name, [event | joined]))
            before = {name: member.id for name, member in members.items()}
        return changes

    def _write(self, name: str, events: list[Event]) -> None:
        folder = self._folder / slug(name)
        folder.mkdir(parents=True, exist_ok=True)
        partial = folder / f".{METRICS}"
        partial.write_text("".join(json.dumps(event) + "\n" for event in events))
        partial.replace(folder / METRICS)
