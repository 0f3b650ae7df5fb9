"""The `data` section."""

import codecs
import datetime
from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from skerry.config.section import Section, Text

Format = Literal[
    "text", "json", "csv", "parquet", "arrow", "chat", "mnist", "bin", "nanogpt", "zeroband", "megatron", "npy"
]

DocumentKind = Literal["pairs", "prompts", "other"]
USUAL_SEQ_LEN = 1024


class ColumnsConfig(Section):
    """Which column plays each part of a conversation."""

    messages: Text | None = None
    prompt: Text | None = None
    completion: Text | None = None
    chosen: Text | None = None
    rejected: Text | None = None
    input: Text | None = None
    system: Text | None = None
    history: Text | None = None
    reasoning: Text | None = None
    tools: Text | None = None
    label: Text | None = None


class Reading(Section):
    """How a source is read. Set in `data` for every source, or in one source's own table."""

    format: Format | None = None
    """By default the format is detected from each file's name and first bytes, and conversations from its columns.
    `chat` reads conversations even if there is a text column too."""
    text_column: Text | None = None
    """The column or JSON key that holds the text, in any letter case. The default is `text`."""
    columns: ColumnsConfig | None = None
    """The column for each part of a conversation, as in `{prompt = "question", completion = "answer"}`. The other parts
    are `messages`, `chosen`, `rejected`, `input`, `system`, `history`, `reasoning`, `tools` and `label`. By default the
    usual column names are recognised."""
    text_unit: Literal["file", "paragraph", "line"] | None = None
    """What counts as one document in a plain text file. The default is the whole `file`."""
    loss_on: Literal["assistant", "all"] | None = None
    """Which tokens of a conversation count in the loss: the `assistant`'s replies (the default) or `all`."""
    special_tokens: bool | None = None
    """With true, text that spells a special token becomes that token, as you need if a chat template has been applied
    already. By default it stays text, with a warning. With false there is no warning."""
    encoding: Text | None = None
    """The character encoding of text files. By default UTF-8, UTF-16 and UTF-32 are read, and others are refused."""
    delimiter: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    """The delimiter of CSV files. By default it is detected from the header."""
    skip_broken: bool | None = None
    """Skip and count broken or oversized rows of a data file. By default the first one is an error."""
    max_document_chars: PositiveInt | None = None
    """The length of the longest document to accept. The default is 16 million characters."""
    hf_config: Text | None = None
    """The name of a Hugging Face data set's configuration."""
    revision: Text | None = None
    """The branch, tag or commit of a data set on the Hub. A run keeps the commit that it began with."""
    split: Text | None = None
    """The split of a data set or folder to train on. The default is `train`."""
    limit: PositiveInt | None = None
    """Train on a random sample of this many documents, chosen by `run.seed`."""
    stream: bool | None = None
    """Fetch and tokenise one shard at a time during training. By default remote sources over 4 GB are streamed."""
    token_bits: Annotated[int, Field(ge=1, le=32)] | None = None
    """The number of bits for each token in a `.bin` file with no header."""
    byte_order: Literal["little", "big"] | None = None
    """The byte order of a `.bin` file with no header. nanoGPT's files are `little`, and zeroband's are `big`."""
    eos_id: NonNegativeInt | None = None
    """The id of the token that ends a document in token files. The default is the tokenizer's EOS."""

    @property
    def file_format(self) -> str | None:
        """`chat` says what the rows are, and leaves the kind of file to its name."""
        return None if self.format == "chat" else self.format

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, value: str | None) -> str | None:
        try:
            if value and codecs.lookup(value):
                "".encode(value)  # Codecs such as base64 are found, but refuse text.
        except LookupError:
            raise ValueError("it is not a text encoding. Use a name such as utf-8 or cp1251") from None
        return value

    @field_validator("delimiter", mode="before")
    @classmethod
    def _spelled_tab(cls, value: object) -> object:
        if value in ('"', "\n", "\r"):
            raise ValueError("a quote or a line break cannot separate columns")
        return "\t" if value in ("tab", "\\t") else value


class _SourcePlace(Section):
    path: Text | Annotated[list[Text], Field(min_length=1)]
    """Anything that `data.train` takes, or a list of files, globs and folders that make up one source."""
    weight: PositiveFloat | None = None
    """This source's share of the sequences, relative to the other sources' weights."""
    name: Text | None = None
    """This source's name in the log. The default is its path."""


class SourceConfig(Reading, _SourcePlace):
    """One source of a data mix."""

    @property
    def paths(self) -> list[str]:
        return [self.path] if isinstance(self.path, str) else self.path


Sources = Text | Annotated[list[Text | SourceConfig], Field(min_length=1)]


class _Rows(Section):
    train: Sources = "builtin"
    """The training data: a file, glob, folder, URL, prepared folder, Hub id, `mnist`, `random` or `builtin`. It may be
    a list, in which an item may be a table with `path`, `weight`, `name` and any key from `format` on."""
    val: Sources | None = None
    """The validation data, in the same forms as `data.train`."""
    val_fraction: Annotated[float, Field(ge=0, lt=1)] | None = None
    """The fraction of `data.train` to hold out for validation. By default a fine-tune with no `data.val` holds out 5%,
    up to 500,000 tokens, and any other run holds out nothing. Set 0 to hold out nothing."""
    val_split: Text | None = None
    """The split of a data set or folder to validate on. The default is `validation`, or else `test`."""
    val_tokens: PositiveInt | None = None
    """Validate on at most this many target tokens, taken from the start of each source in `data.val`."""
    tokenizer: Text | None = None
    """A Hub id, a folder or `bytes`. The default is the prepared data's, the model's own, or `bytes` for a preset."""
    chat_template: Text | None = None
    """A Jinja template, a file that holds one, or a tokenizer's Hub id or folder. The default is the tokenizer's."""
    chat_date: datetime.date | None = None
    """The date for a chat template that prints one. The default is 2026-01-01, so all islands and resumes agree."""
    overlong: Literal["cut", "drop"] = "cut"
    """Whether to `cut` or `drop` a conversation longer than `seq_len`. One that is cut before any target is dropped."""
    seq_len: PositiveInt = Field(USUAL_SEQ_LEN, le=2**24)
    """The sequence length. A fine-tune's default fits its longest conversation, up to the model's context length."""
    batch_size: PositiveInt = 8
    """The number of sequences in a step, over all of this island's ranks. A fine-tune's default depends on its data."""
    micro_batch_size: PositiveInt | None = None
    """The number of sequences that a rank computes at once. The default is its whole share, or as many as fit."""
    doc_mask: bool = True
    """Keep attention inside each document, when several are packed into one sequence."""
    pack: bool = True
    """Pack documents end to end into sequences, keeping conversations whole. With false, each sequence is one document,
    truncated or padded."""
    shuffle_window: PositiveInt | None = None
    """Shuffle the shards, and then the sequences within windows of this many tokens. By default all sequences are
    shuffled at once, except that streamed data has a window of 2^27 tokens."""
    cache_gb: PositiveFloat = 50.0
    """The disk space for streamed shards, in GB. The least recently used ones are deleted first."""
    retries: NonNegativeInt = 6
    """Retry a failed remote read this many times, with growing pauses."""
    share: bool = False
    """Put this site's tokenised training and validation data into the run's store, encrypted with the secret. Sites
    that `skerry join` then need no data of their own."""
    allow_change: bool = False
    """Resume even though the training data differs from the checkpoint's."""


class DataConfig(Reading, _Rows):
    """What to train on, and how it is cut into sequences."""

    @property
    def masks_documents(self) -> bool:
        """Whether a row can hold several documents that must not see each other."""
        real = any(source.path != "random" for source in self.sources("train") + self.sources("val"))
        return self.doc_mask and self.pack and real

    def sources(self, role: Literal["train", "val"]) -> list[SourceConfig]:
        """The sources of a role as tables, with this section's reading keys filled in."""
        shared = {key: getattr(self, key) for key in Reading.model_fields}
        if role == "val":
            shared |= {"split": self.val_split, "limit": None}
        tables = []
        for source in _listed(getattr(self, role)):
            own = {"path": source} if isinstance(source, str) else source.model_dump(exclude_none=True)
            tables.append(SourceConfig(**(shared | own)))
        return tables

    def _problems(self) -> Iterator[str]:
        if self.batch_size * self.seq_len >= 2**31:  # Attention kernels count a batch's tokens in int32.
            yield (
                f"data.batch_size = {self.batch_size} sequences of {self.seq_len} make a step of 2^31 tokens or more. "
                "It counts sequences, not tokens: lower it."
            )
        weighted = [source.weight is not None for source in self.sources("train")]
        if any(weighted) and not all(weighted):
            yield "data.train gives only some sources a weight. Give one to all, or to none."
        if any(source.weight is not None for source in self.sources("val")):
            yield "data.val takes no weights: every token counts once. Remove them."
        if self.val is None and self.val_split:
            yield "data.val_split has no effect without data.val. Set data.val, or remove it."
        if self.val is None and self.val_tokens and not self.val_fraction:
            yield "data.val_tokens has no effect without data.val or val_fraction. Set one, or remove it."


def _listed(sources: str | list[str | SourceConfig] | None) -> list[str | SourceConfig]:
    if isinstance(sources, str):
        return [sources]
    return sources or []
