"""A source's endless shuffled order of rows, as a pure function of the seed and an index."""

import bisect
import functools
import math
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from skerry.answers import Prompt
from skerry.arithmetic import ceil_div
from skerry.data.chat.prompts import prompt_in
from skerry.data.sampling.order import permute, scramble
from skerry.data.sampling.packing import PackedShard
from skerry.data.tokens.prepared import BRANCH, NO_TARGET, is_prompt
from skerry.data.tokens.tokenfile import Shard
from skerry.errors import InputError
from skerry.hashing import key_of

_OPEN_FILES = 64


class RowBuffer:
    """Rows as they are read: `seq_len + 1` ids each, how many are real, which end a document or carry no loss."""

    def __init__(self, rows: int, seq_len: int) -> None:
        self.ids = np.zeros((rows, seq_len + 1), np.int64)
        self.ends = np.zeros((rows, seq_len + 1), bool)
        self.unscored = np.zeros((rows, seq_len + 1), bool)
        self.branches = np.zeros((rows, seq_len + 1), bool)
        """Where each of the answers to one prompt begins."""
        self.lengths = np.zeros(rows, np.int64)
        self.prompts: dict[int, Prompt] = {}
        """By row. Such a row has nothing else."""


class ShardOffset(NamedTuple):
    shard: Shard
    offset: int
    """In units, from the shard's start."""


class ShardChain:
    """Shards end to end, measured in units: tokens if `packed`, and else documents.

    Their sizes are asked for only as far as a reader gets. Any thread may call it: `_starts` only grows.
    """

    def __init__(self, shards: Sequence[Shard], packed: bool) -> None:
        self.shards = shards
        self.packed = packed
        self._starts = [0]
        """The first unit of each shard whose size is known, and the end of the last of them."""
        self._lock = threading.Lock()

    def known(self) -> tuple[int, int]:
        """How many shards have been reached, and the units in just those, whatever other threads add meanwhile."""
        shards = len(self._starts) - 1
        return shards, self._starts[shards]

    def reach(self, units: float) -> int:
        """`units`, or all that there are if that is fewer."""
        while self._starts[-1] < units:
            reached = len(self._starts) - 1
            if reached == len(self.shards):
                break
            size = self.shards[reached].size(self.packed)  # Outside the lock, as it may be a download.
            with self._lock:
                if len(self._starts) - 1 == reached:  # Otherwise another thread has added it.
                    self._starts.append(self._starts[-1] + size)
        return int(min(units, self._starts[-1]))

    def has(self, unit: int) -> bool:
        return self.reach(unit + 1) > unit

    def find(self, unit: int) -> ShardOffset:
        self.reach(unit + 1)
        index = bisect.bisect_right(self._starts, unit) - 1
        return ShardOffset(self.shards[index], unit - self._starts[index])


class RowReader:
    """Copies rows out of shards, keeping the latest files open. For one thread at a time."""

    def __init__(self, packed: bool, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._open = functools.lru_cache(_OPEN_FILES)(lambda shard: shard.open(packed))

    def release(self) -> None:
        """Close every file: an evicted shard takes up disk for as long as it is open."""
        self._open.cache_clear()

    def _read(self, shard: Shard, start: int, stop: int) -> np.ndarray:
        return self._checked(shard, start, self._open(shard).read(start, stop))

    def _checked(self, shard: Shard, start: int, ids: np.ndarray) -> np.ndarray:
        if len(ids) and ids.max() >= self._vocab_size:
            if ids.max() >= NO_TARGET and shard.has_conversations():
                raise InputError(
                    f"{shard.name} has conversations, but its stream began with plain text. Make them two sources."
                )
            raise InputError(
                f"{shard.name} has id {ids.max()} at token {start + int(ids.argmax()):,}, but the model's "
                f"vocabulary is {self._vocab_size}. Raise model.vocab_size, or check how the file is read."
            )
        return ids

    def tokens(self, chain: ShardChain, start: int, count: int, block: RowBuffer, row: int) -> None:
        """`count` tokens from `start` into a row. Past the end, they go on from the beginning."""
        filled = 0
        while filled < count:
            if not chain.has(start):
                start = 0
            shard, first = chain.find(start)
            file = self._open(shard)
            ids = self._read(shard, first, min(first + count - filled, file.tokens))
            columns = slice(filled, filled + len(ids))
            block.ids[row, columns] = ids
            file.mark_ends(first, ids, block.ends[row, columns])
            filled += len(ids)
            start += len(ids)
        block.lengths[row] = count

    def document(self, chain: ShardChain, index: int, block: RowBuffer, row: int) -> None:
        """One document into a row, cut if it is longer; or a packed shard's row of them."""
        shard, within = chain.find(index)
        if isinstance(shard, PackedShard):
            self._examples(shard, within, block, row)
            return
        start, stop = self._open(shard).document(within)
        ids = self._read(shard, start, min(stop, start + block.ids.shape[1]))
        block.ids[row, : len(ids)] = ids
        block.lengths[row] = len(ids)

    def prompt(self, chain: ShardChain, index: int) -> Prompt | None:
        """None for a document of another kind."""
        shard, within = chain.find(index)
        file = self._open(shard)
        start, stop = file.document(within)
        document = file.read(start, stop)
        if not is_prompt(document):
            return None
        prompt = prompt_in(document)
        self._checked(shard, start, np.array(prompt.ids))
        return prompt

    def _examples(self, shard: PackedShard, index: int, block: RowBuffer, row: int) -> None:
        filled = 0
        for start, stop in shard.spans(index):
            marked = self._open(shard).read(start, stop).astype(np.int64)
            columns = slice(filled, filled + len(marked))
            block.ids[row, columns] = self._checked(shard, start, marked % BRANCH)
            block.branches[row, columns] = marked & BRANCH
            block.unscored[row, columns] = marked >= NO_TARGET
            block.unscored[row, filled] = True  # It would be predicted from another example.
            filled += len(marked)
            block.ends[row, filled - 1] = True
        block.lengths[row] = filled


class _Window(NamedTuple):
    """Consecutive rows of an epoch that are shuffled among themselves."""

    epoch: int
    first: int
    size: int


def shard_order(shards: int, key: int, epoch: int) -> list[int]:
    return permute(np.arange(shards), shards, key_of(key, "shards", epoch)).tolist()


class ShuffledRows:
    """Epoch after epoch: the shards are shuffled, cut into rows, and the rows shuffled within a window.

    With no window all rows are shuffled at once, and how the documents lie in shards makes no difference.
    An epoch's last row is filled from its beginning, so that no tail is dropped and no row is padded.

    One thread at a time may call `fill`. For a stream it starts a look-ahead thread, which brings shards into the
    cache and extends the chains, but never touches the reader.
    """

    def __init__(
        self,
        name: str,
        shards: Sequence[Shard],
        *,
        seq_len: int,
        packed: bool,
        key: int,
        window: int | None,
        streamed: bool,
        has_length: bool,
        vocab_size: int,
        has_prompts: bool = False,
    ) -> None:
        """`window` is in tokens. A stream always has one."""

        @functools.lru_cache(maxsize=3)  # An epoch and its neighbours. Another can be made again.
        def chain_of(epoch: int) -> ShardChain:
            """An epoch's order of shards. With no window they are not shuffled."""
            order = shard_order(len(shards), key, epoch) if window else range(len(shards))
            return ShardChain([shards[index] for index in order], packed)

        self._name = name
        self._has_prompts = has_prompts
        self._packed = packed
        self._key = key
        self._streamed = streamed
        self._row_units = seq_len if packed else 1
        self._window_rows = max(1, window // seq_len) if window else None
        self._reader = RowReader(packed, vocab_size)
        self._chain = chain_of
        self._first_chain = self._chain(0)
        """Epochs are all of one length, so this one measures them."""
        self._current: _Window | None = None
        self._look_ahead: threading.Thread | None = None
        self._closed = False
        if not self._first_chain.has(0):
            raise InputError(f"{name} holds no documents. Check the path, and data.text_column.")
        self.rows_per_epoch = self._rows_up_to(math.inf) if has_length else None

    def _rows_up_to(self, limit: float) -> int:
        """`limit`, or the rows in an epoch if they are fewer."""
        units = self._first_chain.reach(limit * self._row_units)
        return ceil_div(units, self._row_units)

    def _locate(self, index: int) -> tuple[_Window, int]:
        """The window of an index, and its place in that window before the shuffle."""
        # A stream is measured only as far as the index: if it reaches that far, this is its first epoch.
        epoch_rows = self.rows_per_epoch or self._rows_up_to(index + 1)
        epoch, row = divmod(index, epoch_rows)
        window_rows = self._window_rows or epoch_rows
        place = row % window_rows
        first = row - place
        size = self._rows_up_to(first + window_rows) - first
        return _Window(epoch, first, size), place

    def fill(self, indices: Sequence[int], block: RowBuffer, rows: Sequence[int]) -> None:
        """Put the rows at these indices of the order into those rows of the block."""
        places_by_window: dict[_Window, dict[int, int]] = {}
        for index, row in zip(indices, rows, strict=True):
            window, place = self._locate(index)
            places_by_window.setdefault(window, {})[row] = place

        for window, place_by_row in places_by_window.items():
            if self._streamed and window != self._current:
                self._enter(window)
            chain = self._chain(window.epoch)
            key = key_of(self._key, window.epoch, window.first)
            shuffled = permute(np.array(list(place_by_row.values())), window.size, key)
            for row, place in zip(place_by_row, shuffled.tolist(), strict=True):
                start = (window.first + place) * self._row_units
                if self._packed:
                    self._reader.tokens(chain, start, self._row_units + 1, block, row)
                elif not self._has_prompts:
                    self._reader.document(chain, start, block, row)
                elif prompt := self._reader.prompt(chain, start):
                    block.prompts[row] = prompt
                else:
                    raise InputError(f"{self._name} has both prompts and other documents. GRPO takes only prompts.")

    def _enter(self, window: _Window) -> None:
        self._current = window
        self._reader.release()
        if self._look_ahead is None or not self._look_ahead.is_alive():
            self._look_ahead = threading.Thread(target=self._fetch_after, args=(window,), daemon=True)
            self._look_ahead.start()

    def _fetch_after(self, window: _Window) -> None:
        """Bring in the next window's shards while this one is trained on. It runs on the look-ahead thread."""
        assert self._window_rows
        epoch = window.epoch
        first = window.first + window.size
        with suppress(Exception):  # The read that needs the shard tries again, and reports what fails.
            if self._rows_up_to(first + 1) <= first:
                epoch += 1
                first = 0
            chain = self._chain(epoch)
            unit = first * self._row_units
            last_unit = (first + self._window_rows) * self._row_units
            while not self._closed and unit <= last_unit and chain.has(unit):
                shard, within = chain.find(unit)
                shard.open(self._packed)
                unit += shard.size(self._packed) - within

    def epochs(self, rows: int) -> float:
        """How many passes `rows` rows make. Until a stream has been seen whole, its bytes give the length."""
        shards_seen, units_seen = self._first_chain.known()
        if shards_seen == len(self._first_chain.shards):
            return rows / self._rows_up_to(math.inf)
        sizes = [shard.bytes for shard in self._first_chain.shards]
        passes_over_seen = rows * self._row_units / units_seen
        return passes_over_seen * sum(sizes[:shards_seen]) / sum(sizes)

    def close(self) -> None:
        self._closed = True


class RandomRows:
    """Uniform ids, each a hash of its place: endless, and with no table."""

    rows_per_epoch = None

    def __init__(self, vocab_size: int, key: int) -> None:
        self._vocab_size = np.uint64(vocab_size)
        self._key = np.uint64(key)

    def fill(self, indices: Sequence[int], block: RowBuffer, rows: Sequence[int]) -> None:
        seeds = scramble(np.array(indices, np.uint64) ^ self._key)
        columns = np.arange(block.ids.shape[1], dtype=np.uint64)
        block.ids[rows] = scramble(seeds[:, None] + columns) % self._vocab_size
        block.lengths[rows] = len(columns)

    def close(self) -> None:
        pass
