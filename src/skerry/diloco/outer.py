"""A lane's arithmetic: its update, the mean of the islands' updates, and the outer step.

The mean and the step use NumPy's separately rounded fp32 operations in a fixed order, and no reduction,
so that different CPUs get the same bits.
"""

import json
import math
import struct
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from skerry.diloco.codecs import LARGEST, Codec, Reader
from skerry.diloco.lanes import BLOCK

MAX_TERMS = 1024


def _stretches(count: int, size: int = Codec.stretch) -> Iterator[slice]:
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


class Update(NamedTuple):
    payload: np.ndarray
    error: np.ndarray | None
    """What the error feedback becomes if this update is merged."""
    squared_norm: float


def encode_update(codec: Codec, weights: np.ndarray, own: np.ndarray, error: np.ndarray | None) -> Update:
    """The global `weights` minus the island's `own`, with the error of earlier updates added."""
    left = None if error is None else np.empty_like(error)
    pieces, squared = [], 0.0
    with np.errstate(all="ignore"):
        for part in _stretches(len(weights), codec.stretch):
            values = weights[part] - own[part]
            squared += float(np.einsum("i,i", values, values))
            if not squared < LARGEST:
                return Update(np.zeros(0, np.uint8), None, math.inf)
            if error is not None:
                values += error[part] if codec.memory == 1 else error[part] * np.float32(codec.memory or 0)
            raw, decoded = codec.encode(values)
            pieces.append(raw)
            if left is not None:
                np.subtract(values, decoded, out=left[part])
    return Update(np.concatenate(pieces), left, squared)


class Term(NamedTuple):
    """`weight` times a payload, which stands for a lane's values from `start` to `stop`."""

    start: int
    stop: int
    weight: float
    payload: np.ndarray
    read: Reader

    @classmethod
    def of(cls, codec: Codec, start: int, stop: int, weight: float, payload: np.ndarray) -> "Term":
        """Raises ValueError if the payload is not what it should be."""
        return cls(start, stop, weight, payload, codec.reader(payload, stop - start))


def total(terms: Sequence[Term], start: int, stop: int) -> np.ndarray:
    summed = np.zeros(stop - start, np.float32)
    for term in terms:
        low, high = max(start, term.start), min(stop, term.stop)
        if low < high:
            values = term.read(low - term.start, high - term.start)
            summed[low - start : high - start] += values if term.weight == 1 else values * np.float32(term.weight)
    return summed


def sum_share(codec: Codec, terms: Sequence[Term]) -> tuple[np.ndarray, np.ndarray]:
    """The encoded sum of terms that cover one range, and what encoding it lost."""
    start, stop = terms[0].start, terms[0].stop
    pieces, lost = [], np.empty(stop - start, np.float32)
    for part in _stretches(stop - start):
        values = total(terms, start + part.start, start + part.stop)
        raw, decoded = codec.encode(values)
        pieces.append(raw)
        np.subtract(values, decoded, out=lost[part])
    return np.concatenate(pieces), lost


class Result(NamedTuple):
    """All that it takes to move a lane on by one version."""

    recipe: dict[str, Any]
    terms: list[Term]

    def to_bytes(self) -> bytes:
        places = [[term.start, term.stop, term.weight, len(term.payload)] for term in self.terms]
        head = json.dumps([self.recipe, places]).encode()
        head += b" " * (-len(head) % 4)
        return b"".join([struct.pack("<I", len(head)), head, *(term.payload.data for term in self.terms)])

    @classmethod
    def from_bytes(cls, codec: Codec, raw: np.ndarray, length: int) -> "Result":
        """Raises ValueError for anything but a finite result for a lane of this length."""
        try:
            at = 4 + int(raw[:4].view("<u4")[0])
            recipe, places = json.loads(raw[4:at].tobytes())
            terms = []
            for start, stop, weight, size in places[:MAX_TERMS]:
                if not 0 <= start < stop <= length or start % BLOCK or stop % BLOCK or not 0 <= weight <= 1:
                    raise ValueError("a term lies outside its lane")
                terms.append(Term.of(codec, start, stop, weight, raw[at : at + size]))
                at += size
            numbers = {key: float(recipe[key]) for key in ("lr", "momentum", "beta2", "weight_decay")}
            return cls({"kind": recipe["kind"], **numbers}, terms)
        except (TypeError, KeyError, IndexError) as error:
            raise ValueError(f"it is not a result: {error}") from None


class LaneState:
    """A lane's shared state: `values[0]` is its global weights, and the other rows the outer optimizer's."""

    def __init__(self, values: np.ndarray, version: int = 0) -> None:
        self.values, self.version, self.digest = values, version, ""
        self._lock = threading.Lock()

    @staticmethod
    def rows(outer: str) -> int:
        return 3 if outer.startswith("adam") else 2

    def seal(self) -> "LaneState":
        """Sets the digest, once the values are in place."""
        self.digest = f"{self.version}:{xxhash.xxh3_64_hexdigest(self.values.data)}"
        return self

    def to_bytes(self) -> bytes:
        with self._lock:
            return b"".join([self.digest.encode().ljust(32), self.values.data])

    @classmethod
    def from_bytes(cls, raw: np.ndarray, shape: tuple[int, ...]) -> "LaneState":
        digest = raw[:32].tobytes().decode().strip()
        state = cls(raw[32:].view("<f4").reshape(shape), int(digest.partition(":")[0])).seal()
        if state.digest != digest:
            raise ValueError("it does not match its digest")
        return state

    def apply(self, result: Result) -> float:
        """The outer step. Returns the squared norm of the mean update."""
        recipe, squared = result.recipe, 0.0
        kind, lr, mu, beta2, decay = (recipe[k] for k in ("kind", "lr", "momentum", "beta2", "weight_decay"))
        f32, count = np.float32, self.version + 1
        with self._lock:
            for part in _stretches(self.values.shape[1]):
                weights, moment, *rest = self.values[:, part]
                step = total(result.terms, part.start, part.stop)
                squared += float(np.einsum("i,i", step, step))
                if decay and kind == "adamw":
                    weights *= f32(1 - lr * decay)
                elif decay:
                    step += weights * f32(decay)
                moment *= f32(mu)
                if rest:
                    moment += step * f32(1 - mu)
                    rest[0] *= f32(beta2)
                    rest[0] += step * step * f32(1 - beta2)
                    step = moment / f32(1 - mu**count) / (np.sqrt(rest[0] / f32(1 - beta2**count)) + f32(1e-8))
                else:
                    moment += step
                    step = np.add(step, moment * f32(mu), out=step) if kind == "nesterov" else moment
                weights -= step if lr == 1 else step * f32(lr)
            self.version = count
            self.seal()
        return squared
