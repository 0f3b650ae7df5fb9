"""Rows of whole examples: which documents of a shard share a row, by best fit."""

import bisect
import logging
from collections.abc import MutableMapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from skerry.config.data import DataConfig
from skerry.data.sampling.order import permute
from skerry.data.tokens.prepared import NO_TARGET, is_pair
from skerry.data.tokens.tokenfile import Shard, TokenFile
from skerry.hashing import digest

log = logging.getLogger(__name__)


def best_fit(lengths: np.ndarray, room: int) -> np.ndarray:
    """A row for each length: the longest first, each into the fullest row that can take it."""
    # Equal lengths go in no order, or neighbours in a file would share a row.
    shuffled = permute(np.arange(len(lengths)), max(len(lengths), 1), key=0)
    order = shuffled[np.argsort(-lengths[shuffled], kind="stable")]
    rows_by_gap: dict[int, list[int]] = {}
    gaps: list[int] = []  # Those that some row has, sorted.
    placed = []
    rows = 0
    for length in lengths[order].tolist():
        index = bisect.bisect_left(gaps, length)
        if index == len(gaps):
            gap = room
            row = rows
            rows += 1
        else:
            gap = gaps[index]
            row = rows_by_gap[gap].pop()
            if not rows_by_gap[gap]:
                del gaps[index]
        placed.append(row)
        left = gap - length
        if not rows_by_gap.setdefault(left, []):
            bisect.insort(gaps, left)
        rows_by_gap[left].append(row)
    row_of = np.empty(len(lengths), np.int64)
    row_of[order] = placed
    return row_of


@dataclass
class Overlong:
    """Conversations that are longer than a row."""

    cut: int = 0
    dropped: int = 0

    def add(self, other: "Overlong") -> None:
        self.cut += other.cut
        self.dropped += other.dropped

    def warn(self, name: str, seq_len: int) -> None:
        if self.cut or self.dropped:
            log.warning(
                "%s has conversations longer than data.seq_len = %d: %s are cut, and %s dropped. "
                "To keep them whole, raise it, if the model's context allows.",
                name, seq_len, f"{self.cut:,}", f"{self.dropped:,}",
            )  # fmt: skip


def _examples(file: TokenFile, data: DataConfig, overlong: Overlong) -> np.ndarray:
    """[examples, 2]: the first token and the end of each, none longer than a row. A long text makes several."""
    room = data.seq_len + 1
    ends = np.zeros(0, np.int64) if file.ends is None else np.array(file.ends)
    spans = np.stack([ends - np.diff(ends, prepend=0), ends], axis=1)
    further = []
    for number in np.flatnonzero(spans[:, 1] - spans[:, 0] > room).tolist():
        start, stop = spans[number].tolist()
        spans[number, 1] = start + room
        kept = file.read(start, start + room)
        if kept[0] < NO_TARGET:
            # A piece begins with the last token of the one before, so that every token is a target once.
            starts = range(start + data.seq_len, stop - 1, data.seq_len) if data.pack else []
            further += [(first, min(first + room, stop)) for first in starts]
        elif data.overlong == "cut" and kept.min() < NO_TARGET and not is_pair(file.read(start, stop)):
            overlong.cut += 1
        else:
            overlong.dropped += 1
            spans[number, 1] = start
    spans = np.concatenate([spans, np.array(further, np.int64).reshape(-1, 2)])
    spans = spans[spans[:, 1] - spans[:, 0] > 1]
    return spans[np.argsort(spans[:, 0])]


def _up_to(file: TokenFile, spans: np.ndarray, most: int) -> tuple[np.ndarray, int]:
    """The first examples that have `most` targets, or all, and that count. The last is cut, unless it is a pair."""
    targets = 0
    for number, (start, stop) in enumerate(spans.tolist()):
        places = np.flatnonzero(file.read(start + 1, stop) < NO_TARGET)
        if targets + len(places) >= most:
            cut = stop if is_pair(file.read(start, stop)) else start + 2 + places[most - targets - 1]
            return np.array([*spans[:number], (start, cut)]), most
        targets += len(places)
    return spans, targets


class _Packing(NamedTuple):
    spans: np.ndarray
    """As `_examples`, sorted by row."""
    firsts: np.ndarray
    """Each row's first span, and then their count."""


class PackedShard:
    """A shard whose units are rows. It packs its examples when it is first asked for one."""

    def __init__(
        self,
        shard: Shard,
        data: DataConfig,
        sizes: MutableMapping[str, list[int]] | None = None,
        most_targets: int | None = None,
    ) -> None:
        """`sizes` is a stream's, which keeps the count of rows so that a resume need not fetch the shard."""
        self._shard = shard
        self._data = data
        self._sizes = sizes
        self._most_targets = most_targets
        self.name = shard.name
        self.bytes = shard.bytes
        self.overlong = Overlong()
        self.targets = 0
        """Counted only where there is a most."""

    @cached_property
    def _packing(self) -> _Packing:
        data = self._data
        file = self._shard.open(packed=False)
        self.overlong = Overlong()
        spans = _examples(file, data, self.overlong)
        if self._most_targets:
            spans, self.targets = _up_to(file, spans, self._most_targets)
        if self._sizes is not None:  # A stream is never seen whole, so there can be no sum to report.
            self.overlong.warn(self.name, data.seq_len)
        rows = best_fit(spans[:, 1] - spans[:, 0], data.seq_len + 1) if data.pack else np.arange(len(spans))
        firsts = np.concatenate([[0], np.bincount(rows).cumsum()])
        return _Packing(spans[np.argsort(rows, kind="stable")], firsts)

    def spans(self, row: int) -> list[list[int]]:
        spans, firsts = self._packing
        row %= len(firsts) - 1  # A stream's count of rows is its checkpoint's, and a later reader may find fewer.
        return spans[firsts[row] : firsts[row + 1]].tolist()

    def size(self, packed: bool) -> int:
        if self._sizes is None:
            return len(self._packing.firsts) - 1
        key = self.fingerprint()
        if key not in self._sizes:
            self._sizes[key] = [len(self._packing.firsts) - 1]
        return self._sizes[key][0]

    def has_conversations(self) -> bool:
        return self._shard.has_conversations()

    def open(self, packed: bool) -> TokenFile:
        return self._shard.open(packed=False)

    def fingerprint(self) -> str:
        return digest(self._shard.fingerprint(), self._data.seq_len, self._data.pack, self._data.overlong)
