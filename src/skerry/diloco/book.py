"""Which rows are whose. Pure functions of plain data.

Each distinct data order has a pool: a cursor, and ranges that were handed back. An island trains on its lease
from the front. A merge strikes off the rows that it includes, and tops the lease up.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

Ranges = list[tuple[int, int]]


def count(ranges: Ranges) -> int:
    return sum(stop - start for start, stop in ranges)


def split(ranges: Ranges, rows: int) -> tuple[Ranges, Ranges]:
    """The first `rows` rows, and the rest."""
    head, tail = [], []
    for start, stop in ranges:
        cut = min(stop, start + rows)
        rows -= cut - start
        head += [(start, cut)] * (cut > start)
        tail += [(cut, stop)] * (stop > cut)
    return head, tail


def _joined(ranges: Ranges) -> Ranges:
    joined: Ranges = []
    for start, stop in ranges:
        if joined and joined[-1][1] == start:
            start = joined.pop()[0]
        joined += [(start, stop)] * (stop > start)
    return joined


@dataclass(frozen=True)
class Book:
    cursors: dict[str, int] = field(default_factory=dict)
    returned: dict[str, Ranges] = field(default_factory=dict)
    """Both by the data's fingerprint."""
    leases: dict[str, tuple[str, Ranges]] = field(default_factory=dict)
    """Each island's data and rows."""

    def lease(self, island: str, data: str) -> Ranges:
        leased, rows = self.leases.get(island, (data, []))
        return rows if leased == data else []

    def committed(self, data: str) -> int:
        """How many rows of this data have been trained on and merged."""
        out = sum(count(rows) for leased, rows in self.leases.values() if leased == data)
        return self.cursors.get(data, 0) - count(self.returned.get(data, [])) - out

    def dealt(self, used: Mapping[str, int], wanted: Mapping[str, tuple[str, int]]) -> "Book":
        """Strikes off the `used` rows, takes back absent islands' leases, and fills the `wanted` ones."""
        cursors, returned, kept = dict(self.cursors), dict(self.returned), {}
        for island, (data, rows) in self.leases.items():
            still, size = wanted.get(island, (None, 0))
            kept[island], spare = split(split(rows, used.get(island, 0))[1], size if still == data else 0)
            returned[data] = _joined(sorted(returned.get(data, []) + spare))
        leases = {}
        for island, (data, size) in sorted(wanted.items()):
            rows = kept.get(island, [])
            again, returned[data] = split(returned.get(data, []), size - count(rows))
            first = cursors.get(data, 0)
            cursors[data] = first + size - count(rows) - count(again)
            leases[island] = (data, _joined([*rows, *again, (first, cursors[data])]))
        return Book(cursors, returned, leases)
