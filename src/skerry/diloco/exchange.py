"""Moves an island's copy of the shared state on, by driving the protocol."""

import logging
import math
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import replace
from typing import Any

from skerry.checkpoint.format.manifest import Validation
from skerry.diloco.carrier import Carrier
from skerry.diloco.events import RoundEvent, RoundLog
from skerry.diloco.invitation import invitation_to, without_credentials
from skerry.diloco.island import Island
from skerry.diloco.log import effects, retention
from skerry.diloco.log.effects import Effect, Steps
from skerry.diloco.log.header import Header
from skerry.diloco.log.protocol import Membership, Patience
from skerry.diloco.log.reading import Reader
from skerry.diloco.log.records import (
    BestState,
    Heartbeat,
    Invitation,
    IslandState,
    News,
    Offer,
    Record,
    Run,
    StartEvent,
    StoredUpdate,
)
from skerry.diloco.merge.footprint import codec_of, model_size
from skerry.diloco.merge.updates import Update
from skerry.diloco.news import Newsdesk
from skerry.diloco.sharing import share
from skerry.diloco.transport.heartbeats import Activity, Heartbeats
from skerry.diloco.transport.peers import Serving
from skerry.diloco.transport.secret import VARIABLE
from skerry.diloco.transport.snapshot_thread import SnapshotThread
from skerry.diloco.transport.store import Store, drive
from skerry.errors import CutOff, InputError, RunError, StartOver, Unavailable
from skerry.typed_json import from_json, to_json

log = logging.getLogger(__name__)
_QUIET_SECONDS = 3
"""A shorter wait is not worth a message."""
_SECONDS_TO_END_A_MERGE = 5.0
"""For an island that is told to stop. Its checkpoint waits for that."""
_SECONDS_TO_HAND_OVER = 1.0
"""An island that has finished needs no store itself, so it hardly waits for one."""
_STALLS_TO_SAVE = 10
"""An island saves once its store has failed for this many times `diloco.stall_timeout`."""
_READABLE = (
    f" {VARIABLE} is not set, so whoever can read there can read the weights, the updates, the tokenizer, the "
    "settings, the losses and the samples."
)
_SECTIONS: dict[type, str] = {
    effects.Upload: "upload",
    effects.FetchUpdates: "fetch",
    effects.FetchMeans: "fetch",
    effects.StoreMeans: "sum",
    effects.Apply: "commit",
    effects.LoadSnapshot: "heal",
    effects.Pause: "pause",
}


class Exchange:
    """Its methods are collective, and block. They are for the exchange thread, but for `close`.

    They raise CancelledError if the island is told to stop while it waits, InputError if the run turns it away, and
    RunError if it cannot go on.
    """

    def __init__(self, island: Island, header: Header, is_healthy: Callable[[], bool]) -> None:
        """`header` is that of the state which the island starts with. It beats for as long as it `is_healthy()`."""
        config = island.config.diloco
        size = model_size(config, island.spec)
        self._island = island
        self.store = store = Store(config, island.member.speed.ranks)
        self._serving = Serving(config, store, island.rank) if config.serves else None
        me = replace(island.member, addresses=island.channel.gather(self._serving.address) if self._serving else [])

        patience = Patience(config.stall_timeout, _STALLS_TO_SAVE * config.stall_timeout, config.grace)
        if store.coordinator:
            patience = Patience(config.coordinator_timeout, config.coordinator_timeout, config.grace)
        self.membership = Membership(me, island.wish, header, size, patience)
        self._news = Newsdesk(island.observer)
        self.heartbeats = Heartbeats(store, me, config.stall_timeout, is_healthy, self._news.for_heartbeat)
        self._carrier = Carrier(island, store, self._serving, size.update_bytes[codec_of(config).name], self._gives_up)
        scratch = island.config.checkpoint.stage_dir or island.config.run.dir
        self._snapshots = SnapshotThread(store, island.state, scratch, config.stall_timeout)
        self._round_log = RoundLog(island.observer, island.name, size.update_bytes, charges=not config.store_folder)
        self._is_turned_away = False

        # Of the present call.
        self._update: StoredUpdate | None = None  # On offer. Its objects are known only once it is uploaded.
        self._ended_round: RoundEvent | None = None
        self._has_seen_its_merge = False
        self._began = 0.0
        self._seconds_to_stop = 0.0
        self._cancelled_at: float | None = None
        self._last_message = ""

    def hold(self, offer: str, codec: str, updates: Mapping[int, Update], step_seconds: float | None) -> None:
        """Call before `settle` or `leave` with that offer."""
        self._update = StoredUpdate(offer, codec, [])
        self._carrier.transfer.offer(offer, updates)
        self._note_speed(step_seconds)

    def settle(self, offer: Offer | None) -> RoundEvent | None:
        """Returns once the offer is merged, or the island is outdated. If that ended a round, returns its event.

        With no offer, it returns once the island has the run's latest state, and rows to train on.
        """
        membership = self.membership
        before = membership.header
        self._ended_round = None
        self._has_seen_its_merge = False
        if offer is None:
            self._note_speed(None)
        self.heartbeats.activity = Activity("joining" if membership.run is None else "merging")
        try:
            self._drive(membership.settle(offer), _SECONDS_TO_END_A_MERGE if offer else 0.0)
        except InputError:
            self._is_turned_away = (
                self._island.name not in membership.header.expelled
            )  # Its heartbeat's key may be another's by now.
            raise

        header = membership.header
        self.heartbeats.problem = None
        self.heartbeats.note_header(header)
        self.heartbeats.activity = Activity("training", header.merges, tuple(membership.others))
        self._carrier.sources.meet([address for member in membership.others for address in member.addresses])
        outcome = membership.outcome
        has_missed_merges = outcome.is_outdated and header.merges != before.merges and not self._has_seen_its_merge
        if outcome.fork or has_missed_merges:
            self._round_log.caught_up(before, header, outcome)
        if header.founded:
            self._round_log.note_changes(header)
        return self._ended_round

    def leave(self, offer: Offer) -> None:
        """Leaves a last offer behind, to be merged without this island."""
        self._drive(self.membership.leave(offer), self._island.config.diloco.stall_timeout)
        if offer.fault:
            log.warning("its last %d steps are not to be merged, as %s.", offer.steps, offer.fault)
        else:
            log.info("Its last %d steps are in the store, for whoever makes the next merge.", offer.steps)

    def note_validation(self, found: Validation) -> None:
        """Of the global weights. For rank 0's training thread, while this is idle. It does without a failing store."""
        header = self.membership.header
        if (run := self.membership.run) and math.isfinite(found.loss) and header.tokens:
            state = BestState(header.records, header.step, found.loss, found.targets, found.rewards)
            with suppress(InputError, RunError):
                self.store.run_steps(retention.note_validation(Reader(), run, header, state))

    def hand_over(self) -> None:
        """For an island that had finished before it started. It does without a store that fails."""
        if self._island.wish.may_replace:
            with suppress(InputError, RunError):
                self._drive(self.membership.hand_over(_SECONDS_TO_HAND_OVER), 0.0)

    def close(self) -> None:
        self._snapshots.close()
        done = self.membership.done
        state: IslandState = "finished" if done else "left"
        error = sys.exception()  # It is being closed on the way out of the run.
        if error and not done and not isinstance(error, StartOver):
            state = "failed"
            self.heartbeats.problem = without_credentials(str(error))[:500]
        self.heartbeats.end(None if self._is_turned_away else state)
        if self._serving:
            self._serving.close()

    # ---- Driving the protocol

    def _note_speed(self, step_seconds: float | None) -> None:
        me = self.membership.me
        merge_seconds = round(max(self._island.channel.gather(self._island.state.round_seconds)), 3)
        step_seconds = step_seconds or me.speed.step_seconds
        speed = replace(me.speed, link=self._carrier.link, step_seconds=step_seconds, merge_seconds=merge_seconds)
        self.membership.me = replace(me, speed=speed)

    def _drive(self, steps: Steps[None], seconds_to_stop: float) -> None:
        self._began = time.monotonic()
        self._seconds_to_stop = seconds_to_stop
        self._cancelled_at = None
        with self.store.explaining_failures():
            try:
                drive(steps, self._timed)
            except Unavailable as error:
                if self.store.coordinator or self.membership.run is None:
                    raise
                advice = "Renew the credentials, or the rights to it" if error.denied else "Check the network"
                raise CutOff(f"the store {self.store.where} keeps failing: {error}. {advice}.") from None

    def _timed(self, effect: Effect) -> Any:
        with self._island.observer.section(_SECTIONS.get(type(effect), "meet")):
            try:
                return self._carry_out(effect)
            except Unavailable:
                self.heartbeats.note_trouble()
                raise

    def _gives_up(self) -> bool:
        if not self._island.cancelled.is_set():
            return False
        self._cancelled_at = self._cancelled_at or time.monotonic()
        return time.monotonic() - self._cancelled_at >= self._seconds_to_stop

    def _stop_if_told(self) -> None:
        if self._island.channel.any(self._gives_up())[0]:
            raise CancelledError

    def _carry_out(self, effect: Effect) -> Any:
        carrier = self._carrier
        match effect:
            case effects.Probe():
                link, heartbeat_timeout = carrier.probe()
                self.heartbeats.set_timeout(heartbeat_timeout)
                return link, heartbeat_timeout
            case effects.Look(run, members):
                return carrier.look(self.heartbeats, run.keys, members)
            case effects.SaveOrigin(keys, header):
                if not self._island.wish.may_replace:
                    founding = f"There is no run in {self.store.where}, so this island founds one."
                    self._say_once(logging.INFO, founding + ("" if self.store.credentials else _READABLE))
                return carrier.save_origin(keys, header)
            case effects.LoadSnapshot(run, header):
                self._say_once(logging.INFO, f"Fetching the snapshot of step {header.step}.")
                return carrier.load_snapshot(run.keys, header)
            case effects.Upload(run, merge):
                return self._upload(run, merge)
            case effects.FetchUpdates():
                self._stop_if_told()  # A long replay never pauses.
                return carrier.fetch_updates(effect, self.membership.header.fragments, self.membership.others)
            case effects.StoreMeans():
                return carrier.store_means(effect)
            case effects.FetchMeans(run, record, lanes):
                self._stop_if_told()
                return carrier.fetch_means(run.keys, record, lanes)
            case effects.Apply(record):
                return self._apply(record)
            case effects.KeepSnapshot():
                return self._snapshots.keep(effect, self._island.name)
            case effects.ShareData(run):
                return self._island.channel.on_rank_zero(lambda: share(self.store, run, self._island, self._gives_up))
            case effects.Appear():
                return self._appear(effect)
            case effects.Pause(seconds, waiting_for):
                return self._pause(seconds, waiting_for)
            case effects.Warn(message):
                return self._say_once(logging.WARNING, message)
        assert isinstance(effect, effects.Request)
        return carrier.request(effect)

    def _appear(self, appear: effects.Appear) -> None:
        run, has_founded, founders, latest = appear
        island = self._island
        if island.rank:
            return
        if run.founder != island.name:
            self._round_log.note_recipe(island.wish.recipe, founders)
        elif not has_founded and not island.wish.is_joining:
            with suppress(Unavailable):
                self._renew_invitation(run)
        if not island.wish.may_replace and has_founded:
            log.info("Founded a run in %s. Other sites can `skerry join` it at any time.", self.store.where)
        elif not island.wish.may_replace and island.config.checkpoint.resume != "auto":
            log.warning(
                "checkpoint.resume is for this island's own folder, and the run in the store goes on from its last "
                "merge. To turn that back, use `skerry rollback`. To start anew, give diloco.store another URL."
            )
        with suppress(Unavailable):  # Only the report needs this, and the start event below.
            if isinstance(earlier := self.store.read(run.keys.heartbeat(island.name), Heartbeat), Heartbeat):
                self._news.follow(earlier)
        self.heartbeats.start(run.keys, latest)
        for event in island.observer.latest(["start"]):
            start = from_json(StartEvent, without_credentials(to_json(StartEvent(event))))
            with suppress(Unavailable):
                self.store.carry_out(effects.Write(run.keys.start(island.name), start), self._gives_up)

    def _renew_invitation(self, run: Run) -> None:
        """So that those who join from now on get the settings in force."""
        invitation = invitation_to(self._island)
        if isinstance(before := self.store.read(run.keys.invitation, Invitation), Invitation):
            earlier = {*before.earlier_data, before.data} - {invitation.data}
            invitation = replace(invitation, earlier_data=sorted(earlier))
        self.store.carry_out(effects.Write(run.keys.invitation, invitation), self._gives_up)

    def _upload(self, run: Run, merge: int) -> tuple[StoredUpdate, News]:
        assert self._update
        self._snapshots.uplink_is_free.clear()
        try:
            objects = self._carrier.upload(run.keys, merge)
        finally:
            self._snapshots.uplink_is_free.set()
        return replace(self._update, objects=objects), self._island.channel.broadcast(self._news.for_offer())

    def _apply(self, record: Record) -> Header:
        island = self._island
        merge = record.merge
        assert merge
        squared_norm = sum(island.channel.gather(self._carrier.transfer.apply(record, island.name)))
        header = replace(record.after, lanes=island.state.digests(island.channel))
        # Merges that it only replays are in others' metrics, and in the store's.
        if self._update and island.name in [*merge.contributions, *merge.refused]:
            seconds = time.monotonic() - self._began
            self._ended_round = self._round_log.merged(self.membership.header, header, merge, squared_norm, seconds)
            self._update = None
            self._has_seen_its_merge = self._news.is_in_log = True
            self._last_message = ""
        return header

    def _pause(self, seconds: float, waiting_for: str) -> float:
        if waiting_for and time.monotonic() - self._began > _QUIET_SECONDS:
            self.heartbeats.problem = f"waiting for {waiting_for}"
            if waiting_for.startswith("the store"):
                name = f"the coordinator at {self.store.where}" if self.store.coordinator else "the store"
                self._say_once(logging.WARNING, f"waiting for {waiting_for.replace('the store', name, 1)}.")
            else:
                self._say_once(logging.INFO, f"Waiting for {waiting_for}.")
        if seconds:
            self.heartbeats.note_header(self.membership.header)
            self._stop_if_told()
            time.sleep(seconds * self.store.pause_scale)
        return float(self._island.channel.broadcast(time.monotonic()))

    def _say_once(self, level: int, message: str) -> None:
        if message != self._last_message and self._island.rank == 0:
            self._last_message = message
            log.log(level, "%s", message)
