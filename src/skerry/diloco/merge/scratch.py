"""Lanes that an island keeps on the disk to spare its memory: those of a snapshot that it is fetching or storing."""

import os
import tempfile
import weakref
from collections.abc import Mapping
from contextlib import suppress
from itertools import accumulate

import numpy as np

from skerry.diloco.merge.outer import LaneState, version_of


class Scratch:
    """Its file has no name for a kill to leave behind. Each lane is for one thread at a time."""

    def __init__(self, folder: str | None, like: Mapping[int, LaneState]) -> None:
        self._file = None
        with suppress(OSError):
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        self._shapes = {index: state.values.shape for index, state in like.items()}
        offsets = accumulate((state.values.nbytes for state in like.values()), initial=0)
        self._offsets = dict(zip(like, offsets, strict=False))
        self._in_memory: dict[int, LaneState] = {}  # Those for which the disk has no room.
        self.digests: dict[int, str] = {}
        """Of the lanes that it holds."""

    def put(self, index: int, state: LaneState) -> None:
        written = 0
        with suppress(OSError):
            if self._file:
                written = os.pwrite(self._file.fileno(), state.values.data, self._offsets[index])
        self._in_memory.pop(index, None)
        if written < state.values.nbytes:
            self._in_memory[index] = state
        self.digests[index] = state.digest

    def get(self, index: int) -> LaneState:
        if index in self._in_memory:
            return self._in_memory[index]
        assert self._file
        values = np.empty(self._shapes[index], np.float32)
        os.preadv(self._file.fileno(), [values.data], self._offsets[index])
        state = LaneState(values, version_of(self.digests[index])).seal()
        if state.digest != self.digests[index]:
            raise OSError(f"the disk has not given back lane {index} as it was written")
        return state
