"""The token store's format.

A shard is three files: NAME.bin (little-endian ids of 16 or 32 bits), NAME.idx (where each document ends,
as int64) and NAME.json (its counts and hash), which is written last. A prepared folder is some shards,
the tokenizer, and `store.json`, which lists them.
"""

import json
import os
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from skerry.cache import cache_dir
from skerry.data.files import File, download, hash_stream, is_remote
from skerry.data.tokenfile import Layout, TokenFile
from skerry.errors import InputError, RunError

FORMAT = 1
_NOTE_SECONDS = 2.0


class Chunk(NamedTuple):
    """Some ids; where documents end among them; and the UTF-8 bytes of their text, if it is known."""

    ids: np.ndarray
    ends: np.ndarray
    text_bytes: int = 0


def write_json(path: Path, value: Any) -> None:
    """Atomically, so that a reader sees all of it or the version before."""
    temporary = path.with_name(f".{path.name}.{os.getpid()}")
    temporary.write_text(json.dumps(value))
    temporary.replace(path)


def read_json(path: Path) -> Any:
    """None if the file is not there, or is cut."""
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    return None


class ShardWriter:
    """Appends to a shard, noting its progress so that a killed writer's successor carries on from there."""

    def __init__(self, prefix: Path, bits: int, eos_id: int | None, resume: bool) -> None:
        self._prefix, self._note = prefix, prefix.with_suffix(".progress")
        self.counts = {"bits": bits, "eos_id": eos_id, "tokens": 0, "documents": 0, "text_bytes": 0}
        noted = read_json(self._note) if resume else None
        if noted and _has_room(prefix, noted):
            self.counts = noted

    def write(self, chunks: Iterable[Chunk], skipped: Counter[str]) -> dict[str, Any]:
        prefix, counts = self._prefix, dict[str, Any](self.counts)
        try:
            with (
                open(prefix.with_suffix(".bin"), "a+b") as ids,
                open(prefix.with_suffix(".idx"), "ab") as ends,
            ):
                ids.truncate(counts["tokens"] * counts["bits"] // 8)
                ends.truncate(counts["documents"] * 8)
                noted = time.monotonic()
                for chunk in chunks:
                    ids.write(chunk.ids.astype(f"<u{counts['bits'] // 8}").data)
                    ends.write((chunk.ends + counts["tokens"]).astype("<i8").data)
                    counts["tokens"] += len(chunk.ids)
                    counts["documents"] += len(chunk.ends)
                    counts["text_bytes"] += chunk.text_bytes
                    if time.monotonic() - noted > _NOTE_SECONDS:
                        ids.flush()
                        ends.flush()
                        write_json(self._note, counts)
                        noted = time.monotonic()
                ids.seek(0)
                counts |= {"hash": hash_stream(ids), "skipped": dict(skipped), "format": FORMAT}
            write_json(prefix.with_suffix(".json"), counts)
        except OSError as error:
            raise RunError(f"cannot write {prefix.parent}: {error.strerror}. Make room, and run again.") from None
        self._note.unlink(missing_ok=True)
        return counts


def _has_room(prefix: Path, counts: dict[str, Any]) -> bool:
    sizes = {".bin": counts["tokens"] * counts["bits"] // 8, ".idx": counts["documents"] * 8}
    try:
        return all(prefix.with_suffix(suffix).stat().st_size >= size for suffix, size in sizes.items())
    except FileNotFoundError:
        return False


def finished(prefix: Path) -> dict[str, Any] | None:
    """A shard's counts, if all of it is there."""
    counts = read_json(prefix.with_suffix(".json"))
    return counts if counts and _has_room(prefix, counts) else None


class StoredShard:
    def __init__(self, prefix: Path, counts: dict[str, Any]) -> None:
        self._prefix, self.counts = prefix, counts
        self.name, self.bytes = f"{prefix}.bin", counts["tokens"] * counts["bits"] // 8

    def size(self, packed: bool) -> int:
        return self.counts["tokens" if packed else "documents"]

    def open(self, packed: bool) -> TokenFile:
        counts, ends = self.counts, None
        try:
            if counts["documents"] and not (packed and counts["eos_id"] is not None):
                ends = np.memmap(self._prefix.with_suffix(".idx"), "<i8", "r", shape=counts["documents"])
            return TokenFile(self.name, Layout(counts["bits"]), counts["tokens"], counts["eos_id"], ends)
        except (OSError, ValueError) as error:
            raise InputError(f"cannot read the shard {self._prefix}: {error}. Prepare it again.") from None

    def fingerprint(self) -> str:
        return self.counts["hash"]


def _local_copy(manifest: File, names: Iterable[str], retries: int) -> Path:
    """The prepared folder; for a remote one, a folder in the cache with just these files of it."""
    base = manifest.path.rpartition("/")[0]
    if not is_remote(base):
        return Path(base)
    folder = cache_dir() / "stores" / manifest.fingerprint()
    for name in names:
        if not (target := folder / name).exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            download(f"{base}/{name}", partial := target.with_name(f".{target.name}.{os.getpid()}"), retries)
            partial.replace(target)
    return folder


def tokenizer_folder(manifest: File, retries: int) -> Path:
    return _local_copy(manifest, ("tokenizer/tokenizer.json", "tokenizer/tokenizer_config.json"), retries) / "tokenizer"


def read_manifest(manifest: File, retries: int) -> dict[str, Any]:
    listed = read_json(_local_copy(manifest, ["store.json"], retries) / "store.json")
    if not isinstance(listed, dict) or "format" not in listed:
        raise InputError(f"{manifest.path} is damaged. Run `skerry prepare` again.")
    if listed["format"] != FORMAT:
        raise InputError(f"{manifest.path} has format {listed['format']}; this Skerry reads {FORMAT}. Upgrade it.")
    return listed
