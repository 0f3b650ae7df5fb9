"""The peak that MFU holds a run's FLOPs against."""

import os
import re
import time
import timeit
from contextlib import suppress
from typing import NamedTuple

import torch
import xxhash

from skerry.cache import cache_dir
from skerry.errors import InputError
from skerry.parallel.device import DTYPES, cpu_info
from skerry.parallel.matmul import library_in_use, mm


class Peak(NamedTuple):
    tflops: float | None
    """Of one rank."""
    source: str


# Makers' dense peaks in TFLOP/s for one rank: (pattern, 16 bits, fp32 without TF32). The first match wins.
# Patterns match whole words, so that an A1000 is not taken for an A100, nor an L40 for an L4.
_PEAKS: list[tuple[str, float, float | None]] = [
    (r"gb[23]00", 2500, None),
    (r"b[23]00", 2250, None),
    (r"h200 nvl", 835, 60),
    (r"g?h200", 989, 67),
    (r"h100 nvl", 835, 60),
    (r"h[18]00 pcie", 756, 51),
    (r"h[18]00", 989, 67),
    (r"h20", 148, 44),
    (r"a[18]00", 312, 19.5),
    (r"a40", 149.7, 37.4),
    (r"a30", 165, 10.3),
    (r"a10", 125, 31.2),
    (r"l40s", 362, 91.6),
    (r"l40", 181, 90.5),
    (r"l4", 121, 30.3),
    (r"t4", 65, 8.1),
    (r"v100s", 130, 16.4),
    (r"v100 pcie", 112, 14),
    (r"v100 sxm[23]", 125, 15.7),
    (r"rtx a6000", 154.8, 38.7),
    (r"rtx 5090$", 209.5, 104.8),
    (r"rtx 4090$", 165.2, 82.6),
    (r"rtx 3090$", 71, 35.6),
    (r"mi355x", 2500, 157.3),
    (r"mi3(00|25)x", 1307.4, 163.4),
    (r"mi300a", 980.6, 122.6),
    (r"mi250x", 191.5, 47.9),  # A rank gets one of the card's two dies.
    (r"mi250", 181, 45.3),
    (r"mi210", 181, 45.3),
    (r"mi100", 92.3, 46.1),
]
# Intel's Max series shows either a card or one tile as a device, so its peak goes by compute units.
_INTEL_MAX_GHZ = {"max 1550": 1.6, "max 1100": 1.55}
_INTEL_MAX_FLOPS_A_CLOCK = {"bf16": 512, "fp16": 512, "fp32": 32}


def listed_peak(name: str, precision: str, compute_units: int | None = None) -> float | None:
    """A device's peak in TFLOP/s by its name, or None for one that is unknown or is a slice of a card."""
    words = " ".join(re.findall(r"[a-z0-9]+", name.lower()))
    if re.search(r"\b(mig|laptop)\b", words):
        return None
    for model, ghz in _INTEL_MAX_GHZ.items():
        if "intel" in words and model in words and compute_units:
            return _INTEL_MAX_FLOPS_A_CLOCK[precision] * compute_units * ghz / 1000
    for pattern, narrow, fp32 in _PEAKS:
        if re.search(rf"\b{pattern}\b", words):
            return fp32 if precision == "fp32" else narrow
    return None


def _one_threads_rate(precision: str) -> float:
    """The best TFLOP/s that one thread reaches on a square matmul, in a few tries."""
    size = 768 if precision == "bf16" else 384
    matrix = torch.full((size, size), 0.5, dtype=DTYPES[precision])
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        out = torch.empty_like(matrix)
        seconds: list[float] = []
        while len(seconds) < 16 and sum(seconds) < 0.3:  # Without units for its precision, one try takes longer.
            # By the thread's own clock, so that a busy machine does not pass for a slow one.
            seconds.append(timeit.timeit(lambda: mm(matrix, matrix, out=out), timer=time.thread_time, number=1))
    finally:
        torch.set_num_threads(threads)
    return 2 * size**3 / min(seconds) / 1e12


def measured_peak(precision: str) -> float:
    """The TFLOP/s of this process's threads, were each as fast as one alone has ever been on this kind of CPU.

    Whatever disturbs a measurement lowers it, so the best is kept in the cache, and later starts agree with it.
    """
    rate = _one_threads_rate(precision)
    kind = repr([cpu_info().get("model name"), torch.__version__, precision, library_in_use()])
    with suppress(OSError, InputError):  # Without a cache, this measurement will do.
        record = cache_dir() / f"peak-{xxhash.xxh3_64_hexdigest(kind.encode())}"
        with suppress(FileNotFoundError, ValueError):
            rate = max(rate, float(record.read_text()))
        partial = record.with_suffix(f".{os.getpid()}")
        partial.write_text(repr(rate))
        partial.replace(record)
    return rate * torch.get_num_threads()


def peak(device: torch.device, precision: str, given: float | None) -> Peak:
    if given:
        return Peak(given, "log.peak_tflops")
    if device.type == "cpu":
        return Peak(measured_peak(precision), "measured")
    properties = torch.get_device_module(device).get_device_properties(device)
    listed = listed_peak(properties.name, precision, getattr(properties, "max_compute_units", None))
    may_use_tf32 = precision == "fp32" and torch.get_float32_matmul_precision() != "highest"
    if listed is None or may_use_tf32:
        return Peak(None, "unknown")
    return Peak(listed, "listed")
