"""What being an island takes of a host's memory and of its link, from the model's shapes alone."""

from collections import Counter

from skerry.config.diloco import DilocoConfig
from skerry.diloco.log import defaults
from skerry.diloco.log.defaults import ModelSize
from skerry.diloco.log.fragments import LaneSize
from skerry.diloco.log.shares import traffic
from skerry.diloco.merge.codecs import make_codecs
from skerry.diloco.merge.codecs.interface import Codec
from skerry.diloco.merge.lanes import lanes_of
from skerry.diloco.merge.outer import LaneState
from skerry.models.spec import ModelSpec

_FP32 = 4
_LIBRARY_BYTES = 2e7
"""The store's client, on each rank."""


def model_size(config: DilocoConfig, spec: ModelSpec) -> ModelSize:
    lanes = [LaneSize(lane.slot, lane.length) for lane in lanes_of(spec)]
    codecs = make_codecs(config.topk, config.coarseness)
    lengths = Counter(lane.values for lane in lanes)  # A large model has very many lanes, of a few lengths.
    return ModelSize(
        lanes=lanes,
        update_bytes={
            name: sum(count * codec.usual_size(length) for length, count in lengths.items())
            for name, codec in codecs.items()
        },
        state_bytes=_FP32 * LaneState.rows(config.outer) * sum(lane.values for lane in lanes),
    )


def codec_of(config: DilocoConfig) -> Codec:
    name = defaults.codec(config.codec, config.coarseness, config.delay_rule)
    return make_codecs(config.topk, config.coarseness)[name]


def stored_copies(config: DilocoConfig) -> float:
    """The fp32 copies of the trained tensors that an island holds between steps, and so saves."""
    has_buffer = codec_of(config).needs_buffer(config.delay_rule == "zeroband")
    return LaneState.rows(config.outer) + has_buffer + _share_in_flight(config)


def _share_in_flight(config: DilocoConfig) -> float:
    fragments = config.fragments or 1
    if config.delay_rule == "zeroband":
        return 1.0
    # A delay that is left to Skerry hides one merge, and so may reach a little into the next.
    shortest_round = config.inner_steps or config.delay or 1
    merges = 2 if config.delay is None else 1 + max(0, config.delay - 1) * fragments // shortest_round
    return min(1.0, merges / fragments)


def host_bytes(config: DilocoConfig, spec: ModelSpec, islands: int, ranks: int) -> float:
    """Of one of an island's ranks."""
    size = model_size(config, spec)
    codec = codec_of(config).name
    own_update = 2 * size.update_bytes[codec]  # Encoded, and sealed.
    messages = own_update + traffic(size.update_bytes, codec, islands).received
    tensors = _FP32 * sum(lane.values for lane in size.lanes) * stored_copies(config)
    return _LIBRARY_BYTES + (tensors + messages / (config.fragments or 1)) / ranks
