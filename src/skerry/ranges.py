"""Sets of rows, in order, as ranges of positions."""

from collections.abc import Iterable

Ranges = list[tuple[int, int]]
"""Rows, as each range's first position and the one past its last."""


def count(ranges: Ranges) -> int:
    return sum(stop - start for start, stop in ranges)


def split(ranges: Ranges, rows: int) -> tuple[Ranges, Ranges]:
    """The first `rows` rows, and the rest."""
    head, tail = [], []
    for start, stop in ranges:
        cut = min(stop, start + rows)
        rows -= cut - start
        if cut > start:
            head.append((start, cut))
        if stop > cut:
            tail.append((cut, stop))
    return head, tail


def first(ranges: Ranges, rows: int) -> Ranges:
    return split(ranges, rows)[0]


def after(ranges: Ranges, rows: int) -> Ranges:
    return split(ranges, rows)[1]


def joined(ranges: Ranges) -> Ranges:
    """With no empty range, and none that ends where the next begins."""
    whole: Ranges = []
    for start, stop in ranges:
        if whole and whole[-1][1] == start:
            start, _ = whole.pop()
        if stop > start:
            whole.append((start, stop))
    return whole


def overlap(some: Ranges, others: Ranges) -> bool:
    return any(start < other_stop and other_start < stop for start, stop in some for other_start, other_stop in others)


def of_rows(rows: Iterable[int]) -> Ranges:
    return joined([(row, row + 1) for row in rows])


def rows_in(ranges: Ranges) -> list[int]:
    return [row for start, stop in ranges for row in range(start, stop)]


def without(ranges: Ranges, others: Ranges) -> Ranges:
    for low, high in others:
        ranges = [piece for start, stop in ranges for piece in ((start, min(stop, low)), (max(start, high), stop))]
        ranges = joined([(start, stop) for start, stop in ranges if start < stop])
    return ranges
