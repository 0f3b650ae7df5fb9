"""The layouts that fit some ranks, in the order of their estimated step time."""

from collections.abc import Iterator
from itertools import product
from operator import attrgetter
from typing import NamedTuple, TypedDict

from pydantic import JsonValue

from skerry.config import Config
from skerry.config.changes import dotted
from skerry.errors import InputError
from skerry.fitting.choice import fits_of, on_host_as_given, with_fit_unset
from skerry.fitting.memory import Footprint
from skerry.fitting.speed import Hardware, step_seconds
from skerry.models.spec import ModelSpec
from skerry.parallel.mesh import Mesh, divisors, mesh_of

_SHOWN = 5
_SEARCHED = (
    "parallel.replicate",
    "parallel.shard",
    "parallel.cp",
    "parallel.tp",
    "parallel.ep",
    "data.micro_batch_size",
    "compute.activation_checkpoint",
    "compute.activation_checkpoint_every",
)


class Layout(TypedDict):
    settings: dict[str, JsonValue]
    """By dotted key."""
    peak: float
    relative_time: float
    """Its estimated step time, over the best one's."""


def _meshes(config: Config, spec: ModelSpec, ranks: int, machine_ranks: int) -> Iterator[tuple[Config, Mesh]]:
    for tp, cp, ep in product(divisors(ranks), repeat=3):
        if tp > machine_ranks or ranks % (tp * cp) or (spec.experts or 1) % ep:
            continue
        for replicate in divisors(ranks // (tp * cp)):
            axes = {"replicate": replicate, "shard": ranks // (replicate * cp * tp), "cp": cp, "tp": tp, "ep": ep}
            try:
                laid_out = config.replace(parallel=axes)
                spec.check(laid_out)
                yield laid_out, mesh_of(laid_out, ranks)
            except (InputError, ValueError):
                continue  # The model, the batch or another setting rules it out.


def _variants(config: Config, mesh: Mesh) -> Iterator[Config]:
    """Each kind of checkpointing, with each micro-batch that divides a rank's rows."""
    free = with_fit_unset(config)
    return (fit.applied_to(free) for fit in fits_of(free, mesh, [on_host_as_given(config)]))


def _flags(given: Config, chosen: Config) -> dict[str, JsonValue]:
    """On top of the given config."""
    before = dotted(given.model_dump())
    after = dotted(chosen.model_dump())
    before["compute.activation_checkpoint"] = given.compute.activation_checkpoint or "none"
    return {key: after[key] for key in _SEARCHED if after[key] != before[key]}


class _Candidate(NamedTuple):
    seconds: float
    peak: float
    config: Config


def best_layouts(config: Config, footprint: Footprint, ranks: int, hardware: Hardware) -> list[Layout]:
    """For each of the best few meshes, its best micro-batch and checkpointing. The batch stays as it is."""
    in_order = attrgetter("seconds", "peak")
    found = []
    for laid_out, mesh in _meshes(config, footprint.spec, ranks, hardware.machine_ranks):
        fitting = []
        for variant in _variants(laid_out, mesh):
            peak, reserved = footprint.peak_and_reserved(variant, mesh)
            if reserved <= footprint.device.usable:
                fitting.append(_Candidate(step_seconds(variant, footprint, mesh, hardware), peak, variant))
        if fitting:
            found.append(min(fitting, key=in_order))
    found.sort(key=in_order)
    return [
        Layout(settings=_flags(config, own), peak=peak, relative_time=round(seconds / found[0].seconds, 3))
        for seconds, peak, own in found[:_SHOWN]
    ]
