"""The usual merge through `kernels/merge.cpp`: the entropy codec, Nesterov's step, and the residual in the weights.

NumPy needs some forty passes over a lane for that, and this two. Other merges, and hosts with no C++ compiler, take
NumPy's way, which decodes and steps to the same bits.
"""

import ctypes
import functools
import logging
from collections.abc import Sequence

import numpy as np

from skerry.arithmetic import ceil_div
from skerry.diloco.log.records import OuterStep
from skerry.diloco.merge.codecs import entropy
from skerry.diloco.merge.codecs.entropy import Entropy, Frame
from skerry.errors import InputError

log = logging.getLogger(__name__)


@functools.cache
def kernels() -> ctypes.CDLL | None:
    from skerry.kernels.build import merge_kernels  # It imports torch, which planning does without.

    try:
        library = merge_kernels()
    except InputError as error:
        log.info("Merging takes the host longer, because %s.", error)
        return None
    library.quantise.restype = ctypes.c_double
    library.step.restype = ctypes.c_double
    return library


def _address(array: np.ndarray) -> ctypes.c_void_p:
    assert array.flags.c_contiguous
    return ctypes.c_void_p(array.ctypes.data)


def encode(library: ctypes.CDLL, codec: Entropy, weights: np.ndarray, sent: np.ndarray) -> tuple[np.ndarray, float]:
    """The bytes of one stretch of `weights - sent`, and its squared norm. If that is infinite they mean nothing."""
    assert len(weights) == len(sent)
    steps = np.zeros(ceil_div(len(weights), entropy.BLOCK), np.uint8)
    pairs = np.zeros(len(steps) * entropy.BLOCK // 2, np.int8)
    squared_norm = library.quantise(
        ctypes.c_int64(len(weights)),
        _address(weights),
        _address(sent),
        ctypes.c_float(codec.coarseness),
        _address(entropy.STEPS),
        _address(steps),
        _address(pairs),
    )
    return entropy.frame_bytes(steps, pairs), squared_norm


def step(
    library: ctypes.CDLL,
    rows: np.ndarray,
    outer: OuterStep,
    frames: Sequence[Frame],
    shares: np.ndarray,
    own: int,
    change: np.ndarray,
) -> float:
    """For one stretch, with a frame and an fp32 share for each update. Returns the mean's squared norm.

    `own` numbers this island's update, for which `change` is filled. With -1 it is left alone.
    """
    assert rows.flags.writeable
    pairs = [frame.pairs() for frame in frames]
    addresses = ctypes.c_void_p * len(frames)
    return library.step(
        ctypes.c_int64(rows.shape[1]),
        _address(rows[0]),
        _address(rows[1]),
        ctypes.c_float(outer.lr),
        ctypes.c_float(outer.momentum),
        ctypes.c_float(outer.momentum * outer.rescale),
        ctypes.c_int64(len(frames)),
        addresses(*map(_address, pairs)),
        addresses(*(_address(frame.steps) for frame in frames)),
        _address(shares),
        _address(entropy.STEPS),
        ctypes.c_int64(own),
        _address(change),
    )
