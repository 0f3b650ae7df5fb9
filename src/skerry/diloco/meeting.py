"""Cards to and from the coordinator: sealed with the run's secret, and checked before they are believed."""

import hmac
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from skerry.diloco.lighthouse import Line
from skerry.diloco.secret import VARIABLE, Keys
from skerry.diloco.shared import PROTOCOL, Card, from_json, to_json
from skerry.errors import InputError

log = logging.getLogger(__name__)


class Usher:
    """Rank 0's way into quorums."""

    def __init__(self, line: Line, keys: Keys | None) -> None:
        self._line, self._keys = line, keys
        self._warned: set[str] = set()

    def _seal(self, text: str) -> str:
        return self._keys.sign(text) if self._keys else ""

    def _objection(self, envelope: Any) -> str | None:
        """Why a member cannot be in the same run as this island."""
        if not isinstance(envelope, dict) or envelope.get("protocol") != PROTOCOL:
            return f"the protocol version differs; here it is {PROTOCOL}. Install the same Skerry on every island."
        text, seal = str(envelope.get("card")), str(envelope.get("seal"))
        if not hmac.compare_digest(seal.encode(), self._seal(text).encode()):
            return f"the run's secret differs. Give every island the same {VARIABLE} or diloco.secret_file."
        return None

    def meet(self, card: Card, round: int, give_up: Callable[[float, bool], bool]) -> dict[str, Any] | None:
        """The cards of a quorum that has this one, as JSON, with the time. None if `give_up` said so."""
        text = to_json(card)
        # What stands outside the card keeps its form in every protocol version.
        envelope = {
            "protocol": PROTOCOL,
            "live": card.live,
            "started": card.started,
            "card": text,
            "seal": self._seal(text),
        }
        speed = card.batch * card.seq_len / card.step_seconds if card.step_seconds else 0
        note = f"ranks={len(card.addresses)} tokens={card.tokens} tokens_per_s={speed:.0f}"
        disturbed = False
        while answer := self._line.quorum(envelope, round, note, give_up):
            disturbed |= answer[1]
            cards, strangers = {}, []
            for other in answer[0]:
                if objection := self._objection(other):
                    strangers.append((other, objection))
                    continue
                with suppress(ValueError):
                    if (theirs := from_json(Card, other["card"])).addresses:
                        cards[other["card"]] = theirs
            for other, objection in strangers:
                self._stranger([card, *cards.values()], other, objection)
            if text in cards:
                return {"cards": list(cards), "time": time.monotonic(), "disturbed": disturbed}
        return None

    def _stranger(self, ours: list[Card], envelope: Any, objection: str) -> None:
        """Unless this island's side is in a run, it gives way to one that is, or that came first."""
        with suppress(AttributeError, TypeError):
            theirs_first = envelope.get("live") or envelope.get("started") < min(card.started for card in ours)
            if theirs_first and not any(card.live for card in ours):
                raise InputError(f"this island cannot join the coordinator's run: {objection}")
        if objection not in self._warned:
            self._warned.add(objection)
            log.warning("an island was turned away: %s", objection)
