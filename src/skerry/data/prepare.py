"""Tokenising files into shards: on every core, in flat memory, and picking up where a killed run stopped."""

import itertools
import shutil
import sys
import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock

from skerry.config.data import SourceConfig
from skerry.data import store
from skerry.data.files import File, download, is_remote, retried, suffix
from skerry.data.readers import Reader
from skerry.data.sources import MANIFEST, TOKENISED, Source
from skerry.data.store import Chunk, ShardWriter
from skerry.data.tokenised import TokenisedShard, index_of
from skerry.data.tokenizer import ByteTokenizer, Tokenizer
from skerry.errors import InputError
from skerry.hashing import digest

_UNIT_BYTES = 1 << 24
_BATCH_CHARS = 1 << 20
_PLACE_KEYS = {"path", "weight", "name", "hf_config", "split", "limit", "stream", "format"}


class Progress:
    """Counts on stderr, once tokenising has taken long enough to wonder about."""

    def __init__(self, units: int, quiet: bool = False) -> None:
        self.units, self.done, self._quiet = units, 0, quiet
        self._documents = self._tokens = 0
        self._started = self._shown = time.monotonic()
        self._open = False

    def add(self, chunk: Chunk) -> Chunk:
        self._documents += len(chunk.ends)
        self._tokens += len(chunk.ids)
        now, terminal = time.monotonic(), sys.stderr.isatty()
        if not self._quiet and now - self._shown > (0.5 if terminal else 5):
            self._shown, self._open = now, terminal
            line = (
                f"tokenising shard {self.done + 1} of {self.units}: {self._documents:,} documents, "
                f"{self._tokens:,} tokens, {self._tokens / (now - self._started):,.0f} tokens/s"
            )
            print(
                f"\r{line}\x1b[K" if terminal else line,
                end="" if terminal else "\n",
                file=sys.stderr,
                flush=True,
            )
        return chunk

    def close(self) -> None:
        if self._open:
            print(file=sys.stderr)


@dataclass
class Unit:
    """The files that make one shard: one large file, or a run of small ones."""

    files: list[File]
    settings: SourceConfig
    tokenizer: Tokenizer | None
    retries: int

    @cached_property
    def key(self) -> str:
        """Changes with anything that could change the shard."""
        files = [(file.fingerprint(), file.format, suffix(file.path)) for file in self.files]
        reading = self.settings.model_dump(exclude=_PLACE_KEYS, exclude_none=True)
        return digest(store.FORMAT, files, reading, self.tokenizer and self.tokenizer.fingerprint)

    @property
    def eos_id(self) -> int | None:
        given = self.settings.eos_id
        return self.tokenizer.eos_id if given is None and self.tokenizer else given

    def build(self, prefix: Path, progress: Progress) -> dict[str, Any]:
        """The shard's counts, after writing it unless it is there. Other processes wait for their turn."""
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(prefix.with_suffix(".lock")):
            if counts := store.finished(prefix):
                return counts
            tokenizer, skipped = self.tokenizer, Counter[str]()
            bits = 16 if tokenizer and tokenizer.vocab_size <= 1 << 16 else 32
            if self.files[0].format in TOKENISED:
                return ShardWriter(prefix, bits, None, False).write(map(progress.add, self._ids(prefix)), skipped)
            assert tokenizer
            writer = ShardWriter(prefix, bits, None if tokenizer.bos_id == tokenizer.eos_id else tokenizer.eos_id, True)
            documents = itertools.islice(self._documents(prefix, skipped), writer.counts["documents"], None)
            return writer.write(map(progress.add, _encoded(documents, tokenizer)), skipped)

    @contextmanager
    def _here(self, file: File, prefix: Path) -> Iterator[str]:
        if not is_remote(file.path):
            yield file.path
            return
        folder = prefix.with_suffix(".download")
        folder.mkdir(exist_ok=True)
        try:
            download(file.path, folder / "file.bin", self.retries)
            if file.format in ("bin", "megatron") and _exists(index_of(file.path), self.retries):
                download(index_of(file.path), folder / "file.idx", self.retries)
            yield str(folder / "file.bin")
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _documents(self, prefix: Path, skipped: Counter[str]) -> Iterator[Any]:
        for file in self.files:
            if file.format == "mnist" and not isinstance(self.tokenizer, ByteTokenizer):
                raise InputError(f"{file.path} holds pixels, which are bytes. Set data.tokenizer = 'bytes'.")
            with self._here(file, prefix) as path:
                yield from Reader(path, file.path, self.settings, skipped).documents(file.format)

    def _ids(self, prefix: Path) -> Iterator[Chunk]:
        for file in self.files:
            with self._here(file, prefix) as path:
                for ids, ends in TokenisedShard(path, file.format, self.settings, self.eos_id).chunks():
                    if self.tokenizer and ids.max() >= self.tokenizer.vocab_size:
                        raise InputError(
                            f"{file.path} has id {ids.max()}, but the tokenizer has {self.tokenizer.vocab_size} "
                            "tokens. Check data.tokenizer, data.token_bits and data.byte_order."
                        )
                    yield Chunk(ids, ends)


def _exists(url: str, retries: int) -> bool:
    import fsspec

    filesystem, path = fsspec.core.url_to_fs(url)
    return retried(lambda: filesystem.exists(path), url, retries)


def _encoded(documents: Iterable[Any], tokenizer: Tokenizer) -> Iterator[Chunk]:
    """The tokenizer spreads each batch over the cores. Two at a time keep them busy while Python reads."""

    def encode(texts: list[Any]) -> Chunk:
        size = sum(len(text) if text.isascii() or type(text) is bytes else len(text.encode()) for text in texts)
        return Chunk(*tokenizer.encode_documents(texts), size)

    pending: deque[Future[Chunk]] = deque()
    batch: list[Any] = []
    chars = 0
    with ThreadPoolExecutor(2) as pool:
        for document in documents:
            batch.append(document)
            chars += len(document) + 64
            if chars >= _BATCH_CHARS:
                pending.append(pool.submit(encode, batch))
                batch, chars = [], 0
                if len(pending) > 2:
                    yield pending.popleft().result()
        pending.extend([pool.submit(encode, batch)] if batch else [])
        yield from (future.result() for future in pending)


def units_of(source: Source, files: list[File], tokenizer: Tokenizer | None, retries: int) -> list[Unit]:
    groups: list[list[File]] = []
    room = -1
    for file in files:
        alone = file.format in TOKENISED or source.streamed
        if alone or file.size > room:
            groups.append([])
            room = _UNIT_BYTES
        groups[-1].append(file)
        room = -1 if alone else room - file.size
    return [Unit(group, source.settings, tokenizer, retries) for group in groups]


def totals(shards: Iterable[dict[str, Any]]) -> dict[str, Any]:
    shards = list(shards)
    counts: dict[str, Any] = {key: sum(s[key] for s in shards) for key in ("documents", "tokens", "text_bytes")}
    return counts | {"skipped": dict(sum((Counter(shard["skipped"]) for shard in shards), Counter()))}


def describe(counts: dict[str, Any]) -> str:
    skipped = ", ".join(f"{count:,} {reason}" for reason, count in sorted(counts["skipped"].items()))
    return f"{counts['documents']:,} documents, {counts['tokens']:,} tokens; skipped {skipped or 'none'}"


def prepare_folder(
    units: list[Unit], tokenizer: Tokenizer, out: Path, part: tuple[int, int]
) -> tuple[dict[str, Any], int]:
    """Writes part `part[0]` of `part[1]`. Returns its totals, and how many shards the folder still lacks."""
    names = [f"shard-{number:05}-{unit.key[:16]}" for number, unit in enumerate(units)]
    try:
        out.mkdir(parents=True, exist_ok=True)
        with FileLock(out / ".lock"):
            ours = (out / MANIFEST).exists() or (out / "plan.json").exists()
            if not ours and any(not path.name.startswith(".") for path in out.iterdir()):
                raise InputError(f"{out} holds other files. Choose an empty folder for --out.")
            store.write_json(out / "plan.json", names)
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}. Choose another --out.") from None
    mine = list(zip(units, names, strict=True))[part[0] :: part[1]]
    progress, written = Progress(len(mine)), []
    for progress.done, (unit, name) in enumerate(mine):
        written.append(unit.build(out / name, progress))
    progress.close()

    with FileLock(out / ".lock"):
        shards = [counts | {"name": name} for name in names if (counts := store.finished(out / name))]
        if len(shards) == len(names):
            if not totals(shards)["tokens"]:
                raise InputError("the sources hold no documents. Check the paths, and --text-column.")
            tokenizer.save(out / "tokenizer")
            listed = {"format": store.FORMAT, "tokenizer": tokenizer.fingerprint, **totals(shards)}
            store.write_json(out / MANIFEST, listed | {"shards": shards})
            (out / "plan.json").unlink(missing_ok=True)
            for path in out.glob("shard-*"):  # What an earlier source or tokenizer left.
                if path.stem not in names or path.suffix == ".lock":
                    path.unlink(missing_ok=True)
    return totals(written), len(names) - len(shards)
