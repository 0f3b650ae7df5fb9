"""The Exchange of islands that meet in a store: it carries out what the protocol asks for.

Every rank runs the same protocol in step. Rank 0 makes the requests for small objects and hands on the answers, and
each rank moves its own lanes.
"""

import json
import logging
import socket
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

from skerry.diloco.exchange import Cancelled, Island
from skerry.diloco.merge.updates import Update
from skerry.diloco.plan.messages import Header, Offer, StoreLink, from_json, to_json
from skerry.diloco.round_log import RoundEvent, RoundLog
from skerry.diloco.store import effects, objects
from skerry.diloco.store.client import Store
from skerry.diloco.store.effects import Effect, Refused, Steps, Trouble
from skerry.diloco.store.invitation import invitation_to, without_credentials
from skerry.diloco.store.liveness import Sighting
from skerry.diloco.store.objects import News, Piece, Posting, Record, Start, State, StoredUpdate
from skerry.diloco.store.presence import Activity, Presence
from skerry.diloco.store.probe import probe, revised
from skerry.diloco.store.protocol import Member, Timing
from skerry.diloco.store.transfer import Transfer
from skerry.diloco.store.upkeep import Upkeep
from skerry.errors import InputError
from skerry.hashing import digest
from skerry.parallel.all_ranks import on_rank_zero
from skerry.storage.bucket import Unavailable

log = logging.getLogger(__name__)
_QUIET_SECONDS = 3
"""A shorter wait is not worth a message."""
_SECONDS_TO_END_A_TURN = 5.0
"""For an island that is told to stop. Its checkpoint waits for that."""
_NEWS = ("step", "eval", "round", "checkpoint", "warning")
_BULKY = ("members", "spread", "epochs")
_SECTIONS: dict[type, str] = {
    effects.Upload: "upload",
    effects.Fetch: "fetch",
    effects.Apply: "commit",
    effects.LoadSnapshot: "heal",
    effects.Pause: "pause",
}


class StoreExchange:
    def __init__(self, island: Island, header: Header, store: Store) -> None:
        """Collective."""
        self._island = island
        self._store = store
        self._channel = island.channel
        self._round_log = RoundLog(island.observer, island.name)
        self._transfer = Transfer(store, island.state, island.config, island.scratch, island.ranks, self._gives_up)
        self._upkeep = Upkeep(store, self._transfer, island.state, island.scratch, island.config.stall_timeout)

        # Of the present call.
        self._offer: Offer | None = None
        self._ended_round: RoundEvent | None = None
        self._began = 0.0
        self._seconds_to_stop = 0.0
        self._cancelled_at: float | None = None
        self._last_message = ""

        link = StoreLink(*on_rank_zero(self._channel, island.rank, self._try_store))
        place = self._channel.broadcast(digest(socket.gethostname(), str(Path(island.origin.config.run.dir).resolve())))
        identity = replace(
            island.status(addresses=[""] * island.ranks), store=link, paces=island.config.pacing, place=place[:16]
        )
        state_bytes = self._channel.sum(sum(state.values.nbytes for state in island.state.states.values()))
        timing = Timing(island.config.stall_timeout, island.config.grace)
        self._member = Member(identity, header, island.size, state_bytes, timing)
        self._presence = Presence(store, identity, timing.stall_timeout, island.healthy, self._news)
        self._is_replaced = False

    def _try_store(self) -> StoreLink:
        island = self._island
        if self._store.find_run() and island.origin.config.checkpoint.resume != "auto":
            log.warning(
                "checkpoint.resume is for this island's own folder, and the run in the store goes on from its last "
                "turn. To start anew or from a checkpoint, give diloco.store another URL."
            )
        return probe(self._store, island.size.updates[island.config.codec or "entropy"].bytes)

    def _news(self) -> News:
        events = self._island.observer.latest(_NEWS)
        brief = [{key: value for key, value in event.items() if key not in _BULKY} for event in events]
        return json.loads(without_credentials(json.dumps(brief)))

    # ---- The Exchange interface

    @property
    def header(self) -> Header:
        return self._member.header

    @property
    def done(self) -> bool:
        return self._member.done

    @property
    def outdated(self) -> bool:
        return self._member.outdated

    @property
    def bytes_sent(self) -> int:
        return self._store.bytes_sent

    @property
    def due_turn(self) -> int:
        return self._presence.due_turn

    def catch_up(self) -> RoundEvent | None:
        return self._settle(None)

    def settle(self, offer: Offer, updates: Mapping[int, Update], step_seconds: float | None) -> RoundEvent | None:
        self._hold(offer, updates, step_seconds)
        return self._settle(offer)

    def part(self, offer: Offer, updates: Mapping[int, Update]) -> None:
        self._hold(offer, updates, None)
        self._drive(self._member.part(), self._island.config.stall_timeout)
        log.info("Its last %d steps are on offer, for whoever takes the next turn.", offer.steps)

    def leave(self) -> None:
        """The final weights are in the store, so no one needs this island."""

    def close(self) -> None:
        self._upkeep.close()
        state: State = "finished" if self.done else "left"
        if not self.done and (error := sys.exception()):  # It is being closed on the way out of the run.
            state = "failed"
            self._presence.problem = without_credentials(str(error))[:500]
        self._presence.end(None if self._is_replaced else state)

    # ---- Driving the protocol

    def _hold(self, offer: Offer, updates: Mapping[int, Update], step_seconds: float | None) -> None:
        self._offer = offer
        self._transfer.offer(offer.id, updates)
        me = self._member.identity
        self._member.identity = replace(
            me, step_seconds=step_seconds or me.step_seconds, merge_seconds=self._island.merge_seconds()
        )

    def _settle(self, offer: Offer | None) -> RoundEvent | None:
        member = self._member
        before = self.header
        self._ended_round = None
        self._presence.activity = Activity("joining" if member.run is None else "merging")
        try:
            self._drive(member.settle(offer.id if offer else None), _SECONDS_TO_END_A_TURN if offer else 0.0)
        except InputError:
            self._is_replaced = True  # Its heartbeat's key may be another's by now.
            raise
        self._presence.problem = None
        self._presence.activity = Activity("training", self.header.turn, tuple(member.others))
        if member.outdated and self.header.turn != before.turn:
            self._round_log.caught_up(before, self.header)
        self._round_log.note_changes(self.header)
        return self._ended_round

    def _say_where(self) -> None:
        run = self._member.run
        assert run
        if run.id == self._member.identity.id:
            log.info("Founded a run in %s. Other sites can `skerry join` it at any time.", self._store.where)
        elif self._island.rank == 0:
            self._round_log.note_recipes(self._island.recipe, {"the founder": run.recipe})

    def _drive(self, steps: Steps[None], seconds_to_stop: float) -> None:
        self._began = time.monotonic()
        self._seconds_to_stop = seconds_to_stop
        self._cancelled_at = None
        answer = None
        try:
            while True:
                effect = steps.send(answer)
                with self._island.observer.section(_SECTIONS.get(type(effect), "meet")):
                    answer = self._carry_out(effect)
                if isinstance(answer, Trouble):
                    self._presence.note_trouble()
        except StopIteration:
            return
        finally:
            steps.close()

    def _gives_up(self) -> bool:
        if not self._island.cancelled.is_set():
            return False
        self._cancelled_at = self._cancelled_at or time.monotonic()
        return time.monotonic() - self._cancelled_at >= self._seconds_to_stop

    def _carry_out(self, effect: Effect) -> Any:
        match effect:
            case effects.Look(members):
                seen = self._on_rank_zero(
                    lambda: [astuple(own) for own in self._presence.look(members, self._gives_up)]
                )
                return seen if isinstance(seen, Trouble) else [Sighting(*own) for own in seen]
            case effects.SaveOrigin(run, header):
                return self._save_origin(run, header)
            case effects.LoadSnapshot(header):
                return self._load_snapshot(header)
            case effects.Upload(run, turn):
                return self._upload(run, turn)
            case effects.Fetch(turn, updates):
                return self._fetch(turn, updates)
            case effects.Apply(record):
                return self._apply(record)
            case effects.KeepSnapshot(manifest, sharers):
                return self._upkeep.keep(manifest, self._island.name, sharers)
            case effects.Appear(run):
                return self._appear(run)
            case effects.Pause(seconds, waiting_for):
                return self._pause(seconds, waiting_for)
            case effects.Warn(message):
                return self._say_once(logging.WARNING, message)
        assert isinstance(effect, effects.Request)
        return self._request(effect)

    def _on_all_ranks(self, action: Callable[[], Any]) -> list[Any] | Trouble:
        """Each rank's answer, which must be JSON. One rank's trouble is the island's."""
        try:
            outcome = {"answer": action()}
        except Unavailable as error:
            outcome = {"trouble": str(error)}
        outcomes = self._channel.gather(outcome)
        reasons = [own["trouble"] for own in outcomes if "trouble" in own]
        return Trouble(reasons[0]) if reasons else [own["answer"] for own in outcomes]

    def _on_rank_zero(self, action: Callable[[], Any]) -> Any:
        answers = self._on_all_ranks(lambda: action() if self._island.rank == 0 else None)
        return answers if isinstance(answers, Trouble) else answers[0]

    def _request(self, request: effects.Request) -> Any:
        if self._island.ranks == 1:
            return self._store.carry_out(request, self._gives_up)

        def as_json() -> Any:
            answer = self._store.carry_out(request, self._gives_up)
            if isinstance(answer, Trouble):
                raise Unavailable(answer.reason)
            if isinstance(request, effects.Read):
                return [own and [isinstance(own, Refused), to_json(own)] for own in answer]
            return answer

        answer = self._on_rank_zero(as_json)
        if isinstance(request, effects.Read) and not isinstance(answer, Trouble):
            return [own and from_json(Refused if own[0] else request.kind, own[1]) for own in answer]
        return answer

    def _appear(self, run: str) -> None:
        self._say_where()
        if self._island.rank == 0:
            self._presence.start(run)
            for event in self._island.observer.latest(["start"]):
                start = from_json(Start, without_credentials(to_json(Start(run, event))))
                self._store.carry_out(effects.Write(objects.start_key(self._island.name), start), self._gives_up)

    def _save_origin(self, run: str, header: Header) -> int | Trouble:
        def save() -> int:
            if self._island.rank == 0:
                self._store.write(objects.invitation_key(run), invitation_to(self._island.origin, self._island.data))
            return self._transfer.save_lanes(header)

        self._say_once(
            logging.INFO, f"There is no run in {self._store.where}, so this island stores its weights there."
        )
        sizes = self._on_all_ranks(save)
        return sizes if isinstance(sizes, Trouble) else sum(sizes)

    def _load_snapshot(self, header: Header) -> Refused | Trouble | None:
        self._say_once(logging.INFO, f"Fetching the snapshot of step {header.step}.")
        reasons = self._on_all_ranks(lambda: self._transfer.download(header))
        if isinstance(reasons, Trouble):
            return reasons
        if any(reasons):
            return Refused(next(filter(None, reasons)))
        self._transfer.adopt()
        return None

    def _measured(self, direction: str, size: int, started: float) -> None:
        """Revises the link's `up` or `down` after a transfer of this rank's. Collective."""
        me = self._member.identity
        assert me.store
        sizes, times = zip(*self._channel.gather([size, time.monotonic() - started]), strict=True)
        rate = revised(getattr(me.store, direction), sum(sizes), max(times), me.store.round_trip)
        self._member.identity = replace(me, store=me.store._replace(**{direction: rate}))

    def _upload(self, run: str, turn: int) -> Posting | Trouble:
        offer = self._offer
        assert offer
        started = time.monotonic()
        self._upkeep.uplink_is_free.clear()
        by_rank = self._on_all_ranks(lambda: self._transfer.upload(turn))
        self._upkeep.uplink_is_free.set()
        if isinstance(by_rank, Trouble):
            return by_rank
        update = StoredUpdate(offer.id, offer.codec, [[Piece(*own) for own in it] for rank in by_rank for it in rank])
        self._measured("up", update.bytes if self._island.rank == 0 else 0, started)
        status = replace(self._member.identity, offer=offer, settings={}, recipe={}, number=turn)
        return Posting(run, status, update, self._channel.broadcast(self._news()))

    def _fetch(self, turn: int, updates: dict[str, StoredUpdate]) -> dict[str, str] | Trouble:
        if not updates:
            return {}
        if self._channel.any(self._gives_up())[0]:  # A long replay never pauses.
            raise Cancelled
        started = time.monotonic()
        before = self._transfer.bytes_fetched
        by_rank = self._on_all_ranks(lambda: self._transfer.fetch(turn, updates, self.header.fragments))
        if isinstance(by_rank, Trouble):
            return by_rank
        self._measured("down", self._transfer.bytes_fetched - before, started)
        return {island: reason for failures in by_rank for island, reason in failures.items()}

    def _apply(self, record: Record) -> Header:
        plan = record.plan
        squared_norm = sum(self._channel.gather(self._transfer.apply(record, self._island.name)))
        header = replace(plan.after, lanes=self._island.state.digests(self._channel))
        # Turns that it only replays are in others' ledgers, and in the store's.
        if self._offer and plan.outer_step and self._island.name in plan.members:
            seconds = time.monotonic() - self._began
            self._ended_round = self._round_log.committed(self.header, header, plan, squared_norm, seconds)
            self._offer = None
            self._last_message = ""
        return header

    def _pause(self, seconds: float, waiting_for: str) -> float:
        if waiting_for and time.monotonic() - self._began > _QUIET_SECONDS:
            self._presence.problem = f"waiting for {waiting_for}"
            if waiting_for.startswith("the store"):
                self._say_once(logging.WARNING, f"waiting for {waiting_for}.")
            else:
                self._say_once(logging.INFO, f"Waiting for {waiting_for}.")
        if seconds:
            if self._channel.any(self._gives_up())[0]:
                raise Cancelled
            time.sleep(seconds)
        return float(self._channel.broadcast(time.monotonic()))

    def _say_once(self, level: int, message: str) -> None:
        if message != self._last_message and self._island.rank == 0:
            self._last_message = message
            log.log(level, "%s", message)
