"""A run's training rows by position, over all its sources, and its validation rows."""

from collections.abc import Sequence
from typing import Any

from skerry.config import Config
from skerry.data.order import Mixture
from skerry.data.rows import Block, RandomRows, ShuffledRows, ValidationRows
from skerry.data.shards import ShardOpener
from skerry.data.sources import Inputs, Source
from skerry.data.store import StoredShard
from skerry.data.stream import StreamCache, StreamedShard
from skerry.errors import InputError
from skerry.hashing import digest, key_of

_STREAM_WINDOW = 1 << 27
_RANDOM_VAL_ROWS = 16


class Corpus:
    """Opening it tokenises what the cache lacks. `sizes` is what an earlier run learnt of streamed shards."""

    def __init__(
        self,
        config: Config,
        inputs: Inputs,
        vocab_size: int,
        sizes: dict[str, list[int]],
        quiet: bool = False,
    ) -> None:
        self._config, self._vocab_size = config, vocab_size
        self.stream = StreamCache(config.data.cache_gb, sizes)
        self._opener = ShardOpener(config, inputs.tokenizer, vocab_size, self.stream, quiet)
        self.synthetic = not any(source.files for source in inputs.train + inputs.val)
        weights = [source.settings.weight for source in inputs.train]
        groups = [[source] for source in inputs.train] if weights[0] else [inputs.train]
        self._mixture = Mixture([weight or 1 for weight in weights[: len(groups)]])
        self.names = [", ".join(source.name for source in group) for group in groups]
        if len(set(self.names)) < len(self.names):
            self.names = [f"{name} ({number})" for number, name in enumerate(self.names, 1)]
        self._rows, contents = zip(*map(self._order, range(len(groups)), groups), strict=True)
        data = config.data
        self.fingerprint = digest(contents, self._mixture.weights, config.run.seed, data.seq_len, data.pack)
        lengths = [rows.rows_per_epoch for rows in self._rows]
        self.rows_per_epoch: int | None = sum(lengths) if all(lengths) else None
        if config.run.epochs and not self.rows_per_epoch:
            raise InputError("run.epochs needs data of a known length, not random or streamed. Set run.tokens.")
        self._open_val(inputs.val)

    def _order(self, number: int, sources: list[Source]) -> tuple[Any, Any]:
        """One source's endless rows, and what fixes their content."""
        data, key = self._config.data, key_of(self._config.run.seed, number)
        if not all(source.files for source in sources):
            if len(sources) > 1:
                raise InputError("`random` is endless, so it mixes only by weight. Give each source one.")
            return RandomRows(self._vocab_size, key), ["random", self._vocab_size]
        shards = [shard for source in sources for shard in self._opener.open(source)]
        streamed = any(isinstance(shard, StreamedShard) for shard in shards)
        window = data.shuffle_window or (_STREAM_WINDOW if streamed else None)
        rows = ShuffledRows(
            self.names[number],
            shards,
            seq_len=data.seq_len,
            packed=data.pack,
            key=key,
            window=window,
            streamed=streamed,
            vocab_size=self._vocab_size,
        )
        return rows, [[shard.fingerprint() for shard in shards], window]

    def _open_val(self, sources: list[Source]) -> None:
        data = self._config.data
        self.val: RandomRows | ValidationRows | None = None
        self.val_rows, self.val_bytes = 0, 0
        if sources and not any(source.files for source in sources):
            self.val = RandomRows(self._vocab_size, key_of("val"))
            self.val_rows = max(1, data.val_tokens // data.seq_len) if data.val_tokens else _RANDOM_VAL_ROWS
        elif sources:
            if not all(source.files for source in sources):
                raise InputError("data.val mixes `random` with real data. Keep one or the other.")
            shards = [shard for source in sources for shard in self._opener.open(source)]
            self.val = ValidationRows(shards, data.seq_len, data.pack, data.val_tokens, self._vocab_size)
            self.val_rows = self.val.rows
            sizes = [shard.counts["text_bytes"] if isinstance(shard, StoredShard) else 0 for shard in shards]
            self.val_bytes = sum(sizes) if self.val.whole and all(sizes) else 0

    def fill(self, positions: Sequence[int], block: Block) -> None:
        wanted: dict[int, list[tuple[int, int]]] = {}
        for row, position in enumerate(positions):
            source, index = self._mixture.place(position)
            wanted.setdefault(source, []).append((index, row))
        for source, pairs in wanted.items():
            self._rows[source].fill([index for index, _ in pairs], block, [row for _, row in pairs])

    def epochs(self, position: int) -> dict[str, float]:
        counted = zip(self.names, self._rows, self._mixture.counts(position), strict=True)
        return {name: rows.epochs(count) for name, rows, count in counted if isinstance(rows, ShuffledRows)}

    def close(self) -> None:
        for rows in self._rows:
            rows.close()
