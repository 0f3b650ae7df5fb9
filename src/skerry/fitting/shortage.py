"""The record, in a run folder, of the settings with which a job ran out of device memory."""

import json
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter

from skerry.checkpoint.history.history import SHORTAGE
from skerry.config import Config
from skerry.errors import RunError
from skerry.fitting.choice import Option, smallest
from skerry.fitting.memory import Device
from skerry.storage.locks import private

_STEP_DOWN = 0.9
"""After memory has run out, a run plans for at most this share of the peak that did not fit."""
_ABOUT_AS_MUCH = 1.05
"""What is free differs by up to this factor from one start to the next."""


class Shortage(NamedTuple):
    planned: float
    free: float
    """Both in bytes, at the job's start."""
    tokens: int
    """Of a micro-batch."""

    @classmethod
    def of(cls, chosen: Option, config: Config, device: Device) -> "Shortage":
        return cls(chosen.peak, _really_free(device), _tokens(chosen, config))

    def leaves(self, options: list[Option], config: Config, device: Device) -> list[Option]:
        """Those that are still worth a try: one at least, and all if more is free now."""
        if _really_free(device) > _ABOUT_AS_MUCH * self.free:
            return options
        # What the estimate has missed most likely grows with the micro-batch.
        no_larger = [option for option in options if _tokens(option, config) <= self.tokens] or options
        return [option for option in no_larger if option.peak <= _STEP_DOWN * self.planned] or [smallest(no_larger)]


def _really_free(device: Device) -> float:
    """`compute.device_memory_gb` may claim more than there is."""
    return min(device.free, device.bytes)


def _tokens(option: Option, config: Config) -> int:
    return option.fit.micro_batch_size * config.data.seq_len


def path_for(config: Config) -> Path:
    return Path(config.run.dir) / SHORTAGE


def read(config: Config) -> Shortage | None:
    """A damaged record costs no more than running out again, so it counts as none."""
    try:
        return TypeAdapter(Shortage).validate_json(path_for(config).read_bytes())
    except (OSError, ValueError):
        return None


def write(config: Config, shortage: Shortage) -> None:
    """Several ranks may at once."""
    path = path_for(config)
    partial = private(path)
    try:
        partial.write_text(json.dumps(shortage._asdict()))
        partial.replace(path)
    except OSError as error:
        raise RunError(
            f"the device ran out of memory, and {path} cannot be written to say so: {error.strerror}. "
            "Make room there, or lower data.micro_batch_size."
        ) from None
