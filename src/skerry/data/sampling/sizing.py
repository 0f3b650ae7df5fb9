"""The defaults of a fine-tune that follow its data. docs/performance.md has the experiments behind them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from skerry.arithmetic import round_up
from skerry.config import Config
from skerry.config.changes import LENGTH, Sections, by_section, selected
from skerry.config.data import USUAL_SEQ_LEN
from skerry.config.defaults import given_keys
from skerry.data.tokens.prepared import NO_TARGET, StoredShard
from skerry.data.tokens.tokenfile import Shard
from skerry.models.spec import ModelSpec

_SEQ_LEN_MULTIPLE = 32
_ROWS_A_STEP = 8
"""Sequences are short enough for a step to have this many, so that the same ones suit a machine of eight GPUs."""
_ROW_OF_A_GROUP = 512
_PROMPTS_A_STEP = 8
_HELD_OUT = 0.05
_MOST_HELD_OUT_TOKENS = 500_000
_EPOCHS = 3
_MOST_EPOCHS = 10
_FEWEST_STEPS = 100
_ENOUGH_EXAMPLES = 150_000
"""Larger data gets fewer epochs, down to one."""


class Census(NamedTuple):
    """Of the training data, before any is held out."""

    documents: int
    """A token file counts as one."""
    conversations: int
    tokens: int
    longest: int
    """The most tokens of a conversation or a prompt, in the validation data too."""

    @property
    def has_text(self) -> bool:
        return self.conversations < self.documents

    @property
    def examples(self) -> float:
        """Plain text counts by rows of the usual length."""
        return max(1, self.conversations, self.tokens / USUAL_SEQ_LEN if self.has_text else 0)

    @property
    def steps_an_epoch(self) -> float:
        """The steps and the batch both grow with the data's root: 200 examples get 3.5 a step, and 20,000 get 35."""
        return 4 * math.sqrt(self.examples)


def _longest_conversation(shard: Shard) -> int:
    if not isinstance(shard, StoredShard) or not shard.has_conversations():
        return 0
    if "longest_prompt" in shard.counts:
        return shard.counts["longest_prompt"]
    file = shard.open(packed=False)
    assert file.ends is not None
    lengths = np.diff(file.ends, prepend=0)
    for number in np.argsort(-lengths):  # Plain text may lie among them.
        start, _ = file.document(number)
        if file.read(start, start + 1)[0] >= NO_TARGET:
            return int(lengths[number])
    return 0


def census_of(train: Sequence[Shard], val: Sequence[Shard]) -> Census:
    """`train` has no streamed shard."""
    counts = [shard.counts for shard in train if isinstance(shard, StoredShard)]
    return Census(
        documents=sum(own["documents"] for own in counts) + len(train) - len(counts),
        conversations=sum(own.get("conversations", 0) for own in counts),
        tokens=sum(shard.size(packed=True) for shard in train),
        longest=max(map(_longest_conversation, [*train, *val]), default=0),
    )


def _unless_given(config: Config, settings: dict[str, object]) -> Config:
    given = given_keys(config)
    if given & set(LENGTH):
        given |= set(LENGTH)
    return config.replace(**by_section({key: value for key, value in settings.items() if key not in given}))


def _longest(census: Census, config: Config) -> int:
    """With a prompt's answer."""
    return census.longest + (config.objective.max_tokens if config.objective.name == "grpo" else 0)


def holding(tokens: int, config: Config, context: int | None) -> int:
    """A sequence length for so many tokens, that the layout divides and the model's `context` allows."""
    ranks = config.parallel.cp * config.parallel.tp
    length = round_up(tokens, math.lcm(_SEQ_LEN_MULTIPLE, ranks))
    return min(length, context - context % ranks) if context else length


class Sizing:
    """A corpus asks it for the settings that are unset. This one leaves them as they are."""

    def with_rows(self, config: Config, census: Census | None) -> Config:
        """Before the rows are cut. There is no census of data that is random or streamed."""
        return config

    def with_steps(self, config: Config, census: Census | None, rows_per_epoch: int | None) -> Config:
        return config


@dataclass
class WholeConversations(Sizing):
    """Lengthens the sequences that were chosen for other data."""

    context: int | None

    def with_rows(self, config: Config, census: Census | None) -> Config:
        if census is None or _longest(census, config) <= config.data.seq_len + 1:
            return config
        needed = holding(_longest(census, config) - 1, config, self.context)
        return config.replace(data={"seq_len": max(config.data.seq_len, needed)})


@dataclass
class _FirstStart(Sizing):
    context: int | None
    ranks: int

    def with_rows(self, config: Config, census: Census | None) -> Config:
        if census is None:
            return _unless_given(config, {"data.seq_len": holding(USUAL_SEQ_LEN, config, self.context)})
        objective = config.objective
        tokens = max(1, _longest(census, config) - 1, USUAL_SEQ_LEN if census.has_text else 0)
        most_held_out = _MOST_HELD_OUT_TOKENS / census.tokens
        if objective.name == "grpo":  # The answers in one row share their prompt.
            tokens = max(tokens, min(_ROW_OF_A_GROUP, census.longest + objective.group_size * objective.max_tokens))
            most_held_out = objective.val_prompts / census.examples
        elif config.data.pack:  # Longer rows have less padding.
            tokens = max(tokens, min(USUAL_SEQ_LEN, int(census.tokens / census.steps_an_epoch / _ROWS_A_STEP)))
        settings: dict[str, object] = {"data.seq_len": holding(tokens, config, self.context)}
        if config.data.val is None and census.examples * _HELD_OUT >= 1:
            share = min(_HELD_OUT, most_held_out)
            settings["data.val_fraction"] = float(f"{share:.2g}")
        return _unless_given(config, settings)

    def with_steps(self, config: Config, census: Census | None, rows_per_epoch: int | None) -> Config:
        if census is None or rows_per_epoch is None:
            return _unless_given(config, {"data.batch_size": round_up(config.data.batch_size, self.ranks)})
        has_islands = config.diloco.has_islands
        islands = config.diloco.min_islands if has_islands else 1
        rows_a_step = rows_per_epoch / census.steps_an_epoch
        usual_epochs = _EPOCHS
        if config.objective.name == "grpo":
            rows_a_step = max(rows_a_step, _PROMPTS_A_STEP)
            usual_epochs = 1  # Each prompt is answered several times.
        rows_a_rank = max(round(rows_a_step / islands / self.ranks), config.data.micro_batch_size or 1)
        config = _unless_given(config, {"data.batch_size": rows_a_rank * self.ranks})

        epochs = max(1, min(usual_epochs, round(_ENOUGH_EXAMPLES / census.examples)))
        for_enough_steps = math.ceil(_FEWEST_STEPS * config.data.batch_size / rows_per_epoch)
        epochs = max(epochs, min(_MOST_EPOCHS, for_enough_steps))
        # Islands must agree on the length, whatever data each of them has.
        return _unless_given(config, {"run.epochs": _EPOCHS if has_islands else epochs})


@dataclass
class _Resumed(Sizing):
    saved: Sections
    ranks: int

    def with_rows(self, config: Config, census: Census | None) -> Config:
        return _unless_given(config, selected(self.saved, ("data.seq_len", "data.val_fraction")))

    def with_steps(self, config: Config, census: Census | None, rows_per_epoch: int | None) -> Config:
        rows = self.saved["data"]["batch_size"]
        assert isinstance(rows, int)
        return _unless_given(config, selected(self.saved, LENGTH) | {"data.batch_size": max(rows, self.ranks)})


def sizing_of(config: Config, spec: ModelSpec, saved: Sections | None, ranks: int) -> Sizing:
    """`saved` is the config of the checkpoint that the job begins from. `ranks` are those that share out the rows."""
    if not spec.is_fine_tuned(config):
        return Sizing()
    return _Resumed(saved, ranks) if saved else _FirstStart(spec.context, ranks)
