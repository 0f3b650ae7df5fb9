"""Validation rows: each source's own, in the order of its files."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from skerry.answers import Prompt
from skerry.arithmetic import ceil_div
from skerry.config.data import DataConfig
from skerry.data.sampling.packing import Overlong, PackedShard
from skerry.data.sampling.rows import RandomRows, RowBuffer, RowReader, ShardChain
from skerry.data.tokens.prepared import StoredShard
from skerry.data.tokens.tokenfile import Shard
from skerry.hashing import key_of

_RANDOM_ROWS = 16


class TextRows:
    """With every token but the first a target exactly once."""

    def __init__(self, shards: Sequence[Shard], data: DataConfig, cap: int | None, vocab_size: int) -> None:
        self._chain = ShardChain(shards, data.pack)
        self._seq_len = data.seq_len
        self._reader = RowReader(data.pack, vocab_size)
        limit = math.inf if cap is None else cap
        if data.pack:
            self.targets = self._chain.reach(limit + 1) - 1
            self.rows = ceil_div(self.targets, data.seq_len)
            is_whole = self._chain.reach(limit + 2) - 1 == self.targets
        else:
            most_rows = math.inf if cap is None else max(1, cap // data.seq_len)
            self.rows = self._chain.reach(most_rows)
            self.targets = int(min(limit, self.rows * data.seq_len))
            is_whole = False  # A long document is cut.
        sizes = [shard.counts["text_bytes"] if isinstance(shard, StoredShard) else 0 for shard in shards]
        self.text_bytes = sum(sizes) if is_whole and all(sizes) else 0
        """0 unless the rows cover all of a text whose size is known."""

    def fill(self, indices: Sequence[int], block: RowBuffer, rows: Sequence[int]) -> None:
        for index, row in zip(indices, rows, strict=True):
            count = min(self._seq_len, self.targets - index * self._seq_len) + 1
            if self._chain.packed:
                self._reader.tokens(self._chain, index * self._seq_len, count, block, row)
            else:
                self._reader.document(self._chain, index, block, row)
                block.lengths[row] = min(block.lengths[row], count)


class ExampleRows:
    """Whole examples, packed."""

    def __init__(self, shards: Sequence[Shard], data: DataConfig, cap: int | None, vocab_size: int) -> None:
        self._reader = RowReader(packed=False, vocab_size=vocab_size)
        self.rows = 0
        self.targets = 0
        """Counted only under a cap."""
        self.overlong = Overlong()
        packed = []
        for shard in shards:
            if self.targets == cap:
                break
            own = PackedShard(shard, data, most_targets=cap - self.targets if cap else None)
            packed.append(own)
            self.rows += own.size(packed=False)
            self.targets += own.targets
            self.overlong.add(own.overlong)
        self._chain = ShardChain(packed, packed=False)

    def fill(self, indices: Sequence[int], block: RowBuffer, rows: Sequence[int]) -> None:
        for index, row in zip(indices, rows, strict=True):
            self._reader.document(self._chain, index, block, row)


class RandomSet(RandomRows):
    def __init__(self, seq_len: int, cap: int | None, vocab_size: int) -> None:
        super().__init__(vocab_size, key_of("val"))
        self.rows = max(1, cap // seq_len) if cap else _RANDOM_ROWS
        self.targets = self.rows * seq_len


def _prompts(shard: Shard, numbers: Iterable[int], vocab_size: int) -> Iterator[Prompt | None]:
    chain = ShardChain([shard], packed=False)
    return map(partial(RowReader(packed=False, vocab_size=vocab_size).prompt, chain), numbers)


def first_prompts(shards: Iterable[tuple[Shard, Iterable[int] | None]], most: int, vocab_size: int) -> list[Prompt]:
    """Among those documents of each shard that are given by number, or all."""
    found = itertools.chain.from_iterable(
        _prompts(shard, range(shard.size(packed=False)) if numbers is None else numbers, vocab_size)
        for shard, numbers in shards
    )
    # A conversation that makes several examples has its prompt in the place of each.
    distinct = (prompt for prompt, _ in itertools.groupby(filter(None, found)))
    return list(itertools.islice(distinct, most))


ValidationSet = TextRows | ExampleRows | RandomSet
"""Each has its count of `rows`, and the `targets` that it takes of `data.val_tokens`: at most its `cap`."""
