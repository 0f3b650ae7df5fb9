"""The memory that this machine has for a run."""

import os
from collections.abc import Iterator

import torch

from skerry.config import Config
from skerry.fitting import host
from skerry.fitting.memory import Device
from skerry.launch.local import RANKS_A_DEVICE
from skerry.models.spec import ModelSpec
from skerry.parallel import device as devices
from skerry.parallel.mesh import Mesh
from skerry.text import size_of

# A run on a CPU leaves the rest of the machine's memory to other programs.
_SHARE_OF_A_HOST = 0.8


def _cpus_share(config: Config, spec: ModelSpec, mesh: Mesh, ranks_here: int) -> float:
    """It goes by all the memory, and not by what is free, so that a resumed run chooses alike and keeps its bits."""
    given = config.compute.host_memory_gb
    whole = given * 1e9 if given else _SHARE_OF_A_HOST * host.total_bytes()
    one_rank = host.Machine(ranks=1, bytes=whole, on_cpu=False)
    beside_a_step = host.needed_bytes(
        config.replace(parallel={"cpu_offload": False}), spec, mesh, host.islands_of(config), one_rank
    )
    return whole / ranks_here - beside_a_step


def device_here(device: torch.device, config: Config, spec: ModelSpec, mesh: Mesh, ranks_here: int) -> Device:
    """For one of this machine's `ranks_here` ranks."""
    on_cpu = device.type == "cpu"
    total = devices.memory_bytes(device)
    sharers = int(os.environ.get(RANKS_A_DEVICE, ranks_here if on_cpu else 1))
    if given := config.compute.device_memory_gb:
        free = given * 1e9
    elif on_cpu:
        free = _cpus_share(config, spec, mesh, sharers)
    else:  # Islands that share a card start together, when all of it still looks free.
        free = min(devices.free_bytes(device), total / sharers)
    precision = devices.precision_on(device, config.compute)
    machine = host.this_machine(config, ranks_here * sharers)
    may_offload = not on_cpu and host.holds_offloaded(config, spec, mesh, machine)
    host_room = 0 if on_cpu else host.spare_bytes(config, spec, mesh, machine)
    return Device(total, free, precision, on_cpu, may_offload, sharers, host_room)


def doubts_about(config: Config, device: Device, real: torch.device) -> Iterator[str]:
    """The settings that were perhaps meant for another machine."""
    compute = config.compute
    if device.free > device.bytes and compute.device_memory_gb:
        yield f"compute.device_memory_gb is {size_of(device.free)}, and the device has only {size_of(device.bytes)}."
    fastest = devices.fastest_precision(real)
    if compute.precision not in ("auto", "fp32", fastest) and fastest != "bf16":
        yield f"this device has no units for compute.precision = {compute.precision!r}, so {fastest} would be faster."
