"""Figures as short text for people."""

import math
import re
from typing import Any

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


def table(rows: list[list[Any]]) -> str:
    cells = [["-" if cell is None else printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
