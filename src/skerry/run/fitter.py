"""Fits a run to its devices before the weights load, and steps down if memory or fp16's range runs out all the same."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, NoReturn

from skerry.config import Config
from skerry.config.compute import Precision
from skerry.errors import InputError, RunError, StartOver
from skerry.fitting import shortage
from skerry.fitting.choice import Option, fastest_within, options_of, smallest
from skerry.fitting.host import as_flags
from skerry.fitting.machine import device_here, doubts_about
from skerry.fitting.memory import Device, Footprint
from skerry.fitting.remedies import advice, smaller_training
from skerry.fitting.shortage import Shortage
from skerry.metrics.fields import FitFields
from skerry.models.spec import ModelSpec
from skerry.parallel.device import is_out_of_memory, reset_peak
from skerry.parallel.world import World
from skerry.run.answering import answer_room
from skerry.run.step import Overflowed
from skerry.text import size_of

log = logging.getLogger(__name__)


class Fitted(NamedTuple):
    config: Config
    """For building the model. What is stored stays unset, since a resume may meet another device."""
    fields: FitFields


def _common_precision(precisions: set[Precision]) -> Precision:
    """Ranks exchange raw bits, so unlike cards in one island must all take what the oldest can do."""
    oldest_first: list[Precision] = ["fp32", "fp16", "bf16"]
    return next(name for name in oldest_first if name in precisions)


class Fitter:
    """It outlives each try at a run. Every rank has one, and all choose alike."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._has_overflowed = False
        self._is_first_try = True

    def _device(self, config: Config, spec: ModelSpec) -> Device:
        """With the least that any rank has."""
        world = self._world
        own = device_here(world.device, config, spec, world.mesh, world.local_size)
        ranks = [Device(*fields) for fields in world.host.gather(own)]
        return own._replace(
            bytes=min(rank.bytes for rank in ranks),
            free=min(rank.free for rank in ranks),
            precision="fp32" if self._has_overflowed else _common_precision({rank.precision for rank in ranks}),
            may_offload=all(rank.may_offload for rank in ranks),
            host_room=min(rank.host_room for rank in ranks),
        )

    def _after_shortage(self, options: list[Option], config: Config, device: Device) -> list[Option]:
        """Machines need not share the run folder, so any rank's record counts."""
        for fields in filter(None, self._world.host.gather(shortage.read(config))):
            options = Shortage(*fields).leaves(options, config, device)
        return options

    def _refuse(self, config: Config, footprint: Footprint, least: float) -> NoReturn:
        device = footprint.device
        need = f"this run needs at least {size_of(least)} on each device"
        free = size_of(device.free)
        ways = advice(config, footprint, self._world.size)
        if config.compute.device_memory_gb:
            raise InputError(f"{need}, and compute.device_memory_gb gives it {free}. {ways}")
        if least <= device.bytes / device.sharers:  # A later try may find it free.
            raise RunError(f"{need}, and only {free} is free. Stop what else uses the device. {ways}")
        if device.sharers > 1:
            raise InputError(f"{need}, and {device.sharers} islands share one, with {free} each. Start fewer. {ways}")
        raise InputError(f"{need}, and {free} is free (compute.device_memory_gb overrules that figure). {ways}")

    def _step_down(self, config: Config, footprint: Footprint, chosen: Option, options: list[Option]) -> NoReturn:
        world = self._world
        device = footprint.device
        record = Shortage.of(chosen, config, device)
        if smallest(record.leaves(options, config, device)).peak >= chosen.peak:
            ways = advice(config, footprint.with_device(free=min(device.free, chosen.peak)), world.size)
            raise RunError(f"the device ran out of memory, with the smallest settings that the config allows. {ways}")
        shortage.write(config, record)
        if world.size == 1:
            log.warning("the device ran out of memory, so the run goes on with smaller settings.")
        raise StartOver("the device ran out of memory", needs_new_ranks=world.size > 1)

    @contextmanager
    def fitting(self, config: Config, spec: ModelSpec, compiled: bool, is_new_run: bool) -> Iterator[Fitted]:
        """Collective. Keep it open while the run is built and trained, and it raises StartOver for a step down."""
        world = self._world
        device = self._device(config, spec)
        footprint = Footprint(config, spec, device, compiled)
        options = options_of(config, footprint, world.mesh)
        if device.is_hopeless(least := smallest(options).peak):
            self._refuse(config, footprint, least)
        left = options if is_new_run else self._after_shortage(options, config, device)
        chosen = fastest_within(left, device.usable)

        if not self._is_first_try:
            reset_peak(world.device)
        elif world.rank == 0:
            for doubt in doubts_about(config, device, world.device):
                log.warning("%s", doubt)
            if chosen.fit.on_host.host_blocks and (smaller := smaller_training(config, footprint, world.size)):
                log.info("Less would come from the host with %s.", as_flags(smaller["settings"]))
            if chosen != fastest_within(options, device.usable):
                log.info("Faster settings ran out of memory. To try them again, delete %s.", shortage.path_for(config))
        self._is_first_try = False

        in_force = chosen.fit.applied_to(config.replace(compute={"precision": device.precision}))
        if config.objective.rewards and not config.objective.answers_at_once:
            at_once = footprint.answers_at_once(in_force, world.mesh, answer_room(config, spec))
            # If memory has run out before, this may have been why.
            at_once = max(1, at_once * len(left) // len(options))
            in_force = in_force.replace(objective={"answers_at_once": at_once})
        try:
            yield Fitted(in_force, chosen.fields(device))
        except Overflowed:
            self._has_overflowed = True
            if world.rank == 0:
                log.warning("this model's values pass fp16's range, so the run goes on in fp32, which is slower.")
            raise StartOver("its values pass fp16's range") from None
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            self._step_down(config, footprint, chosen, options)
