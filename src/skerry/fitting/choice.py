"""Choosing the micro-batch, the activation checkpointing and the use of the host that a config leaves unset."""

from collections.abc import Iterable, Iterator
from itertools import product
from typing import NamedTuple, get_args

from skerry.arithmetic import ceil_div
from skerry.config import Config
from skerry.config.compute import Checkpointing
from skerry.fitting.memory import Device, Footprint
from skerry.fitting.speed import USUAL_HARDWARE, step_seconds
from skerry.metrics.fields import FitFields
from skerry.models.on_host import bytes_on_host, may_leave_embedding
from skerry.parallel.mesh import Mesh, divisors

_STEPS_OF_STREAMING = 32


class OnHost(NamedTuple):
    """Keys of `parallel`. Sorted, they come in the order in which they are tried."""

    cpu_offload: bool
    host_blocks: int
    host_embedding: bool


class Fit(NamedTuple):
    """The settings that trade speed for memory. They change a step's result only by rounding."""

    micro_batch_size: int
    activation_checkpoint: Checkpointing
    on_host: OnHost

    def applied_to(self, config: Config) -> Config:
        # A search makes thousands of these, and no validator has a rule that they could break.
        sections = {
            "data": config.data.model_copy(update={"micro_batch_size": self.micro_batch_size}),
            "compute": config.compute.model_copy(update={"activation_checkpoint": self.activation_checkpoint}),
            "parallel": config.parallel.model_copy(update=self.on_host._asdict()),
        }
        return config.model_copy(update=sections)


class Option(NamedTuple):
    fit: Fit
    peak: float
    """The bytes of the tensors on one rank's device, at their most."""
    reserved: float
    """What the allocator then holds, if it is never to wait for the device."""

    def fields(self, device: Device) -> FitFields:
        return FitFields(
            micro_batch_size=self.fit.micro_batch_size,
            activation_checkpoint=self.fit.activation_checkpoint,
            cpu_offload=self.fit.on_host.cpu_offload,
            host_blocks=self.fit.on_host.host_blocks,
            host_embedding=self.fit.on_host.host_embedding,
            planned_mib=round(self.peak / 2**20, 1),
            free_mib=round(device.free / 2**20, 1),
        )


def with_fit_unset(config: Config) -> Config:
    return config.replace(
        data={"micro_batch_size": None},
        compute={"activation_checkpoint": None, "activation_checkpoint_every": 1},
        parallel=dict.fromkeys(OnHost._fields),
    )


def on_host_as_given(config: Config) -> OnHost:
    parallel = config.parallel
    return OnHost(bool(parallel.cpu_offload), parallel.host_blocks or 0, bool(parallel.host_embedding))


def _ways_on_host(config: Config, footprint: Footprint, mesh: Mesh) -> set[OnHost]:
    """All that agree with the keys that are set, and that the host has room for."""
    parallel = config.parallel
    spec = footprint.spec
    device = footprint.device
    given = on_host_as_given(config)
    ways = {given}
    if parallel.cpu_offload is None and not parallel.streams and device.may_offload:
        ways.add(given._replace(cpu_offload=True))
    if parallel.cpu_offload or mesh.size > 1:
        return ways

    blocks = len(spec.frozen_matrices)
    counts = {blocks * step // _STEPS_OF_STREAMING for step in range(_STEPS_OF_STREAMING + 1)}
    # The embedding goes first, since only a few of its rows are ever copied.
    embedding = may_leave_embedding(spec) if parallel.host_embedding is None else given.host_embedding
    for count in counts if parallel.host_blocks is None else [given.host_blocks]:
        way = OnHost(False, count, embedding)
        if 0 < bytes_on_host(spec, way.host_blocks, way.host_embedding, device.element) <= device.host_room:
            ways.add(way)
    return ways


def fits_of(config: Config, mesh: Mesh, ways_on_host: Iterable[OnHost]) -> Iterator[Fit]:
    """All that agree with the keys that are set."""
    rows = ceil_div(config.data.batch_size, mesh.data_size)
    size = config.data.micro_batch_size
    kind = config.compute.activation_checkpoint
    sizes = [min(size, rows)] if size else divisors(rows)
    kinds = [kind] if kind else get_args(Checkpointing)
    for settings in product(sizes, kinds, ways_on_host):
        yield Fit(*settings)


def options_of(config: Config, footprint: Footprint, mesh: Mesh) -> list[Option]:
    """Fastest first. The host comes last whatever the estimate, since its link may be far slower than the usual."""

    def slowness(fit: Fit) -> tuple[OnHost, float]:
        return fit.on_host, step_seconds(fit.applied_to(config), footprint, mesh, USUAL_HARDWARE)

    fits = sorted(fits_of(config, mesh, _ways_on_host(config, footprint, mesh)), key=slowness)
    return [Option(fit, *footprint.peak_and_reserved(fit.applied_to(config), mesh)) for fit in fits]


def smallest(options: list[Option]) -> Option:
    return min(options, key=lambda option: option.peak)


def fastest_within(options: list[Option], usable: float) -> Option:
    """If none is within those bytes, the smallest."""
    allowed = [option for option in options if option.peak <= usable]
    # An allocator that waits for the device is still faster than offload.
    on_device = [option for option in allowed if not option.fit.on_host.cpu_offload] or allowed
    roomy = [option for option in on_device if option.reserved <= usable] or on_device
    return roomy[0] if roomy else smallest(options)
