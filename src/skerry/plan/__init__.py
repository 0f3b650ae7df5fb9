"""A run's memory, FLOPs and traffic, and its best layouts, worked out from its shapes alone."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Literal, NotRequired, TypedDict

from pydantic import JsonValue

from skerry.arithmetic import ceil_div
from skerry.config import Config
from skerry.config.changes import dotted
from skerry.config.run import RunConfig
from skerry.diloco.merge.footprint import sent_bytes, update_bytes
from skerry.diloco.store.costs import Requests, requests_a_round
from skerry.errors import InputError
from skerry.models.spec import ModelSpec
from skerry.parallel.mesh import divisors, mesh_of
from skerry.plan.memory import BF16, FP32, Device, DeviceUse, Footprint
from skerry.plan.search import Hardware, Layout, attended_in_a_row, best_layouts
from skerry.training.room import HostUse, Machine, host_memory, needed_bytes, what_would_fit

# The search for more ranks on which a run fits stops at 16,384 times as many, and keeps TP within one machine.
_MOST_DOUBLINGS = 14
_MOST_TP = 8


class Traffic(TypedDict):
    """What one island moves in a round, and how long the sending takes on an uplink of `mbit` Mbit/s."""

    islands: int
    mbit: float
    bytes_sent: float
    bytes_received: float
    seconds: float
    requests: NotRequired[Requests]


class Alternative(TypedDict):
    """A way to make a run fit."""

    ranks: int
    settings: dict[str, JsonValue]  # By dotted key.
    peak: float


class HostVerdict(TypedDict):
    """Whether a machine with `ranks` ranks and `bytes` of host memory has enough."""

    ranks: int
    needed: float
    bytes: float
    fits: bool
    would_fit: NotRequired[Alternative]


class Plan(TypedDict):
    """What `skerry plan --json` prints."""

    parameters: int
    trained_parameters: int
    active_parameters: int
    mesh: dict[str, int]
    precision: Literal["fp32", "bf16"]
    memory: dict[DeviceUse, float]
    host_memory: dict[HostUse, float]
    device_bytes: int
    fits: bool
    flops_per_step: float
    flops: float | None  # None when the length is in epochs, which only the data could turn into steps.
    round: Traffic
    layouts: NotRequired[list[Layout]]
    would_fit: NotRequired[Alternative]
    host: NotRequired[HostVerdict]


def traffic(config: Config, spec: ModelSpec, ranks: int, islands: int, mbit: float) -> Traffic:
    diloco = config.diloco
    update = update_bytes(diloco, spec, islands)
    sent = update if diloco.store else sent_bytes(diloco, spec, islands)
    received = update * (islands - 1) if diloco.store else sent
    found = Traffic(islands=islands, mbit=mbit, bytes_sent=sent, bytes_received=received, seconds=sent * 8e-6 / mbit)
    if diloco.store:
        found["requests"] = requests_a_round(diloco, update, islands, ranks)
    return found


def host_verdict(config: Config, spec: ModelSpec, ranks: int, islands: int, machine: Machine) -> HostVerdict:
    mesh = mesh_of(config, ranks)
    needed = needed_bytes(config, spec, mesh, islands, machine)
    verdict = HostVerdict(ranks=machine.ranks, needed=needed, bytes=machine.bytes, fits=needed <= machine.bytes)
    if not verdict["fits"] and (saving := what_would_fit(config, spec, mesh, islands, machine)):
        verdict["would_fit"] = Alternative(ranks=ranks, settings=saving.settings, peak=saving.bytes)
    return verdict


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
    if config.data.micro_batch_size != 1:
        remedy = replace(remedy, data={"micro_batch_size": 1})
        yield remedy
    if config.parallel.replicate != 1:
        remedy = replace(remedy, parallel={"replicate": 1, "shard": None})
        yield remedy
    if config.compute.activation_checkpoint == "none":
        remedy = replace(remedy, compute=remedy.compute | {"activation_checkpoint": "selective"})
        yield remedy
    if config.compute.activation_checkpoint != "block":
        remedy = replace(remedy, compute=remedy.compute | {"activation_checkpoint": "block"})
        yield remedy

    for doublings in range(_MOST_DOUBLINGS + 1):
        more_ranks = ranks * 2**doublings
        for cp, tp in product(divisors(more_ranks), range(config.parallel.tp, _MOST_TP + 1)):
            if cp < config.parallel.cp or more_ranks % (cp * tp):
                continue
            parallel = dict(remedy.parallel)
            if more_ranks != ranks or tp != config.parallel.tp:
                parallel |= {"tp": tp, "shard": None}
            if cp != config.parallel.cp:
                parallel |= {"cp": cp, "shard": None}
            data = dict(remedy.data)
            data_ranks = more_ranks // (cp * tp)
            if data_ranks > config.data.batch_size:
                data["batch_size"] = data_ranks  # Each needs a row.
            yield replace(remedy, ranks=more_ranks, data=data, parallel=parallel)


def _mildest_alternative(config: Config, footprint: Footprint, ranks: int) -> Alternative | None:
    for remedy in _remedies(config, ranks):
        try:
            changed = remedy.applied_to(config)
            footprint.spec.check(changed)
            peak = footprint.memory(changed, mesh_of(changed, remedy.ranks))["peak"]
        except InputError:
            continue  # The model cannot be laid out this way.
        if footprint.device.holds(peak):
            return Alternative(ranks=remedy.ranks, settings=remedy.settings(), peak=peak)
    return None


def _steps(run: RunConfig, tokens_per_step: int) -> int | None:
    if run.step_limit:
        return run.step_limit
    if run.tokens:
        return ceil_div(run.tokens, tokens_per_step)
    return None


def _footprint(config: Config, spec: ModelSpec, device_bytes: int) -> Footprint:
    compute = config.compute
    on_cpu = compute.device == "cpu"
    in_fp32 = compute.precision == "fp32" or (on_cpu and compute.precision == "auto")
    return Footprint(config, spec, Device(device_bytes, FP32 if in_fp32 else BF16, on_cpu))


def layouts(config: Config, spec: ModelSpec, ranks: int, device_bytes: int, hardware: Hardware) -> list[Layout]:
    return best_layouts(config, _footprint(config, spec, device_bytes), ranks, hardware)


def plan(config: Config, spec: ModelSpec, ranks: int, device_bytes: int, islands: int, mbit: float) -> Plan:
    """For one of `islands` like islands, each with `ranks` devices and an uplink of `mbit` Mbit/s."""
    footprint = _footprint(config, spec, device_bytes)
    mesh = mesh_of(config, ranks)
    device_memory = footprint.memory(config, mesh)

    tokens = config.data.batch_size * config.data.seq_len
    flops_per_step = spec.flops(tokens, config.data.batch_size * attended_in_a_row(config, spec))
    steps = _steps(config.run, tokens * islands)

    found = Plan(
        parameters=spec.parameters,
        trained_parameters=spec.trained_parameters,
        active_parameters=spec.active_parameters,
        mesh=mesh.sizes(),
        precision="fp32" if footprint.device.element == FP32 else "bf16",
        memory=device_memory,
        host_memory=host_memory(config, spec, mesh, islands),
        device_bytes=device_bytes,
        fits=footprint.device.holds(device_memory["peak"]),
        flops_per_step=flops_per_step,
        flops=None if steps is None else steps * flops_per_step,
        round=traffic(config, spec, ranks, islands, mbit),
    )
    if not found["fits"]:
        alternative = _mildest_alternative(config, footprint, ranks)
        if alternative is not None:
            found["would_fit"] = alternative
    return found
