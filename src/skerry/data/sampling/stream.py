"""Shards that are fetched and tokenised when a row needs them, in a cache of bounded size."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from skerry.cache import cache_dir
from skerry.data.tokens import prepared
from skerry.data.tokens.prepared import ShardCounts, StoredShard
from skerry.data.tokens.tokenfile import TokenFile
from skerry.errors import InputError
from skerry.storage.locks import PRIVATE


class ShardSize(NamedTuple):
    tokens: int
    documents: int
    conversations: int = 0


class _Cached(NamedTuple):
    """A shard in the cache. They sort with the least recently used first."""

    used_at_ns: int
    bytes: int
    path: Path


class StreamCache:
    """The folder of streamed shards, and the sizes of all that were ever in it.

    `sizes` has each `ShardSize` as a list, by a shard's key. They place every later shard in the order.
    Checkpoints keep them, so a resume fetches nothing twice. Any thread that reads rows may add one, and none changes.
    """

    def __init__(self, gigabytes: float, sizes: dict[str, list[int]]) -> None:
        self.folder = cache_dir() / "streamed"
        self.sizes = sizes
        self._room = gigabytes * 1e9

    def size_of(self, key: str) -> ShardSize | None:
        return ShardSize(*self.sizes[key]) if key in self.sizes else None

    def record_size(self, key: str, counts: ShardCounts) -> ShardSize:
        size = ShardSize(counts["tokens"], counts["documents"], counts.get("conversations", 0))
        self.sizes[key] = list(size)
        return size

    def evict(self, keep: Path) -> None:
        """Drops the least recently used shards until the rest fit. Their counts stay."""
        shards = []
        for path in self.folder.glob("*.bin"):
            if PRIVATE in path.name:
                continue
            with suppress(FileNotFoundError):  # Another process is evicting too.
                ids = path.stat()
                ends = path.with_suffix(".idx").stat()
                shards.append(_Cached(ids.st_mtime_ns, ids.st_size + ends.st_size, path))

        used = sum(shard.bytes for shard in shards)
        for shard in sorted(shards):
            if used > self._room and shard.path.stem != keep.stem:
                shard.path.unlink(missing_ok=True)
                shard.path.with_suffix(".idx").unlink(missing_ok=True)
                used -= shard.bytes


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
        size = self._cache.size_of(self._key)
        if size is None:
            counts = prepared.read_json(self._prefix.with_suffix(".json")) or self._fetch()
            size = self._cache.record_size(self._key, counts)
        return size

    def size(self, packed: bool) -> int:
        return self._size().tokens if packed else self._size().documents

    def has_conversations(self) -> bool:
        return bool(self._size().conversations)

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
