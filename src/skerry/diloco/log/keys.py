"""Where a store keeps what. A run writes and deletes only under its own prefix, so it cannot harm another run."""

import re
from dataclasses import dataclass

from skerry.diloco.log.header import Header
from skerry.hashing import digest

_ORIGINS = "origins"
"""The lanes that runs begin with. They are named by their content and never deleted, so runs can share them."""


def run_key(number: int) -> str:
    """A store has one run. A coordinator has one after another, and the last is the one that counts."""
    return f"run-{number}" if number else "run"


def slug(island: str) -> str:
    """A name may be any text, and a folder may not tell letter cases apart."""
    return island if re.fullmatch(r"[a-z0-9][a-z0-9_-]*", island) else f"_{digest(island)[:16]}"


@dataclass(frozen=True)
class RunKeys:
    id: str
    prefix: str
    """The id and a slash. It is empty for a run that began in format 1, and no later run has that."""

    @property
    def invitation(self) -> str:
        return f"{self.prefix}invitations/{self.id}"

    @property
    def data(self) -> str:
        return f"{self.prefix}data"

    def shared_data(self, fingerprint: str) -> str:
        return f"{self.data}/{digest(fingerprint)}"

    def shared_piece(self, shard: str, file: str, start: int) -> str:
        return f"{self.data}/{shard}-{file}-{start}"

    @property
    def best(self) -> str:
        return f"{self.prefix}best"

    @property
    def log(self) -> str:
        return f"{self.prefix}log"

    def record(self, number: int) -> str:
        return f"{self.log}/{number}"

    def record_numbers(self, keys: list[str]) -> list[int]:
        """In order."""
        names = [key.removeprefix(f"{self.log}/") for key in keys]
        return sorted(int(name) for name in names if re.fullmatch("[0-9]+", name))

    def due(self, merge: int) -> str:
        return f"{self.prefix}due/{merge}"

    def offer(self, merge: int, island: str) -> str:
        return f"{self.prefix}offers/{merge}/{slug(island)}"

    def update(self, merge: int, offer: str, first_lane: int) -> str:
        return f"{self.prefix}updates/{merge}/{offer}-{first_lane}"

    def means(self, merge: int) -> str:
        return f"{self.prefix}means/{merge}"

    def mean(self, merge: int, lane: int) -> str:
        return f"{self.means(merge)}/{lane}"

    @property
    def heartbeats(self) -> str:
        return f"{self.prefix}islands"

    def heartbeat(self, island: str) -> str:
        return f"{self.heartbeats}/{slug(island)}"

    def start(self, island: str) -> str:
        return f"{self.prefix}starts/{slug(island)}"

    @property
    def snapshots(self) -> str:
        return f"{self.prefix}snapshots"

    def snapshot(self, merges: int) -> str:
        return f"{self.snapshots}/{merges}/manifest"

    def lanes(self, header: Header) -> str:
        return _ORIGINS if self.prefix and not header.records else f"{self.snapshots}/{header.merges}"

    def lane(self, header: Header, lane: int) -> str:
        """It names the content, so two founders with different weights cannot mix theirs."""
        return f"{self.lanes(header)}/{lane}-{re.sub(r'[^0-9a-f]', '-', header.lanes[lane])}"

    @property
    def deleted_in_time(self) -> list[str]:
        """The prefixes whose keys go on with the number of a merge."""
        return [self.prefix + kind for kind in ("snapshots", "means", "updates", "offers", "due")]

    def merge_of(self, key: str) -> int | None:
        """None for a key that is not one of those."""
        match = re.fullmatch(rf"(?:{'|'.join(self.deleted_in_time)})/(\d+)(/[\w-]+)?", key)
        return int(match[1]) if match else None

    def whole_snapshots(self, keys: list[str]) -> list[int]:
        """How many merges each includes, oldest first."""
        found = {key: self.merge_of(key) for key in keys}
        return sorted(merges for key, merges in found.items() if merges is not None and key == self.snapshot(merges))
