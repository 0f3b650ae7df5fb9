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
from skerry.diloco.log import admission, length, orders, weighing
from skerry.diloco.log.admission import Wish
from skerry.diloco.log.defaults import ModelSize
from skerry.diloco.log.effects import Appear, Create, Look, Pause, Probe, Read, ShareData, Steps, Upload, Warn, Write
from skerry.diloco.log.entry import Entry, check_not_expelled
from skerry.diloco.log.follower import Follower
from skerry.diloco.log.header import Header
from skerry.diloco.log.liveness import Sighting
from skerry.diloco.log.offers import Collector, names_of
from skerry.diloco.log.planner import plan_join, plan_merge
from skerry.diloco.log.reading import LONGEST_PAUSE, Reader, RunIsReplaced, pause_after
from skerry.diloco.log.records import Due, Member, Offer, Record, Rollback, Run, StoredOffer, Verdict
from skerry.diloco.log.settings import Settings
from skerry.errors import InputError, RunError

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


@dataclass
class Outcome:
    """What has come of a call of `Membership.settle`."""

    is_outdated: bool = False
    """The island's own weights no longer follow from the shared state."""
    fork: Header | None = None
    """The last state that the run shares with this island's, which had gone further."""
    refusal: str | None = None
    """Why its update was left out of the merge."""
    rollback: Rollback | None = None
    """One that came while it was in the run."""


class Membership:
    def __init__(self, me: Member, wish: Wish, header: Header, size: ModelSize, patience: Patience) -> None:
        self.me = me
        self.run: Run | None = None
        self.outcome = Outcome()
        self._wish = wish
        self._size = size
        self._patience = patience
        self._reader = Reader(patience.later)
        self._log = Follower(self._reader, header, me.name, self._grace)
        self._agreed: Settings = {}  # The run's settings, when this island was let in.
        self._heartbeat_timeout = 0.0
        self._has_joined = False
        self._misses = 0  # Merges in a row for which it was too late.

    @property
    def header(self) -> Header:
        return self._log.header

    @property
    def done(self) -> bool:
        """Whether nothing is left for this island to do."""
        if self._wish.is_reopened and self.run is None:
            return False
        # A run that is founded on a finished state has its own length only from its first record on.
        settings = self._settings() if self._log.last else self.header.settings
        has_rows = self.me.workload.data in length.unread(self.header)
        return self.header.done and not has_rows and not admission.differing(self._wish.settings, settings)

    @property
    def others(self) -> list[Member]:
        return [member for member in self._log.members if member.name != self.me.name]

    def settle(self, offer: Offer | None) -> Steps[None]:
        """Runs until the offer is merged, or until the island may train on from the shared state."""
        outcome = self.outcome = Outcome()
        self._log.fork = self._log.rollback = None
        was_in = self._has_joined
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
            outcome.is_outdated |= not self._follows(before, jumps)
            outcome.fork = self._log.fork
            outcome.rollback = self._log.rollback if was_in else None

    def _settle_in_this_run(self, offer: Offer | None, before: Header, jumps: int) -> Steps[bool]:
        """Whether the island may go on with the weights that it has."""
        if not self._has_joined:
            yield from self._begin()
        if offer and self._follows(before, jumps) and not self.outcome.is_outdated:
            if self.header.done:
                yield from self._appeal(offer)
                if self._follows(before, jumps):
                    return True
            elif (yield from self._merge(offer)):
                self._misses = 0
                return True
            else:
                yield from self._rest_if_late(before)
        if offer or not self._follows(before, jumps):
            self.outcome.is_outdated = True
            yield from self._join()
        return False

    def leave(self, offer: Offer) -> Steps[None]:
        """Leaves a last offer, for whoever makes the next merge."""
        yield from self._post(offer, is_last=True)

    def hand_over(self, patience: float) -> Steps[None]:
        """For an island that had finished before it started. One that missed the end may be waiting for it."""
        run = yield from Reader(patience, takes_refusals=True).run()
        entry = self._entry()
        yield from entry.found(0) if run is None else entry.choose_run(may_start_anew=False)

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

    def _entry(self) -> Entry:
        return Entry(self._reader, self.me, self._wish, self.header, self._size.state_bytes, self.run is not None)

    def _begin(self) -> Steps[None]:
        own = self.header
        is_first_time = self.run is None
        if is_first_time:
            link, self._heartbeat_timeout = yield from Reader(self._patience.at_start, True).insist(Probe())
            self.me = replace(self.me, speed=replace(self.me.speed, link=link))
        entry = self._entry()
        run, end = yield from entry.choose_run(may_start_anew=is_first_time)
        founders = yield from entry.founders_recipe(run)
        try:
            yield from entry.check_welcome(run, end, founders, (yield from self._log.has_place(run)))
        except InputError as reason:
            if is_first_time:
                raise
            raise RunError(f"the store now holds another run, which this island cannot join: {reason}") from None

        self.run = run
        self.me = replace(self.me, has_own_optimizer=admission.has_own_optimizer(self._wish, founders))
        self._agreed = end.after.settings if end else {}
        yield Appear(run, run.id == entry.founded, founders, admission.latest_header(run, end))
        if entry.may_replace and admission.is_overruled(self._wish, own, run, end):
            yield Warn(
                "this island had gone back to an earlier checkpoint, but the others have trained on, so it follows "
                "them. To turn the whole run back, use `skerry rollback`."
            )
        if self._wish.shares_data:
            yield from self._reader.insist(ShareData(run))
        yield from self._log.enter(run)
        if not own.founded or self.header.merges != own.merges:  # It has no work of its own to go on with.
            yield from self._merge_what_was_left(run)
        yield from self._join()
        self._has_joined = True
        yield from self._await_company(run)

    def _merge_what_was_left(self, run: Run) -> Steps[None]:
        """If all the members have left, it goes on from their last steps, and not from where they began those."""
        members = self._log.members
        if self.header.done or not members:
            return
        collector = Collector(self._reader, self._log, run, now=0)
        yield from collector.collect(members)
        lasting = {name: own for name, own in collector.offers.items() if own.is_last or name == self.me.name}
        if not lasting:
            return
        sightings: list[Sighting] = yield from self._reader.insist(Look(run, self.others))
        pairs = zip(self.others, sightings, strict=True)
        if all(member.name in lasting or seen.is_gone for member, seen in pairs):
            yield from self._propose_merge(run, collector.offers)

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
            waiting_for += "".join(f", and {name} expelled" for name in self.header.expelled)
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
            check_not_expelled(self.header, self.me.name)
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
            record = plan_join(run, self.header, self._log.last, others, self.me, self._wish, self._size)
            yield from self._propose(run, record)

    def _propose(self, run: Run, record: Record) -> Steps[None]:
        """Moves on by whichever record is there afterwards. There may be none yet."""
        if (yield from self._reader.insist(Create(run.keys.record(record.number), record))):
            yield from self._log.apply(run, record)
        elif not (yield from self._log.advance(run)):
            yield Pause(pause_after(1))

    def _rest_if_late(self, before: Header) -> Steps[None]:
        """An island that is always late would cost the others the grace time in every merge."""
        last = self._log.last
        is_turned_out = self.header.abandoned != before.abandoned or self.me.name in self.header.expelled
        if self._is_member() or self.header.done or last is None or is_turned_out:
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
            sets_pace = any(own.name == self.me.name for own in length.pace_setters(self._log.members))
            may_hurry = sets_pace and not offer.is_early
            hurries = may_hurry and not offer.is_paced
            hurry = Create(run.keys.due(before.merges), Due())  # It may be lost.
            if self.others and hurries:  # Before the upload, so that slower islands upload at the same time.
                yield hurry
            stored = yield from self._post(offer, is_last=False)
            yield from self._reader.check_run(run)
            collector = Collector(self._reader, self._log, run, (yield Pause(0)))
            yield from collector.take({self.me.name: stored})
            while is_open():
                assert self._log.last
                grace = self._grace(self._log.last)
                if may_hurry and not hurries and collector.waited >= grace:  # The fastest has had its time.
                    hurries = True
                    yield hurry
                    yield from collector.wait_afresh()
                if (yield from collector.poll(grace if hurries else math.inf)):
                    yield from self._propose_merge(run, collector.offers)

        merge = self._log.last.merge if self._log.last else None
        own = merge.contributions.get(self.me.name) if merge else None
        if merge and self.header.merges == before.merges + 1:
            self.outcome.refusal = merge.refused.get(self.me.name)
        return self._log.jumps == jumps and own is not None and own.offer == offer.id

    def _post(self, offer: Offer, is_last: bool) -> Steps[StoredOffer]:
        assert self.run
        header = self.header
        update, news = yield from self._reader.insist(Upload(self.run, header.merges))
        rows = ranges.first(header.leases.rows_of(self.me.name, self.me.workload.data), offer.rows)
        stored = StoredOffer(self.me, offer, update, rows, news, is_last, header.lanes_digest)
        yield from self._reader.insist(Write(self.run.keys.offer(header.merges, self.me.name), stored))
        return stored

    def _propose_merge(self, run: Run, offers: dict[str, StoredOffer]) -> Steps[None]:
        """Or in its place a rollback, if that is what the offers' verdicts come to."""
        assert self._log.last
        verdict = weighing.harm_found(self.header, offers)
        if not (verdict and (yield from self._propose_rollback(run, verdict, offers))):
            yield from self._propose(run, plan_merge(run, self.header, self._log.last, offers, self._size))

    def _propose_rollback(self, run: Run, verdict: Verdict, offers: dict[str, StoredOffer]) -> Steps[bool]:
        """False if the record of the sound state is lost."""
        assert self._log.last
        assert verdict.harmed
        target = yield from self._reader.header_after(run, verdict.sound)
        if target is None or not target.founded:
            return False
        keys = [run.keys.record(number) for number in range(verdict.sound, verdict.harmed)]
        since = yield from self._reader.insist(Read(keys, Record))
        suspect = weighing.suspect_in([own.merge for own in since if isinstance(own, Record) and own.merge])
        now = max(own.offer.time for own in offers.values())
        rollback = Rollback(verdict.sound, target.step, by_owner=False, suspect=suspect)
        yield from self._propose(run, orders.plan_rollback(self._log.last, target, rollback, now))
        return True

    def _appeal(self, offer: Offer) -> Steps[None]:
        """No merge follows the last. So an island that it has harmed waits for the others to agree, or to finish."""
        run = self.run
        assert run
        if not (offer.verdict and offer.verdict.harmed):
            return
        merges = self.header.merges
        collector = Collector(self._reader, self._log, run, now=0)
        collector.offers[self.me.name] = yield from self._post(offer, is_last=False)
        polls = 0
        while self.header.merges == merges:
            judges = [member for member in self.others if member.checks and member.name not in collector.offers]
            sightings: list[Sighting] = yield from self._reader.insist(Look(run, judges))
            yield from collector.collect(judges)
            silent = [pair for pair in zip(judges, sightings, strict=True) if pair[0].name not in collector.offers]
            if any(seen.state == "finished" for _, seen in silent):
                yield Warn("the last merge has made the model much worse on this island's data, but not on others'.")
                return
            if awaited := [member for member, seen in silent if not seen.is_gone]:
                yield Pause(pause_after(polls) * len(judges), f"{names_of(awaited)} to check the last merge")
                polls += 1
                yield from self._log.advance(run)
                continue
            verdict = weighing.harm_found(self.header, collector.offers)
            if not (verdict and (yield from self._propose_rollback(run, verdict, collector.offers))):
                return
