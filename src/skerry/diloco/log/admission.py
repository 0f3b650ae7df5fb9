"""Whether an island may join the run in a store, and whether it should start another in that one's place."""

from dataclasses import asdict, dataclass, field
from typing import Any

from skerry.config.changes import LENGTH
from skerry.diloco.log.header import Header, Pool
from skerry.diloco.log.records import Record, Run
from skerry.diloco.log.settings import IDENTITY, REWARDS, STRUCTURE, Settings, recipe_differences


@dataclass(frozen=True)
class Wish:
    """What an island was asked to do."""

    settings: Settings
    """Those that all islands must agree on."""
    recipe: Settings
    """Its data and optimizer, in which it may differ from the others."""
    went_back_at: float
    """When it was last told to go back to an earlier checkpoint or to start again, or 0."""
    may_replace: bool
    """Whether its store takes one run after another, as a coordinator does."""
    is_guest: bool = False
    """It has come to such a store for the run that is there, and may replace that only once it has been a member."""
    pool: Pool = field(default_factory=Pool)
    """Its data."""
    shares_data: bool = False
    has_secret: bool = False
    may_go_unencrypted: bool = True
    """Even with a run that has had a secret."""
    is_joining: bool = False
    """It has come for whatever run is in the store. Otherwise its command says what run it means."""
    is_reopened: bool = False
    """Its checkpoint is of a run's end, and the store's log has gone on from there."""


def latest_header(run: Run, end: Record | None) -> Header:
    return end.after if end else run.origin


def settings_after(run: Run, last: Record | None) -> Settings:
    """What a newcomer must agree with: what was given, and else what the run has chosen for itself."""
    if last is None:
        return run.origin.settings | run.settings
    return {f"diloco.{key}": value for key, value in asdict(last.after.in_force).items()} | last.after.settings


def differing(own: Settings, theirs: Settings) -> list[str]:
    return [key for key, value in own.items() if value != theirs.get(key)]


def is_fixed(key: str) -> bool:
    """Whether earlier records could not be applied with another value of it."""
    return not key.startswith(("run.", "diloco.", REWARDS)) or key in (*STRUCTURE, "diloco.topk")


def has_own_optimizer(wish: Wish, founders: Settings) -> bool:
    return any(key.startswith("optim.") for key in recipe_differences(wish.recipe, founders))


def may_change(wish: Wish, own: Header, run: Run, end: Record | None, is_founder: bool = False) -> bool:
    """Whether its other settings can be meant. A site that comes back with an old run file must not undo a change."""
    theirs = settings_after(run, end)
    keys = differing(wish.settings, theirs)
    if end is None or any(is_fixed(key) and key in theirs for key in keys):
        return False
    lengths: list[Any] = [(wish.settings[key], theirs.get(key)) for key in keys if key in LENGTH]
    only_longer = len(lengths) == len(keys) and all(new and old and new > old for new, old in lengths)
    # With no checkpoint, `skerry join` has just read the settings, and a founder knows those that it began with.
    # A joiner's other reward file is far likelier to be the wrong one than a change.
    has_read_them = wish.is_joining and REWARDS not in keys
    knows_them = has_read_them or (is_founder and end.after.settings == run.origin.settings | run.settings)
    return only_longer or (own.settings == end.after.settings if own.founded else knows_them)


def outranks(wish: Wish, own: Header, run: Run, end: Record | None) -> bool:
    """Whether its state has the better claim: by the latest rollback, and then by the most tokens."""
    theirs = latest_header(run, end)
    if own.run != theirs.run:
        return own.tokens > 0 and theirs.tokens == 0
    if own.lanes == run.origin.lanes and theirs.merges == run.origin.merges:
        return False
    own_claim = _standing(rolled_back_at(wish, own), against=theirs)
    their_claim = _standing(theirs.rolled_back_at, against=own)
    return (own_claim, own.tokens) > (their_claim, theirs.tokens)


def rolled_back_at(wish: Wish, own: Header) -> float:
    """When the island's state last went back on purpose, or 0."""
    return wish.went_back_at if own.run and wish.went_back_at > own.merged_time else own.rolled_back_at


def is_overruled(wish: Wish, own: Header, run: Run, end: Record | None) -> bool:
    """Whether the island was told to go back, and joins a run that has not."""
    theirs = latest_header(run, end)
    return own.run == theirs.run and rolled_back_at(wish, own) > theirs.rolled_back_at and own.tokens < theirs.tokens


def _standing(rollback: float, against: Header) -> float:
    """A rollback is overruled by a history that has trained on without it.

    Otherwise one island that had diverged alone, and stayed away for a week, would undo that week on its return.
    """
    return rollback if rollback > against.merged_time else min(rollback, against.rolled_back_at)


def belongs(wish: Wish, own: Header, run: Run, end: Record | None) -> bool:
    """Whether the island means to go on with this run, even if all the others have stopped."""
    theirs = latest_header(run, end)
    agrees = not differing(wish.settings, settings_after(run, end))
    if own.run == theirs.run:
        return agrees or may_change(wish, own, run, end)
    is_same_command = agrees and wish.recipe == run.recipe and own.lanes == run.origin.lanes
    return is_same_command and not theirs.done and wish.went_back_at <= theirs.merged_time


def unlike_the_run(wish: Wish, founders: Settings, run: Run, end: Record | None) -> list[str]:
    """For an island with no checkpoint: the keys of its recipe by which its command is another experiment."""
    keys = recipe_differences(wish.recipe, founders)
    would_train = not latest_header(run, end).done or differing(wish.settings, settings_after(run, end))
    # The recipe of an old run lacks some of those that identify one.
    return [key for key in keys if (key in founders if key in IDENTITY else not would_train)]
