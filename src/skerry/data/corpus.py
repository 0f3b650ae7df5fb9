"""A run's training rows by position, over all its sources, and its validation rows."""

from collections.abc import Sequence
from typing import NamedTuple

from skerry.arithmetic import ceil_div
from skerry.config import Config
from skerry.data.order import Mixture
from skerry.data.packing import Overlong, PackedShard
from skerry.data.rows import Block, RandomRows, ShuffledRows, shard_order
from skerry.data.shards import ShardOpener
from skerry.data.sources import Inputs, Source
from skerry.data.stream import StreamCache, StreamedShard
from skerry.data.tokenfile import Shard
from skerry.data.validation import ExampleRows, ValidationSet, random_set, text_set
from skerry.errors import InputError
from skerry.hashing import digest, key_of

_STREAM_WINDOW = 1 << 27
"""The tokens that a stream shuffles at a time, unless `data.shuffle_window` says."""


class _Component(NamedTuple):
    """One of the orders that a corpus mixes."""

    name: str
    rows: RandomRows | ShuffledRows
    content: list[object]
    """JSON that fixes what its rows hold. It goes into the corpus's fingerprint."""


def _names(groups: list[list[Source]]) -> list[str]:
    """A distinct name for each group."""
    names = [", ".join(source.name for source in group) for group in groups]
    if len(set(names)) < len(names):
        return [f"{name} ({number})" for number, name in enumerate(names, 1)]
    return names


def _has_conversations(shards: Sequence[Shard], first: int) -> bool:
    """Of a stream, only the shard that is read `first` is fetched to find out."""
    return any(
        shard.has_conversations()
        for number, shard in enumerate(shards)
        if number == first or not isinstance(shard, StreamedShard)
    )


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
        self._chat = inputs.chat
        self._quiet = quiet
        self.has_conversations = False
        """Among the training data."""
        self.stream = StreamCache(data.cache_gb, sizes)
        self._opener = ShardOpener(config, inputs.chat, vocab_size, self.stream, quiet)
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

        self.val = self._open_validation(inputs.val)
        text_bytes = [own.text_bytes for own in self.val.values()]
        self.val_bytes = sum(text_bytes) if all(text_bytes) else 0
        if inputs.for_training:
            self._check_chat_keys(inputs.train + inputs.val)

    def _check_chat_keys(self, sources: list[Source]) -> None:
        if self.has_conversations or any(isinstance(own.reader, ExampleRows) for own in self.val.values()):
            return
        given = [key for key in self._data.changed() if key in ("overlong", "chat_date")]
        given += ["loss_on" for source in sources if source.settings.loss_on]
        if given:
            raise InputError(
                f"data.{given[0]} is for conversations, and the data has none. Remove it; or, if there is a text "
                "column beside them, set data.format = 'chat'."
            )

    def _packed(self, name: str, shards: list[Shard]) -> list[Shard]:
        """Plain text among conversations is packed as they are."""
        self.has_conversations = True
        packed: list[Shard] = []
        overlong = Overlong()
        for shard in shards:
            if isinstance(shard, StreamedShard):
                packed.append(PackedShard(shard, self._data, self.stream.sizes))
                continue
            own = PackedShard(shard, self._data)
            if own.size(packed=False):
                packed.append(own)
            overlong.add(own.overlong)
        self._report(name, overlong, is_empty=not packed)
        return packed

    def _report(self, name: str, overlong: Overlong, is_empty: bool) -> None:
        seq_len = self._data.seq_len
        if is_empty:
            raise InputError(
                f"data.seq_len = {seq_len} is too short for all {overlong.dropped:,} conversations of {name}. Raise it."
            )
        if not self._quiet:
            overlong.warn(name, seq_len)

    def _open_component(self, name: str, sources: list[Source], key: int) -> _Component:
        if any(source.is_random for source in sources):
            if len(sources) > 1:
                raise InputError("`random` is endless, so it mixes only by weight. Give each source one.")
            return _Component(name, RandomRows(self._vocab_size, key), ["random", self._vocab_size])

        by_source = [self._opener.open(source) for source in sources]
        shards = [shard for own in by_source for shard in own]
        streamed = any(isinstance(shard, StreamedShard) for shard in shards)
        is_chat = any(_has_conversations(own, shard_order(len(own), key, epoch=0)[0]) for own in by_source if own)
        if is_chat:
            shards = self._packed(name, shards)
        window = self._data.shuffle_window or (_STREAM_WINDOW if streamed else None)
        rows = ShuffledRows(
            name,
            shards,
            seq_len=self._data.seq_len,
            packed=self._data.pack and not is_chat,
            key=key,
            window=window,
            streamed=streamed,
            vocab_size=self._vocab_size,
        )
        fingerprints = [shard.fingerprint() for shard in shards]
        if is_chat and streamed and self._chat:  # A streamed shard's fingerprint leaves the template out.
            fingerprints.append(self._chat.fingerprint or "")
        return _Component(name, rows, [fingerprints, window])

    def _open_validation(self, sources: list[Source]) -> dict[str, ValidationSet]:
        """By name. Each source gets an equal share of `data.val_tokens`, and what a short one leaves goes on."""
        if len({source.is_random for source in sources}) > 1:
            raise InputError("data.val mixes `random` with real data. Keep one or the other.")
        sets: dict[str, ValidationSet] = {}
        left = self._data.val_tokens
        for name, source in zip(_names([[source] for source in sources]), sources, strict=True):
            cap = None if left is None else max(1, ceil_div(left, len(sources) - len(sets)))
            sets[name] = self._open_set(name, source, cap)
            if left is not None:
                left -= sets[name].targets
        return sets

    def _open_set(self, name: str, source: Source, cap: int | None) -> ValidationSet:
        if source.is_random:
            return random_set(self._data.seq_len, cap, self._vocab_size)
        shards = self._opener.open(source)
        if _has_conversations(shards, first=0):
            examples = ExampleRows(shards, self._data, cap, self._vocab_size)
            self._report(name, examples.overlong, is_empty=not examples.rows)
            return ValidationSet(examples, examples.rows, examples.targets)
        own = text_set(shards, self._data, cap, self._vocab_size)
        if not own.rows:
            raise InputError(f"data.val holds no documents in {name}. Check the path, and data.text_column.")
        return own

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
