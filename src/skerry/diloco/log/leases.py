"""Which rows are whose.

Each distinct data order has a pool: a cursor, and ranges that were handed back. An island trains on its lease
from the front. A merge strikes off the rows that it includes, and tops the lease up.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from skerry.ranges import Ranges, after, count, joined, split


class Lease(NamedTuple):
    data: str
    """The fingerprint of the data order that the rows are of."""
    rows: Ranges


class Demand(NamedTuple):
    """The lease that an island is to have."""

    data: str
    size: int


@dataclass(frozen=True)
class Leases:
    """Every row below a cursor is in exactly one place: merged, in a lease, or returned."""

    cursors: dict[str, int] = field(default_factory=dict)
    returned: dict[str, Ranges] = field(default_factory=dict)
    """Both by the data's fingerprint."""
    by_island: dict[str, Lease] = field(default_factory=dict)

    def rows_of(self, island: str, data: str) -> Ranges:
        """None, if the island has come back with other data."""
        lease = self.by_island.get(island)
        return lease.rows if lease and lease.data == data else []

    def merged(self, data: str) -> int:
        """How many rows of this data have been trained on and merged."""
        leased = sum(count(lease.rows) for lease in self.by_island.values() if lease.data == data)
        return self.cursors.get(data, 0) - count(self.returned.get(data, [])) - leased

    def unmerged(self, data: str) -> Ranges:
        """The rows of this data below its cursor that no merge has included."""
        return self.renewed({}).returned.get(data, [])

    def struck_off(self, used: Mapping[str, int]) -> "Leases":
        """Without so many rows from the front of each island's lease, which are merged."""
        left = {name: Lease(own.data, after(own.rows, used.get(name, 0))) for name, own in self.by_island.items()}
        return replace(self, by_island=left)

    def starting_at(self, data: str, position: int) -> "Leases":
        """For data that no one has a lease of. The rows before that position count as merged."""
        return Leases(self.cursors | {data: position}, self.returned | {data: []}, self.by_island)

    def renewed(self, demands: Mapping[str, Demand]) -> "Leases":
        """Takes back absent islands' leases, and meets the `demands`."""
        cursors = dict(self.cursors)
        returned = dict(self.returned)
        kept = {}
        for island, lease in self.by_island.items():
            demand = demands.get(island)
            kept[island], spare = split(lease.rows, demand.size if demand and demand.data == lease.data else 0)
            returned[lease.data] = joined(sorted(returned.get(lease.data, []) + spare))

        by_island = {}
        for island, (data, size) in sorted(demands.items()):
            rows = kept.get(island, [])
            # Returned rows go first, so that none is left untrained at the end.
            again, returned[data] = split(returned.get(data, []), size - count(rows))
            cursor = cursors.get(data, 0)
            cursors[data] = cursor + size - count(rows) - count(again)
            by_island[island] = Lease(data, joined([*rows, *again, (cursor, cursors[data])]))
        return Leases(cursors, returned, by_island)
