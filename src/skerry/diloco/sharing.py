"""`data.share`: a site's token shards in the store, sealed, and another site's copy of them as prepared folders."""

import logging
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from skerry.data.tokens import prepared
from skerry.data.tokens.prepared import StoredShard
from skerry.diloco.log.records import Run, SharedData, SharedShard
from skerry.diloco.transport import sealing
from skerry.diloco.transport.store import Store
from skerry.diloco.transport.threads import in_parallel
from skerry.errors import InputError
from skerry.hashing import digest
from skerry.text import size_of

if TYPE_CHECKING:  # Joining is settled before any rank starts, and does without torch.
    from skerry.diloco.island import Island

log = logging.getLogger(__name__)
_PIECE_BYTES = 1 << 23
_CONNECTIONS = 4


class _Piece(NamedTuple):
    key: str
    path: Path
    start: int
    bytes: int


def _pieces(run: Run, shard: SharedShard, prefix: Path) -> list[_Piece]:
    pieces = []
    for file, size in shard.files.items():
        for start in range(0, size, _PIECE_BYTES):
            key = run.keys.shared_piece(shard.id, file, start)
            pieces.append(_Piece(key, prefix.with_suffix(f".{file}"), start, min(_PIECE_BYTES, size - start)))
    return pieces


def _described(shard: StoredShard) -> SharedShard:
    # The digest is of what the shard holds, so it leaves out the name that a prepared folder's list adds.
    counts: dict[str, Any] = {key: value for key, value in shard.counts.items() if key != "name"}
    return SharedShard(digest(counts), counts, {"bin": shard.bytes, "idx": prepared.idx_bytes(shard.counts)})


def share(store: Store, run: Run, island: "Island", give_up: Callable[[], bool]) -> None:
    """Raises Unavailable, and keeps what it had done by then."""
    shards = [shard for sources in island.shared_data.values() for source in sources for shard in source or []]
    there = store.bucket.sizes(run.keys.data)
    pieces = {piece.key: piece for shard in shards for piece in _pieces(run, _described(shard), shard.prefix)}
    lacking = [piece for key, piece in pieces.items() if key not in there]
    if lacking:
        log.info("Putting %s of tokens into the store, for data.share.", size_of(sum(own.bytes for own in lacking)))

    def upload(piece: _Piece) -> None:
        with open(piece.path, "rb") as file:
            content = os.pread(file.fileno(), piece.bytes, piece.start)
        sealed = store.sealer.seal(piece.key, sealing.compressed(content))
        with store.bytes.paced(len(sealed)):
            store.bucket.put(piece.key, sealed)

    in_parallel(upload, lacking, _CONNECTIONS, give_up)
    sources: Any = {
        role: [None if source is None else list(map(_described, source)) for source in own]
        for role, own in island.shared_data.items()
    }
    store.write(run.keys.shared_data(island.member.workload.data), SharedData(sources))


def _download(store: Store, piece: _Piece) -> None:
    try:
        sealed = store.retried(lambda: store.get(piece.key, 2 * _PIECE_BYTES))
        if sealed is None:
            raise ValueError("it is missing")
        content = sealing.decompressed(store.sealer.open(piece.key, sealed), piece.bytes)
    except InputError:
        raise
    except ValueError as error:
        raise InputError(
            f"the store's {piece.key}, a part of the shared data, is refused: {error}. Delete it, and run the "
            "founder's command again, which puts it back."
        ) from None
    with open(piece.path, "r+b") as file:
        os.pwrite(file.fileno(), content, piece.start)


def copy_of(store: Store, run: Run, shards: list[SharedShard], tokenizer: str | None, home: Path) -> Path:
    """A prepared folder in `home`. It fetches only the shards that are not whole there."""
    folder = home / digest([shard.id for shard in shards])[:12]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for shard in shards:
            prefix = folder / shard.id
            if not prepared.finished(prefix):
                for file in shard.files:
                    prefix.with_suffix(f".{file}").write_bytes(b"")
                in_parallel(partial(_download, store), _pieces(run, shard, prefix), _CONNECTIONS)
                prepared.write_json(prefix.with_suffix(".json"), shard.counts)
        listed = [shard.counts | {"name": shard.id} for shard in shards]
        manifest = {"format": prepared.FORMAT, "tokenizer": tokenizer, "shards": listed}
        prepared.write_json(folder / prepared.MANIFEST, manifest)
    except OSError as error:
        raise InputError(f"cannot write {folder}: {error.strerror}. Make room, or choose another run.dir.") from None
    return folder
