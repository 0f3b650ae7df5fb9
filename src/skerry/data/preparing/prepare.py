"""Tokenising files into shards: on every core, in flat memory, and picking up where a killed run stopped."""

import itertools
import os
import sys
import time
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from skerry.cache import remembered
from skerry.config.data import SourceConfig
from skerry.data.chat.formats import Wanted
from skerry.data.chat.marking import Chat
from skerry.data.files import File, fetched, suffix
from skerry.data.preparing.tokenize import encoded
from skerry.data.preparing.warnings import tally_of
from skerry.data.readers.documents import Document, DocumentReader, Example
from skerry.data.sources.inputs import TOKENISED, Source
from skerry.data.tokens import prepared
from skerry.data.tokens.foreign import TokenisedShard, index_of
from skerry.data.tokens.prepared import (
    Chunk,
    ListedShard,
    PreparedManifest,
    ShardCounts,
    ShardWriter,
    Tally,
)
from skerry.data.tokens.tokenizer import ByteTokenizer, Tokenizer
from skerry.errors import InputError
from skerry.hashing import digest
from skerry.storage.bucket import is_url
from skerry.storage.locks import locked, private
from skerry.storage.urls import download, exists

_UNIT_BYTES = 1 << 24
"""Small files share a shard until they hold this much."""
_MANY_FILES = 1000
_READERS = 4
"""Goes up when some file reads differently than before, so that the cache does not serve the old tokens."""
_PLACE_KEYS = {"path", "weight", "name", "hf_config", "revision", "split", "limit", "stream", "format"}
"""A source's keys that only choose its files, so that a shard's key can leave them out."""


class ProgressLine:
    """Counts on stderr, once tokenising has taken long enough to wonder about."""

    def __init__(self, units: Sequence["Unit"], quiet: bool = False) -> None:
        files = sum(len(unit.files) for unit in units)
        if files >= _MANY_FILES and not quiet:
            print(f"reading {files:,} files", file=sys.stderr, flush=True)
        self._units = units
        self._quiet = quiet
        self._shards_done = 0
        self._documents = 0
        self._tokens = 0
        self._started_at = time.monotonic()
        self._shown_at = self._started_at
        self._line_is_open = False

    def add(self, chunk: Chunk) -> Chunk:
        """Counts a chunk, and passes it on."""
        self._documents += len(chunk.ends)
        self._tokens += len(chunk.ids)
        if not self._quiet:
            self._show_if_due()
        return chunk

    def each_unit(self) -> Iterator["Unit"]:
        """Counts each as done when the next is asked for, and ends the line after the last."""
        for unit in self._units:
            yield unit
            self._shards_done += 1
        if self._line_is_open:
            print(file=sys.stderr)

    def _show_if_due(self) -> None:
        now = time.monotonic()
        terminal = sys.stderr.isatty()
        interval = 0.5 if terminal else 5
        if now - self._shown_at <= interval:
            return
        self._shown_at = now
        self._line_is_open = terminal
        rate = self._tokens / (now - self._started_at)
        line = (
            f"tokenising shard {self._shards_done + 1} of {len(self._units)}: {self._documents:,} documents, "
            f"{self._tokens:,} tokens, {rate:,.0f} tokens/s"
        )
        if terminal:
            print(f"\r{line}\x1b[K", end="", file=sys.stderr, flush=True)
        else:
            print(line, file=sys.stderr, flush=True)


class _HasConversations(Exception):
    """A shard that began as plain text needs the format for conversations after all."""


def _only_text(documents: Iterable[Document]) -> Iterator[Document]:
    for document in documents:
        if isinstance(document, Example):
            raise _HasConversations
        yield document


@dataclass
class Unit:
    """The files that make one shard: one large file, or a run of small ones."""

    files: list[File]
    settings: SourceConfig
    chat: Chat | None
    """None only for token files."""
    retries: int
    wanted: Wanted

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self.chat.tokenizer if self.chat else None

    @cached_property
    def key(self) -> str:
        """Changes with anything that could change the shard, but for the chat template. Checkpoints hold it."""
        reading = self.settings.model_dump(exclude=_PLACE_KEYS, exclude_none=True)
        if not self.settings.special_tokens:
            reading.pop("special_tokens", None)
        if self.settings.format == "chat":
            reading["format"] = "chat"
        tokenizer = self.tokenizer.fingerprint if self.tokenizer else None

        def of_contents() -> str:
            files = [(file.fingerprint(), file.format, suffix(file.path)) for file in self.files]
            return digest(prepared.TEXT_FORMAT, files, reading, tokenizer)

        if any(is_url(file.path) or not file.version for file in self.files):
            return of_contents()
        return remembered(digest(os.getcwd(), self.files, reading, tokenizer), of_contents)

    def _stem(self, wanted: Wanted) -> str:
        template = self.chat.fingerprint if self.chat else None
        return digest(self.key, template, _READERS, wanted)

    @property
    def stem(self) -> str:
        """Names the shard's files. Only reading would show whether the template matters, so it always counts."""
        return self._stem(self.wanted)

    def stem_in(self, folder: Path) -> str:
        """Files that had no pairs read the same either way, and are not tokenised twice."""
        with_pairs = self._stem(self.wanted._replace(pairs=True))
        counts = prepared.read_json(folder / f"{with_pairs}.json")
        return with_pairs if counts and not {"pairs", "prompts"} & set(counts) else self.stem

    def build(self, prefix: Path, progress: ProgressLine) -> ShardCounts:
        """The shard's counts, after writing it unless it is there."""
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with locked(prefix.with_suffix(".lock")):
            if counts := prepared.finished(prefix):
                return counts
            if self.files[0].format in TOKENISED:
                writer = ShardWriter(prefix, self._bits, eos_id=None, resume=False)
                return writer.write(map(progress.add, self._ids(prefix)), Tally())
            try:
                return self._tokenise(prefix, progress, has_conversations=False)
            except _HasConversations:
                return self._tokenise(prefix, progress, has_conversations=True)

    @property
    def _bits(self) -> int:
        return 16 if self.tokenizer and self.tokenizer.vocab_size <= 1 << 16 else 32

    def _tokenise(self, prefix: Path, progress: ProgressLine, has_conversations: bool) -> ShardCounts:
        assert self.chat
        tokenizer = self.chat.tokenizer
        keeps_specials = bool(self.settings.special_tokens)
        tally = Tally()
        with closing(self.documents(prefix, tally)) as read:
            first = list(itertools.islice(read, 1))
            documents: Iterable[Document] = itertools.chain(first, read)
            if has_conversations or any(isinstance(document, Example) for document in first):
                writer = ShardWriter(prefix, bits=32, eos_id=None, resume=True)
            else:
                # An id that also stands elsewhere cannot say where documents end.
                is_only_at_ends = tokenizer.bos_id != tokenizer.eos_id and not keeps_specials
                writer = ShardWriter(prefix, self._bits, tokenizer.eos_id if is_only_at_ends else None, resume=True)
                documents = _only_text(documents)
            chunks = encoded(itertools.islice(documents, writer.documents_kept, None), self.chat, keeps_specials)
            return writer.write(map(progress.add, chunks), tally)

    @contextmanager
    def _local_path(self, file: File, prefix: Path) -> Iterator[str]:
        """A local path to a file. A remote one is downloaded beside the shard, and deleted afterwards."""
        if not is_url(file.path):
            yield file.path
            return
        with fetched(file, prefix.parent, self.retries) as path:
            if file.format in ("bin", "megatron") and exists(index_of(file.path), self.retries):
                download(index_of(file.path), path.with_suffix(".idx"), self.retries)
            yield str(path)

    def documents(self, prefix: Path, tally: Tally) -> Generator[Document, None, None]:
        """A remote file is downloaded beside `prefix`."""
        assert self.chat
        for file in self.files:
            if file.format == "mnist" and not isinstance(self.tokenizer, ByteTokenizer):
                raise InputError(f"{file.path} holds pixels, which are bytes. Set data.tokenizer = 'bytes'.")
            with self._local_path(file, prefix) as path:
                reader = DocumentReader(path, file.path, self.settings, self.chat, tally, self.wanted)
                yield from reader.documents(file.format)

    def _ids(self, prefix: Path) -> Iterator[Chunk]:
        for file in self.files:
            with self._local_path(file, prefix) as path:
                shard = TokenisedShard(path, file.format, self.settings, self.tokenizer)
                for ids, ends in shard.chunks():
                    if self.tokenizer and ids.max() >= self.tokenizer.vocab_size:
                        raise InputError(
                            f"{file.path} has id {ids.max()}, but the tokenizer has {self.tokenizer.vocab_size} "
                            "tokens. Check data.tokenizer, data.token_bits and data.byte_order."
                        )
                    yield Chunk(ids, ends)


def units_of(
    source: Source,
    files: list[File],
    chat: Chat | None,
    retries: int,
    wanted: Wanted = Wanted(),  # noqa: B008
) -> list[Unit]:
    """Token files and streamed files make a shard each. Others share one while they fit."""
    groups: list[list[File]] = []
    room = -1  # Bytes that the last group can still take. At -1, not even an empty file joins it.
    for file in files:
        alone = file.format in TOKENISED or source.streamed
        if alone or file.size > room:
            groups.append([])
            room = _UNIT_BYTES
        groups[-1].append(file)
        room = -1 if alone else room - file.size
    return [Unit(group, source.settings, chat, retries, wanted) for group in groups]


def describe(shards: Sequence[ShardCounts]) -> str:
    skipped = describe_skipped(tally_of(shards).skipped)
    if prompts := sum(shard.get("prompts", 0) for shard in shards):
        return f"{prompts:,} prompts; {skipped}"
    documents = f"{sum(shard['documents'] for shard in shards):,} documents"
    if pairs := sum(shard.get("pairs", 0) for shard in shards):
        documents += f" ({pairs:,} preference pairs)"
    elif conversations := sum(shard.get("conversations", 0) for shard in shards):
        documents += f" ({conversations:,} conversations)"
    tokens = sum(shard["tokens"] for shard in shards)
    return f"{documents}, {tokens:,} tokens; {skipped}"


def describe_skipped(skipped: Mapping[str, int]) -> str:
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in sorted(skipped.items()))
    return f"skipped {reasons or 'none'}"


class Prepared(NamedTuple):
    shards: list[ShardCounts]
    """This part's."""
    lacking: int
    """How many shards the folder still lacks."""


def shard_names(units: list[Unit]) -> list[str]:
    return [f"shard-{number:05}-{unit.stem[:16]}" for number, unit in enumerate(units)]


def prepare_folder(units: list[Unit], tokenizer: Tokenizer, out: Path, part: tuple[int, int]) -> Prepared:
    """Writes one part of the shards: `part` is its index, and the number of parts. The last to end lists them all."""
    index, parts = part
    names = shard_names(units)
    _claim_folder(out, names)

    progress = ProgressLine(units[index::parts])
    written = []
    for unit, name in zip(progress.each_unit(), names[index::parts], strict=True):
        written.append(unit.build(out / name, progress))

    shards: list[ListedShard] = [
        {**counts, "name": name} for name in names if (counts := prepared.finished(out / name))
    ]
    if len(shards) == len(names):
        _finish_folder(out, shards, tokenizer)
    return Prepared(written, lacking=len(names) - len(shards))


def _claim_folder(out: Path, names: list[str]) -> None:
    try:
        out.mkdir(parents=True, exist_ok=True)
        there = {name for name in os.listdir(out) if not name.startswith(".")}
        if there and not there & {prepared.MANIFEST, prepared.PLAN}:
            raise InputError(f"{out} holds other files. Choose an empty folder for --out.")
        prepared.write_json(out / prepared.PLAN, names)
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}. Choose another --out.") from None


def manifest_of(shards: list[ListedShard], tokenizer: Tokenizer) -> PreparedManifest:
    manifest = PreparedManifest(
        format=prepared.TEXT_FORMAT,
        tokenizer=tokenizer.fingerprint,
        documents=sum(shard["documents"] for shard in shards),
        tokens=sum(shard["tokens"] for shard in shards),
        text_bytes=sum(shard["text_bytes"] for shard in shards),
        skipped=dict(tally_of(shards).skipped),
        shards=shards,
    )
    if not manifest["tokens"]:
        raise InputError("the sources hold no documents. Check the paths, and --text-column.")
    if any("conversations" in shard for shard in shards):
        manifest |= {"format": max(map(prepared.format_of, shards)), "templates": digest(tokenizer.templates)}
    return manifest


def _finish_folder(out: Path, shards: list[ListedShard], tokenizer: Tokenizer) -> None:
    manifest = manifest_of(shards, tokenizer)
    own = private(out / ".tokenizer")  # Several parts may end at once.
    tokenizer.save(own)
    (out / "tokenizer").mkdir(exist_ok=True)
    for path in own.iterdir():
        path.replace(out / "tokenizer" / path.name)
    own.rmdir()
    prepared.write_json(out / prepared.MANIFEST, manifest)
    (out / prepared.PLAN).unlink(missing_ok=True)

    names = {shard["name"] for shard in shards}
    for path in out.glob("shard-*"):  # What an earlier source or tokenizer left.
        if path.stem not in names or path.suffix == ".lock":
            path.unlink(missing_ok=True)
    for path in out.glob(".download-*"):
        path.unlink(missing_ok=True)
