"""Figures and events as short text for people."""

import math
import re
from typing import Any

from skerry.report.metrics import Event

_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f]")


def printable(words: str) -> str:
    """`words` with no character that could steer a terminal."""
    return _CONTROL.sub("?", words)


def known(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def fixed(value: Any, places: int = 4) -> str:
    return f"{value:.{places}f}" if known(value) else "nan"


def count(value: float) -> str:
    """Three figures and a suffix: 12.3k."""
    rounded = float(f"{value:.3g}")
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if abs(rounded) >= size:
            return f"{rounded / size:g}{suffix}"
    return f"{rounded:g}"


def size(mib: float) -> str:
    if mib >= 1024:
        return f"{mib / 1024:.1f} GiB"
    return f"{mib:.0f} MiB" if mib >= 10 else f"{mib:.1f} MiB" if mib >= 1 else f"{mib * 1024:.0f} KiB"


def duration(seconds: float) -> str:
    if seconds < 59.5:
        return f"{seconds:.2f} s" if seconds < 0.995 else f"{seconds:.{int(seconds < 9.95)}f} s"
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    if hours >= 48:
        return f"{hours // 24} d {hours % 24} h"
    return f"{hours} h {minute:02} min" if hours else f"{minute} min {second:02} s"


def step_status(line: Event, brief: bool) -> str:
    parts = [f"loss {fixed(line['loss'])}"]
    if not brief:
        parts += [f"grad {fixed(line['grad_norm'], 3)}", f"lr {line['lr']:.2e}"]
    parts.append(f"{count(line['tokens_per_s'])} tokens/s")
    if "mfu" in line:
        parts.append(f"MFU {line['mfu']:.0%}")
    if not brief:
        parts.append(size(line["peak_mib"]))
    if line.get("skipped"):
        parts.append(f"{line['skipped']} skipped")
    if line.get("slowest_lag_s", 0) > max(0.01, 0.15 * line["step_s"]):
        parts.append(f"slowest: rank {line['slowest_rank']} on {line['slowest_host']}")
    if line["remaining_s"]:
        parts.append(f"{duration(line['remaining_s'])} left")
    return "  ".join(parts)


def eval_status(line: Event) -> str:
    status = f"step {line['step']}  validation loss {fixed(line['val_loss'])}"
    status += f"  perplexity {fixed(line['val_perplexity'], 2)}"
    return status + (f"  {fixed(line['bits_per_byte'], 3)} bits/byte" if "bits_per_byte" in line else "")


def startup_summary(ready: Event) -> str:
    mesh = " x ".join(f"{name} {ranks}" for name, ranks in ready["mesh"].items())
    ranks = len(ready["hosts"])
    dtypes = ", ".join(f"{dtype} {use}" for use, dtype in ready["dtypes"].items())
    peak = "unknown for this device, so no MFU; set log.peak_tflops"
    if ready["peak_tflops"]:
        peak = f"{ready['peak_tflops']:.4g} TFLOP/s ({ready['peak_source']})"
    native = ", native kernels" if ready.get("native_kernels") else ""
    phases = ", ".join(f"{name} {duration(seconds)}" for name, seconds in ready["phases"].items())
    return (
        f"model     {ready['model']}, {count(ready['parameters'])} parameters\n"
        f"mesh      {ranks} {ready['device']} rank{'s' * (ranks > 1)}: {mesh}\n"
        f"dtypes    {dtypes}; {'compiled' if ready['compiled'] else 'eager'}{native}\n"
        f"peak      {peak}\n"
        f"start-up  {phases}"
    )


def table(rows: list[list[Any]]) -> str:
    cells = [["-" if cell is None else printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
