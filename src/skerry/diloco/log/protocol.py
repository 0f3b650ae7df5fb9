"""One island's side of the protocol.

Its methods are generators: they yield an effect, and are sent the answer. `diloco.exchange` carries the effects out.
Agreement is the store's own create-if-absent, so timing decides only who is in a record, and never what is true:

- Any member may propose the next record. All then take the one that is there, whoever wrote it.
- An offer counts only from the start of the island that the log lists, and for the rows that the log leases to it.
- No log is ever rewritten. A coordinator's run is replaced by founding the next, with a log of its own.
"""

import math
from dataclasses import dataclass, replace

from skerry import ranges
from skerry.diloco.log import admission
from skerry.diloco.log.admission import Wish
from skerry.diloco.log.effects import Appear, Create, Delete, Look, Pause, Probe, SaveOrigin, Steps, Upload, Warn, Write
from skerry.diloco.log.follower import Follower
from skerry.diloco.log.header import Header
from skerry.diloco.log.keys import run_key
from skerry.diloco.log.liveness import Sighting
from skerry.diloco.log.offers import Collector, names_of
from skerry.diloco.log.planner import ModelSize, plan_join, plan_merge
from skerry.diloco.log.reading import LONGEST_PAUSE, Reader, RunIsReplaced, pause_after
from skerry.diloco.log.records import Due, Member, Offer, Record, Run, StoredOffer
from skerry.diloco.log.settings import Settings
from skerry.errors import InputError, RunError
from skerry.hashing import digest

_LEAST_GRACE = 3 * LONGEST_PAUSE
"""For an island to see that a merge is due, or that the store is back, and for its offer to be seen."""
_LONGEST_REST = 30
"""In grace times."""


@dataclass(frozen=True)
class Patience:
    """In seconds."""

    at_start: float
    later: float = math.inf
    """Both for a store that does not answer."""
    grace: float | None = None
    """For a late island. None lets it follow the islands' speeds."""


class Membership:
    def __init__(self, me: Member, wish: Wish, header: Header, size: ModelSize, patience: Patience) -> None:
        self.me = me
        self.run: Run | None = None
        self.outdated = False
        """After `settle`: the island's own weights no longer follow from the shared state."""
        self.fork: Header | None = None
        """After `settle`: the last state that the run shares with this island's, which had gone further."""
        self._wish = wish
        self._size = size
        self._patience = patience
        self._reader = Reader(patience.later)
        self._log = Follower(self._reader, header, me.name, self._grace)
        self._agreed: Settings = {}  # The run's settings, when this island was let in.
        self._heartbeat_timeout = 0.0
        self._founded = ""  # The id of the last run that it tried to found.
        self._has_joined = False
        self._misses = 0  # Merges in a row for which it was too late.

    @property
    def header(self) -> Header:
        return self._log.header

    @property
    def done(self) -> bool:
        """A run that is founded on a finished state has its own length only from its first record on."""
        settings = self._settings() if self._log.last else self.header.settings
        return self.header.done and not admission.differing(self._wish.settings, settings)

    @property
    def others(self) -> list[Member]:
        return [member for member in self._log.members if member.name != self.me.name]

    @property
    def _may_replace(self) -> bool:
        return self._wish.may_replace or (self._wish.is_guest and self.run is not None)

    def settle(self, offer: Offer | None) -> Steps[None]:
        """Runs until the offer is merged, or until the island may train on from the shared state."""
        self.outdated = False
        self.fork = None
        before = self.header
        jumps = self._log.jumps
        try:
            while True:
                try:
                    if (yield from self._settle_in_this_run(offer, before, jumps)):
                        before = self.header
                    return
                except RunIsReplaced:
                    self._has_joined = False
        finally:  # Even if it is cancelled.
            self.outdated |= not self._follows(before, jumps)

    def _settle_in_this_run(self, offer: Offer | None, before: Header, jumps: int) -> Steps[bool]:
        """Whether the offer was merged."""
        if not self._has_joined:
            yield from self._begin()
        if offer and not self.outdated and self._follows(before, jumps) and not self.header.done:
            if (yield from self._merge(offer)):
                self._misses = 0
                return True
            yield from self._rest_if_late()
        if offer or not self._follows(before, jumps):
            self.outdated = True
            yield from self._join()
        return False

    def leave(self, offer: Offer) -> Steps[None]:
        """Leaves a last offer, for whoever makes the next merge."""
        yield from self._post(offer, is_last=True)

    def hand_over(self, patience: float) -> Steps[None]:
        """For an island that had finished before it started. One that missed the end may be waiting for it."""
        run = yield from Reader(patience, takes_refusals=True).run()
        yield from self._found(0) if run is None else self._choose_run(is_first_time=False)

    def _follows(self, before: Header, jumps: int) -> bool:
        """Whether work that began from an earlier header can still be offered."""
        me = self.me
        had = before.leases.rows_of(me.name, me.workload.data)
        has = self.header.leases.rows_of(me.name, me.workload.data)
        common = max(1, min(ranges.count(had), ranges.count(has)))
        has_its_rows = not had or ranges.first(had, common) == ranges.first(has, common)
        return self._log.jumps == jumps and self.header.merges == before.merges and has_its_rows

    def _settings(self) -> Settings:
        assert self.run
        return admission.settings_after(self.run, self._log.last)

    def _namesake(self) -> Member | None:
        """The start of this island that the log lists, which may be this one."""
        return next((member for member in self._log.members if member.name == self.me.name), None)

    def _is_member(self) -> bool:
        listed = self._namesake()
        return listed is not None and listed.id == self.me.id

    # ---- Beginning

    def _begin(self) -> Steps[None]:
        own = self.header
        is_first_time = self.run is None
        if is_first_time:
            link, self._heartbeat_timeout = yield from Reader(self._patience.at_start, True).insist(Probe())
            self.me = replace(self.me, speed=replace(self.me.speed, link=link))
        run, end = yield from self._choose_run(is_first_time)
        try:
            yield from self._check_welcome(run, end)
        except InputError as reason:
            if is_first_time:
                raise
            raise RunError(f"the store now holds another run, which this island cannot join: {reason}") from None

        self.run = run
        yield Appear(run, is_founder=run.id == self._founded)
        if self._may_replace and admission.is_overruled(self._wish, own, run, end):
            yield Warn(
                "this island had gone back to an earlier checkpoint, but the others have trained on, so it follows "
                "them. To roll the whole run back, stop every island first."
            )
        if not (yield from self._log.find_place(run)) and own.tokens > run.origin.tokens:
            self.fork = run.origin
        yield from self._log.skip_ahead(run, end)
        yield from self._catch_up()
        if self.header.merges != own.merges:
            yield from self._merge_what_it_left(run)
        yield from self._join()
        self._has_joined = True
        yield from self._await_company(run)

    def _choose_run(self, is_first_time: bool) -> Steps[tuple[Run, Record | None]]:
        """The store's run with its last record, once this island has no claim to replace it."""
        run = yield from self._reader.run()
        if run is None and not is_first_time and not self._may_replace:
            raise RunError(
                "the run has been deleted from its store. Restore it, or run the same command on the island that is "
                "furthest on, which founds it again."
            )
        may_start_anew = is_first_time and run is not None
        run = run or (yield from self._found(0))
        while True:
            end = yield from self._reader.last_record(run)
            if not (yield from self._replaces(run, end, may_start_anew)):
                return run, end
            run = yield from self._found(run.number + 1)
            may_start_anew = False  # If a rival has won, its run is as new.

    def _replaces(self, run: Run, end: Record | None, may_start_anew: bool) -> Steps[bool]:
        wish = self._wish
        if not self._may_replace:
            return False
        outranks = admission.outranks(wish, self.header, run, end)
        if outranks and admission.latest_header(run, end).merges == run.origin.merges:
            return True  # Its members have nothing to lose yet, and will follow.
        if outranks or (may_start_anew and not admission.belongs(wish, self.header, run, end)):
            members = self._not_from_here(end.members if end else [])
            return not (yield from self._is_anyone_there(run, members, unless_waiting=outranks))
        return False

    def _found(self, number: int) -> Steps[Run]:
        """Returns the run that is there afterwards, which may be a rival's."""
        id = self._founded = digest(self.me.id, number, self.header.record_id)[:12]
        origin = replace(
            self.header,
            run=self.header.run or id,
            records=0,
            record_id=id,
            rolled_back_at=admission.rolled_back_at(self._wish, self.header),
        )
        own = Run(id, number, origin, self._wish.settings, self._wish.recipe, 0, self._size.state_bytes)
        own = replace(own, origin_bytes=(yield from self._reader.insist(SaveOrigin(own.keys, origin))))
        while True:
            yield from self._reader.insist(Create(run_key(number), own))
            if run := (yield from self._reader.run(first=number)):
                break
            yield Pause(LONGEST_PAUSE)
        if run.id != id:
            yield from self._reader.insist(Delete([own.keys.invitation]))
        return run

    def _check_welcome(self, run: Run, end: Record | None) -> Steps[None]:
        """Raises InputError."""
        own = self.header
        members = end.members if end else []
        if own.tokens and own.run != run.origin.run:
            raise InputError(
                f"this island's checkpoint is of run {own.run}, but the store holds run {run.origin.run}. "
                "Join it from an empty run.dir, or found a run in another store."
            )

        self._agreed = end.after.settings if end else {}
        theirs = admission.settings_after(run, end)
        if keys := admission.differing(self._wish.settings, theirs):
            problem = f"{keys[0]} is {self._wish.settings[keys[0]]!r} here, but {theirs.get(keys[0])!r} in the run"
            if not admission.may_change(self._wish, own, run, end):
                raise InputError(f"{problem}. Give this island that value, or use `skerry join`.")
            others = [member for member in members if member.name != self.me.name]
            if not admission.latest_header(run, end).done and (yield from self._is_anyone_there(run, others)):
                raise InputError(
                    f"{problem}. Give this island that value. To change it for the run, stop the other islands first."
                )

        namesakes = [member for member in self._not_from_here(members) if member.name == self.me.name]
        if (yield from self._is_anyone_there(run, namesakes)):
            raise InputError(f"another island is called {self.me.name!r}. Give this one its own diloco.island.")

    def _not_from_here(self, members: list[Member]) -> list[Member]:
        """The lock on a run folder shows that whoever had it before has ended."""
        return [member for member in members if (member.name, member.place) != (self.me.name, self.me.place)]

    def _is_anyone_there(self, run: Run, members: list[Member], unless_waiting: bool = False) -> Steps[bool]:
        """Watches until one of them beats, or all are gone. One that is waiting to begin has nothing to lose."""
        while members:
            sightings: list[Sighting] = yield from self._reader.insist(Look(run, members))
            there = [
                (member, seen)
                for member, seen in zip(members, sightings, strict=True)
                if not seen.is_gone and not (unless_waiting and seen.state == "joining")
            ]
            if any(seen.has_beaten for _, seen in there):
                return True
            members = [member for member, _ in there]
            if members:
                yield Pause(LONGEST_PAUSE * len(members), f"a sign of whether {names_of(members)} has stopped")
        return False

    def _merge_what_it_left(self, run: Run) -> Steps[None]:
        """A lone island that has lost its disk would otherwise void its own last offer, by joining."""
        earlier = self._namesake()
        if earlier and not self.others and not self.header.done:
            collector = Collector(self._reader, self._log, run, now=0)
            yield from collector.collect([earlier])
            if collector.offers:
                yield from self._propose_merge(run, collector)

    def _await_company(self, run: Run) -> Steps[None]:
        """Until there are `min_islands`, unless the run is under way."""
        needed = self.me.min_islands
        merges = self.header.merges
        polls = 0
        while needed > 1 and self.header.merges == merges and not self.done:
            sightings: list[Sighting] = yield from self._reader.insist(Look(run, self.others))
            present = [seen for seen in sightings if not seen.is_gone]
            if 1 + len(present) >= needed or any(seen.is_at_work for seen in present):
                yield from self._join()  # The record that let the others begin may have moved this island's rows.
                return
            waiting_for = f"{needed} islands (diloco.min_islands), with {1 + len(present)} here"
            yield Pause(pause_after(polls) * (3 + len(sightings)), waiting_for)
            polls += 1
            yield from self._join()

    # ---- Joining, at the start and after a missed merge

    def _catch_up(self) -> Steps[None]:
        assert self.run
        while (yield from self._log.advance(self.run)):
            pass

    def _join(self) -> Steps[None]:
        run = self.run
        assert run
        settings = self._wish.settings
        while True:
            yield from self._catch_up()
            yield from self._reader.check_run(run)
            if self.done or self._is_member():
                self._agreed = self.header.settings
                return
            if self._has_joined and self._namesake():
                raise InputError(f"another island has joined as {self.me.name!r}. Give each its own diloco.island.")
            theirs = self._settings()
            changed = admission.differing(settings, theirs)
            if changed and self._log.last and self.header.settings != self._agreed:
                raise InputError(
                    f"{changed[0]} has been changed to {theirs.get(changed[0])!r} in the run. "
                    "Give this island that value, or use `skerry join`."
                )
            # Those who ran with other settings have stopped, and their limits must not hold the run back.
            others = [] if changed else self.others
            record = plan_join(run, self.header, self._log.last, others, self.me, settings, self._size)
            yield from self._propose(run, record)

    def _propose(self, run: Run, record: Record) -> Steps[None]:
        """Moves on by whichever record is there afterwards. There may be none yet."""
        if (yield from self._reader.insist(Create(run.keys.record(record.number), record))):
            yield from self._log.apply(run, record)
        elif not (yield from self._log.advance(run)):
            yield Pause(pause_after(1))

    def _rest_if_late(self) -> Steps[None]:
        """An island that is always late would cost the others the grace time in every merge."""
        last = self._log.last
        if self._is_member() or self.header.done or last is None:
            return
        self._misses += 1
        yield Warn("this island's update came too late for a merge. It goes on from the global weights.")
        if self._misses > 2:
            yield Warn("this island keeps missing merges, so it rests. Raise diloco.inner_steps or diloco.grace.")
            rest = min(2 ** (self._misses - 2), _LONGEST_REST) * self._grace(last)
            until = (yield Pause(0)) + rest
            while (yield Pause(LONGEST_PAUSE)) < until:
                pass

    # ---- A merge

    def _grace(self, last: Record) -> float:
        """Seconds after an island's own offer in which the slowest should end its step and offer too."""
        speeds = [member.speed for member in last.members or [self.me]]
        slowest_step = max(own.step_seconds or self._heartbeat_timeout / 2 for own in speeds)
        return self._patience.grace or _LEAST_GRACE + 2 * (last.after.in_force.exchange_s + slowest_step)

    def _merge(self, offer: Offer) -> Steps[bool]:
        """Whether the offer was merged."""
        run = self.run
        assert run
        before = self.header
        jumps = self._log.jumps

        def is_open() -> bool:
            return self._follows(before, jumps) and self._is_member()

        while is_open() and (yield from self._log.advance(run)):
            pass
        if is_open():
            if self.others:  # Before the upload, so that slower islands upload at the same time. It may be lost.
                yield Create(run.keys.due(before.merges), Due())
            stored = yield from self._post(offer, is_last=False)
            yield from self._reader.check_run(run)
            collector = Collector(self._reader, self._log, run, (yield Pause(0)))
            collector.offers[self.me.name] = stored
            while is_open():
                assert self._log.last
                if (yield from collector.poll(self._grace(self._log.last))):
                    yield from self._propose_merge(run, collector)

        merge = self._log.last.merge if self._log.last else None
        own = merge.contributions.get(self.me.name) if merge else None
        return self._log.jumps == jumps and own is not None and own.offer == offer.id

    def _post(self, offer: Offer, is_last: bool) -> Steps[StoredOffer]:
        assert self.run
        header = self.header
        update, news = yield from self._reader.insist(Upload(self.run, header.merges))
        rows = ranges.first(header.leases.rows_of(self.me.name, self.me.workload.data), offer.rows)
        stored = StoredOffer(self.me, offer, update, rows, news, is_last)
        yield from self._reader.insist(Write(self.run.keys.offer(header.merges, self.me.name), stored))
        return stored

    def _propose_merge(self, run: Run, collector: Collector) -> Steps[None]:
        assert self._log.last
        yield from self._propose(run, plan_merge(run, self.header, self._log.last, collector.offers, self._size))
