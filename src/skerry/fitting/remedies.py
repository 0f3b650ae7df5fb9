"""What would make a run fit, when no micro-batch, checkpointing or offload does."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import product
from typing import TypedDict

from pydantic import JsonValue

from skerry.config import Config
from skerry.config.changes import dotted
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


@dataclass(frozen=True)
class _Remedy:
    """A count of ranks, and the keys to change in three sections of the config. None unsets a key."""

    ranks: int
    data: dict[str, JsonValue] = field(default_factory=dict)
    compute: dict[str, JsonValue] = field(default_factory=dict)
    parallel: dict[str, JsonValue] = field(default_factory=dict)

    def applied_to(self, config: Config) -> Config:
        return config.replace(data=self.data, compute=self.compute, parallel=self.parallel)

    def settings(self) -> dict[str, JsonValue]:
        """By dotted key, without the keys that are unset."""
        sections = {"data": self.data, "compute": self.compute, "parallel": self.parallel}
        return {key: value for key, value in dotted(sections).items() if value is not None}


def _remedies(config: Config, ranks: int) -> Iterator[_Remedy]:
    """Ever stronger remedies. Each setting is on top of those before, and more ranks come last."""
    remedy = _Remedy(ranks)
    if config.compute.loss != "auto":
        remedy = replace(remedy, compute={"loss": "auto"})
        yield remedy
    if config.data.micro_batch_size not in (None, 1):
        remedy = replace(remedy, data={"micro_batch_size": 1})
        yield remedy
    if config.parallel.replicate != 1:
        remedy = replace(remedy, parallel={"replicate": 1, "shard": None})
        yield remedy
    if config.compute.activation_checkpoint == "none":
        remedy = replace(remedy, compute=remedy.compute | {"activation_checkpoint": "selective"})
        yield remedy
    if config.compute.activation_checkpoint not in (None, "block"):
        remedy = replace(remedy, compute=remedy.compute | {"activation_checkpoint": "block"})
        yield remedy

    for doublings in range(_MOST_DOUBLINGS + 1):
        more_ranks = ranks * 2**doublings
        for cp, tp in product(divisors(more_ranks), range(config.parallel.tp, _MOST_TP + 1)):
            if cp < config.parallel.cp or more_ranks % (cp * tp):
                continue
            parallel = dict(remedy.parallel)
            if more_ranks != ranks:
                parallel |= {"shard": None}
            if tp != config.parallel.tp:
                parallel |= {"tp": tp, "shard": None}
            if cp != config.parallel.cp:
                parallel |= {"cp": cp, "shard": None}
            data = dict(remedy.data)
            data_ranks = more_ranks // (cp * tp)
            if data_ranks > config.data.batch_size:
                data["batch_size"] = data_ranks  # Each needs a row.
            yield replace(remedy, ranks=more_ranks, data=data, parallel=parallel)


def _least_peak(config: Config, footprint: Footprint, ranks: int) -> float:
    """Raises InputError if the model cannot be laid out this way."""
    footprint.spec.check(config)
    return smallest(options_of(config, footprint, mesh_of(config, ranks))).peak


def mildest_alternative(config: Config, footprint: Footprint, ranks: int) -> Alternative | None:
    """It trains the same model on the same sequences, if need be on more ranks."""
    footprint = footprint.with_device(may_offload=False)
    for remedy in _remedies(config, ranks):
        with suppress(InputError):
            peak = _least_peak(remedy.applied_to(config), footprint, remedy.ranks)
            if peak <= footprint.device.usable:
                return Alternative(ranks=remedy.ranks, settings=remedy.settings(), peak=peak)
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

    spec = footprint.spec
    if spec.weights and not config.lora.rank and not config.compute.float8 and spec.linears():
        with_lora = config.replace(lora={"rank": _USUAL_RANK})
        if fits(with_lora, replace(footprint, config=with_lora, spec=tuned(spec.untuned, with_lora))):
            yield f"with --lora.rank {_USUAL_RANK}"


def advice(config: Config, footprint: Footprint, ranks: int) -> str:
    """One sentence."""
    ways = [way for way in _ways_to_fit(config, footprint, ranks) if way]
    return f"It would fit {'; or '.join(ways)}." if ways else "Use a smaller model, or larger devices."
