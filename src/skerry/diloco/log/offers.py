"""Waiting for the other members' offers in one merge. Generators, as in `protocol`."""

from dataclasses import replace

from skerry import ranges
from skerry.diloco.log.effects import FetchUpdates, Look, Pause, Read, Steps
from skerry.diloco.log.follower import Follower
from skerry.diloco.log.header import Header
from skerry.diloco.log.liveness import Sighting
from skerry.diloco.log.reading import Reader, pause_after
from skerry.diloco.log.records import Member, Run, StoredOffer

_POLLS_A_LOOK_AT_THE_LOG = 4
_LONGEST_UNWATCHED = 3.0
"""Seconds. An island that stops says so in its heartbeat, and need not be waited for."""


def counts(stored: StoredOffer, header: Header, members: list[Member]) -> bool:
    """Whether it is from a member's latest start, and of the rows that are now at the front of its lease."""
    member = stored.member
    offer = stored.offer
    front = ranges.first(header.leases.rows_of(member.name, member.workload.data), max(0, offer.rows))
    is_member = any((own.name, own.id) == (member.name, member.id) for own in members)
    return is_member and offer.id == stored.update.offer and stored.rows == front and ranges.count(front) == offer.rows


def names_of(members: list[Member]) -> str:
    return ", ".join(member.name for member in members)


class Collector:
    def __init__(self, reader: Reader, log: Follower, run: Run, now: float) -> None:
        self.offers: dict[str, StoredOffer] = {}
        self._reader = reader
        self._log = log
        self._run = run
        self._now = now
        self._since = now
        self._troubles = reader.troubles  # As they were at `_since`.
        self._polls = 0
        self._has_news = True  # Something has happened that makes it worth reading all offers again.
        self._gone: set[str] = set()  # Members' ids, as in the next.
        self._next_looks: dict[str, float] = {}

    @property
    def waited(self) -> float:
        return self._now - self._since

    def wait_afresh(self) -> Steps[None]:
        """The others get their grace time again."""
        self._troubles = self._reader.troubles
        self._since = self._now = yield Pause(0)

    def poll(self, grace: float) -> Steps[bool]:
        """One pass of waiting, in which the log may move on. Returns whether to merge the offers that are here."""
        if self._troubles != self._reader.troubles:  # The store is back.
            yield from self.wait_afresh()
        deadline = self._since + grace
        lacking = self._lacking()
        awaited = [own for own in lacking if own.id not in self._gone and (self._now < deadline or not own.paces)]

        # The merge needs every offer, so polling one is as good as polling all.
        polled = awaited[:1] if awaited and not self._has_news else lacking
        had_news = self._has_news
        self._has_news = True
        is_stale = yield from self.collect(polled)
        is_complete = not self._lacking() or (not awaited and self._troubles == self._reader.troubles)
        if is_complete and self._has_enough():
            return True
        if len(self._lacking()) < len(lacking) and len(polled) < len(lacking):
            return False

        requests = len(polled)
        self._polls += 1
        if is_stale or not awaited or self._polls % _POLLS_A_LOOK_AT_THE_LOG == 0:
            if (yield from self._log.advance(self._run)):
                return False
            yield from self._reader.check_run(self._run)
            requests += 3
        suspects = [own for own in awaited if own.name not in self.offers]
        requests += yield from self._look(suspects)
        if awaited and all(own.id in self._gone for own in suspects):
            return False

        seconds = pause_after(self._polls - 1) * (1 if had_news else requests)
        alarms = [deadline, *(self._next_looks[own.id] for own in suspects)]
        seconds = min([seconds, *(at - self._now for at in alarms if at > self._now)])
        waiting_for = names_of(suspects) or "more islands (diloco.min_islands)"
        self._now = yield Pause(max(seconds, pause_after(0)), waiting_for)
        self._has_news = False
        return False

    def collect(self, members: list[Member]) -> Steps[bool]:
        """Reads their offers. Returns whether one is from a start that this island has yet to read of."""
        if not members:
            return False
        header = self._log.header
        keys = [self._run.keys.offer(header.merges, member.name) for member in members]
        found = yield from self._reader.insist(Read(keys, StoredOffer))
        arrived = {}
        is_stale = False
        for member, stored in zip(members, found, strict=True):
            if isinstance(stored, StoredOffer):
                is_stale |= stored.member.started > member.started
                if counts(stored, header, [member]):
                    arrived[member.name] = stored
        yield from self.take(arrived)
        return is_stale

    def take(self, offers: dict[str, StoredOffer]) -> Steps[None]:
        """It fetches and measures their updates, since a bad one would stop all who come later.

        With shares, the summers do that.
        """
        header = self._log.header
        arrived = dict(offers)
        if arrived and not header.in_force.mean_codec:
            norms = {name: own.offer.norm for name, own in arrived.items() if own.offer.norm is not None}
            updates = {name: arrived[name].update for name in norms}
            failures = yield from self._reader.insist(FetchUpdates(self._run, header.merges, updates, norms))
            for name, reason in failures.items():
                arrived[name] = replace(arrived[name], offer=replace(arrived[name].offer, norm=None, fault=reason))
        self.offers |= arrived

    def _lacking(self) -> list[Member]:
        """The members whose offers are not at hand. An island's joining may have voided some."""
        members = self._log.members
        self.offers = {name: own for name, own in self.offers.items() if counts(own, self._log.header, members)}
        return [member for member in members if member.name not in self.offers]

    def _has_enough(self) -> bool:
        staying = [own.member for own in self.offers.values() if not own.is_last]
        return all(member.carry_on or len(self.offers) >= member.min_islands for member in staying)

    def _look(self, members: list[Member]) -> Steps[int]:
        """At the heartbeats of those who could be gone by now. Returns how many."""
        due = [member for member in members if self._next_looks.get(member.id, self._now) <= self._now]
        sightings: list[Sighting] = (yield from self._reader.insist(Look(self._run, due))) if due else []
        for member, seen in zip(due, sightings, strict=True):
            self._next_looks[member.id] = self._now + min(seen.seconds_left, _LONGEST_UNWATCHED)
            if seen.is_gone:
                self._gone.add(member.id)
        return len(due)
