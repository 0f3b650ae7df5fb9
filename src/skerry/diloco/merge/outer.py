"""A lane's shared state, and the outer step.

The step uses NumPy's separately rounded fp32 operations in a fixed order, so that different CPUs get the same bits.
"""

import numpy as np
import xxhash

from skerry.diloco.log.records import OuterStep
from skerry.diloco.merge import fused
from skerry.diloco.merge.codecs.entropy import Entropy, frames_of
from skerry.diloco.merge.landing import Landing
from skerry.diloco.merge.updates import Result, f32, reader_of_sum, squared_norm_of, stretches

DIGEST_BYTES = 32
"""The room for its digest in front of a lane's state."""


def version_of(digest: str) -> int:
    return int(digest.partition(":")[0])


class LaneState:
    def __init__(self, values: np.ndarray, version: int = 0) -> None:
        self.values = values
        """The global weights, the outer momentum and, for Adam, the second moment: a row each."""
        self.version = version
        self.digest = ""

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
        return b"".join([self.digest.encode().ljust(DIGEST_BYTES), self.values.data])

    def become(self, other: "LaneState") -> None:
        self.values[:] = other.values
        self.version = other.version
        self.digest = other.digest

    def apply(self, result: Result, landing: Landing | None = None) -> float:
        """The outer step. Returns the squared norm of the mean update."""
        before = self.weights[result.vectors].copy()
        squared_norm = self._apply_fused(result, landing)
        if squared_norm is None:
            squared_norm = self._apply_any(result, landing)
        if result.step.vector_scale != 1:
            taken_back = (before - self.weights[result.vectors]) * f32(1 - result.step.vector_scale)
            self.weights[result.vectors] += taken_back
            if landing:
                landing.change[result.vectors] += taken_back
        self.seal(self.version + 1)
        return squared_norm

    def _apply_any(self, result: Result, landing: Landing | None) -> float:
        read_mean = reader_of_sum(result.summands, len(self.weights))
        squared_norm = 0.0
        for part in stretches(len(self.weights)):
            mean = read_mean(part.start, part.stop)
            squared_norm += squared_norm_of(mean)
            if landing:
                landing.before_step(part, self.weights[part])
            _outer_step(self.values[:, part], mean, result.step, self.version + 1)
            if landing:
                landing.after_step(part, self.weights[part])
        return squared_norm

    def _apply_fused(self, result: Result, landing: Landing | None) -> float | None:
        """None, with nothing changed, unless it is a merge that the kernel can take."""
        length = len(self.weights)
        step, summands, _ = result
        if step.kind != "nesterov" or step.weight_decay:
            return None
        if not all(isinstance(own.codec, Entropy) for own in summands):
            return None
        own = landing.plain_summand(summands) if landing else -1
        library = fused.kernels()
        if own is None or library is None:
            return None

        change = landing.change if landing else self.weights
        shares = np.array([summand.weight for summand in summands], np.float32)
        frames = [frames_of(summand.payload, length) for summand in summands]
        squared_norm = 0.0
        for part, *alike in zip(stretches(length), *frames, strict=True):
            squared_norm += fused.step(library, self.values[:, part], step, alike, shares, own, change[part])
        return squared_norm


def _outer_step(rows: np.ndarray, gradient: np.ndarray, step: OuterStep, count: int) -> None:
    """In place, as torch's optimizer of that name would take its `count`th step. It overwrites `gradient`."""
    weights, moment = rows[0], rows[1]
    if step.weight_decay and step.kind == "adamw":
        weights *= f32(1 - step.lr * step.weight_decay)
    elif step.weight_decay:
        gradient += weights * f32(step.weight_decay)

    moment *= f32(step.momentum * step.rescale)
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
    weights -= np.multiply(direction, f32(step.lr), out=gradient)
