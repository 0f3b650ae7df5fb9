"""What goes into the metrics and the log about rounds, members and settings."""

import logging
import math
from dataclasses import asdict
from typing import NotRequired, TypedDict

from skerry.diloco.plan.defaults import inner_steps_to_keep_up
from skerry.diloco.plan.leases import Ranges
from skerry.diloco.plan.messages import Contribution, Header, Plan
from skerry.metrics.observer import Observer

log = logging.getLogger(__name__)
_SHOWN_SETTINGS = ("fragments", "delay", "outer_lr", "outer_momentum", "outer_embedding_scale")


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
    members: dict[str, dict[str, object]]
    """For each, its `Participant` and what it contributed."""


class _Contributed(TypedDict):
    """One island's contributions over a round's turns."""

    tokens: int
    rows: Ranges
    norm: float
    weight: float
    clip: NotRequired[float]


class RoundLog:
    """Adds up a round's turns. For the exchange thread."""

    def __init__(self, observer: Observer, name: str) -> None:
        self._observer = observer
        self._name = name
        self._members: set[str] = set()
        self._shown_settings = ""
        self._warned_of_links = False
        self._start_round()

    def _start_round(self) -> None:
        self._contributed: dict[str, _Contributed] = {}
        self._squared_norm = 0.0
        self._seconds = 0.0

    def note_changes(self, header: Header) -> None:
        """Logs who has come or gone, and what settings have changed."""
        self._note_members(header)
        chosen, given = header.in_force, header.merging
        shown = ", ".join(f"{key} {getattr(chosen, key)}" for key in _SHOWN_SETTINGS)
        if shown != self._shown_settings:
            self._shown_settings = shown
            self._observer.event("settings", step=header.step, codec=given.codec, **asdict(chosen))
            log.info("Merging every %d steps: codec %s, %s.", given.inner_steps, given.codec, shown)
        needed = inner_steps_to_keep_up(chosen, given.inner_steps)
        if needed and not self._warned_of_links:
            self._warned_of_links = True
            log.warning(
                "the links cannot carry a round while the next is computed. diloco.inner_steps = %d would fit.", needed
            )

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

    def caught_up(self, before: Header, after: Header) -> None:
        # An island with as many turns behind it as the winner had a history of its own.
        split = before.tokens > 0 and before.turn >= after.turn
        self._observer.event("member", island=self._name, change="healed", step=after.step, split=split)
        if split:
            log.warning(
                "this island's state at step %d (%s, %d tokens) differed from the others' (%s, %d tokens), "
                "and is lost: theirs replaces it.",
                before.step, before.digest, before.tokens, after.digest, after.tokens,
            )  # fmt: skip
        else:
            log.info("Fetched the shared state of step %d.", after.step)
        self._start_round()

    def committed(
        self, before: Header, after: Header, plan: Plan, squared_norm: float, seconds: float
    ) -> RoundEvent | None:
        """Notes a turn, given the mean update's squared norm and the exchange's time. An event if it ends a round."""
        self.note_changes(after)
        for name in plan.left_out:
            self._observer.event("member", island=name, change="left out", step=after.step)
            log.warning("%s's update was not finite. It is left out, and that island resets.", name)
        if plan.outer_step is None:
            return None
        self._squared_norm += squared_norm
        self._seconds += seconds
        for name, contribution in plan.contributions.items():
            self._add(name, contribution)

        number = before.round_of(before.turn)
        if not after.done and after.round_of(after.turn) == number:
            return None
        norm = math.sqrt(self._squared_norm)
        mean_of_norms = sum(own["norm"] * own["weight"] * own.get("clip", 1) for own in self._contributed.values())
        event = RoundEvent(
            round=number,
            step=after.step,
            islands=sorted(self._contributed),
            digest=after.digest,
            run_tokens=after.tokens,
            outer_lr=plan.outer_step.lr,
            update_norm=norm,
            agreement=norm / mean_of_norms if mean_of_norms else None,
            exchange_s=round(self._seconds, 4),
            members={name: asdict(own) | self._contributed.get(name, {}) for name, own in plan.members.items()},
        )
        self._start_round()
        return event

    def _add(self, name: str, turn: Contribution) -> None:
        own = self._contributed.setdefault(name, _Contributed(tokens=0, rows=[], norm=0.0, weight=0.0))
        own["tokens"] += turn.tokens
        own["rows"] += turn.rows
        own["norm"] = math.hypot(own["norm"], turn.norm)
        own["weight"] = turn.weight
        if turn.clip < 1:
            own["clip"] = turn.clip
            log.warning("%s's update was far larger than the others', and was scaled by %.3g.", name, turn.clip)
