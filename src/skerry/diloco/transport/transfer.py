"""Moving the updates and means of a rank's lanes, and applying a merge to those lanes."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np

from skerry.config.diloco import DilocoConfig
from skerry.diloco.log.keys import RunKeys
from skerry.diloco.log.records import Member, Merge, Record, StoredLane, StoredUpdate
from skerry.diloco.merge.codecs.interface import Codec
from skerry.diloco.merge.state import GlobalState
from skerry.diloco.merge.updates import Result, Summand, Update, encode_sum
from skerry.diloco.transport import sealing
from skerry.diloco.transport.peers import Serving, Sources
from skerry.diloco.transport.store import Store
from skerry.diloco.transport.threads import in_parallel

OBJECT_BYTES = 1 << 23
"""An update is cut into objects of about this size: few requests, yet little to send again after a failure."""
_MOST_CONNECTIONS = 32
_ROUNDING = 1e-5
_MOST_GROWTH = 2.0
"""No codec's rounding makes an update this many times larger."""


class _LaneRange(NamedTuple):
    """Lanes that lie side by side in one object."""

    island: str
    key: str
    start: int
    lanes: list[StoredLane]


def _lane_binding(key: str, lane: int) -> str:
    return f"{key}#{lane}"


def _merge_in(record: Record) -> Merge:
    assert record.merge
    return record.merge


class Transfer:
    """For one thread. Its methods raise Unavailable, and keep what they had done by then."""

    def __init__(
        self,
        store: Store,
        sources: Sources,
        serving: Serving | None,
        state: GlobalState,
        config: DilocoConfig,
        give_up: Callable[[], bool] = lambda: False,
    ) -> None:
        self._store = store
        self._sources = sources
        self._serving = serving
        self._state = state
        self._lanes = {lane.index: lane for lane in state.lanes}
        self._connections = config.connections
        self._give_up = give_up
        self.offer("", {})

    def offer(self, id: str, updates: Mapping[int, Update]) -> None:
        """Forgets all that it held for the merge before."""
        self._offer = id
        self._own = updates
        self._uploaded: set[str] = set()
        self._held = {id: {index: update.payload for index, update in updates.items()}}  # By offer and lane.
        self._means: dict[int, np.ndarray] = {}
        if self._serving and updates:  # Until now, slower islands may still have been fetching.
            self._serving.clear()

    def _address(self, members: list[Member], island: str, lane: int) -> str | None:
        addresses = next((member.addresses for member in members if member.name == island), [])
        return addresses[self._lanes[lane].owner(len(addresses))] if addresses else None

    def _opened(self, codec: Codec, lane: int, binding: str, sealed: memoryview) -> np.ndarray:
        payload = np.frombuffer(self._store.sealer.open(binding, sealed), np.uint8)
        codec.check(payload, self._lanes[lane].length)
        return payload

    # ---- Updates

    def upload(self, keys: RunKeys, merge: int) -> list[list[StoredLane]]:
        """Returns the lanes of each object."""
        # A request that was given up on may outlive this offer, and must not see the next one's.
        own = self._own
        offer = self._offer
        uploaded = self._uploaded
        seal = self._store.sealer.seal
        overhead = len(seal("", b""))
        lanes = [StoredLane(index, len(update.payload) + overhead) for index, update in own.items()]
        starts = dict(zip(lanes, accumulate((lane.bytes for lane in lanes), initial=0), strict=False))
        objects = [list(group) for _, group in groupby(lanes, lambda lane: starts[lane] // OBJECT_BYTES)]

        def upload_one(lanes: list[StoredLane]) -> None:
            key = keys.update(merge, offer, lanes[0].lane)
            if key in uploaded:
                return
            sealed = b"".join(seal(_lane_binding(key, lane), own[lane].payload.data) for lane, _ in lanes)
            with self._store.bytes.paced(len(sealed)):
                self._store.bucket.put(key, sealed)
            if self._serving:
                self._serving.add(key, sealed)
            uploaded.add(key)

        in_parallel(upload_one, objects, self._connections, self._give_up)
        return objects

    def fetch_updates(
        self, keys: RunKeys, merge: int, updates: Mapping[str, StoredUpdate], members: list[Member], lanes: set[int]
    ) -> dict[str, str]:
        """Returns why not, by island, for those that have a lane which cannot be used."""
        failures = {}
        spans = []
        for island, update in updates.items():
            try:
                spans += self._spans(island, keys, merge, update, lanes)
            except ValueError as error:
                failures[island] = str(error)

        def fetch_one(span: _LaneRange) -> None:
            update = updates[span.island]
            hold = partial(self._hold_span, span, self._state.codecs[update.codec], self._held.get(update.offer, {}))
            address = self._address(members, span.island, span.lanes[0].lane)
            stop = span.start + sum(own.bytes for own in span.lanes)
            try:
                self._sources.read(address, span.key, span.start, stop, hold)
            except ValueError as error:
                failures[span.island] = str(error)

        in_parallel(fetch_one, spans, min(_MOST_CONNECTIONS, self._connections * len(updates)), self._give_up)
        return failures

    def oversized(self, updates: Mapping[str, StoredUpdate], norms: Mapping[str, float]) -> dict[str, str]:
        """Measures what it holds of these updates. Returns why not, by island, for any that belies its offer."""
        failures = {}
        for island, update in updates.items():
            held = self._held[update.offer]
            squares = [self._state.codecs[update.codec].squared_norm(held[at], self._lanes[at].length) for at in held]
            measured = math.sqrt(sum(squares))
            if measured > _MOST_GROWTH * norms[island] + _ROUNDING:
                failures[island] = f"its norm is at least {measured:.3g}, and its island has said {norms[island]:.3g}"
        return failures

    def _spans(
        self, island: str, keys: RunKeys, merge: int, update: StoredUpdate, wanted: set[int]
    ) -> list[_LaneRange]:
        """Of what is not held yet. Raises ValueError, before any request, for sizes that cannot be right."""
        lacking = wanted - self._held.setdefault(update.offer, {}).keys()
        codec = self._state.codecs.get(update.codec)
        listed = [own.lane for lanes in update.objects for own in lanes]
        if codec is None or len(set(listed)) < len(listed) or not wanted <= set(listed):
            raise ValueError("it is not an update of this fragment")

        spans = []
        for lanes in update.objects:
            key = keys.update(merge, update.offer, lanes[0].lane)
            start = 0
            for is_lacking, group in groupby(lanes, lambda own: own.lane in lacking):
                side_by_side = list(group)
                for lane, size in side_by_side:
                    if size <= 0 or (is_lacking and size > codec.size(self._lanes[lane].length) + sealing.OVERHEAD):
                        raise ValueError(f"its lane {lane} has {size:,} bytes, which no update has")
                if is_lacking:
                    spans.append(_LaneRange(island, key, start, side_by_side))
                start += sum(own.bytes for own in side_by_side)
        return spans

    def _hold_span(self, span: _LaneRange, codec: Codec, held: dict[int, np.ndarray], raw: memoryview) -> None:
        for lane, size in span.lanes:
            held[lane] = self._opened(codec, lane, _lane_binding(span.key, lane), raw[:size])
            raw = raw[size:]

    def _summands(self, merge: Merge, lane: int) -> list[Summand]:
        """Of the updates that are held."""
        summands = []
        for name, weight in merge.weights.items():
            update = merge.updates[name]
            if (payload := self._held[update.offer].get(lane)) is not None:
                summands.append(Summand(self._state.codecs[update.codec], weight, payload))
        return summands

    # ---- Means

    def _mean_codec(self, merge: Merge) -> Codec:
        assert merge.shares
        return self._state.codecs[merge.shares.codec]

    def _sum(self, keys: RunKeys, record: Record, lanes: set[int]) -> tuple[dict[int, np.ndarray], dict[str, str]]:
        """Those lanes' means, and why any island's update is not in one."""
        merge = _merge_in(record)
        failures = self.fetch_updates(keys, record.merge_number, merge.updates, record.members, lanes)
        for island, reason in self.oversized(merge.updates, merge.norms).items():
            failures[island] = reason
            self._held[merge.updates[island].offer] = {}

        def mean_of(lane: int) -> np.ndarray:
            return encode_sum(self._mean_codec(merge), self._summands(merge, lane), self._lanes[lane].length)

        return self._state.each(mean_of, lanes), failures

    def store_means(self, keys: RunKeys, record: Record, lanes: list[int], left_out: set[str]) -> dict[str, str]:
        """As `effects.StoreMeans` says."""
        means, failures = self._sum(keys, record, self._lanes.keys() & lanes)
        if further := {island: reason for island, reason in failures.items() if island not in left_out}:
            return further
        held = self._means

        def store_one(lane: int) -> None:
            key = keys.mean(record.merge_number, lane)
            sealed = self._store.sealer.seal(key, means[lane].data)
            with self._store.bytes.paced(len(sealed)):
                is_the_one = self._store.bucket.create(key, sealed)
            if is_the_one:
                held[lane] = means[lane]
                if self._serving:
                    self._serving.add(key, sealed)

        in_parallel(store_one, list(means), self._connections, self._give_up)
        return {}

    def fetch_means(self, keys: RunKeys, record: Record, lanes: list[int]) -> str | None:
        """Returns why not, if one cannot be had."""
        merge = _merge_in(record)
        assert merge.shares
        summers = merge.shares.summers
        codec = self._mean_codec(merge)
        held = self._means
        problems = {}

        def fetch_one(lane: int) -> None:
            key = keys.mean(record.merge_number, lane)
            size = codec.size(self._lanes[lane].length) + sealing.OVERHEAD
            address = self._address(record.members, summers[lane], lane)
            try:
                held[lane] = self._sources.read(address, key, 0, size, partial(self._opened, codec, lane, key))
            except ValueError as error:
                problems[lane] = f"the mean of lane {lane} in record {record.number} cannot be used: {error}"

        lacking = sorted((self._lanes.keys() & lanes) - held.keys())
        in_parallel(fetch_one, lacking, min(_MOST_CONNECTIONS, 4 * self._connections), self._give_up)
        if problems:  # A mean of all the updates has the same bits wherever it is worked out.
            means, failures = self._sum(keys, record, set(problems))
            if failures:
                return min(problems.values())
            held |= means
        return None

    # ---- The outer step

    def lanes_of(self, merge: int, fragments: int) -> set[int]:
        return {lane.index for lane in self._state.fragment(merge % fragments, fragments)}

    def apply(self, record: Record, me: str | None = None) -> float:
        """Takes the outer step with the updates or means that are held. Returns the mean update's squared norm."""
        merge = _merge_in(record)
        results = {}
        for lane in self._state.fragment(merge.fragment, record.after.fragments) if merge.updates else []:
            if merge.shares:
                summands = [Summand(self._mean_codec(merge), 1.0, self._means[lane.index])]
            else:
                summands = self._summands(merge, lane.index)
                assert len(summands) == len(merge.updates)
            results[lane.index] = Result(merge.outer_step.for_lane(lane.embedding), summands, lane.vectors)

        own = merge.contributions.get(me or "")
        squared_norm = self._state.commit(results, self._own, own if own and own.offer == self._offer else None)
        if me in merge.refused:
            self._state.forget_errors()
        self.offer("", {})
        return squared_norm
