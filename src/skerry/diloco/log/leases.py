"""Which rows are whose.

Each distinct data order has a pool: a cursor, and ranges that were handed back. An island trains on its lease
from the front. A merge strikes off the rows that it includes, and tops the lease up.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from skerry.ranges import Ranges, after, count, joined, split


def lease_size(inner_steps: int, steps_left: int, batch: int) -> int:
    """In rows. A lease lasts until the next one can be known: a round, and a round's delay."""
    return max(0, min(2 * inner_steps, steps_left)) * batch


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
        return self.renewed({}, {}).returned.get(data, [])

    def renewed(self, used: Mapping[str, int], demands: Mapping[str, Demand]) -> "Leases":
        """Strikes off the `used` rows, takes back absent islands' leases, and meets the `demands`."""
        cursors = dict(self.cursors)
        returned = dict(self.returned)
        kept = {}
        for island, lease in self.by_island.items():
            unused = after(lease.rows, used.get(island, 0))
            demand = demands.get(island)
            kept[island], spare = split(unused, demand.size if demand and demand.data == lease.data else 0)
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
