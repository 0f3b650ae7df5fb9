"""A run's training rows by position, over all its sources, and its validation rows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from skerry.answers import Prompt
from skerry.arithmetic import ceil_div
from skerry.config import Config
from skerry.config.data import DataConfig, DocumentKind
from skerry.config.defaults import with_objective
from skerry.data.sampling.holdout import Excerpt, held_out
from skerry.data.sampling.mix import DataMix, MixSource, Proportions
from skerry.data.sampling.packing import Overlong, PackedShard
from skerry.data.sampling.rows import RandomRows, RowBuffer, ShuffledRows, shard_order
from skerry.data.sampling.shards import ShardOpener
from skerry.data.sampling.sizing import Sizing, census_of
from skerry.data.sampling.stream import StreamCache, StreamedShard
from skerry.data.sampling.validation import ExampleRows, RandomSet, TextRows, ValidationSet, first_prompts
from skerry.data.sources.inputs import Inputs, Source
from skerry.data.tokens.prepared import StoredShard
from skerry.data.tokens.tokenfile import Shard
from skerry.errors import InputError
from skerry.hashing import digest, key_of

_STREAM_WINDOW = 1 << 27
"""The tokens that a stream shuffles at a time, unless `data.shuffle_window` says."""

Shareable = dict[str, list[list[StoredShard] | None]]
"""For `train` and `val`, each source's shards, or None if it is not to be copied."""


class _Component(NamedTuple):
    """One of the orders that a corpus mixes."""

    name: str
    rows: RandomRows | ShuffledRows
    content: list[object]
    """JSON that fixes what its rows hold. It goes into the corpus's fingerprint."""


class _Opened(NamedTuple):
    source: Source
    shards: list[Shard]
    held_out_of: "_Opened | None" = None

    @property
    def has_an_end(self) -> bool:
        """Whether all of it is at hand."""
        return not self.source.is_random and not self.is_streamed

    @property
    def is_streamed(self) -> bool:
        return any(isinstance(shard, StreamedShard) for shard in self.shards)

    @property
    def is_prepared_elsewhere(self) -> bool:
        """Then its manifest gives its length. It has a stream's order, however much of it is at hand."""
        remote = self.source.remote
        return bool(remote) and all(file.format == "prepared" for file in remote) and not self.source.settings.limit


def _to_share(own: _Opened) -> list[StoredShard] | None:
    """None for a source that every site can read for itself, and that is not simply at hand here."""
    stored = [shard for shard in own.shards if isinstance(shard, StoredShard)]
    if own.has_an_end and len(stored) == len(own.shards) and not own.is_prepared_elsewhere:
        return stored
    if len(own.source.remote) < len(own.source.files):
        raise InputError(
            f"data.share cannot share {own.source.name}, which is streamed, or has token files of another tool. "
            "Run `skerry prepare` on it, and train on the folder that this writes."
        )
    return None


def _shards_of(sources: list[_Opened]) -> list[Shard]:
    return [shard for own in sources for shard in own.shards]


def _held_out(sources: list[_Opened], data: DataConfig) -> tuple[list[_Opened], list[_Opened]]:
    """What is left of each source to train on, and what is held out of it."""
    assert data.val_fraction
    train = []
    val = []
    for own in sources:
        source = own.source
        if not own.has_an_end:
            raise InputError(
                f"data.val_fraction needs all of {source.name} at hand, and that is random or streamed. "
                "Set it to 0, and name validation data as data.val."
            )
        split = held_out(own.shards, data.val_fraction, data.pack)
        train.append(_Opened(source, split.train))
        if split.val:
            val.append(_Opened(replace(source, name=f"held out of {source.name}"), split.val, held_out_of=own))
    if not val and any(own.shards for own in train):
        raise InputError("data.val_fraction would hold out the only document of data.train. Set it to 0.")
    return train, val


def _names(groups: list[list[_Opened]]) -> list[str]:
    """A distinct name for each group."""
    names = [", ".join(own.source.name for own in group) for group in groups]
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


def _kinds_in(own: _Opened, first: int) -> set[DocumentKind]:
    """`first` is as above."""
    kinds: set[DocumentKind] = {"other"} if own.source.is_random else set()
    for number, shard in enumerate(own.shards):
        if not isinstance(shard, StoredShard | StreamedShard):
            kinds.add("other")
        elif number == first or isinstance(shard, StoredShard):
            kinds |= shard.kinds()
    return kinds


def _kind_of(train: list[_Opened], val: list[_Opened], config: Config) -> DocumentKind:
    """A run's documents are all of one."""
    sources: dict[DocumentKind, str] = {}
    for number, own in enumerate(train):
        key = key_of(config.run.seed, number if own.source.settings.weight else 0)
        first = shard_order(len(own.shards), key, epoch=0)[0] if own.shards and train is not val else 0
        sources = dict.fromkeys(_kinds_in(own, first), own.source.name) | sources
    for own in val:
        sources = dict.fromkeys(_kinds_in(own, 0), own.source.name) | sources
    if len(sources) > 1 and "prompts" in sources:
        raise InputError(
            f"{sources.pop('prompts')} has prompts, and {sources.popitem()[1]} has other documents. "
            "Train on one kind at a time."
        )
    if len(sources) > 1:
        raise InputError(
            f"{sources['pairs']} has preference pairs, and {sources['other']} has other documents. DPO takes only "
            "pairs. To learn the chosen answers beside the other documents, set objective.name = 'likelihood'."
        )
    return next(iter(sources), "prompts" if config.objective.name == "grpo" else "other")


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
        sizing: Sizing | None = None,
    ) -> None:
        sizing = sizing or Sizing()
        self._vocab_size = vocab_size
        self._chat = inputs.chat
        self._quiet = quiet
        self._is_for_training = inputs.for_training
        self.has_conversations = False
        """Among the training data."""
        self.stream = StreamCache(config.data.cache_gb, sizes)
        self.synthetic = all(source.is_random for source in inputs.train + inputs.val)
        opener = ShardOpener(config, inputs.chat, vocab_size, self.stream, quiet)
        train = [_Opened(source, opener.open(source)) for source in inputs.train]
        val = train if inputs.val is inputs.train else [_Opened(source, opener.open(source)) for source in inputs.val]

        config = with_objective(config, _kind_of(train, val, config))
        self._has_prompts = config.objective.name == "grpo"
        self.shareable: Shareable = {}
        if config.data.share and inputs.for_training:
            self.shareable = {"train": list(map(_to_share, train)), "val": list(map(_to_share, val))}

        has_an_end = all(own.has_an_end for own in train)
        self.census = census_of(_shards_of(train), _shards_of(val)) if has_an_end else None
        config = sizing.with_rows(config, self.census)
        data = self._data = config.data
        self.examples_held_out = 0
        if data.val_fraction:
            train, held = _held_out(train, data)
            val = [*val, *held]
            self.examples_held_out = sum(shard.size(packed=False) for shard in _shards_of(held))

        # Sources with weights are mixed. Without, they are shuffled together as one.
        weighted = bool(inputs.train[0].settings.weight)
        groups = [[own] for own in train] if weighted else [train]
        weights = Proportions([group[0].source.settings.weight or 1 for group in groups]).weights
        self._groups = groups
        self._seed = config.run.seed
        self.names = _names(groups)
        self._components = [self._open_component(number, shuffle=number) for number in range(len(groups))]
        contents = [component.content for component in self._components]
        self.fingerprint = digest(contents, weights, config.run.seed, data.seq_len, data.pack)
        sources = [
            MixSource(digest(own.name)[:8], digest(own.content)[:8], weights[number], shuffle=number)
            for number, own in enumerate(self._components)
        ]
        self.mix = DataMix(sources)

        lengths = [component.rows.rows_per_epoch or 0 for component in self._components]
        self.rows_per_epoch = sum(lengths) if all(lengths) else None
        self.config = sizing.with_steps(config, self.census, self.rows_per_epoch)
        """With the settings that follow the data."""
        if self.config.run.epochs and not self.rows_per_epoch:
            raise InputError(
                "run.epochs needs data of a known length, not random or streamed. "
                "Set run.tokens, or run `skerry prepare` on it first."
            )

        self.val = {} if self._has_prompts else self._open_validation(val)
        self.val_prompts: dict[str, list[Prompt]] = {}
        """By source, if the run has rewards."""
        if config.objective.rewards:
            as_prompts = ShardOpener(config, inputs.chat, vocab_size, self.stream, quiet=True, as_prompts=True)
            for name, own in zip(_names([[own] for own in val]), val, strict=True):
                self.val_prompts[name] = self._prompts_of(own, as_prompts, config.objective.val_prompts)
        text_bytes = [own.text_bytes if isinstance(own, TextRows) else 0 for own in self.val.values()]
        self.val_bytes = sum(text_bytes) if all(text_bytes) else 0
        if inputs.for_training:
            self._check_chat_keys(inputs.train + inputs.val)

    def _prompts_of(self, val: _Opened, as_prompts: ShardOpener, most: int) -> list[Prompt]:
        """Unless the run is on prompts, the files are read again, since an example has lost its row's columns."""
        whole = val.held_out_of or val
        shards = whole.shards if self._has_prompts else as_prompts.open(whole.source)
        chosen = [
            (shards[whole.shards.index(own.whole)], own.documents()) if isinstance(own, Excerpt) else (shards[at], None)
            for at, own in enumerate(val.shards)
        ]
        if prompts := first_prompts(chosen, most, self._vocab_size):
            return prompts
        raise InputError(
            f"objective.rewards has nothing to score in {val.source.name}. It takes files of prompts or conversations, "
            "and neither plain text nor examples that are tokenised already. Set data.val to such a file."
        )

    def _check_chat_keys(self, sources: list[Source]) -> None:
        if self.has_conversations or any(isinstance(own, ExampleRows) for own in self.val.values()):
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
        if self._is_for_training or not packed:  # Otherwise these are the validation's, which says the same.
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

    def follow(self, mix: DataMix) -> None:
        """It has this corpus's sources and weights, and says where each of them stands."""
        for number, (before, now) in enumerate(zip(self.mix.sources, mix.sources, strict=True)):
            if before.shuffle != now.shuffle:
                self._components[number].rows.close()
                self._components[number] = self._open_component(number, now.shuffle)
        self.mix = mix

    def _open_component(self, number: int, shuffle: int) -> _Component:
        name = self.names[number]
        sources = self._groups[number]
        key = key_of(self._seed, shuffle)
        if any(own.source.is_random for own in sources):
            if len(sources) > 1:
                raise InputError("`random` is endless, so it mixes only by weight. Give each source one.")
            return _Component(name, RandomRows(self._vocab_size, key), ["random", self._vocab_size])

        by_source = [own.shards for own in sources]
        shards = _shards_of(sources)
        streamed = any(own.is_streamed for own in sources)
        in_windows = streamed or any(own.is_prepared_elsewhere for own in sources)
        is_chat = any(_has_conversations(own, shard_order(len(own), key, epoch=0)[0]) for own in by_source if own)
        self.has_conversations |= is_chat
        if is_chat and not self._has_prompts:
            shards = self._packed(name, shards)
        window = self._data.shuffle_window or (_STREAM_WINDOW if in_windows else None)
        rows = ShuffledRows(
            name,
            shards,
            seq_len=self._data.seq_len,
            packed=self._data.pack and not is_chat,
            key=key,
            window=window,
            streamed=streamed,
            has_length=all(own.is_prepared_elsewhere for own in sources if own.is_streamed),
            vocab_size=self._vocab_size,
            has_prompts=self._has_prompts,
        )
        fingerprints = [shard.fingerprint() for shard in shards]
        if is_chat and in_windows and self._chat:  # A streamed shard's fingerprint leaves the template out.
            fingerprints.append(self._chat.fingerprint or "")
        return _Component(name, rows, [fingerprints, window])

    def _open_validation(self, sources: list[_Opened]) -> dict[str, ValidationSet]:
        """By name. Each source gets an equal share of `data.val_tokens`, and what a short one leaves goes on."""
        if len({own.source.is_random for own in sources}) > 1:
            raise InputError("data.val mixes `random` with real data. Keep one or the other.")
        sets: dict[str, ValidationSet] = {}
        left = self._data.val_tokens
        for name, source in zip(_names([[source] for source in sources]), sources, strict=True):
            cap = None if left is None else max(1, ceil_div(left, len(sources) - len(sets)))
            sets[name] = self._open_set(name, source, cap)
            if left is not None:
                left -= sets[name].targets
        return sets

    def _open_set(self, name: str, opened: _Opened, cap: int | None) -> ValidationSet:
        source, shards, _ = opened
        if source.is_random:
            return RandomSet(self._data.seq_len, cap, self._vocab_size)
        if _has_conversations(shards, first=0):
            examples = ExampleRows(shards, self._data, cap, self._vocab_size)
            self._report(name, examples.overlong, is_empty=not examples.rows)
            return examples
        text = TextRows(shards, self._data, cap, self._vocab_size)
        if text.targets < 1:
            raise InputError(f"data.val holds no documents in {name}. Check the path, and data.text_column.")
        return text

    def fill(self, positions: Sequence[int], block: RowBuffer) -> None:
        """Puts the rows at these positions into the block's first rows."""
        indices_by_component: dict[int, dict[int, int]] = {}
        for row, position in enumerate(positions):
            number, index = self.mix.place(position)
            indices_by_component.setdefault(number, {})[row] = index
        for number, index_by_row in indices_by_component.items():
            self._components[number].rows.fill(list(index_by_row.values()), block, list(index_by_row))

    def epochs(self, position: int) -> dict[str, float]:
        """The passes that the first `position` rows make over each source that has an end."""
        epochs = {}
        for component, count in zip(self._components, self.mix.counts(position), strict=True):
            if isinstance(component.rows, ShuffledRows):
                epochs[component.name] = component.rows.epochs(count)
        return epochs

    def close(self) -> None:
        for component in self._components:
            component.rows.close()
