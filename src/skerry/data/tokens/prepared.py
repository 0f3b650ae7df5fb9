"""The format of prepared data.

A shard is three files: NAME.bin (little-endian ids of 16 or 32 bits), NAME.idx (where each document ends,
as int64) and NAME.json (its counts and hash), which is written last. A prepared folder is some shards,
the tokenizer, and `store.json`, which lists them.

Format 2 is for a shard with conversations, and for a folder with such a shard. Its ids have 32 bits, of which the
highest is set on a token that is no target. It is always set on a conversation's first token, and never in plain text.

Format 3 is for a shard with preference pairs or prompts, and for a folder with such a shard. A pair is one
conversation: what its two texts begin with, then the rest of the chosen one, and then the rest of the rejected one. The
second highest bit is set where each of those two begins, on a token that is no target. A prompt is one conversation
with no target: its ids, and then its row as JSON, with an id for each byte. The third highest bit is set on those.
"""

import json
import shutil
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, TypedDict, cast

import numpy as np

from skerry.cache import cache_dir
from skerry.config.data import DocumentKind
from skerry.data.files import File
from skerry.data.tokens.tokenfile import IdFormat, TokenFile
from skerry.errors import InputError, RunError
from skerry.hashing import hash_stream
from skerry.storage.bucket import is_url
from skerry.storage.locks import PRIVATE, private
from skerry.storage.urls import download

TEXT_FORMAT = 1
CHAT_FORMAT = 2
FORMAT = 3
NO_TARGET = 1 << 31
BRANCH = 1 << 30
ROW_BYTE = 1 << 29
MANIFEST = "store.json"
PLAN = "plan.json"
"""Marks a folder as one that is still being prepared."""
_NOTE_SECONDS = 2.0


Doubt = str
"""What may be amiss with a document that was kept: one of the kinds in `warnings.py`, `column NAME` or `key NAME`."""


@dataclass
class Tally:
    """What reading has noticed."""

    skipped: Counter[str] = field(default_factory=Counter)
    """Documents left out, by reason."""
    doubts: Counter[Doubt] = field(default_factory=Counter)


class Chunk(NamedTuple):
    """Some ids; where documents end among them; and the UTF-8 bytes of their text, if it is known."""

    ids: np.ndarray
    ends: np.ndarray
    text_bytes: int = 0
    conversations: int = 0
    pairs: int = 0
    prompts: int = 0


class WrittenCounts(TypedDict):
    """How much of a shard has been written. A writer's .progress file holds it until the shard is whole."""

    bits: int
    eos_id: int | None
    """The id that ends every document and stands nowhere else. With None, only NAME.idx tells documents apart."""
    tokens: int
    documents: int
    text_bytes: int
    """The UTF-8 bytes of its text; 0 if they are not known."""
    conversations: NotRequired[int]
    """Of its documents."""
    pairs: NotRequired[int]
    prompts: NotRequired[int]
    """Both are among its conversations."""
    longest_prompt: NotRequired[int]


class ShardCounts(WrittenCounts):
    """What NAME.json holds."""

    hash: str
    """Of NAME.bin."""
    skipped: dict[str, int]
    """Documents left out, by reason."""
    doubts: NotRequired[dict[Doubt, int]]
    format: int


class ListedShard(ShardCounts):
    """A shard as `store.json` lists it."""

    name: str


class PreparedManifest(TypedDict):
    """What `store.json` holds. Its counts are sums over the shards."""

    format: int
    tokenizer: str
    """The tokenizer's fingerprint."""
    templates: NotRequired[str]
    """The digest of its chat templates, if there are conversations."""
    documents: int
    tokens: int
    text_bytes: int
    skipped: dict[str, int]
    shards: list[ListedShard]


def is_pair(ids: np.ndarray) -> bool:
    return bool((ids.astype(np.int64) & BRANCH).any())


def is_prompt(ids: np.ndarray) -> bool:
    return bool(len(ids) and int(ids[-1]) & ROW_BYTE)


def is_token(ids: np.ndarray) -> np.ndarray:
    """False for the bytes of a prompt's row."""
    return ids.astype(np.int64) & ROW_BYTE == 0


def kinds_in(documents: int, pairs: int, prompts: int) -> set[DocumentKind]:
    counts: dict[DocumentKind, int] = {"pairs": pairs, "prompts": prompts, "other": documents - pairs - prompts}
    return {kind for kind, count in counts.items() if count}


def format_of(written: WrittenCounts) -> int:
    """The oldest that holds it."""
    if "pairs" in written or "prompts" in written:
        return FORMAT
    return CHAT_FORMAT if "conversations" in written else TEXT_FORMAT


def write_json(path: Path, value: object) -> None:
    """Atomically, so that a reader sees all of it or the version before."""
    temporary = private(path.with_name(f".{path.name}"))
    temporary.write_text(json.dumps(value))
    temporary.replace(path)


def read_json(path: Path) -> Any:
    """None if the file is not there, or is cut."""
    with suppress(OSError, ValueError, RecursionError):
        return json.loads(path.read_bytes())
    return None


def adopt(own: Path, prefix: Path, counts: ShardCounts) -> None:
    """Gives a writer's private files the shard's name, and deletes what all other writers have begun."""
    if not finished(prefix):  # Any writer's are the same, but over NFS a reader would lose those that it has open.
        for suffix in (".bin", ".idx"):
            own.with_suffix(suffix).replace(prefix.with_suffix(suffix))
        write_json(prefix.with_suffix(".json"), counts)
    for path in prefix.parent.glob(f"{prefix.name}{PRIVATE}*"):
        path.unlink(missing_ok=True)


class ShardWriter:
    """Writes files of its own, so that several writers need no lock. A killed one's successor copies its work."""

    def __init__(self, prefix: Path, bits: int, eos_id: int | None, resume: bool) -> None:
        self._final = prefix
        self._prefix = private(prefix)
        self._note = self._prefix.with_suffix(".progress")
        self._start = WrittenCounts(bits=bits, eos_id=eos_id, tokens=0, documents=0, text_bytes=0)
        if resume:
            self._take_over()

    def _take_over(self) -> None:
        furthest = self._start
        source = None
        for note in self._final.parent.glob(f"{self._final.name}{PRIVATE}*.progress"):
            noted: WrittenCounts | None = read_json(note)
            is_alike = noted and (noted["bits"], noted["eos_id"]) == (furthest["bits"], furthest["eos_id"])
            if noted and is_alike and noted["tokens"] > furthest["tokens"]:
                furthest = noted
                source = note
        if source:
            with suppress(OSError):  # Its writer was alive after all, and has finished.
                for suffix in (".bin", ".idx"):
                    shutil.copyfile(source.with_suffix(suffix), self._prefix.with_suffix(suffix))
            if _files_hold(self._prefix, furthest):
                self._start = furthest

    @property
    def documents_kept(self) -> int:
        """How many documents an earlier writer left. The chunks given to `write` must start after them."""
        return self._start["documents"]

    def write(self, chunks: Iterable[Chunk], tally: Tally) -> ShardCounts:
        """`tally` is read at the end, so whatever yields the chunks may still add to it."""
        try:
            written, ids_hash = self._append(chunks)
            format = format_of(written)
            counts: ShardCounts = {**written, "hash": ids_hash, "skipped": dict(tally.skipped), "format": format}
            if tally.doubts:
                counts["doubts"] = dict(tally.doubts)
            adopt(self._prefix, self._final, counts)
        except OSError as error:
            if theirs := finished(self._final):
                return theirs
            raise RunError(f"cannot write {self._final.parent}: {error.strerror}. Make room, and run again.") from None
        return counts

    def _append(self, chunks: Iterable[Chunk]) -> tuple[WrittenCounts, str]:
        """Returns what the files then hold, and the hash of all their ids."""
        written = self._start.copy()
        id_dtype = f"<u{written['bits'] // 8}"
        with (
            open(self._prefix.with_suffix(".bin"), "a+b") as ids,
            open(self._prefix.with_suffix(".idx"), "ab") as ends,
        ):
            # A killed writer may have got further than its last note.
            ids.truncate(bin_bytes(written))
            ends.truncate(idx_bytes(written))
            noted_at = time.monotonic()
            for chunk in chunks:
                ids.write(chunk.ids.astype(id_dtype).data)
                ends.write((chunk.ends + written["tokens"]).astype("<i8").data)
                written["tokens"] += len(chunk.ids)
                written["documents"] += len(chunk.ends)
                written["text_bytes"] += chunk.text_bytes
                if chunk.conversations:
                    written["conversations"] = written.get("conversations", 0) + chunk.conversations
                if chunk.pairs:
                    written["pairs"] = written.get("pairs", 0) + chunk.pairs
                if chunk.prompts:
                    written["prompts"] = written.get("prompts", 0) + chunk.prompts
                    lengths = np.diff(is_token(chunk.ids).cumsum()[chunk.ends - 1], prepend=0)
                    written["longest_prompt"] = max(written.get("longest_prompt", 0), int(lengths.max()))
                if time.monotonic() - noted_at > _NOTE_SECONDS:
                    ids.flush()
                    ends.flush()
                    write_json(self._note, written)
                    noted_at = time.monotonic()
            ids.seek(0)
            return written, hash_stream(ids)


def bin_bytes(written: WrittenCounts) -> int:
    return written["tokens"] * written["bits"] // 8


def idx_bytes(written: WrittenCounts) -> int:
    return written["documents"] * 8


def _files_hold(prefix: Path, written: WrittenCounts) -> bool:
    """Whether a shard's files are long enough for its counts."""
    sizes = {".bin": bin_bytes(written), ".idx": idx_bytes(written)}
    try:
        return all(prefix.with_suffix(suffix).stat().st_size >= size for suffix, size in sizes.items())
    except FileNotFoundError:
        return False


def finished(prefix: Path) -> ShardCounts | None:
    """A shard's counts, if all of it is there."""
    counts: ShardCounts | None = read_json(prefix.with_suffix(".json"))
    return counts if counts and _files_hold(prefix, counts) else None


class StoredShard:
    """A whole shard on the local disk, as a `tokenfile.Shard`."""

    def __init__(self, prefix: Path, counts: ShardCounts) -> None:
        self.prefix = prefix
        self.counts = counts
        self.name = f"{prefix}.bin"
        self.bytes = bin_bytes(counts)

    def has_conversations(self) -> bool:
        return "conversations" in self.counts

    def kinds(self) -> set[DocumentKind]:
        return kinds_in(self.counts["documents"], self.counts.get("pairs", 0), self.counts.get("prompts", 0))

    def size(self, packed: bool) -> int:
        return self.counts["tokens"] if packed else self.counts["documents"]

    def open(self, packed: bool) -> TokenFile:
        counts = self.counts
        needs_index = not packed or counts["eos_id"] is None
        ends = None
        try:
            if needs_index and counts["documents"]:  # An empty file cannot be mapped.
                ends = np.memmap(self.prefix.with_suffix(".idx"), "<i8", "r", shape=counts["documents"])
            return TokenFile(self.name, IdFormat(counts["bits"]), counts["tokens"], counts["eos_id"], ends)
        except (OSError, ValueError) as error:
            raise InputError(f"cannot read the shard {self.prefix}: {error}. Prepare it again.") from None

    def fingerprint(self) -> str:
        return self.counts["hash"]


def _local_copy(manifest: File, names: Iterable[str], retries: int) -> Path:
    """The prepared folder; for a remote one, a folder in the cache with just these files of it."""
    base = manifest.path.rpartition("/")[0]
    if not is_url(base):
        return Path(base)
    folder = cache_dir() / "prepared" / manifest.fingerprint()
    for name in names:
        target = folder / name
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            partial = private(target)
            download(f"{base}/{name}", partial, retries)
            partial.replace(target)
    return folder


def tokenizer_folder(manifest: File, retries: int) -> Path:
    names = ("tokenizer/tokenizer.json", "tokenizer/tokenizer_config.json")
    return _local_copy(manifest, names, retries) / "tokenizer"


def read_manifest(manifest: File, retries: int) -> PreparedManifest:
    listed = read_json(_local_copy(manifest, [MANIFEST], retries) / MANIFEST)
    if isinstance(listed, dict) and listed.get("format", FORMAT) not in (TEXT_FORMAT, CHAT_FORMAT, FORMAT):
        raise InputError(
            f"{manifest.path} has format {listed['format']}; this Skerry reads up to {FORMAT}. Upgrade it."
        )
    if not isinstance(listed, dict) or not {"format", "tokenizer", "shards"} <= listed.keys():
        raise InputError(f"{manifest.path} is damaged. Run `skerry prepare` again.")
    return cast(PreparedManifest, listed)
