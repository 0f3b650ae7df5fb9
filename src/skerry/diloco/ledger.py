"""What goes into the metrics and the log about rounds, members and settings."""

import logging
import math
from typing import Any

from skerry.diloco.defaults import inner_steps_to_keep_up
from skerry.diloco.shared import Plan, Shared
from skerry.metrics.observer import Observer

log = logging.getLogger(__name__)
_SETTINGS = ("fragments", "delay", "outer_lr", "outer_momentum", "outer_embedding_scale")


class Ledger:
    """Adds up a round's turns. For the courier's thread."""

    def __init__(self, observer: Observer, name: str) -> None:
        self._observer, self._name = observer, name
        self._members: set[str] = set()
        self._settings: dict[str, Any] = {}
        self._advised = False
        self._start_round()

    def _start_round(self) -> None:
        self._entries: dict[str, dict[str, Any]] = {}
        self._squared = self._seconds = 0.0

    def state(self, shared: Shared) -> None:
        """Notes who has come or gone, and what settings have changed."""
        members = set(shared.book.leases)
        if not self._members and (others := members - {self._name}):
            log.info("The other islands are %s.", ", ".join(sorted(others)))
            self._members = others
        for change, names in (("joined", members - self._members), ("left", self._members - members)):
            for name in sorted(names):
                self._observer.event("member", island=name, change=change, step=shared.step)
            if names:
                log.info("%s %s at step %d.", ", ".join(sorted(names)), change, shared.step)
        self._members = members
        settings = {key: shared.chosen[key] for key in _SETTINGS}
        if settings != self._settings:
            self._settings = settings
            self._observer.event("settings", step=shared.step, codec=shared.terms["diloco.codec"], **shared.chosen)
            chosen = ", ".join(f"{key} {value}" for key, value in settings.items())
            log.info(
                "Merging every %d steps: codec %s, %s.",
                shared.inner_steps,
                shared.terms["diloco.codec"],
                chosen,
            )
        if not self._advised and (needed := inner_steps_to_keep_up(shared.chosen, shared.inner_steps)):
            self._advised = True
            log.warning(
                "the links cannot carry a round while the next is computed. diloco.inner_steps = %d would fit.",
                needed,
            )

    def healed(self, before: Shared, after: Shared) -> None:
        """An island with as many turns behind it as the winner had a history of its own."""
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

    def turn(self, before: Shared, after: Shared, plan: Plan, squared: float, seconds: float) -> dict[str, Any] | None:
        """If this turn ends a round, the fields of its event that the courier knows."""
        self.state(after)
        for name in plan.left_out:
            self._observer.event("member", island=name, change="left out", step=after.step)
            log.warning("%s's update was not finite. It is left out, and that island resets.", name)
        if plan.fragment is None:
            return None
        self._squared, self._seconds = self._squared + squared, self._seconds + seconds
        for name, entry in plan.entries.items():
            own = self._entries.setdefault(name, {"tokens": 0, "rows": [], "norm": 0.0})
            own |= {"tokens": own["tokens"] + entry.tokens, "rows": own["rows"] + entry.rows}
            own |= {"norm": math.hypot(own["norm"], entry.norm), "weight": entry.weight}
            if entry.clip < 1:
                own["clip"] = entry.clip
                log.warning("%s's update was far larger than the others', and was scaled by %.3g.", name, entry.clip)
        number = before.round_of(before.turn)
        if not after.done and after.round_of(after.turn) == number:
            return None
        typical = sum(own["norm"] * own["weight"] * own.get("clip", 1) for own in self._entries.values())
        fields = {
            "round": number,
            "step": after.step,
            "islands": sorted(self._entries),
            "digest": after.digest,
            "run_tokens": after.tokens,
            "outer_lr": plan.recipe["lr"],
            "update_norm": math.sqrt(self._squared),
            "agreement": math.sqrt(self._squared) / typical if typical else None,
            "exchange_s": round(self._seconds, 4),
            "members": {name: own | self._entries.get(name, {}) for name, own in plan.members.items()},
        }
        self._start_round()
        return fields
