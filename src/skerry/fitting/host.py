"""The host memory and the disk that a run needs, and refusing one for which there is too little memory."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import JsonValue

from skerry.config import Config
from skerry.config.changes import by_section
from skerry.config.diloco import USUAL_ROUND
from skerry.errors import InputError
from skerry.models.on_host import bytes_on_host
from skerry.models.spec import ModelSpec
from skerry.optim.size import state_values
from skerry.parallel.mesh import Mesh

HostUse = Literal["outer state", "offloaded", "checkpoint copy"]
FP32 = 4
BF16 = 2
_PROCESS_BYTES = 3e8
"""Python and torch, at their least."""
_CGROUPS = Path("/sys/fs/cgroup")


def _saved_bytes(config: Config, spec: ModelSpec, element: int) -> int:
    is_left_to_base = spec.weights and not config.checkpoint.init_from
    weights = FP32 * spec.counts.trained if is_left_to_base else weight_bytes(spec, element)
    return weights + FP32 * state_values(config.optim, spec) + reference_bytes(config, spec, element)


def reference_bytes(config: Config, spec: ModelSpec, element: int) -> int:
    """DPO keeps the first values of the trained tensors."""
    return element * spec.counts.trained if config.objective.name == "dpo" else 0


def weight_bytes(spec: ModelSpec, element: int) -> int:
    """Trained weights are in fp32, and frozen ones packed or in the precision that a step computes in."""
    counts = spec.counts
    return FP32 * counts.trained + counts.packed_bytes + element * (counts.parameters - counts.trained - counts.packed)


def checkpoint_bytes(config: Config, spec: ModelSpec) -> int:
    """The tensors of one checkpoint, at their most."""
    count: float = _saved_bytes(config, spec, FP32)
    if config.diloco.has_islands:
        from skerry.diloco.merge.footprint import stored_copies  # A plain run does without the whole package.

        count += FP32 * spec.counts.trained * stored_copies(config.diloco)
    return round(count)


def host_memory(config: Config, spec: ModelSpec, mesh: Mesh, islands: int | None) -> dict[HostUse, float]:
    """One rank's bytes, by use, beside what a step computes with. `islands` is None for a plain run."""
    outer_state = 0.0
    if islands:
        from skerry.diloco.merge.footprint import host_bytes

        outer_state = host_bytes(config.diloco, spec, islands, mesh.size)

    # Unlike the outer state, these are not split over replicas.
    element = FP32 if config.compute.precision == "fp32" else BF16
    offloaded = weight_bytes(spec, element) + FP32 * (spec.counts.trained + state_values(config.optim, spec))
    offloaded += reference_bytes(config, spec, element)
    if not config.parallel.cpu_offload:
        offloaded = bytes_on_host(spec, config.parallel.host_blocks, config.parallel.host_embedding, element)
    is_copied = config.checkpoint.enabled and config.checkpoint.asynchronous
    return {
        "outer state": outer_state,
        "offloaded": offloaded / mesh.replica_size,
        "checkpoint copy": _saved_bytes(config, spec, element) / mesh.replica_size if is_copied else 0.0,
    }


class Machine(NamedTuple):
    ranks: int
    """Of all islands that are on it."""
    bytes: float
    on_cpu: bool


def _placed(config: Config, cpu_offload: bool) -> Config:
    """With all the weights on the host, or none."""
    return config.replace(parallel={"cpu_offload": cpu_offload, "host_blocks": None, "host_embedding": None})


def needed_bytes(config: Config, spec: ModelSpec, mesh: Mesh, islands: int | None, machine: Machine) -> float:
    """The least that a machine must have. On a CPU, activations come on top."""
    if machine.on_cpu:  # The weights, gradients and optimizer are on the host, just as if they were offloaded.
        config = _placed(config, cpu_offload=True)
    uses = host_memory(config, spec, mesh, islands)
    uses["checkpoint copy"] /= mesh.replicate  # Only one replica saves.
    return machine.ranks * (_PROCESS_BYTES + sum(uses.values()))


class Saving(NamedTuple):
    settings: dict[str, JsonValue]
    """By dotted key."""
    bytes: float
    """What the machine then needs."""


def _savings(config: Config, spec: ModelSpec, islands: int | None) -> Iterator[tuple[str, JsonValue]]:
    """Dotted key and value of ever more costly settings, each on top of those before."""
    if config.checkpoint.enabled and config.checkpoint.asynchronous:
        yield "checkpoint.asynchronous", False
    diloco = config.diloco
    inner_steps = diloco.inner_steps or USUAL_ROUND
    fragments = min(4, spec.layers, inner_steps)
    if islands and diloco.delay_rule == "carried" and (diloco.fragments or 1) < fragments:
        yield "diloco.fragments", fragments
        if diloco.inner_steps is None:
            yield "diloco.inner_steps", inner_steps
        yield "diloco.delay", inner_steps // fragments


def what_would_fit(config: Config, spec: ModelSpec, mesh: Mesh, islands: int | None, machine: Machine) -> Saving | None:
    settings: dict[str, JsonValue] = {}
    for key, value in _savings(config, spec, islands):
        settings[key] = value
        needed = needed_bytes(config.replace(**by_section(settings)), spec, mesh, islands, machine)
        if needed <= machine.bytes:
            return Saving(settings, needed)
    return None


def as_flags(settings: dict[str, JsonValue]) -> str:
    return " ".join(f"--{key} {str(value).lower()}" for key, value in settings.items())


def _group_limit() -> float:
    """Of this process's control group and those above it, as a container or Slurm sets."""
    limits = [math.inf]
    with suppress(OSError):
        own = Path(Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip())
        for group in (own, *own.parents):
            with suppress(OSError, ValueError):  # It says "max" where there is none.
                limits.append(int((_CGROUPS / group / "memory.max").read_text()))
    return min(limits)


def total_bytes() -> float:
    import psutil

    return min(psutil.virtual_memory().total, _group_limit())


def usable_bytes(ranks_here: int) -> float:
    """What is free on this machine, with its swap, and what the ranks have taken so far."""
    import psutil

    taken = ranks_here * psutil.Process().memory_info().rss
    return min(psutil.virtual_memory().available + taken, _group_limit()) + psutil.swap_memory().free


def this_machine(config: Config, ranks_here: int, on_cpu: bool = False) -> Machine:
    given = config.compute.host_memory_gb
    return Machine(ranks_here, given * 1e9 if given else usable_bytes(ranks_here), on_cpu)


def islands_of(config: Config) -> int | None:
    """The fewest to plan for. None for a plain run."""
    return max(2, config.diloco.min_islands) if config.diloco.has_islands else None


def holds_offloaded(config: Config, spec: ModelSpec, mesh: Mesh, machine: Machine) -> bool:
    return needed_bytes(_placed(config, cpu_offload=True), spec, mesh, islands_of(config), machine) <= machine.bytes


def spare_bytes(config: Config, spec: ModelSpec, mesh: Mesh, machine: Machine) -> float:
    """What each rank could keep of its weights on the host."""
    needed = needed_bytes(_placed(config, cpu_offload=False), spec, mesh, islands_of(config), machine)
    return (machine.bytes - needed) / machine.ranks


def check_memory(config: Config, spec: ModelSpec, mesh: Mesh, ranks_here: int, on_cpu: bool) -> None:
    """Refuses a run that would train until its first save or merge, and then be killed."""
    machine = this_machine(config, ranks_here, on_cpu)
    islands = islands_of(config)
    needed = needed_bytes(config, spec, mesh, islands, machine)
    if needed <= machine.bytes:
        return
    if saving := what_would_fit(config, spec, mesh, islands, machine):
        advice = f"It would fit, at {saving.bytes / 1e9:,.1f} GB, with: {as_flags(saving.settings)}"
    else:
        advice = "No setting would make it fit. Spread the island over more machines, or use a smaller model."
    given = config.compute.host_memory_gb
    source = "by compute.host_memory_gb" if given else "free (compute.host_memory_gb overrules that figure)"
    raise InputError(
        f"this run needs at least {needed / 1e9:,.1f} GB of this machine's memory, "
        f"and has {machine.bytes / 1e9:,.1f} GB {source}. {advice}"
    )
