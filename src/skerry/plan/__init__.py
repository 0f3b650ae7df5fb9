"""A run's memory, FLOPs and traffic, and its best layouts, worked out from its shapes alone."""

import math
from typing import NotRequired, TypedDict

from skerry.config import Config
from skerry.config.compute import Precision
from skerry.diloco.log import shares
from skerry.diloco.merge.footprint import codec_of, model_size
from skerry.diloco.transport.costs import Requests, requests_a_round, terabytes_a_month
from skerry.fitting.host import HostUse, Machine, host_memory, needed_bytes, what_would_fit
from skerry.fitting.memory import Device, DeviceUse
from skerry.fitting.planned import footprint_of, likely_choice, steps_by_config
from skerry.fitting.remedies import Alternative, mildest_alternative, smaller_training
from skerry.fitting.speed import Hardware, attended_in_a_row, step_seconds
from skerry.metrics.fields import FitFields
from skerry.models.spec import ModelSpec
from skerry.parallel.mesh import mesh_of
from skerry.plan.search import Layout
from skerry.plan.worth import Worth


class Traffic(TypedDict):
    """What one island moves in a round, and how long the sending takes on an uplink of `mbit` Mbit/s."""

    islands: int
    mbit: float
    bytes_sent: float
    bytes_received: float
    seconds: float
    terabytes_a_month: float
    """That all the islands download, at a round a minute."""
    requests: NotRequired[Requests]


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
    precision: Precision
    fit: FitFields
    memory: dict[DeviceUse, float]
    host_memory: dict[HostUse, float]
    device: NotRequired[str]
    """Its name, if it is this machine's."""
    device_bytes: int
    fits: bool
    flops_per_step: float
    flops: float | None  # None when the length is in epochs, which only the data could turn into steps.
    round: Traffic
    worth: NotRequired[Worth]
    layouts: NotRequired[list[Layout]]
    would_fit: NotRequired[Alternative]
    smaller_training: NotRequired[Alternative]
    """LoRA or a quantised base, for a run that does not fit or that streams its blocks."""
    host: NotRequired[HostVerdict]


def traffic(config: Config, spec: ModelSpec, ranks: int, islands: int, mbit: float) -> Traffic:
    diloco = config.diloco
    size = model_size(diloco, spec)
    codec = codec_of(diloco).name
    sent, received, mean_codec = shares.traffic(size.update_bytes, codec, islands)
    found = Traffic(
        islands=islands,
        mbit=mbit,
        bytes_sent=sent,
        bytes_received=received,
        seconds=sent * 8e-6 / mbit,
        terabytes_a_month=terabytes_a_month(islands * received, 60),
    )
    if diloco.store:
        means = len(size.lanes) if mean_codec else 0
        found["requests"] = requests_a_round(diloco, size.update_bytes[codec], means, islands, ranks)
    return found


def host_verdict(config: Config, spec: ModelSpec, ranks: int, islands: int, machine: Machine) -> HostVerdict:
    mesh = mesh_of(config, ranks)
    needed = needed_bytes(config, spec, mesh, islands, machine)
    verdict = HostVerdict(ranks=machine.ranks, needed=needed, bytes=machine.bytes, fits=needed <= machine.bytes)
    if not verdict["fits"] and (saving := what_would_fit(config, spec, mesh, islands, machine)):
        verdict["would_fit"] = Alternative(ranks=ranks, settings=saving.settings, peak=saving.bytes)
    return verdict


def device_with(config: Config, device_bytes: int) -> Device:
    """One that is not at hand, and has all its memory free."""
    compute = config.compute
    on_cpu = compute.device == "cpu"
    usual: Precision = "fp32" if on_cpu else "bf16"
    precision = usual if compute.precision == "auto" else compute.precision
    return Device(device_bytes, device_bytes, precision, on_cpu, host_room=0 if on_cpu else math.inf)


def estimated_step_seconds(config: Config, spec: ModelSpec, ranks: int, device: Device, hardware: Hardware) -> float:
    footprint = footprint_of(config, spec, device, ranks)
    mesh = mesh_of(config, ranks)
    return step_seconds(likely_choice(config, footprint, mesh).fit.applied_to(config), footprint, mesh, hardware)


def plan(config: Config, spec: ModelSpec, ranks: int, device: Device, islands: int, mbit: float) -> Plan:
    """For one of `islands` like islands, each with `ranks` devices and an uplink of `mbit` Mbit/s."""
    footprint = footprint_of(config, spec, device, ranks)
    mesh = mesh_of(config, ranks)
    chosen = likely_choice(config, footprint, mesh)
    fitted = chosen.fit.applied_to(config)

    tokens = config.data.batch_size * config.data.seq_len
    flops_per_step = spec.counts.flops(tokens, config.data.batch_size * attended_in_a_row(config, spec))
    steps = steps_by_config(config.run, tokens * islands)

    found = Plan(
        parameters=spec.counts.parameters,
        trained_parameters=spec.counts.trained,
        active_parameters=spec.counts.active,
        mesh=mesh.sizes(),
        precision=device.precision,
        fit=chosen.fields(device),
        memory=footprint.memory(fitted, mesh),
        host_memory=host_memory(fitted, spec, mesh, islands),
        device_bytes=device.bytes,
        fits=chosen.peak <= device.usable,
        flops_per_step=flops_per_step,
        flops=None if steps is None else steps * flops_per_step,
        round=traffic(config, spec, ranks, islands, mbit),
    )
    if not found["fits"]:
        alternative = mildest_alternative(config, footprint, ranks)
        if alternative is not None:
            found["would_fit"] = alternative
    is_short = not found["fits"] or chosen.fit.on_host.host_blocks
    if is_short and (smaller := smaller_training(config, footprint, ranks)):
        found["smaller_training"] = smaller
    return found
