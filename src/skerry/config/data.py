"""The `data` section."""

import codecs
import datetime
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from skerry.config.section import Section, Text

Format = Literal[
    "text", "json", "csv", "parquet", "arrow", "chat", "mnist", "bin", "nanogpt", "zeroband", "megatron", "npy"
]

USUAL_SEQ_LEN = 1024


class ColumnsConfig(Section):
    """Which column plays each part of a conversation."""

    messages: Text | None = None
    prompt: Text | None = None
    completion: Text | None = None
    input: Text | None = None
    system: Text | None = None
    history: Text | None = None
    reasoning: Text | None = None
    tools: Text | None = None
    label: Text | None = None


class Reading(Section):
    """How a source is read. Set in `data` for every source, or in one source's own table."""

    format: Format | None = None
    """Unset, each file's name and first bytes say, and its columns whether it holds conversations. `chat` reads
    those even where there is a text column beside them."""
    text_column: Text | None = None
    """The column or JSON key that holds the text, in any letter case. Unset, `text`."""
    columns: ColumnsConfig | None = None
    """Which columns play which part of a conversation, as `{prompt = "question", completion = "answer"}`. The other
    parts are `messages`, `input`, `system`, `history`, `reasoning`, `tools` and `label`. Unset, their names say."""
    text_unit: Literal["file", "paragraph", "line"] | None = None
    """What one document is in a plain text file. Unset, the whole `file`."""
    loss_on: Literal["assistant", "all"] | None = None
    """Which tokens of a conversation are targets. Unset, the `assistant`'s turns."""
    special_tokens: bool | None = None
    """Read a special token's spelling as that token, for text with a template already applied. Unset, it stays text,
    with a warning; false gives none."""
    encoding: Text | None = None
    """Of text files. Unset, they may be UTF-8, UTF-16 or UTF-32, and any other is refused."""
    delimiter: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    """Of CSV files. Unset, the header shows it."""
    skip_broken: bool | None = None
    """Skip and count broken or oversized rows. Unset, the first one is an error."""
    max_document_chars: PositiveInt | None = None
    """The longest document to accept. Unset, 16 million characters."""
    hf_config: Text | None = None
    """The configuration of a Hugging Face data set."""
    revision: Text | None = None
    """The branch, tag or commit of a data set on the Hub. A run keeps the commit that it began with."""
    split: Text | None = None
    """The split of a data set or folder to train on. Unset, `train`."""
    limit: PositiveInt | None = None
    """Train on a sample of this many documents, drawn by `run.seed`."""
    stream: bool | None = None
    """Fetch and tokenise shard by shard while training. Unset, remote sources over 4 GB do."""
    token_bits: Annotated[int, Field(ge=1, le=32)] | None = None
    """Bits a token in a `.bin` file with no header."""
    byte_order: Literal["little", "big"] | None = None
    """Of a `.bin` file with no header: nanoGPT's are `little`, zeroband's are `big`."""
    eos_id: NonNegativeInt | None = None
    """The token that ends a document in already tokenised files. Unset, the tokenizer's."""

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


class _Place(Section):
    path: Text | Annotated[list[Text], Field(min_length=1)]
    """As `data.train`, or a list of files, globs and folders that make one source."""
    weight: PositiveFloat | None = None
    """This source's share of the rows, relative to the other weights."""
    name: Text | None = None
    """Its name in the log. Unset, its path."""


class SourceConfig(Reading, _Place):
    """One source of a mixture."""


Sources = Text | Annotated[list[Text | SourceConfig], Field(min_length=1)]


class _Rows(Section):
    train: Sources = "builtin"
    """A file, glob, folder, URL, prepared folder, Hub id, `mnist`, `random` or `builtin`; or a list of
    them, each as text or as a table with `path`, `weight`, `name` and any key from `format` on."""
    val: Sources | None = None
    """Validation data, in the same forms."""
    val_fraction: Annotated[float, Field(ge=0, lt=1)] | None = None
    """The share of `data.train` to hold out and validate on; 0 holds out none. Unset, none, but for a fine-tune with
    no `data.val`: that holds out 5%, up to 500,000 tokens."""
    val_split: Text | None = None
    """The split of a data set or folder to validate on. Unset, `validation`, else `test`."""
    val_tokens: PositiveInt | None = None
    """Validate on at most this many targets, shared among the sources of `data.val`, from the start of each."""
    tokenizer: Text | None = None
    """A Hub id, a folder or `bytes`. Unset, a prepared folder's, the model's own, or `bytes` for a preset."""
    chat_template: Text | None = None
    """A Jinja template, a file with one, or a tokenizer that has one: a Hub id or folder. Unset, the tokenizer's."""
    chat_date: datetime.date | None = None
    """For a template that prints today's date. Unset, 2026-01-01, so that all islands and resumes agree."""
    overlong: Literal["cut", "drop"] = "cut"
    """What becomes of a conversation that is longer than a row. One that is cut before its first target is dropped."""
    seq_len: PositiveInt = Field(USUAL_SEQ_LEN, le=2**24)
    """Tokens in a row. A fine-tune takes enough for its longest conversation, up to the model's context."""
    batch_size: PositiveInt = 8
    """Rows a step on this island. A fine-tune's follow the size of its data."""
    micro_batch_size: PositiveInt | None = None
    """Rows that a rank computes at once. Unset, its whole share, or fewer if that does not fit its device."""
    doc_mask: bool = True
    """Keep attention inside each document."""
    pack: bool = True
    """Fill rows with documents end to end. Conversations stay whole. With false, one a row, cut or padded."""
    shuffle_window: PositiveInt | None = None
    """Shuffle shards, then rows within this many tokens. Unset, all rows at once, or 2^27 when streaming."""
    cache_gb: PositiveFloat = 50.0
    """Disk for streamed shards, in GB. The least recently used go first."""
    retries: NonNegativeInt = 6
    """Further tries after a failed remote read, with growing pauses."""
    allow_change: bool = False
    """Resume although the training data differs from the checkpoint's."""


class DataConfig(Reading, _Rows):
    """What to train on, and how it is cut into rows."""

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

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.batch_size * self.seq_len >= 2**31:  # Attention kernels count a batch's tokens in int32.
            raise ValueError(
                f"data.batch_size = {self.batch_size} rows of {self.seq_len} make a step of 2^31 tokens or more. "
                "It counts rows, not tokens: lower it."
            )
        weighted = [source.weight is not None for source in self.sources("train")]
        if any(weighted) and not all(weighted):
            raise ValueError("data.train gives only some sources a weight. Give one to all, or to none.")
        if any(source.weight is not None for source in self.sources("val")):
            raise ValueError("data.val takes no weights: every token counts once. Remove them.")
        if self.val is None and self.val_split:
            raise ValueError("data.val_split has no effect without data.val. Set data.val, or remove it.")
        if self.val is None and self.val_tokens and not self.val_fraction:
            raise ValueError("data.val_tokens has no effect without data.val or val_fraction. Set one, or remove it.")
        return self


def _listed(sources: str | list[str | SourceConfig] | None) -> list[str | SourceConfig]:
    if isinstance(sources, str):
        return [sources]
    return sources or []
