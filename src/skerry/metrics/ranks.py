"""What one rank measures about itself, and how an island's measurements are combined."""

import math
from typing import cast

import psutil
import torch

from skerry.metrics.events import SPLIT
from skerry.metrics.fields import IslandMeasures, Memory, RankMeasures, TimeSplit
from skerry.parallel.device import peak_mib

MIB = 1 << 20


def memory(device: torch.device) -> Memory:
    host = psutil.Process().memory_info().rss / MIB
    if device.type == "cpu":  # The kernel updates the high-water mark lazily.
        return {"peak_mib": round(max(peak_mib(device), host), 1), "host_mib": round(host, 1)}
    backend = torch.get_device_module(device)
    return {
        "peak_mib": round(peak_mib(device), 1),
        "device_mib": round(backend.memory_allocated(device) / MIB, 1),
        "reserved_mib": round(backend.memory_reserved(device) / MIB, 1),
        "host_mib": round(host, 1),
    }


def split(seconds: dict[str, float], wall: float, steps: int) -> TimeSplit:
    """Seconds a step, by kind of work. The parts add up to `step_s`."""
    parts = {name: seconds.get(name, 0.0) for name in SPLIT if name != "other"}
    parts["other"] = max(0.0, wall - sum(parts.values()))
    totals = {"step": wall, **parts}
    return cast(TimeSplit, {f"{name}_s": round(total / steps, 6) for name, total in totals.items()})


def slowest(ranks: list[RankMeasures]) -> tuple[int, float]:
    """The rank that holds the others up, and its lag in seconds a step.

    Whole steps take equally long everywhere, since collectives make the quick ranks wait. Two stretches
    show who is late: fetching data, which has no collective, and reaching the end of the forward pass,
    whose last part has none.
    """
    data = [rank["data_s"] for rank in ranks]
    forward = [rank["data_s"] + rank["forward_s"] for rank in ranks]
    least_data = min(data)
    least_forward = min(forward)
    lags = [
        max(fetched - least_data, forwarded - least_forward) for fetched, forwarded in zip(data, forward, strict=True)
    ]
    longest = max(lags)
    return lags.index(longest), longest


def combine(ranks: list[RankMeasures], hosts: list[str]) -> IslandMeasures:
    """The mean of each time and the largest of each memory figure, with their spread."""
    if len(ranks) == 1:
        return {**ranks[0]}
    figures = cast(list[dict[str, float]], ranks)
    combined = {}
    spread = {}
    for key in figures[0]:
        values = [own[key] for own in figures]
        mean = sum(values) / len(values)
        std = math.sqrt(sum((value - mean) ** 2 for value in values) / len(values))
        combined[key] = max(values) if key.endswith("_mib") else round(mean, 6)
        if any(values):
            spread[key] = [round(value, 6) for value in (min(values), mean, max(values), std)]
    rank, lag = slowest(ranks)
    return {
        **cast(RankMeasures, combined),
        "spread": spread,
        "slowest_rank": rank,
        "slowest_host": hosts[rank],
        "slowest_lag_s": round(lag, 6),
    }
