"""What a run records about itself before its first step."""

import platform
import socket

import psutil
import torch

from skerry import kernels
from skerry.config import Config
from skerry.config.changes import sections_of
from skerry.metrics import flops
from skerry.metrics.events import FORMAT
from skerry.metrics.fields import Setup, StartFields
from skerry.models.build import Model
from skerry.parallel.device import DTYPES, cpu_info
from skerry.parallel.world import World
from skerry.version import __version__


def device_name(device: torch.device) -> str:
    if device.type != "cpu":
        return str(torch.get_device_module(device).get_device_name(device))
    return cpu_info().get("model name") or platform.processor() or platform.machine()


def start_fields(config: Config, world: World) -> StartFields:
    return {
        "format": FORMAT,
        "project": config.log.project,
        "name": config.run_name,
        "island": config.diloco.island,
        "config": sections_of(config),
        "environment": {
            "skerry": __version__,
            "torch": str(torch.__version__),
            "python": platform.python_version(),
            "system": f"{platform.system()} {platform.release()} {platform.machine()}",
            "host": socket.gethostname(),
            "device": device_name(world.device),
            "cores": psutil.cpu_count(),
            "threads": torch.get_num_threads(),
            "host_memory_gib": round(psutil.virtual_memory().total / 2**30, 1),
        },
    }


def setup_fields(config: Config, world: World, model: Model) -> Setup:
    """The model, mesh, dtypes and peak, for the `ready` event. Collective."""
    precision = next(name for name, dtype in DTYPES.items() if dtype == model.dtype)
    peak = flops.peak(world.device, precision, config.log.peak_tflops)
    ranks = world.host.gather({"host": socket.gethostname(), "peak": peak.tflops})
    peaks = [rank["peak"] for rank in ranks]
    dtypes = {"compute": precision, "weights": "fp32", "reduction": config.parallel.reduce_dtype}
    if packing := next(iter(model.spec.packings.values()), None):
        dtypes["base"] = packing.format
    return {
        "model": config.model.name,
        "shape": model.spec.describe(),
        "parameters": model.spec.counts.parameters,
        "trained_parameters": model.spec.counts.trained,
        "active_parameters": model.spec.counts.active,
        "mesh": world.mesh.sizes(),
        "hosts": [rank["host"] for rank in ranks],
        "device": world.device.type,
        "dtypes": dtypes,
        "compiled": bool(model.compiled),
        "native_kernels": kernels.enabled(),
        "peak_tflops": sum(peaks) if all(peaks) else None,
        "peak_source": peak.source,
    }
