"""Preparing token files in a bucket: each shard is built in the cache, uploaded, and deleted."""

import json
import shutil
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from skerry.cache import cache_dir
from skerry.data.preparing.prepare import Prepared, ProgressLine, Unit, manifest_of, shard_names
from skerry.data.tokens import prepared
from skerry.data.tokens.prepared import MANIFEST, PLAN, ListedShard, ShardCounts
from skerry.data.tokens.tokenizer import Tokenizer
from skerry.errors import InputError
from skerry.hashing import digest
from skerry.storage.bucket import Bucket
from skerry.storage.retrying import retried
from skerry.storage.urls import TIMEOUT

T = TypeVar("T")


def prepare_bucket(units: list[Unit], tokenizer: Tokenizer, url: str, part: tuple[int, int], retries: int) -> Prepared:
    """As `prepare.prepare_folder`. A shard's counts go up last, so they show that it is whole."""
    bucket = Bucket(url, TIMEOUT)

    def request(action: Callable[[], T]) -> T:
        return retried(action, url, retries, "write to")

    def counts_of(name: str) -> ShardCounts | None:
        raw = request(partial(bucket.get, f"{name}.json", 1 << 20))
        return json.loads(bytes(raw)) if raw else None

    there = request(bucket.sizes)
    if there and MANIFEST not in there and PLAN not in there:
        raise InputError(f"{url} holds other objects. Choose an empty prefix for --out.")
    names = shard_names(units)
    request(partial(bucket.put, PLAN, json.dumps(names).encode()))

    index, parts = part
    staging = cache_dir() / "staging" / digest(url, part)
    staging.mkdir(parents=True, exist_ok=True)
    progress = ProgressLine(units[index::parts])
    written = []
    for unit, name in zip(progress.each_unit(), names[index::parts], strict=True):
        counts = counts_of(name)
        if counts is None:
            counts = unit.build(staging / name, progress)
            for file in (f"{name}.bin", f"{name}.idx", f"{name}.json"):
                request(partial(bucket.upload, file, staging / file))
            for path in staging.glob(f"{name}.*"):
                path.unlink()
        written.append(counts)

    shards: list[ListedShard] = [{**counts, "name": name} for name in names if (counts := counts_of(name))]
    if len(shards) == len(names):
        prepared.write_json(staging / MANIFEST, manifest_of(shards, tokenizer))
        tokenizer.save(staging / "tokenizer")
        for path in [*staging.glob("tokenizer/*"), staging / MANIFEST]:
            request(partial(bucket.upload, path.relative_to(staging).as_posix(), path))
        earlier = [key for key in there if key.startswith("shard-") and key.partition(".")[0] not in names]
        request(partial(bucket.delete, [PLAN, *earlier]))
    shutil.rmtree(staging)
    return Prepared(written, lacking=len(names) - len(shards))
