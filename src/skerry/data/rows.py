"""A source's endless shuffled order of rows, as a pure function of the seed and an index."""

import bisect
import threading
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol

import numpy as np

from skerry.data.order import permute, scramble
from skerry.data.tokenfile import TokenFile
from skerry.errors import InputError
from skerry.hashing import key_of

_OPEN_FILES = 64


class Shard(Protocol):
    """Consecutive documents of a source. A streamed one may have to be fetched to answer."""

    name: str
    bytes: int

    def size(self, packed: bool) -> int:
        """Its tokens if `packed`, else its documents."""

    def open(self, packed: bool) -> TokenFile:
        """Its ids; with `ends` unless `packed`."""


class Block:
    """Rows as they are read: `seq_len + 1` ids each, how many are real, and which end a document."""

    def __init__(self, rows: int, seq_len: int) -> None:
        self.ids = np.zeros((rows, seq_len + 1), np.int64)
        self.ends = np.zeros((rows, seq_len + 1), bool)
        self.lengths = np.zeros(rows, np.int64)


class Sequenced:
    """Shards end to end in one order. Their sizes are asked for only as far as a reader gets."""

    def __init__(self, shards: Sequence[Shard], packed: bool) -> None:
        self.shards, self.packed = shards, packed
        self.starts = [0]
        self._lock = threading.Lock()

    def reach(self, units: float) -> int:
        """`units` tokens (or documents), or all that there are if that is fewer."""
        while self.starts[-1] < units and (count := len(self.starts)) <= len(self.shards):
            size = self.shards[count - 1].size(self.packed)
            with self._lock:
                if len(self.starts) == count:
                    self.starts.append(self.starts[-1] + size)
        return int(min(units, self.starts[-1]))

    def find(self, unit: int) -> tuple[Shard, int]:
        self.reach(unit + 1)
        index = bisect.bisect_right(self.starts, unit) - 1
        return self.shards[index], unit - self.starts[index]


class Reader:
    """Copies rows out of shards, keeping the latest files open. For one thread at a time."""

    def __init__(self, packed: bool, vocab_size: int | None) -> None:
        self._packed, self._vocab_size = packed, vocab_size
        self._files: OrderedDict[int, TokenFile] = OrderedDict()

    def _open(self, shard: Shard) -> TokenFile:
        if id(shard) not in self._files:
            self._files[id(shard)] = shard.open(self._packed)
            if len(self._files) > _OPEN_FILES:
                self._files.popitem(last=False)
        self._files.move_to_end(id(shard))
        return self._files[id(shard)]

    def release(self) -> None:
        """Close every file: an evicted shard takes up disk for as long as it is open."""
        self._files.clear()

    def _read(self, shard: Shard, start: int, stop: int) -> np.ndarray:
        ids = self._open(shard).read(start, stop)
        if self._vocab_size is not None and len(ids) and ids.max() >= self._vocab_size:
            raise InputError(
                f"{shard.name} has id {ids.max()} at token {start + int(ids.argmax()):,}, but the model's "
                f"vocabulary is {self._vocab_size}. Raise model.vocab_size, or check how the file is read."
            )
        return ids

    def tokens(self, order: Sequenced, start: int, count: int, block: Block, row: int) -> None:
        """`count` tokens from `start` into a row. Past the end, they go on from the beginning."""
        filled = 0
        while filled < count:
            if order.reach(start + 1) <= start:
                start = 0
            shard, first = order.find(start)
            file = self._open(shard)
            ids = self._read(shard, first, min(first + count - filled, file.tokens))
            block.ids[row, filled : filled + len(ids)] = ids
            file.mark_ends(first, ids, block.ends[row, filled : filled + len(ids)])
            filled, start = filled + len(ids), start + len(ids)
        block.lengths[row] = count

    def document(self, order: Sequenced, index: int, block: Block, row: int) -> None:
        """One document into a row, cut if it is longer."""
        shard, within = order.find(index)
        start, stop = self._open(shard).document(within)
        ids = self._read(shard, start, min(stop, start + block.ids.shape[1]))
        block.ids[row, : len(ids)] = ids
        block.lengths[row] = len(ids)


class ShuffledRows:
    """Epoch after epoch: the shards are shuffled, cut into rows, and the rows shuffled within a window.

    With no window all rows are shuffled at once, and how the documents lie in shards makes no difference.
    An epoch's last row is filled from its beginning, so that no tail is dropped and no row is padded.
    """

    def __init__(
        self,
        name: str,
        shards: Sequence[Shard],
        *,
        seq_len: int,
        packed: bool,
        key: int,
        window: int | None = None,
        streamed: bool = False,
        vocab_size: int | None = None,
    ) -> None:
        self._shards, self._packed, self._key, self._streamed = shards, packed, key, streamed
        self._stride = seq_len if packed else 1
        self._window = max(1, window // seq_len) if window else None
        self._reader = Reader(packed, vocab_size)
        self._orders: dict[int, Sequenced] = {}
        self._first = self._order(0)
        self._current: tuple[int, int] | None = None
        self._ahead: threading.Thread | None = None
        self._closed = False
        if not self._first.reach(1):
            raise InputError(f"{name} holds no documents. Check the path, and data.text_column.")
        self.rows_per_epoch = None if streamed else self._rows(float("inf"))

    def _order(self, epoch: int) -> Sequenced:
        epoch = epoch if self._window else 0
        order = self._orders.get(epoch)
        if order is None:
            places = np.arange(len(self._shards))
            if self._window:
                places = permute(places, len(places), key_of(self._key, "shards", epoch))
            order = Sequenced([self._shards[i] for i in places.tolist()], self._packed)
            self._orders = {e: o for e, o in self._orders.items() if e == 0 or abs(e - epoch) == 1}
            self._orders[epoch] = order
        return order

    def _rows(self, limit: float) -> int:
        """`limit`, or the rows in an epoch if they are fewer."""
        return -(-self._first.reach(limit * self._stride) // self._stride)

    def _locate(self, index: int) -> tuple[int, int, int, int]:
        """The epoch of an index, its window's first row and size, and its place in that window."""
        epoch, row = divmod(index, self.rows_per_epoch or self._rows(index + 1))
        if not self._window:
            return epoch, 0, self.rows_per_epoch or self._rows(float("inf")), row
        first = row - row % self._window
        return epoch, first, self._rows(first + self._window) - first, row - first

    def fill(self, indices: Sequence[int], block: Block, rows: Sequence[int]) -> None:
        """Put the rows at these indices of the order into those rows of the block."""
        windows: dict[tuple[int, int, int], list[tuple[int, int]]] = {}
        for index, row in zip(indices, rows, strict=True):
            epoch, first, size, place = self._locate(index)
            windows.setdefault((epoch, first, size), []).append((place, row))
        for (epoch, first, size), wanted in windows.items():
            if self._streamed and self._current != (epoch, first):
                self._enter(epoch, first, size)
            order = self._order(epoch)
            places = permute(np.array([place for place, _ in wanted]), size, key_of(self._key, epoch, first))
            for place, (_, row) in zip(places.tolist(), wanted, strict=True):
                if self._packed:
                    self._reader.tokens(order, (first + place) * self._stride, self._stride + 1, block, row)
                else:
                    self._reader.document(order, first + place, block, row)

    def _enter(self, epoch: int, first: int, size: int) -> None:
        self._current = (epoch, first)
        self._reader.release()
        if self._ahead is None or not self._ahead.is_alive():
            self._ahead = threading.Thread(target=self._fetch_next, args=(epoch, first + size), daemon=True)
            self._ahead.start()

    def _fetch_next(self, epoch: int, first: int) -> None:
        """Bring in the next window's shards while this one is trained on."""
        assert self._window
        with suppress(Exception):  # The read that needs the shard tries again, and reports what fails.
            if self._rows(first + 1) <= first:
                epoch, first = epoch + 1, 0
            order, unit = self._order(epoch), first * self._stride
            while not self._closed and unit <= (first + self._window) * self._stride:
                if order.reach(unit + 1) <= unit:
                    break
                shard, within = order.find(unit)
                shard.open(self._packed)
                unit += shard.size(self._packed) - within

    def epochs(self, rows: int) -> float:
        """How many passes `rows` rows make. Until a stream has been seen whole, its bytes give the length."""
        seen = len(self._first.starts) - 1
        if seen == len(self._shards):
            return rows / self._rows(float("inf"))
        sizes = [shard.bytes for shard in self._first.shards]
        return rows * self._stride / self._first.starts[seen] * sum(sizes[:seen]) / sum(sizes)

    def close(self) -> None:
        self._closed = True


class RandomRows:
    """Uniform ids, each a hash of its place: endless, and with no table."""

    rows_per_epoch = None

    def __init__(self, vocab_size: int, key: int) -> None:
        self._vocab_size, self._key = np.uint64(vocab_size), np.uint64(key)

    def fill(self, indices: Sequence[int], block: Block, rows: Sequence[int]) -> None:
        seeds = scramble(np.array(indices, np.uint64) ^ self._key)
        columns = np.arange(block.ids.shape[1], dtype=np.uint64)
        block.ids[rows] = scramble(seeds[:, None] + columns) % self._vocab_size
        block.lengths[rows] = len(columns)

    def epochs(self, rows: int) -> float:
        return 0.0

    def close(self) -> None:
        pass


class ValidationRows:
    """Shards in their own order, with every token but the first a target exactly once."""

    def __init__(
        self, shards: Sequence[Shard], seq_len: int, packed: bool, cap: int | None, vocab_size: int | None
    ) -> None:
        self._order, self._seq_len = Sequenced(shards, packed), seq_len
        self._reader = Reader(packed, vocab_size)
        limit = float("inf") if cap is None else cap
        if packed:
            self.targets = self._order.reach(limit + 1) - 1
            self.rows = -(-self.targets // seq_len)
            self.whole = self._order.reach(limit + 2) - 1 == self.targets
        else:
            self.rows = self._order.reach(limit if cap is None else max(1, cap // seq_len))
            self.targets, self.whole = int(min(limit, self.rows * seq_len)), False
        if self.targets < 1:
            raise InputError("data.val holds no documents. Check the path, and data.text_column.")

    def fill(self, indices: Sequence[int], block: Block, rows: Sequence[int]) -> None:
        for index, row in zip(indices, rows, strict=True):
            count = min(self._seq_len, self.targets - index * self._seq_len) + 1
            if self._order.packed:
                self._reader.tokens(self._order, index * self._seq_len, count, block, row)
            else:
                self._reader.document(self._order, index, block, row)
                block.lengths[row] = min(block.lengths[row], count)
