"""Choosing the micro-batch, the activation checkpointing and the offload that a config leaves unset."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple, get_args

from skerry.arithmetic import ceil_div
from skerry.config import Config
from skerry.config.compute import Checkpointing
from skerry.fitting.memory import Device, Footprint
from skerry.fitting.speed import USUAL_HARDWARE, step_seconds
from skerry.metrics.fields import FitFields
from skerry.parallel.mesh import Mesh, divisors


class Fit(NamedTuple):
    """The settings that trade speed for memory. They change a step's result only by rounding."""

    micro_batch_size: int
    activation_checkpoint: Checkpointing
    cpu_offload: bool

    def applied_to(self, config: Config) -> Config:
        # A search makes thousands of these, and no validator has a rule that they could break.
        sections = {
            "data": config.data.model_copy(update={"micro_batch_size": self.micro_batch_size}),
            "compute": config.compute.model_copy(update={"activation_checkpoint": self.activation_checkpoint}),
            "parallel": config.parallel.model_copy(update={"cpu_offload": self.cpu_offload}),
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
            cpu_offload=self.fit.cpu_offload,
            planned_mib=round(self.peak / 2**20, 1),
            free_mib=round(device.free / 2**20, 1),
        )


def with_fit_unset(config: Config) -> Config:
    return config.replace(
        data={"micro_batch_size": None},
        compute={"activation_checkpoint": None, "activation_checkpoint_every": 1},
        parallel={"cpu_offload": None},
    )


def fits_of(config: Config, mesh: Mesh, may_offload: bool) -> Iterator[Fit]:
    """All that agree with the keys that are set."""
    rows = ceil_div(config.data.batch_size, mesh.data_size)
    size = config.data.micro_batch_size
    kind = config.compute.activation_checkpoint
    offload = config.parallel.cpu_offload

    sizes = [min(size, rows)] if size else divisors(rows)
    kinds = [kind] if kind else get_args(Checkpointing)
    offloads = [False, True] if offload is None and may_offload else [bool(offload)]
    for settings in product(sizes, kinds, offloads):
        yield Fit(*settings)


def options_of(config: Config, footprint: Footprint, mesh: Mesh) -> list[Option]:
    """Fastest first. Offload comes last whatever its estimate, which leaves out the optimizer's time on the host."""

    def slowness(fit: Fit) -> tuple[bool, float]:
        return fit.cpu_offload, step_seconds(fit.applied_to(config), footprint, mesh, USUAL_HARDWARE)

    fits = sorted(fits_of(config, mesh, footprint.device.may_offload), key=slowness)
    return [Option(fit, *footprint.peak_and_reserved(fit.applied_to(config), mesh)) for fit in fits]


def smallest(options: list[Option]) -> Option:
    return min(options, key=lambda option: option.peak)


def fastest_within(options: list[Option], usable: float) -> Option:
    """If none is within those bytes, the smallest."""
    allowed = [option for option in options if option.peak <= usable]
    # An allocator that waits for the device is still faster than offload.
    on_device = [option for option in allowed if not option.fit.cpu_offload] or allowed
    roomy = [option for option in on_device if option.reserved <= usable] or on_device
    return roomy[0] if roomy else smallest(options)
