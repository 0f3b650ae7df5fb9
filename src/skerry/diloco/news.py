"""The metrics that an island puts into its offers and its heartbeat, for those who watch from elsewhere."""

import json

from skerry.diloco.invitation import without_credentials
from skerry.diloco.log.records import ENDED, Heartbeat, News
from skerry.metrics.events import Event
from skerry.metrics.observer import Observer

_KINDS = ("step", "eval", "round", "checkpoint", "warning")
_BULKY = ("members", "islands", "spread", "epochs")


def last_word(heartbeat: Heartbeat) -> Event:
    if heartbeat.state not in ENDED:
        return {"event": "heard", "time": heartbeat.time}
    return {"event": "end", "time": heartbeat.time, "error": heartbeat.problem if heartbeat.state == "failed" else None}


def _brief(events: list[Event]) -> News:
    brief = [{key: value for key, value in event.items() if key not in _BULKY} for event in events]
    return json.loads(without_credentials(json.dumps(brief)))


class Newsdesk:
    """For any thread. Of several events of one kind, the latest comes first."""

    def __init__(self, observer: Observer) -> None:
        self.is_in_log = False
        """Whether a merge has taken the news of how this start began."""
        self._observer = observer
        self._earlier: list[Event] = []

    def follow(self, earlier: Heartbeat) -> None:
        """The island's last heartbeat before this start, which is about to be overwritten."""
        self._earlier = [last_word(earlier)]

    def _beginning(self) -> list[Event]:
        ready = [{key: event[key] for key in ("event", "time", "step")} for event in self._observer.first(["ready"])]
        return [] if self.is_in_log else [*self._observer.first(["step", "eval"]), *ready, *self._earlier]

    def for_offer(self) -> News:
        return _brief(self._observer.latest(_KINDS) + self._beginning())

    def for_heartbeat(self) -> News:
        """Samples are long, and may echo the data, so they stay out of the log, which is kept for good."""
        return _brief(self._observer.latest([*_KINDS, "sample"]) + self._beginning())
