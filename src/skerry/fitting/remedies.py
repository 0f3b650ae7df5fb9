"""What would make a run fit, when no micro-batch, checkpointing or offload does."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import TypedDict

from pydantic import JsonValue

from skerry.config import Config
from skerry.config.changes import by_section
from skerry.errors import InputError
from skerry.fitting.choice import options_of, smallest, with_fit_unset
from skerry.fitting.host import as_flags
from skerry.fitting.memory import Footprint
from skerry.models.tuning import tuned
from skerry.parallel.mesh import divisors, mesh_of

# The search for more ranks on which a run fits stops at 16,384 times as many, and keeps TP within one machine.
_MOST_DOUBLINGS = 14
_MOST_TP = 8
_SHORTEST_SEQUENCE = 128
_USUAL_RANK = 16


class Alternative(TypedDict):
    """A way to make a run fit."""

    ranks: int
    settings: dict[str, JsonValue]  # By dotted key.
    peak: float


def _remedies(config: Config, ranks: int) -> Iterator[tuple[int, dict[str, JsonValue]]]:
    """Ever stronger remedies: a count of ranks, and settings by dotted key, of which None unsets one.

    Each setting is on top of those before, and more ranks come last.
    """
    settings: dict[str, JsonValue] = {}
    if config.compute.loss != "auto":
        settings["compute.loss"] = "auto"
        yield ranks, settings
    if config.data.micro_batch_size not in (None, 1):
        settings["data.micro_batch_size"] = 1
        yield ranks, settings
    if config.parallel.replicate != 1:
        settings |= {"parallel.replicate": 1, "parallel.shard": None}
        yield ranks, settings
    if config.compute.activation_checkpoint == "none":
        settings["compute.activation_checkpoint"] = "selective"
        yield ranks, settings
    if config.compute.activation_checkpoint not in (None, "block"):
        settings["compute.activation_checkpoint"] = "block"
        yield ranks, settings

    for doublings in range(_MOST_DOUBLINGS + 1):
        more_ranks = ranks * 2**doublings
        for cp, tp in product(divisors(more_ranks), range(config.parallel.tp, _MOST_TP + 1)):
            if cp < config.parallel.cp or more_ranks % (cp * tp):
                continue
            layout: dict[str, JsonValue] = {}
            if tp != config.parallel.tp:
                layout["parallel.tp"] = tp
            if cp != config.parallel.cp:
                layout["parallel.cp"] = cp
            if layout or more_ranks != ranks:
                layout["parallel.shard"] = None
            data_ranks = more_ranks // (cp * tp)
            if data_ranks > config.data.batch_size:
                layout["data.batch_size"] = data_ranks  # Each needs a row.
            yield more_ranks, settings | layout


def _least_peak(config: Config, footprint: Footprint, ranks: int) -> float:
    """Raises InputError if the model cannot be laid out this way."""
    footprint.spec.check(config)
    return smallest(options_of(config, footprint, mesh_of(config, ranks))).peak


def mildest_alternative(config: Config, footprint: Footprint, ranks: int) -> Alternative | None:
    """It trains the same model on the same sequences, if need be on more ranks."""
    footprint = footprint.with_device(may_offload=False)
    for own_ranks, settings in _remedies(config, ranks):
        with suppress(InputError):
            peak = _least_peak(config.replace(**by_section(settings)), footprint, own_ranks)
            if peak <= footprint.device.usable:
                given: dict[str, JsonValue] = {key: value for key, value in settings.items() if value is not None}
                return Alternative(ranks=own_ranks, settings=given, peak=peak)
    return None


def _ways_to_fit(config: Config, footprint: Footprint, ranks: int) -> Iterator[str]:
    def fits(changed: Config, own: Footprint = footprint) -> bool:
        with suppress(InputError):
            return _least_peak(changed, own, ranks) <= own.device.usable
        return False

    given = {
        "data.micro_batch_size": config.data.micro_batch_size,
        "compute.activation_checkpoint": config.compute.activation_checkpoint,
        "parallel.cpu_offload": config.parallel.cpu_offload,
        "parallel.host_blocks": config.parallel.host_blocks,
        "parallel.host_embedding": config.parallel.host_embedding,
    }
    keys = [key for key, value in given.items() if value is not None]
    if keys and fits(with_fit_unset(config)):
        yield f"with {' and '.join(keys)} left unset"
    elif (other := mildest_alternative(config, footprint, ranks)) is not None:
        words = [f"on {other['ranks']} devices"] if other["ranks"] != ranks else []
        if other["settings"]:
            words.append(f"with {as_flags(other['settings'])}")
        yield " ".join(words)

    device = footprint.device
    if not (device.may_offload or device.is_cpu) and fits(config, footprint.with_device(may_offload=True)):
        yield "on a machine with the host memory for parallel.cpu_offload"

    seq_len = config.data.seq_len // 2
    while seq_len >= _SHORTEST_SEQUENCE and not fits(config.replace(data={"seq_len": seq_len})):
        seq_len //= 2
    if seq_len >= _SHORTEST_SEQUENCE:
        yield f"with --data.seq_len {seq_len}"

    if smaller := smaller_training(config, footprint, ranks):
        yield f"with {as_flags(smaller['settings'])}"


def smaller_training(config: Config, footprint: Footprint, ranks: int) -> Alternative | None:
    """LoRA and a quantised base change the result, so they are only ever suggested.

    A way that needs nothing on the host comes before one that does.
    """
    spec = footprint.spec
    if not (spec.weights or config.lora.rank) or config.compute.float8 or not spec.linears():
        return None
    lora: dict[str, JsonValue] = {} if config.lora.rank else {"lora.rank": _USUAL_RANK}
    ways = [lora] if lora else []
    has_four_bits = spec.counts.packed_bytes < 0.75 * spec.counts.packed
    if not has_four_bits:
        ways.append(lora | {"model.quantize": "nf4"})
    for own, settings in product([footprint.with_device(may_offload=False, host_room=0), footprint], ways):
        with suppress(InputError):
            changed = config.replace(**by_section(settings))
            peak = _least_peak(changed, replace(own, config=changed, spec=tuned(spec.untuned, changed)), ranks)
            if peak <= own.device.usable:
                return Alternative(ranks=ranks, settings=settings, peak=peak)
    return None


def advice(config: Config, footprint: Footprint, ranks: int) -> str:
    """One sentence."""
    ways = [way for way in _ways_to_fit(config, footprint, ranks) if way]
    return f"It would fit {'; or '.join(ways)}." if ways else "Use a smaller model, or larger devices."
