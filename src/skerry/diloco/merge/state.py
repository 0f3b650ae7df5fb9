"""The tensors of the shared state that one rank holds, and its error feedback."""

from collections.abc import Mapping

import numpy as np

from skerry.diloco.merge.codecs.interface import Codec
from skerry.diloco.merge.lanes import Lane
from skerry.diloco.merge.outer import LaneState, Rounding, Update, encode_update
from skerry.diloco.plan.messages import Contribution
from skerry.parallel.world import Channel


class GlobalState:
    """The exchange thread changes it. The training thread reads a lane only while no turn for it is under way."""

    def __init__(self, lanes: list[Lane], codec: Codec, outer: str) -> None:
        self.lanes = lanes
        """Those that this rank owns."""
        self.codec = codec
        rows = LaneState.rows(outer)
        self.states = {lane.index: LaneState(np.zeros((rows, lane.length), np.float32)) for lane in lanes}
        self.errors = {lane.index: np.zeros(lane.length, np.float32) for lane in lanes if codec.memory}
        """What encoding has lost so far. Unlike `states`, it is this island's own."""

    def fragment(self, number: int | None, fragments: int) -> list[Lane]:
        return [lane for lane in self.lanes if lane.fragment(fragments) == number]

    def weights(self) -> dict[int, np.ndarray]:
        """The global weights themselves, not copies."""
        return {index: state.weights for index, state in self.states.items()}

    def digests(self, channel: Channel) -> list[str]:
        """Of all the model's lanes, in order. Collective."""
        own = [(index, state.digest) for index, state in self.states.items()]
        return [digest for _, digest in sorted(pair for pairs in channel.gather(own) for pair in pairs)]

    def encode(self, local_weights: Mapping[int, np.ndarray]) -> dict[int, Update]:
        """The updates of some lanes. The errors stay as they are until `keep_errors`, in case these are not merged."""
        return {
            index: encode_update(self.codec, self.states[index].weights, own, self.errors.get(index))
            for index, own in local_weights.items()
        }

    def keep_errors(self, updates: Mapping[int, Update], own: Contribution, roundings: Mapping[int, Rounding]) -> None:
        """Call once `updates` are merged. `roundings` are of the shares that this island summed."""
        if not self.codec.memory:
            return
        for index, update in updates.items():
            error = update.error
            assert error is not None
            if own.clip < 1:
                error *= np.float32(own.clip)
            if index in roundings:
                # The next mean will take this island's update times its weight, so all of it comes back.
                start, lost = roundings[index]
                error[start : start + len(lost)] += lost / np.float32(own.weight)
            self.errors[index] = error

    def forget_errors(self) -> None:
        for error in self.errors.values():
            error.fill(0)

    def adopt(self, states: Mapping[int, LaneState]) -> None:
        self.states = dict(states)
