"""Holding a share of a source out for validation: the documents whose tokens have the lowest hashes.

So copies of a document go the same way, and sorting or editing a file does not put what was trained on among them.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from skerry.config.data import USUAL_SEQ_LEN
from skerry.data.tokens.prepared import StoredShard, is_token
from skerry.data.tokens.tokenfile import Shard, TokenFile
from skerry.hashing import digest


class _ExcerptFile(TokenFile):
    def __init__(self, whole: TokenFile, starts: np.ndarray, ends: np.ndarray) -> None:
        """Each document begins at one of `starts` in the whole file, and stops at one of `ends` in this one."""
        super().__init__(whole.path, whole.layout, int(ends[-1]), whole.eos_id, ends)
        self._starts = starts

    def read(self, start: int, stop: int) -> np.ndarray:
        assert self.ends is not None
        low, high = self.ends.searchsorted([start, stop - 1], side="right")
        pieces = []
        for number in range(low, high + 1):
            first, end = self.document(number)
            shift = int(self._starts[number]) - first
            pieces.append(super().read(max(start, first) + shift, min(stop, end) + shift))
        return np.concatenate(pieces)


class Excerpt:
    """Some spans of a shard, as the documents of another."""

    def __init__(self, shard: Shard, starts: np.ndarray, stops: np.ndarray) -> None:
        """The spans are in order."""
        self.whole = shard
        self._starts = starts
        self._ends = np.cumsum(stops - starts)
        self.name = shard.name
        self.bytes = shard.bytes

    def size(self, packed: bool) -> int:
        return int(self._ends[-1]) if packed else len(self._ends)

    def has_conversations(self) -> bool:
        return self.whole.has_conversations()

    def open(self, packed: bool) -> TokenFile:
        return _ExcerptFile(self.whole.open(packed=True), self._starts, self._ends)

    def fingerprint(self) -> str:
        return digest(self.whole.fingerprint(), xxhash.xxh3_128_hexdigest(np.stack([self._starts, self._ends]).data))

    def documents(self) -> list[int]:
        """The numbers of those that it has some of, in the whole shard."""
        return _document_ends(self.whole, is_packed=True).searchsorted(self._starts, side="right").tolist()


def _document_ends(shard: Shard, is_packed: bool) -> np.ndarray:
    """A token file may not say where its documents end, short of being read whole. It then counts as one."""
    file = shard.open(is_packed and not isinstance(shard, StoredShard))
    return np.array([file.tokens] if file.ends is None else file.ends, np.int64)


def _in_pieces(ends: np.ndarray) -> np.ndarray:
    """With further ends inside long documents. A whole book may be one."""
    starts = np.concatenate([[0], ends[:-1]])
    long = np.flatnonzero(ends - starts >= 2 * USUAL_SEQ_LEN)
    cuts = [np.arange(starts[at] + USUAL_SEQ_LEN, ends[at] - USUAL_SEQ_LEN + 1, USUAL_SEQ_LEN) for at in long]
    return np.sort(np.concatenate([ends, *cuts]))


def _hashes(shard: Shard, ends: np.ndarray) -> np.ndarray:
    file = shard.open(packed=True)
    pieces = (file.read(start, stop).astype("<u4") for start, stop in itertools.pairwise([0, *ends.tolist()]))
    return np.fromiter(
        (xxhash.xxh3_64_intdigest(piece[is_token(piece)].data) for piece in pieces), np.uint64, len(ends)
    )


def _excerpt(shard: Shard, is_chosen: np.ndarray, piece_ends: np.ndarray, document_ends: np.ndarray) -> Excerpt:
    """Neighbouring pieces of one document are joined again."""
    is_last = np.isin(piece_ends, document_ends) | np.append(is_chosen[1:] != is_chosen[:-1], True)
    stops = piece_ends[is_last]
    starts = np.concatenate([[0], stops[:-1]])
    return Excerpt(shard, starts[is_chosen[is_last]], stops[is_chosen[is_last]])


class Split(NamedTuple):
    train: list[Shard]
    val: list[Shard]


def held_out(shards: Sequence[Shard], fraction: float, is_packed: bool) -> Split:
    """At least one document goes each way. A source of only one is all trained on."""
    shards = [shard for shard in shards if shard.size(packed=True)]
    documents = [_document_ends(shard, is_packed) for shard in shards]
    pieces = [
        ends if shard.has_conversations() or not is_packed else _in_pieces(ends)
        for shard, ends in zip(shards, documents, strict=True)
    ]
    total = sum(map(len, pieces))
    if total < 2:
        return Split(shards, [])
    count = min(total - 1, max(1, round(fraction * total)))
    is_held = np.zeros(total, bool)
    hashes = np.concatenate([_hashes(shard, ends) for shard, ends in zip(shards, pieces, strict=True)])
    is_held[np.argsort(hashes, kind="stable")[:count]] = True

    split = Split([], [])
    by_shard = np.split(is_held, np.cumsum([len(own) for own in pieces])[:-1])
    for shard, held, piece_ends, document_ends in zip(shards, by_shard, pieces, documents, strict=True):
        for side, is_chosen in ((split.train, ~held), (split.val, held)):
            if is_chosen.any():
                side.append(_excerpt(shard, is_chosen, piece_ends, document_ends))
    return split
