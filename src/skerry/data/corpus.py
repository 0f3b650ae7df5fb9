"""A run's training rows by position, over all its sources, and its validation rows."""

from collections.abc import Sequence
from typing import NamedTuple

from skerry.config import Config
from skerry.data.order import Mixture
from skerry.data.rows import Block, RandomRows, Shard, ShuffledRows, ValidationRows
from skerry.data.shards import ShardOpener
from skerry.data.sources import Inputs, Source
from skerry.data.store import StoredShard
from skerry.data.stream import StreamCache, StreamedShard
from skerry.errors import InputError
from skerry.hashing import digest, key_of

_STREAM_WINDOW = 1 << 27
"""The tokens that a stream shuffles at a time, unless `data.shuffle_window` says."""
_RANDOM_VAL_ROWS = 16


class _Component(NamedTuple):
    """One of the orders that a corpus mixes."""

    name: str
    rows: RandomRows | ShuffledRows
    content: list[object]
    """JSON that fixes what its rows hold. It goes into the corpus's fingerprint."""


class _Validation(NamedTuple):
    rows: RandomRows | ValidationRows | None = None
    row_count: int = 0
    text_bytes: int = 0
    """0 unless the rows cover all of a text whose size is known."""


def _names(groups: list[list[Source]]) -> list[str]:
    """A distinct name for each group."""
    names = [", ".join(source.name for source in group) for group in groups]
    if len(set(names)) < len(names):
        return [f"{name} ({number})" for number, name in enumerate(names, 1)]
    return names


class Corpus:
    """Opening it tokenises what the cache lacks. `sizes` is what an earlier run learnt of streamed shards.

    One thread at a time may call `fill`. The validation rows have a reader of their own.
    """

    def __init__(
        self,
        config: Config,
        inputs: Inputs,
        vocab_size: int,
        sizes: dict[str, list[int]],
        quiet: bool = False,
    ) -> None:
        data = config.data
        self._data = data
        self._vocab_size = vocab_size
        self.stream = StreamCache(data.cache_gb, sizes)
        self._opener = ShardOpener(config, inputs.tokenizer, vocab_size, self.stream, quiet)
        self.synthetic = all(source.is_random for source in inputs.train + inputs.val)

        # Sources with weights are mixed. Without, they are shuffled together as one.
        weighted = bool(inputs.train[0].settings.weight)
        groups = [[source] for source in inputs.train] if weighted else [inputs.train]
        self._mixture = Mixture([group[0].settings.weight or 1 for group in groups])
        self.names = _names(groups)
        self._components = [
            self._open_component(self.names[number], group, key_of(config.run.seed, number))
            for number, group in enumerate(groups)
        ]
        contents = [component.content for component in self._components]
        self.fingerprint = digest(contents, self._mixture.weights, config.run.seed, data.seq_len, data.pack)

        lengths = [component.rows.rows_per_epoch or 0 for component in self._components]
        self.rows_per_epoch = sum(lengths) if all(lengths) else None
        if config.run.epochs and not self.rows_per_epoch:
            raise InputError("run.epochs needs data of a known length, not random or streamed. Set run.tokens.")

        validation = self._open_validation(inputs.val)
        self.val = validation.rows
        self.val_rows = validation.row_count
        self.val_bytes = validation.text_bytes

    def _shards(self, sources: list[Source]) -> list[Shard]:
        return [shard for source in sources for shard in self._opener.open(source)]

    def _open_component(self, name: str, sources: list[Source], key: int) -> _Component:
        if any(source.is_random for source in sources):
            if len(sources) > 1:
                raise InputError("`random` is endless, so it mixes only by weight. Give each source one.")
            return _Component(name, RandomRows(self._vocab_size, key), ["random", self._vocab_size])

        shards = self._shards(sources)
        streamed = any(isinstance(shard, StreamedShard) for shard in shards)
        window = self._data.shuffle_window or (_STREAM_WINDOW if streamed else None)
        rows = ShuffledRows(
            name,
            shards,
            seq_len=self._data.seq_len,
            packed=self._data.pack,
            key=key,
            window=window,
            streamed=streamed,
            vocab_size=self._vocab_size,
        )
        fingerprints = [shard.fingerprint() for shard in shards]
        return _Component(name, rows, [fingerprints, window])

    def _open_validation(self, sources: list[Source]) -> _Validation:
        data = self._data
        if not sources:
            return _Validation()
        if all(source.is_random for source in sources):
            row_count = max(1, data.val_tokens // data.seq_len) if data.val_tokens else _RANDOM_VAL_ROWS
            return _Validation(RandomRows(self._vocab_size, key_of("val")), row_count)
        if any(source.is_random for source in sources):
            raise InputError("data.val mixes `random` with real data. Keep one or the other.")

        shards = self._shards(sources)
        rows = ValidationRows(shards, data.seq_len, data.pack, data.val_tokens, self._vocab_size)
        sizes = [shard.counts["text_bytes"] if isinstance(shard, StoredShard) else 0 for shard in shards]
        text_bytes = sum(sizes) if rows.whole and all(sizes) else 0
        return _Validation(rows, rows.rows, text_bytes)

    def fill(self, positions: Sequence[int], block: Block) -> None:
        """Puts the rows at these positions into the block's first rows."""
        indices_by_component: dict[int, dict[int, int]] = {}
        for row, position in enumerate(positions):
            number, index = self._mixture.place(position)
            indices_by_component.setdefault(number, {})[row] = index
        for number, index_by_row in indices_by_component.items():
            self._components[number].rows.fill(list(index_by_row.values()), block, list(index_by_row))

    def epochs(self, position: int) -> dict[str, float]:
        """The passes that the first `position` rows make over each source that has an end."""
        epochs = {}
        for component, count in zip(self._components, self._mixture.counts(position), strict=True):
            if isinstance(component.rows, ShuffledRows):
                epochs[component.name] = component.rows.epochs(count)
        return epochs

    def close(self) -> None:
        for component in self._components:
            component.rows.close()
