"""A lane's arithmetic: its update, the mean of the islands' updates, and the outer step.

The mean and the step use NumPy's separately rounded fp32 operations in a fixed order, and no reduction,
so that different CPUs get the same bits.
"""

import json
import math
import struct
import threading
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import NamedTuple

import numpy as np
import xxhash

from skerry.diloco.merge.codecs.interface import LARGEST, STRETCH, Codec, Reader
from skerry.diloco.merge.lanes import BLOCK
from skerry.diloco.plan.messages import OuterStep

MAX_SUMMANDS = 1024
DIGEST_BYTES = 32
"""The room for its digest in front of a lane's state."""
f32 = np.float32


def _stretches(count: int, size: int = STRETCH) -> Iterator[slice]:
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def _squared_norm(values: np.ndarray) -> float:
    return float(np.einsum("i,i", values, values))


class Update(NamedTuple):
    payload: np.ndarray
    error: np.ndarray | None
    """What the error feedback becomes if this update is merged."""
    squared_norm: float
    """Infinite, with no payload, if the update is not finite."""


def encode_update(codec: Codec, weights: np.ndarray, own: np.ndarray, error: np.ndarray | None) -> Update:
    """The global `weights` minus the island's `own`, with the error of earlier updates added."""
    new_error = None if error is None else np.empty_like(error)
    pieces = []
    squared_norm = 0.0
    with np.errstate(all="ignore"):
        for part in _stretches(len(weights), codec.stretch):
            values = weights[part] - own[part]
            squared_norm += _squared_norm(values)
            if not squared_norm < LARGEST:
                return Update(np.zeros(0, np.uint8), None, math.inf)
            if error is not None:
                values += error[part] if codec.memory == 1 else error[part] * f32(codec.memory or 0)
            raw, decoded = codec.encode(values)
            pieces.append(raw)
            if new_error is not None:
                np.subtract(values, decoded, out=new_error[part])
    return Update(np.concatenate(pieces), new_error, squared_norm)


class Summand(NamedTuple):
    """`weight` times a payload, which stands for a lane's values from `start` to `stop`."""

    start: int
    stop: int
    weight: float
    payload: np.ndarray
    read: Reader

    @classmethod
    def of(cls, codec: Codec, start: int, stop: int, weight: float, payload: np.ndarray) -> "Summand":
        """Raises ValueError if the payload is not what it should be."""
        return cls(start, stop, weight, payload, codec.reader(payload, stop - start))


def total(summands: Sequence[Summand], start: int, stop: int) -> np.ndarray:
    """Their sum over a range of the lane, in the order given."""
    summed = np.zeros(stop - start, np.float32)
    for summand in summands:
        low = max(start, summand.start)
        high = min(stop, summand.stop)
        if low < high:
            values = summand.read(low - summand.start, high - summand.start)
            summed[low - start : high - start] += values if summand.weight == 1 else values * f32(summand.weight)
    return summed


class Rounding(NamedTuple):
    """What encoding a share of the mean lost."""

    start: int
    lost: np.ndarray


def sum_share(codec: Codec, summands: Sequence[Summand]) -> tuple[Summand, Rounding]:
    """The sum of summands that all cover one range, encoded again."""
    start, stop = summands[0].start, summands[0].stop
    pieces = []
    lost = np.empty(stop - start, np.float32)
    for part in _stretches(stop - start):
        values = total(summands, start + part.start, start + part.stop)
        raw, decoded = codec.encode(values)
        pieces.append(raw)
        np.subtract(values, decoded, out=lost[part])
    return Summand.of(codec, start, stop, 1.0, np.concatenate(pieces)), Rounding(start, lost)


class Result(NamedTuple):
    """All that it takes to move a lane on by one version. The step's rate is the lane's own."""

    step: OuterStep
    summands: list[Summand]

    def to_bytes(self) -> bytes:
        """The length of a JSON head, that head, and the payloads end to end."""
        places = [[own.start, own.stop, own.weight, len(own.payload)] for own in self.summands]
        head = json.dumps([asdict(self.step), places]).encode()
        head += b" " * (-len(head) % 4)  # Keeps fp32 payloads aligned.
        return b"".join([struct.pack("<I", len(head)), head, *(own.payload.data for own in self.summands)])

    @classmethod
    def from_bytes(cls, codec: Codec, raw: np.ndarray, length: int) -> "Result":
        """Raises ValueError for anything but a finite result for a lane of this length."""
        try:
            at = 4 + int(raw[:4].view("<u4")[0])
            step, places = json.loads(raw[4:at].tobytes())
            summands = []
            for start, stop, weight, size in places[:MAX_SUMMANDS]:
                if not 0 <= start < stop <= length or start % BLOCK or stop % BLOCK or not 0 <= weight <= 1:
                    raise ValueError("a term lies outside its lane")
                summands.append(Summand.of(codec, start, stop, weight, raw[at : at + size]))
                at += size
            numbers = {key: float(step[key]) for key in ("lr", "momentum", "beta2", "weight_decay")}
            return cls(OuterStep(kind=step["kind"], **numbers), summands)
        except (TypeError, KeyError, IndexError) as error:
            raise ValueError(f"it is not a result: {error}") from None


def version_of(digest: str) -> int:
    return int(digest.partition(":")[0])


class LaneState:
    """A lane's shared state. One thread changes it; `to_bytes` may be called from any."""

    def __init__(self, values: np.ndarray, version: int = 0) -> None:
        self.values = values
        """The global weights, the outer momentum and, for Adam, the second moment: a row each."""
        self.version = version
        self.digest = ""
        self._lock = threading.Lock()

    @staticmethod
    def rows(outer: str) -> int:
        return 3 if outer.startswith("adam") else 2

    @property
    def weights(self) -> np.ndarray:
        return self.values[0]

    def seal(self, version: int | None = None) -> "LaneState":
        """Sets the digest, once the values are in place."""
        if version is not None:
            self.version = version
        self.digest = f"{self.version}:{xxhash.xxh3_64_hexdigest(self.values.data)}"
        return self

    def copy(self) -> "LaneState":
        return LaneState(self.values.copy(), self.version).seal()

    def to_bytes(self) -> bytes:
        with self._lock:
            return b"".join([self.digest.encode().ljust(DIGEST_BYTES), self.values.data])

    @classmethod
    def from_bytes(cls, raw: np.ndarray, shape: tuple[int, ...]) -> "LaneState":
        digest = raw[:DIGEST_BYTES].tobytes().decode().strip()
        state = cls(raw[DIGEST_BYTES:].view("<f4").reshape(shape), version_of(digest)).seal()
        if state.digest != digest:
            raise ValueError("it does not match its digest")
        return state

    def apply(self, result: Result) -> float:
        """The outer step. Returns the squared norm of the mean update."""
        squared_norm = 0.0
        with self._lock:
            for part in _stretches(self.values.shape[1]):
                mean = total(result.summands, part.start, part.stop)
                squared_norm += _squared_norm(mean)
                _outer_step(self.values[:, part], mean, result.step, self.version + 1)
            self.seal(self.version + 1)
        return squared_norm


def _outer_step(rows: np.ndarray, gradient: np.ndarray, step: OuterStep, count: int) -> None:
    """In place, as torch's optimizer of that name would take its `count`th step. It overwrites `gradient`."""
    weights, moment = rows[0], rows[1]
    if step.weight_decay and step.kind == "adamw":
        weights *= f32(1 - step.lr * step.weight_decay)
    elif step.weight_decay:
        gradient += weights * f32(step.weight_decay)

    moment *= f32(step.momentum)
    if step.kind in ("adam", "adamw"):
        second_moment = rows[2]
        moment += gradient * f32(1 - step.momentum)
        second_moment *= f32(step.beta2)
        second_moment += gradient * gradient * f32(1 - step.beta2)
        spread = np.sqrt(second_moment / f32(1 - step.beta2**count)) + f32(1e-8)
        direction = moment / f32(1 - step.momentum**count) / spread
    else:
        moment += gradient
        direction = moment
        if step.kind == "nesterov":
            direction = np.add(gradient, moment * f32(step.momentum), out=gradient)
    weights -= direction if step.lr == 1 else direction * f32(step.lr)
