"""Whether a member is still there, by how long its heartbeat has stood still on the reader's own clock."""

from dataclasses import dataclass
from typing import NamedTuple

from skerry.diloco.log.records import ENDED, Heartbeat, IslandState, Member


class Sighting(NamedTuple):
    state: IslandState | None
    """None if this start of the island has left no heartbeat."""
    has_beaten: bool
    """Since the reader first looked."""
    seconds_left: float
    """Until it counts as gone, unless it beats."""

    @property
    def is_at_work(self) -> bool:
        return self.has_beaten and self.state in ("training", "merging")

    @property
    def is_gone(self) -> bool:
        return self.state in ENDED or self.seconds_left <= 0


@dataclass
class _Watched:
    id: str
    number: int | None
    since: float
    has_beaten: bool = False


class Liveness:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._watched: dict[str, _Watched] = {}

    def note(self, member: Member, heartbeat: Heartbeat | None, now: float) -> Sighting:
        # That of a later start which has ended shows this one to have ended too.
        is_last_word = heartbeat and heartbeat.state in ENDED and heartbeat.time > member.started
        if heartbeat and heartbeat.id != member.id and not is_last_word:
            heartbeat = None
        number = heartbeat.number if heartbeat else None
        watched = self._watched.get(member.name)
        if watched is None or watched.id != member.id:
            watched = _Watched(member.id, number, now)
        elif number is not None and number != watched.number:
            watched = _Watched(member.id, number, now, has_beaten=True)
        self._watched[member.name] = watched

        timeout = max(self._timeout, heartbeat.timeout if heartbeat else 0)
        return Sighting(heartbeat.state if heartbeat else None, watched.has_beaten, watched.since + timeout - now)

    def forget(self) -> None:
        """After a failed request. While the store is down, no one's heartbeat moves."""
        self._watched.clear()
