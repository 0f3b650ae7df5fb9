"""Moving the lanes of a snapshot to and from the store."""

from collections.abc import Callable

import numpy as np

from skerry.diloco.log.header import Header
from skerry.diloco.log.keys import RunKeys
from skerry.diloco.merge.outer import DIGEST_BYTES, LaneState, version_of
from skerry.diloco.merge.scratch import Scratch
from skerry.diloco.merge.state import GlobalState
from skerry.diloco.transport import sealing
from skerry.diloco.transport.store import Store
from skerry.diloco.transport.threads import in_parallel

_AT_A_TIME = 2
"""Each takes several copies of a lane in memory."""


def save_lane(store: Store, key: str, state: LaneState) -> int:
    """Returns its bytes."""
    sealed = store.sealer.seal(key, sealing.compressed(state.to_bytes()))
    with store.bytes.paced(len(sealed)):
        store.bucket.put(key, sealed)
    return len(sealed)


def read_lane(store: Store, keys: RunKeys, header: Header, index: int, like: LaneState) -> LaneState:
    """Raises ValueError unless it is what the header says."""
    key = keys.lane(header, index)
    size = DIGEST_BYTES + like.values.nbytes
    sealed = store.get(key, size + size // 128 + 1024)
    if sealed is None:
        raise ValueError(f"{key} is missing")
    raw = sealing.decompressed(store.sealer.open(key, sealed), size)
    values = np.frombuffer(raw, "<f4", offset=DIGEST_BYTES).reshape(like.values.shape)
    state = LaneState(values, version_of(header.lanes[index])).seal()
    if state.digest != header.lanes[index]:
        raise ValueError(f"{key} is not the lane that the snapshot names")
    return state


class SnapshotTransfer:
    """Of a rank's lanes. Its methods raise Unavailable, and keep what they had done by then."""

    def __init__(self, store: Store, state: GlobalState, scratch: str | None, give_up: Callable[[], bool]) -> None:
        self._store = store
        self._state = state
        self._scratch = scratch
        self._give_up = give_up
        self._loading: Scratch | None = None

    def save(self, keys: RunKeys, header: Header) -> int:
        """Stores those that are not there yet. Returns the bytes of all."""
        sizes = self._store.bucket.sizes(keys.lanes(header))

        def save_one(index: int) -> int:
            key = keys.lane(header, index)
            return sizes.get(key) or save_lane(self._store, key, self._state.states[index])

        return sum(in_parallel(save_one, list(self._state.states), _AT_A_TIME, self._give_up))

    def download(self, keys: RunKeys, header: Header) -> str | None:
        """Gets the lanes that differ, to the disk. Returns why not, if one cannot be used."""
        states = self._state.states
        loading = self._loading = self._loading or Scratch(self._scratch, states)
        loading.digests = {index: own for index, own in loading.digests.items() if own == header.lanes[index]}

        def load(index: int) -> None:
            loading.put(index, read_lane(self._store, keys, header, index, states[index]))

        lacking = [index for index in states if loading.digests.get(index, states[index].digest) != header.lanes[index]]
        try:
            in_parallel(load, lacking, _AT_A_TIME, self._give_up)
        except ValueError as error:
            self._loading = None  # A request that is still under way may write to it.
            return str(error)
        return None

    def adopt(self) -> None:
        """Makes what `download` got the state, in place."""
        fetched = self._loading
        assert fetched
        self._state.each(lambda index: self._state.states[index].become(fetched.get(index)), fetched.digests)
        self._loading = None
