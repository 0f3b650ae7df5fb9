"""From a source's files to shards that rows can be read from: in place, from the cache, or streamed."""

import itertools
import logging
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from skerry.cache import cache_dir
from skerry.config import Config
from skerry.data import store
from skerry.data.files import File, download, is_remote
from skerry.data.order import permute
from skerry.data.prepare import Progress, Unit, describe, totals, units_of
from skerry.data.rows import Sequenced
from skerry.data.sources import TOKENISED, Source
from skerry.data.store import Chunk, ShardWriter, StoredShard
from skerry.data.stream import StreamCache, StreamedShard
from skerry.data.tokenised import TokenisedShard
from skerry.data.tokenizer import Tokenizer
from skerry.errors import InputError
from skerry.hashing import digest, key_of

log = logging.getLogger(__name__)


class ShardOpener:
    def __init__(
        self, config: Config, tokenizer: Tokenizer | None, vocab_size: int, stream: StreamCache, quiet: bool
    ) -> None:
        self._config, self._tokenizer, self._vocab_size = config, tokenizer, vocab_size
        self._stream, self._quiet, self._retries = stream, quiet, config.data.retries

    def open(self, source: Source) -> list[Any]:
        shards: list[Any] = []
        for in_place, files in itertools.groupby(source.files, _in_place):
            if in_place:
                shards += [shard for file in files for shard in self._as_they_are(source, file)]
            else:
                shards += self._tokenised(source, list(files))
        return [self._sample(source, shards)] if source.settings.limit else shards

    def _as_they_are(self, source: Source, file: File) -> list[Any]:
        if file.format == "store":
            return self._prepared(source, file)
        eos_id = Unit([], source.settings, self._tokenizer, 0).eos_id
        shard, data = TokenisedShard(file.path, file.format, source.settings, eos_id), self._config.data
        if not shard.knows_documents and (data.doc_mask or not data.pack):
            raise InputError(
                f"which id ends a document in {file.path}? Set data.eos_id (2 for Llama 2, 128001 for "
                "Llama 3, 50256 for GPT-2) or data.tokenizer, or train with data.doc_mask = false."
            )
        if shard.tokens and (largest := shard.sample().max()) >= self._vocab_size:
            raise InputError(
                f"{file.path} has id {largest}, but the model's vocabulary is {self._vocab_size}. "
                "Raise model.vocab_size, or check data.token_bits and data.byte_order."
            )
        return [shard]

    def _prepared(self, source: Source, manifest: File) -> list[Any]:
        listed, base = store.read_manifest(manifest, self._retries), manifest.path.rpartition("/")[0]
        if self._tokenizer and listed["tokenizer"] != self._tokenizer.fingerprint:
            raise InputError(
                f"{base} was prepared with another tokenizer than this run's. "
                "Remove data.tokenizer to use its own, or prepare it again."
            )
        if not is_remote(base):
            return [StoredShard(Path(base) / counts["name"], counts) for counts in listed["shards"]]
        shards = []
        for counts in listed["shards"]:
            url = f"{base}/{counts['name']}"
            self._stream.sizes[counts["hash"]] = [counts["tokens"], counts["documents"]]
            fetch = partial(_copy_shard, url, counts, self._retries)
            shards.append(StreamedShard(url, counts["tokens"], counts["hash"], fetch, self._stream))
        return shards

    def _tokenised(self, source: Source, files: list[File]) -> list[Any]:
        units = units_of(source, files, self._tokenizer, self._retries)
        progress = Progress(len(units), self._quiet or source.streamed)
        if source.streamed:
            builds = [partial(unit.build, progress=progress) for unit in units]
            return [
                StreamedShard(unit.files[0].path, unit.files[0].size, unit.key, build, self._stream)
                for unit, build in zip(units, builds, strict=True)
            ]
        shards, fresh = [], False
        for progress.done, unit in enumerate(units):
            prefix = cache_dir() / "tokens" / unit.key
            counts = store.finished(prefix)
            fresh = fresh or counts is None
            shards.append(StoredShard(prefix, counts or unit.build(prefix, progress)))
        progress.close()
        counts = totals(shard.counts for shard in shards)
        if (fresh or counts["skipped"]) and not self._quiet:
            log.info("%s: %s", source.name, describe(counts))
        return shards

    def _sample(self, source: Source, shards: list[Any]) -> StoredShard:
        """`limit` documents drawn by the seed: from all shards, or from as few streamed ones as hold enough."""
        limit, key = source.settings.limit or 0, key_of(self._config.run.seed, "sample")
        prefix = cache_dir() / "tokens" / digest(store.FORMAT, [s.fingerprint() for s in shards], limit, key)
        prefix.parent.mkdir(exist_ok=True)
        order = Sequenced([shards[i] for i in permute(np.arange(len(shards)), len(shards), key)], packed=False)

        def chunks() -> Iterator[Chunk]:
            order.reach(limit if source.streamed else float("inf"))
            pool = order.starts[-1]
            chosen = np.sort(permute(np.arange(min(limit, pool)), pool, key)) if pool else np.zeros(0, np.int64)
            for shard, places in itertools.groupby(map(order.find, chosen.tolist()), lambda place: place[0]):
                file = shard.open(False)
                for _, index in places:
                    ids = file.read(*file.document(index))
                    yield Chunk(ids, np.array([len(ids)]))

        with FileLock(prefix.with_suffix(".lock")):
            counts = store.finished(prefix) or ShardWriter(prefix, 32, None, False).write(chunks(), Counter())
        return StoredShard(prefix, counts)


def _in_place(file: File) -> bool:
    return file.format == "store" or (file.format in TOKENISED and not is_remote(file.path))


def _copy_shard(url: str, counts: dict[str, Any], retries: int, prefix: Path) -> dict[str, Any]:
    prefix.parent.mkdir(exist_ok=True)
    with FileLock(prefix.with_suffix(".lock")):
        if not store.finished(prefix):
            prefix.with_suffix(".json").unlink(missing_ok=True)
            for suffix in (".idx", ".bin"):
                download(url + suffix, prefix.with_suffix(suffix), retries)
            store.write_json(prefix.with_suffix(".json"), counts)
            if not store.finished(prefix):
                raise InputError(f"{url}.bin is shorter than its store says. Upload it again.")
    return counts
