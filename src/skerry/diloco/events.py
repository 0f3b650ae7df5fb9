"""What goes into the metrics and the log about rounds, members and settings."""

import logging
import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, NotRequired

from typing_extensions import TypedDict  # Before Python 3.12, pydantic validates only this one.

from skerry.diloco.island import Island
from skerry.diloco.log import shares
from skerry.diloco.log.defaults import after_the_first_round, inner_steps_to_keep_up
from skerry.diloco.log.header import Chosen, Header, LedgerLine
from skerry.diloco.log.protocol import Outcome
from skerry.diloco.log.records import Merge
from skerry.diloco.log.settings import BASE_MODEL, Settings, contrast, recipe_differences
from skerry.diloco.transport.costs import terabytes_a_month, totals
from skerry.diloco.transport.store import ByteCounter
from skerry.metrics.observer import Observer
from skerry.parallel.channel import Channel
from skerry.text import duration, size_of

log = logging.getLogger(__name__)
_MUCH = 1.4
_SHOWN_SETTINGS = ("codec", "fragments", "delay", "outer_lr", "outer_momentum", "outer_embedding_scale")


class RoundEvent(TypedDict):
    """The fields of a `round` event that the exchange thread knows. docs/observing.md describes them."""

    round: int
    step: int
    islands: list[str]
    digest: str
    run_tokens: int
    outer_lr: float
    update_norm: float
    agreement: float | None
    exchange_s: float
    members: dict[str, dict[str, Any]]
    """For each, its `Participant` and what it contributed."""
    rolled_back_at: NotRequired[float]


def _line(entry: LedgerLine) -> dict[str, object]:
    line = asdict(entry.island)
    if own := entry.contributed:
        line |= {"tokens": own.tokens, "rows": own.rows, "norm": own.norm, "weight": own.weight}
        if own.clip < 1:
            line["clip"] = own.clip
    if entry.left_out:
        line["left_out"] = entry.left_out
    return line


class RoundWriter:
    """Writes the `round` events, with what each round has cost. For the training thread."""

    def __init__(self, island: Island, channel: Channel, counter: ByteCounter) -> None:
        self._island = island
        self._channel = channel
        self._counter = counter
        self._named: set[str] = set()  # As holding this island up.
        # All three as they were at the last event.
        self._sent = 0
        self._received = 0
        self._waited_seconds = 0.0

    def begin(self) -> None:
        """Call when the time waited is counted from 0 again."""
        self._waited_seconds = 0.0

    def write(self, event: RoundEvent | None, waited_seconds: float, inner_steps: int) -> None:
        """`waited_seconds` are all so far. Collective."""
        if event is None:
            return
        sent = self._channel.sum(self._counter.sent)
        received = self._channel.sum(self._counter.received)
        blocked_seconds = waited_seconds - self._waited_seconds
        self._island.observer.event(
            "round",
            **event,
            bytes_sent=sent - self._sent,
            bytes_received=received - self._received,
            blocked_s=round(blocked_seconds, 4),
        )
        self._sent, self._received, self._waited_seconds = sent, received, waited_seconds
        if self._island.rank == 0 and not self._island.member.paces:
            self._name_straggler(event, blocked_seconds, inner_steps)

    def _name_straggler(self, event: RoundEvent, blocked_seconds: float, inner_steps: int) -> None:
        """Warns if this island has spent much of a round waiting, and another is clearly slower."""
        step_seconds = {name: line["step_s"] for name, line in event["members"].items() if line["step_s"]}
        own = step_seconds.get(self._island.name)
        if own is None or blocked_seconds < max(1.0, 0.2 * inner_steps * own):
            return
        slowest = max(step_seconds, key=lambda name: step_seconds[name])
        if step_seconds[slowest] > 1.2 * own and slowest not in self._named:
            self._named.add(slowest)
            log.warning(
                "this island waited %.1f s in a round for %s, whose steps take %.3g s against %.3g s here. "
                "With diloco.pacing, or a smaller batch, it keeps up.",
                blocked_seconds, slowest, step_seconds[slowest], own,
            )  # fmt: skip


class RoundLog:
    """Tells of an island's rounds. For the exchange thread."""

    def __init__(self, observer: Observer, name: str, update_bytes: Mapping[str, int], charges: bool) -> None:
        """`update_bytes` are by codec. `charges` says whether the store's traffic may cost money."""
        self._update_bytes = update_bytes
        self._charges = charges
        self._told_pace = 0.0  # Updates a step, when it last gave the traffic.
        self._observer = observer
        self._name = name
        self._members: set[str] = set()
        self._shown_settings = ""
        self._gist: object = None
        self._warned_of_links = False
        self._start_round()

    def _start_round(self) -> None:
        self._merges_seen = 0
        self._has_missed_merges = False
        self._squared_norm = 0.0
        self._seconds = 0.0

    def note_changes(self, header: Header) -> None:
        """Logs who has come or gone, and what settings have changed."""
        self._note_members(header)
        chosen = header.in_force
        is_about_to_change = header.merging.inner_steps not in (None, chosen.inner_steps)
        shown = ", ".join(f"{key} {getattr(chosen, key)}" for key in _SHOWN_SETTINGS)
        shown += ", and each island averages a share" if chosen.mean_codec else ""
        every = f"{chosen.inner_steps} steps" if chosen.inner_steps > 1 else "step"
        if is_about_to_change:
            every += f", and after the next merge every {header.merging.inner_steps}"
        shown = f"Merging every {every}: {shown}."
        if shown != self._shown_settings:
            self._shown_settings = shown
            self._observer.event("settings", step=header.step, **asdict(chosen))
            # The islands' speeds move a little in each round, and the delay and the outer settings with them.
            gist = (chosen.inner_steps, chosen.codec, chosen.step_s is None, chosen.islands, header.settings)
            level = logging.DEBUG if gist == self._gist else logging.INFO
            log.log(level, "%s", shown)
            self._gist = gist
        if is_about_to_change:
            return
        self._note_traffic(after_the_first_round(header.merging, chosen, header.steps), header.steps - header.step)
        needed = inner_steps_to_keep_up(chosen)
        if needed and not self._warned_of_links:
            self._warned_of_links = True
            log.warning(
                "the links cannot carry a round while the next is computed. diloco.inner_steps = %d would fit.", needed
            )

    def _note_traffic(self, chosen: Chosen, steps_left: int) -> None:
        """At the start, and whenever the islands or their round have changed by much."""
        foreseen = totals(chosen, self._update_bytes, steps_left)
        pace = chosen.islands / chosen.inner_steps
        if not foreseen.rounds or 1 / _MUCH < self._told_pace / pace < _MUCH:
            return
        self._told_pace = pace
        who = f"each of {chosen.islands} islands" if chosen.islands > 1 else "this island"
        log.info(
            "In the rest of the run, %s uploads about %s, and the store sends out %s.",
            who, size_of(foreseen.uploaded), size_of(foreseen.from_store),
        )  # fmt: skip
        if self._charges:
            islands = max(2, chosen.islands)
            a_round = islands * shares.traffic(self._update_bytes, chosen.codec, islands).received
            seconds = chosen.step_s * chosen.inner_steps if chosen.step_s else 60
            log.info(
                "With %d islands and a round every %s, the store sends out %g TB a month.",
                islands, duration(seconds), terabytes_a_month(a_round, seconds),
            )  # fmt: skip

    def note_recipe(self, own: Settings, founders: Settings) -> None:
        """Lists where this island's data and optimizer differ from the founder's."""
        # A site that joins gets its first weights from the store.
        keys = [key for key in recipe_differences(own, founders) if key != BASE_MODEL]
        if keys:
            differences = "; ".join(contrast(key, own, founders) for key in keys)
            log.warning("this island differs from the founder, which is allowed: %s.", differences)

    def _note_members(self, header: Header) -> None:
        others = header.members - {self._name}
        if others and not self._members:  # Those that were here first have not just joined.
            log.info("The other islands are %s.", ", ".join(sorted(others)))
            self._members = others
        for change, names in (("joined", header.members - self._members), ("left", self._members - header.members)):
            for name in sorted(names):
                self._observer.event("member", island=name, change=change, step=header.step)
            if names:
                log.info("%s %s at step %d.", ", ".join(sorted(names)), change, header.step)
        self._members = header.members

    def caught_up(self, before: Header, after: Header, outcome: Outcome) -> None:
        fork = outcome.fork
        rollback = outcome.rollback
        if rollback:
            self._observer.event("rollback", step=rollback.step, by_owner=rollback.by_owner, suspect=rollback.suspect)
            cause = "its owner has asked for that" if rollback.by_owner else "a merge had harmed the model"
            suspect = f" In it, {rollback.suspect}'s update was much the largest." if rollback.suspect else ""
            log.warning("the run goes back to step %d, as %s.%s", rollback.step, cause, suspect)
        if fork is None:
            self._observer.event("member", island=self._name, change="healed", step=after.step, split=False)
            log.info("Fetched the shared state of step %d.", after.step)
        else:
            lost = before.tokens - fork.tokens
            self._observer.event(
                "member", island=self._name, change="healed", step=after.step, split=True,
                shared_step=fork.step, lost_tokens=lost,
            )  # fmt: skip
        if fork and not rollback:
            cause = "have been rolled back" if after.rolled_back_at > before.rolled_back_at else "are further on"
            log.warning(
                "this island's history differed from the others' after step %d. They %s, so the merges from there "
                "to step %d, of %s tokens in all, are set aside. It goes on from their step %d.",
                fork.step, cause, before.step, f"{before.tokens - fork.tokens:,}", after.step,
            )  # fmt: skip
        self._start_round()

    def merged(
        self, before: Header, after: Header, merge: Merge, squared_norm: float, seconds: float
    ) -> RoundEvent | None:
        """Notes a merge, given the mean update's squared norm and the time taken. An event if it ends a round."""
        self.note_changes(after)
        for name, reason in merge.refused.items():
            self._observer.event("member", island=name, change="left out", step=after.step, reason=reason)
            whose = "this island" if name == self._name else name
            log.warning("%s's update is left out, as %s. It goes on from the global weights.", whose, reason)
        for name, own in merge.contributions.items():
            if own.clip < 1:
                log.warning(
                    "%s's update was far larger than the others', and was scaled by %.3g. Check its optim.lr.",
                    name,
                    own.clip,
                )
        if before.ledger and not self._merges_seen:
            self._has_missed_merges = True
        self._merges_seen += 1
        self._squared_norm += squared_norm
        self._seconds += seconds
        if merge.ended_round is None:
            return None

        contributed = {name: entry.contributed for name, entry in merge.ended_round.items() if entry.contributed}
        norm = math.sqrt(self._squared_norm)
        mean_of_norms = sum(own.norm * own.weight * own.clip for own in contributed.values())
        event = RoundEvent(
            round=before.round_of(before.merges),
            step=after.step,
            islands=sorted(contributed),
            digest=after.digest,
            run_tokens=after.tokens,
            outer_lr=merge.outer_step.lr,
            update_norm=norm,
            agreement=norm / mean_of_norms if mean_of_norms and not self._has_missed_merges else None,
            exchange_s=round(self._seconds, 4),
            members={name: _line(entry) for name, entry in sorted(merge.ended_round.items())},
        )
        if after.rolled_back_at:
            event["rolled_back_at"] = after.rolled_back_at
        self._start_round()
        return event
