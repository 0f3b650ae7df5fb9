"""A rank's snapshot thread. It stores a copy of the state from the disk, while training and merging go on."""

import logging
import threading
import time
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any

from skerry.diloco.log import effects, snapshots
from skerry.diloco.log.effects import KeepSnapshot
from skerry.diloco.merge.scratch import Scratch
from skerry.diloco.merge.state import GlobalState
from skerry.diloco.transport.lane_files import save_lane
from skerry.diloco.transport.store import Store, drive

log = logging.getLogger(__name__)
_PARTING_SECONDS = 2.0


class SnapshotThread:
    """For the exchange thread, but for `close`."""

    def __init__(self, store: Store, state: GlobalState, scratch: str | None, patience: float) -> None:
        self._store = store
        self._state = state
        self._scratch = scratch
        self._patience = patience
        self._thread: threading.Thread | None = None
        self._superseded = threading.Event()  # Of the latest snapshot's thread.
        self._closed = threading.Event()
        self.uplink_is_free = threading.Event()
        """Cleared while an update goes up, which the other islands are waiting for."""
        self.uplink_is_free.set()

    def keep(self, order: KeepSnapshot, island: str) -> None:
        """An earlier snapshot's share is finished first, or on a slow link none would ever be whole."""
        self._superseded.set()
        if self._thread:
            self._thread.join(_PARTING_SECONDS)
            if self._thread.is_alive():
                return
        copy = Scratch(self._scratch, self._state.states)
        for index, state in self._state.states.items():
            copy.put(index, state.copy())
        share = snapshots.share_of(island, order.sharers, copy.digests)
        steps = snapshots.keep(order.run, order.snapshot, list(copy.digests), share, self._patience)
        self._superseded = threading.Event()
        self._thread = threading.Thread(
            target=self._drive, args=(steps, order, copy, self._superseded), daemon=True, name="skerry-snapshot"
        )
        self._thread.start()

    def _drive(
        self, steps: effects.Steps[None], order: KeepSnapshot, copy: Scratch, superseded: threading.Event
    ) -> None:
        def carry_out(effect: Any) -> Any:
            is_pause = isinstance(effect, effects.Pause)
            if self._closed.is_set() or (is_pause and effect.seconds and superseded.wait(effect.seconds)):
                raise CancelledError
            if isinstance(effect, effects.SaveLane):
                self.uplink_is_free.wait()
                key = order.run.keys.lane(order.snapshot.header, effect.lane)
                return save_lane(self._store, key, copy.get(effect.lane))
            return time.monotonic() if is_pause else self._store.carry_out(effect)

        try:
            with suppress(CancelledError):
                drive(steps, carry_out)
        except OSError as error:
            log.warning("this island cannot store its part of a snapshot: %s. The others will.", error)

    def close(self) -> None:
        """A snapshot that is nearly done gets a moment. Any other is left to the next island to pass its record."""
        self._superseded.set()
        if self._thread:
            self._thread.join(_PARTING_SECONDS)
        self._closed.set()
