"""Shards that are fetched and tokenised when a row needs them, in a cache of bounded size."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, cast

from skerry.cache import cache_dir
from skerry.config.data import DocumentKind
from skerry.data.tokens import prepared
from skerry.data.tokens.prepared import ShardCounts, StoredShard
from skerry.data.tokens.tokenfile import TokenFile
from skerry.errors import InputError
from skerry.storage.locks import PRIVATE


class ShardSize(NamedTuple):
    tokens: int
    documents: int
    conversations: int = 0
    pairs: int = 0
    prompts: int = 0


class StreamCache:
    """The folder of streamed shards, and the sizes of all that were ever in it.

    `sizes` has each `ShardSize` as a list, by a shard's key. They place every later shard in the order.
    Checkpoints keep them, so a resume fetches nothing twice. Any thread that reads rows may add one, and none changes.
    """

    def __init__(self, gigabytes: float, sizes: dict[str, list[int]]) -> None:
        self.folder = cache_dir() / "streamed"
        self.sizes = sizes
        self._room = gigabytes * 1e9

    def record_size(self, key: str, counts: ShardCounts) -> None:
        self.sizes[key] = [cast(int, counts.get(name, 0)) for name in ShardSize._fields]

    def evict(self, keep: Path) -> None:
        """Drops the least recently used shards until the rest fit. Their counts stay."""
        used_at = {}
        sizes = {}
        for path in self.folder.glob("*.bin"):
            if PRIVATE in path.name:
                continue
            with suppress(FileNotFoundError):  # Another process is evicting too.
                ids = path.stat()
                sizes[path] = ids.st_size + path.with_suffix(".idx").stat().st_size
                used_at[path] = ids.st_mtime_ns

        used = sum(sizes.values())
        for path in sorted(sizes, key=lambda path: used_at[path]):
            if used > self._room and path.stem != keep.stem:
                path.unlink(missing_ok=True)
                path.with_suffix(".idx").unlink(missing_ok=True)
                used -= sizes[path]


class StreamedShard:
    """A shard that is made on demand. `build` writes it at a prefix unless it is there, and gives its counts."""

    def __init__(
        self, name: str, size: int, key: str, stem: str, build: Callable[[Path], ShardCounts], cache: StreamCache
    ) -> None:
        """`key` is its fingerprint, and `stem` names its files in the cache."""
        self.name = name
        self.bytes = size
        self._key = key
        self._build = build
        self._cache = cache
        self._prefix = cache.folder / stem

    def _size(self) -> ShardSize:
        if self._key not in self._cache.sizes:
            counts = prepared.read_json(self._prefix.with_suffix(".json")) or self._fetch()
            self._cache.record_size(self._key, counts)
        return ShardSize(*self._cache.sizes[self._key])

    def size(self, packed: bool) -> int:
        return self._size().tokens if packed else self._size().documents

    def has_conversations(self) -> bool:
        return bool(self._size().conversations)

    def kinds(self) -> set[DocumentKind]:
        size = self._size()
        return prepared.kinds_in(size.documents, size.pairs, size.prompts)

    def _fetch(self) -> ShardCounts:
        counts = self._build(self._prefix)
        self._cache.evict(keep=self._prefix)
        return counts

    def open(self, packed: bool) -> TokenFile:
        while True:
            counts = self._fetch()
            try:
                os.utime(self._prefix.with_suffix(".bin"))  # Eviction goes by this time.
                return StoredShard(self._prefix, counts).open(packed)
            except (FileNotFoundError, InputError):
                if prepared.finished(self._prefix):  # Otherwise another process has just evicted it.
                    return StoredShard(self._prefix, counts).open(packed)

    def fingerprint(self) -> str:
        return self._key
