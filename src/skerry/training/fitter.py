"""Fits a run to its devices before the weights load, and steps down if memory or fp16's range runs out all the same."""

import json
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

from skerry.checkpoint.keeper import SHORTAGE
from skerry.config import Config
from skerry.config.compute import Precision
from skerry.errors import InputError, RunError, StartOver
from skerry.fitting.choice import fastest_within, options_of, smallest
from skerry.fitting.machine import device_here
from skerry.fitting.memory import Device, Footprint
from skerry.fitting.remedies import advice
from skerry.locks import private
from skerry.metrics.fields import FitFields
from skerry.models.spec import ModelSpec
from skerry.parallel.device import is_out_of_memory
from skerry.parallel.world import World
from skerry.text import size_of
from skerry.training.step import Overflowed

log = logging.getLogger(__name__)
_STEP_DOWN = 0.9
"""After memory has run out, a run plans for at most this share of the peak that did not fit."""
_ABOUT_AS_MUCH = 1.05
"""What is free differs by up to this factor from one start to the next."""


class _Shortage(NamedTuple):
    """A job that ran out of memory, in bytes."""

    planned: float
    free: float
    """When it started."""


class Fitted(NamedTuple):
    config: Config
    """For building the model. What is stored stays unset, since a resume may meet another device."""
    fields: FitFields


def _common_precision(precisions: set[Precision]) -> Precision:
    """Ranks exchange raw bits, so unlike cards in one island must all take what the oldest can do."""
    return next(name for name in ("fp32", "fp16", "bf16") if name in precisions)


class Fitter:
    """It outlives each try at a run. Every rank has one, and all choose alike."""

    def __init__(self, config: Config, world: World) -> None:
        self._world = world
        self._record = Path(config.run.dir) / SHORTAGE
        self._has_overflowed = False

    def _device(self, config: Config, spec: ModelSpec) -> Device:
        """With the least that any rank has."""
        world = self._world
        own = device_here(world.device, config, spec, world.mesh, world.local_size)
        ranks = [Device(*fields) for fields in world.host.gather(own)]
        return own._replace(
            bytes=min(rank.bytes for rank in ranks),
            free=min(rank.free for rank in ranks),
            precision=_common_precision({rank.precision for rank in ranks}),
            may_offload=all(rank.may_offload for rank in ranks),
        )

    def _highest_peak(self, device: Device) -> float:
        """By what has run out of memory before, unless more is free now."""
        highest = math.inf
        with suppress(OSError, ValueError, TypeError):
            shortage = _Shortage(**json.loads(self._record.read_text()))
            if device.free <= _ABOUT_AS_MUCH * shortage.free:
                highest = _STEP_DOWN * shortage.planned
        return min(self._world.host.gather(highest))

    def _refuse(self, config: Config, footprint: Footprint, least: float) -> NoReturn:
        device = footprint.device
        need = f"this run needs at least {size_of(least)} on each device, and {size_of(device.free)} is free"
        ways = advice(config, footprint, self._world.size)
        if least <= device.bytes and not config.compute.device_memory_gb:  # A later try may find it free.
            raise RunError(f"{need}, of {size_of(device.bytes)}. Stop what else uses the device. {ways}")
        raise InputError(f"{need} (compute.device_memory_gb overrules that figure). {ways}")

    @contextmanager
    def fitting(self, config: Config, spec: ModelSpec, compiled: bool, is_new_run: bool) -> Iterator[Fitted]:
        """Collective. Keep it open while the run is built and trained, and it raises StartOver for a step down."""
        world = self._world
        device = self._device(config, spec)
        if self._has_overflowed:
            device = device._replace(precision="fp32")
        config = config.replace(compute={"precision": device.precision})
        footprint = Footprint(config, spec, device, compiled)
        options = options_of(config, footprint, world.mesh)
        least = smallest(options).peak
        if device.is_hopeless(least):
            self._refuse(config, footprint, least)
        chosen = fastest_within(options, device.usable, math.inf if is_new_run else self._highest_peak(device))
        if chosen != fastest_within(options, device.usable):
            log.info("Faster settings have run out of memory before. To try them again, delete %s.", self._record)

        try:
            yield Fitted(chosen.fit.applied_to(config), chosen.fields(device))
        except Overflowed:
            self._has_overflowed = True
            if world.rank == 0:
                log.warning("this model's values pass fp16's range, so the run goes on in fp32, which is slower.")
            raise StartOver("its values pass fp16's range") from None
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            if chosen.peak == least:
                smaller = footprint.with_device(free=min(device.free, least))
                raise RunError(
                    "the device ran out of memory, with the smallest settings that the config allows. "
                    f"Earlier checkpoints are whole. {advice(config, smaller, world.size)}"
                ) from None
            self._write(_Shortage(chosen.peak, device.free))
            if world.size == 1:
                log.warning("the device ran out of memory, so the run goes on with smaller settings.")
            raise StartOver("the device ran out of memory", needs_new_ranks=world.size > 1) from None

    def _write(self, shortage: _Shortage) -> None:
        """Several ranks may at once."""
        partial = private(self._record)
        try:
            partial.write_text(json.dumps(shortage._asdict()))
            partial.replace(self._record)
        except OSError as error:
            raise RunError(
                f"the device ran out of memory, and {self._record} cannot be written to say so: {error.strerror}. "
                "Make room there, or lower data.micro_batch_size."
            ) from None
