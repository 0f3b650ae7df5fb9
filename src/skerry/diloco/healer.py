"""Fetching the shared state from live peers, in the background, while they go on changing it."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

from skerry.diloco.client import Client, FetchError
from skerry.diloco.keeper import JSON_LIMIT, Keeper, address_of
from skerry.diloco.lanes import Lane
from skerry.diloco.outer import LaneState, Result
from skerry.diloco.server import MAX_PROBE
from skerry.diloco.shared import Card, Shared, from_json

_AT_ONCE = 8


def probe(client: Client, address: str, most: int) -> tuple[float, float]:
    """A link's bytes a second and its round trip, from no more than about `most` bytes."""

    def timed(size: int) -> float:
        started = time.monotonic()
        client.get(address, "probe/", size, size)
        return time.monotonic() - started

    trip, size = min(timed(0) for _ in range(4)), 1 << 16
    while (seconds := max(timed(size) - trip, 1e-4)) < 0.25 and size * 4 <= min(most, MAX_PROBE):
        size *= 4
    return round(size / seconds), round(trip, 4)


def _version(digest: str) -> int:
    return int(digest.partition(":")[0])


class Healer:
    """Works on copies, so that the island's own state stays whole if the donors vanish half-way."""

    def __init__(self, keeper: Keeper, lanes: int, probe_bytes: int) -> None:
        self._keeper, self._lanes, self._probe_bytes = keeper, lanes, probe_bytes
        self.states = dict(keeper.states)
        self.links: dict[str, tuple[float, float]] = {}
        self.reached: Shared | None = None
        self.error: FetchError | None = None
        self._donors: list[Card] = []
        self._thread: threading.Thread | None = None

    def advance(self, donors: list[Card], seconds: float) -> bool:
        """Heals towards these donors for up to `seconds`. True if it has stopped, done or failed."""
        self._donors = donors
        current = self.reached and (self.reached.run, self.reached.digest) == donors[0].state
        if not current and not (self._thread and self._thread.is_alive()):
            self._thread = threading.Thread(target=self._run, daemon=True, name="skerry-heal")
            self._thread.start()
        assert self._thread
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def _run(self) -> None:
        self.reached = None
        try:
            # Every member must be within reach, or taking part would only stall them.
            for donor in self._donors:
                if donor.name not in self.links:
                    self.links[donor.name] = probe(self._keeper.client, donor.addresses[0], self._probe_bytes)
            self.reached, self.error = self._catch_up(), None
        except FetchError as error:
            self.error = error

    def _header(self) -> Shared:
        address = self._donors[0].addresses[0]
        try:
            shared = from_json(Shared, self._keeper.client.get(address, "state/shared", JSON_LIMIT).tobytes())
            if len(list(map(_version, shared.lanes))) != self._lanes:
                raise ValueError("it has another number of lanes")
        except ValueError as error:
            raise FetchError(address, f"its header is bad: {error}") from None
        return shared

    def _catch_up(self) -> Shared:
        """Downloads a few lanes at a time, and in between moves those that it has up to the present."""
        downloaded: set[int] = set()
        tried: set[tuple[int, str]] = set()
        with ThreadPoolExecutor(_AT_ONCE, "skerry-heal") as pool:
            while True:
                shared = self._header()
                wrong = [
                    lane for lane in self._keeper.lanes if self.states[lane.index].digest != shared.lanes[lane.index]
                ]
                if not wrong:
                    return shared
                untried = [lane for lane in wrong if (lane.index, self.states[lane.index].digest) not in tried]
                list(pool.map(self._replay, untried, [shared] * len(untried)))
                stuck = [lane for lane in wrong if self.states[lane.index].digest != shared.lanes[lane.index]]
                # A lane just downloaded may be ahead of the header, which its donor is about to change.
                ahead = [
                    lane
                    for lane in stuck
                    if lane.index in downloaded and self.states[lane.index].version > _version(shared.lanes[lane.index])
                ]
                stuck = [lane for lane in stuck if lane not in ahead]
                tried |= {(lane.index, self.states[lane.index].digest) for lane in stuck}
                list(pool.map(self._download, stuck[:_AT_ONCE]))
                downloaded = (downloaded - {lane.index for lane in ahead}) | {lane.index for lane in stuck[:_AT_ONCE]}
                time.sleep(0.05 * bool(ahead))

    def _donor(self, lane: Lane) -> str:
        donors = self._donors
        return address_of(donors[lane.index % len(donors)], lane)

    def _replay(self, lane: Lane, shared: Shared) -> None:
        keeper, address, state = self._keeper, self._donor(lane), self.states[lane.index]
        limit = keeper.result_limit(lane, 2 * len(shared.book.leases) + len(shared.lost))
        try:
            while state.version < _version(shared.lanes[lane.index]):
                raw = keeper.client.get(address, f"from {lane.index} {state.digest}/", limit)
                if state is keeper.states[lane.index]:
                    state = self.states[lane.index] = LaneState(state.values.copy(), state.version).seal()
                state.apply(Result.from_bytes(keeper.codec, raw, lane.length))
        except ValueError as error:
            raise FetchError(address, f"its result for lane {lane.index} is bad: {error}") from None
        except FetchError as error:
            if not error.lacking:
                raise

    def _download(self, lane: Lane) -> None:
        address, values = self._donor(lane), self.states[lane.index].values
        raw = self._keeper.client.get(address, f"state/{lane.index}", 32 + values.nbytes)
        try:
            self.states[lane.index] = LaneState.from_bytes(raw, values.shape)
        except ValueError as error:
            raise FetchError(address, f"lane {lane.index} is bad: {error}") from None
