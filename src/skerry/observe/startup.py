"""What a run records about itself before its first step."""

import platform
import socket
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil
import torch

import skerry
from skerry.config import Config
from skerry.observe import flops
from skerry.report.metrics import FORMAT

if TYPE_CHECKING:
    from skerry.models import Model
    from skerry.parallel import World


def device_name(device: torch.device) -> str:
    if device.type != "cpu":
        return str(torch.get_device_module(device).get_device_name(device))
    try:
        with open("/proc/cpuinfo") as lines:
            return next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    except (OSError, StopIteration):
        return platform.processor() or platform.machine()


def start_fields(config: Config, world: "World") -> dict[str, Any]:
    """The `start` event: all that is known before the slow part of start-up."""
    return {
        "format": FORMAT,
        "project": config.log.project,
        "name": config.log.name or Path(config.run.dir).resolve().name,
        "island": config.diloco.island,
        "config": config.model_dump(mode="json", exclude_none=True),
        "environment": {
            "skerry": skerry.__version__,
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


def ready_fields(config: Config, world: "World", model: "Model") -> dict[str, Any]:
    """The model, mesh, dtypes and peak, for the `ready` event. Collective."""
    precision = "bf16" if model.precision in ("bf16", torch.bfloat16) else "fp32"
    peak, source = flops.peak(world.device, precision, config.log.peak_tflops)
    ranks = world.gather([socket.gethostname(), peak])
    peaks = [peak for _, peak in ranks]
    tensors = model.tensors().values()
    replicate = config.parallel.replicate
    return {
        "model": config.model.name,
        "shape": model.spec.describe(),
        "parameters": sum(tensor.numel() for tensor in tensors),
        "mesh": {"replicate": replicate, "shard": world.dp_size // replicate, "tp": world.tp_size},
        "hosts": [host for host, _ in ranks],
        "device": world.device.type,
        "dtypes": {"compute": precision, "weights": _names({tensor.dtype for tensor in tensors})},
        "compiled": bool(model.compiled),
        "peak_tflops": sum(peaks) if all(peaks) else None,
        "peak_source": source,
    }


def _names(dtypes: set[torch.dtype]) -> str:
    short = {torch.float32: "fp32", torch.bfloat16: "bf16"}
    return "+".join(sorted(short.get(dtype, str(dtype)) for dtype in dtypes))
