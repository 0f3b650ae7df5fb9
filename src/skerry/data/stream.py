"""Shards that are fetched and tokenised when a row needs them, in a cache of bounded size."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from skerry.cache import cache_dir
from skerry.data import store
from skerry.data.store import StoredShard
from skerry.data.tokenfile import TokenFile


class StreamCache:
    """`sizes` has the tokens and documents of each shard seen so far, by key.

    They place every later shard in the order. Checkpoints keep them, so a resume fetches nothing twice.
    """

    def __init__(self, gigabytes: float, sizes: dict[str, list[int]]) -> None:
        self.folder, self._room, self.sizes = cache_dir() / "streamed", gigabytes * 1e9, sizes

    def evict(self, keep: Path) -> None:
        """Drops the least recently used shards until the rest fit. Their counts stay."""
        shards = []
        for path in self.folder.glob("*.bin"):
            with suppress(FileNotFoundError):
                ids, ends = path.stat(), path.with_suffix(".idx").stat()
                shards.append((ids.st_mtime_ns, ids.st_size + ends.st_size, path))
        used = sum(size for _, size, _ in shards)
        for _, size, path in sorted(shards):
            if used > self._room and path.stem != keep.stem:
                with suppress(Timeout), FileLock(path.with_suffix(".lock"), timeout=0):
                    path.unlink(missing_ok=True)
                    path.with_suffix(".idx").unlink(missing_ok=True)
                    used -= size


class StreamedShard:
    """`build` writes the shard at a prefix, unless it is there, and returns its counts."""

    def __init__(
        self, name: str, size: int, key: str, build: Callable[[Path], dict[str, Any]], cache: StreamCache
    ) -> None:
        self.name, self.bytes, self._key, self._build, self._cache = name, size, key, build, cache
        self._prefix = cache.folder / key

    def size(self, packed: bool) -> int:
        if self._key not in self._cache.sizes:
            counts = store.read_json(self._prefix.with_suffix(".json")) or self._fetch()
            self._cache.sizes[self._key] = [counts["tokens"], counts["documents"]]
        return self._cache.sizes[self._key][not packed]

    def _fetch(self) -> dict[str, Any]:
        counts = self._build(self._prefix)
        self._cache.evict(keep=self._prefix)
        return counts

    def open(self, packed: bool) -> TokenFile:
        while True:  # Another process may evict it between the two steps.
            self._fetch()
            with FileLock(self._prefix.with_suffix(".lock")):
                if counts := store.finished(self._prefix):
                    os.utime(self._prefix.with_suffix(".bin"))
                    return StoredShard(self._prefix, counts).open(packed)

    def fingerprint(self) -> str:
        return self._key
