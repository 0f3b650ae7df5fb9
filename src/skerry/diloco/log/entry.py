"""Which run an island enters, and whether it may: founding one, replacing a coordinator's, or being turned away.

Generators, as in `protocol`.
"""

from dataclasses import replace

from skerry.diloco.log import admission
from skerry.diloco.log.admission import Wish
from skerry.diloco.log.effects import Create, Delete, Look, Pause, Read, SaveOrigin, Steps
from skerry.diloco.log.header import Header
from skerry.diloco.log.keys import run_key
from skerry.diloco.log.liveness import Sighting
from skerry.diloco.log.offers import names_of
from skerry.diloco.log.reading import LONGEST_PAUSE, Reader
from skerry.diloco.log.records import Invitation, Member, Record, Run
from skerry.diloco.log.settings import REWARDS, Settings, contrast
from skerry.errors import InputError, RunError
from skerry.hashing import digest


def check_not_expelled(header: Header, island: str) -> None:
    if island in header.expelled:
        raise InputError(
            f"the run's owner has expelled {island}, so nothing more of it is merged. "
            f"`skerry expel URL {island} --undo` lets it in again."
        )


class Entry:
    """One try at entering, from the state `own`. An island that `was_in` a run before has lost it."""

    def __init__(self, reader: Reader, me: Member, wish: Wish, own: Header, state_bytes: int, was_in: bool) -> None:
        self.founded = ""
        """The id of the last run that it tried to found."""
        self.may_replace = wish.may_replace or (wish.is_guest and was_in)
        self._reader = reader
        self._me = me
        self._wish = wish
        self._own = own
        self._state_bytes = state_bytes
        self._was_in = was_in

    def choose_run(self, may_start_anew: bool) -> Steps[tuple[Run, Record | None]]:
        """The store's run with its last record, once this island has no claim to replace it."""
        run = yield from self._reader.run()
        if run is None and self._was_in and not self.may_replace:
            raise RunError(
                "the run has been deleted from its store. Restore it, or run the same command on the island that is "
                "furthest on, which founds it again."
            )
        may_start_anew &= run is not None
        run = run or (yield from self.found(0))
        while True:
            end = yield from self._reader.last_record(run)
            if not (yield from self._replaces(run, end, may_start_anew)):
                return run, end
            run = yield from self.found(run.number + 1)
            may_start_anew = False  # If a rival has won, its run is as new.

    def _replaces(self, run: Run, end: Record | None, may_start_anew: bool) -> Steps[bool]:
        wish = self._wish
        if not self.may_replace:
            return False
        outranks = admission.outranks(wish, self._own, run, end)
        if outranks and admission.latest_header(run, end).merges == run.origin.merges:
            return True  # Its members have nothing to lose yet, and will follow.
        if outranks or (may_start_anew and not admission.belongs(wish, self._own, run, end)):
            members = self._not_from_here(end.members if end else [])
            return not (yield from self._is_anyone_there(run, members, unless_waiting=outranks))
        return False

    def found(self, number: int) -> Steps[Run]:
        """Returns the run that is there afterwards, which may be a rival's."""
        wish = self._wish
        if self._own.is_encrypted and not wish.has_secret and not wish.may_go_unencrypted:
            raise InputError(
                "this run has been encrypted, and would now go into the store unencrypted, as there is no secret here. "
                "Set SKERRY_SECRET, or diloco.insecure = true."
            )
        id = self.founded = digest(self._me.id, number, self._own.record_id)[:12]
        origin = replace(
            self._own.outside_its_log(),
            run=self._own.run or id,
            record_id=id,
            rolled_back_at=admission.rolled_back_at(wish, self._own),
        )
        own = Run(id, number, origin, wish.settings, wish.recipe, 0, self._state_bytes, founder=self._me.name)
        own = replace(own, origin_bytes=(yield from self._reader.insist(SaveOrigin(own.keys, origin))))
        while True:
            yield from self._reader.insist(Create(run_key(number), own))
            if run := (yield from self._reader.run(first=number)):
                break
            yield Pause(LONGEST_PAUSE)
        if run.id != id:
            yield from self._reader.insist(Delete([own.keys.invitation]))
        return run

    def founders_recipe(self, run: Run) -> Steps[Settings]:
        (found,) = yield from self._reader.insist(Read([run.keys.invitation], Invitation))
        return found.recipe if isinstance(found, Invitation) and found.recipe else run.recipe

    def check_welcome(self, run: Run, end: Record | None, founders: Settings, is_in_log: bool) -> Steps[None]:
        """Raises InputError. `is_in_log` says whether the island's state is one of that run's."""
        own = self._own
        theirs = admission.latest_header(run, end)
        if own.tokens and own.run != run.origin.run:
            raise InputError(
                f"this island's checkpoint is of run {own.run}, but the store holds run {run.origin.run}. "
                "Join it from an empty run.dir, or found a run in another store."
            )
        check_not_expelled(theirs, self._me.name)
        if not is_in_log and not self.may_replace and admission.outranks(self._wish, own, run, end):
            raise InputError(
                f"this island has the run's state of step {own.step}, and the store's is of step {theirs.step} and "
                "lacks those merges, as after a store was lost or restored. To go on from this island's, give "
                "diloco.store a new URL, and have the others join that. To follow the store, use an empty run.dir."
            )
        yield from self._check_settings(run, end)
        if not own.tokens and not own.founded and not self._wish.is_joining and not self.may_replace:
            yield from self._check_experiment(run, end, founders)

        members = self._not_from_here(end.members if end else [])
        namesakes = [member for member in members if member.name == self._me.name]
        if (yield from self._is_anyone_there(run, namesakes)):
            raise InputError(f"another island is called {self._me.name!r}. Give this one its own diloco.island.")

    def _others(self, end: Record | None) -> list[Member]:
        return [member for member in end.members if member.name != self._me.name] if end else []

    def _check_settings(self, run: Run, end: Record | None) -> Steps[None]:
        own = self._wish.settings
        theirs = admission.settings_after(run, end)
        if not (keys := admission.differing(own, theirs)):
            return
        fixed = [key for key in keys if admission.is_fixed(key)]
        problem = "; ".join(
            f"{key} is {own[key]!r} here, but {theirs.get(key)!r} in the run" for key in fixed[:3] or keys
        )
        to_agree = "Give this island that value, or use `skerry join` without that key"
        if fixed:
            raise InputError(f"{problem}. {to_agree}. To change it takes a new store.")
        may_change = admission.may_change(self._wish, self._own, run, end, is_founder=run.founder == self._me.name)
        if REWARDS in keys and not may_change:
            raise InputError(
                f"{problem}. Get the run's reward files. To change them for the run, stop every island, and start one "
                "of those again with the new files."
            )
        if not may_change:
            raise InputError(
                f"{problem}. {to_agree}. To change it for the run, give the new value to an island that has the run's "
                "latest settings, or to `skerry join` with an empty run.dir."
            )
        if not admission.latest_header(run, end).done and (yield from self._is_anyone_there(run, self._others(end))):
            raise InputError(f"{problem}. {to_agree}. To change it for the run, stop the other islands first.")

    def _check_experiment(self, run: Run, end: Record | None, founders: Settings) -> Steps[None]:
        keys = admission.unlike_the_run(self._wish, founders, run, end)
        is_gathering = self._me.min_islands > 1 and admission.latest_header(run, end).merges == run.origin.merges
        if not keys or (is_gathering and (end is None or (yield from self._is_anyone_there(run, self._others(end))))):
            return
        differences = "; ".join(contrast(key, self._wish.recipe, founders) for key in keys)
        raise InputError(
            f"the store holds another run than this command describes: {differences}. For a run of its own, give "
            "diloco.store a new URL. To add this site to the one that is there, use `skerry join`."
        )

    def _not_from_here(self, members: list[Member]) -> list[Member]:
        """The lock on a run folder shows that whoever had it before has ended."""
        return [member for member in members if (member.name, member.place) != (self._me.name, self._me.place)]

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
