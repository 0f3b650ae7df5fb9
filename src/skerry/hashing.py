"""Hashes of plain values and of files. Checkpoints and token stores hold them, so they never change."""

import json
from typing import IO

import xxhash


def digest(*parts: object) -> str:
    """A hash of JSON-able values, as 32 hex digits."""
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True).encode())


def key_of(*parts: object) -> int:
    """A 64-bit key for a shuffle."""
    return int(digest(*parts)[:16], 16)


def hash_stream(file: IO[bytes]) -> str:
    hasher = xxhash.xxh3_128()
    while block := file.read(1 << 22):
        hasher.update(block)
    return hasher.hexdigest()
