"""Figures as short text for people."""

import math
import re
from typing import Any

MIB = 2**20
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


def size_of(count: float) -> str:
    """Of a count of bytes."""
    mib = count / MIB
    if mib >= 1024:
        return f"{mib / 1024:.1f} GiB"
    if mib >= 10:
        return f"{mib:.0f} MiB"
    if mib >= 1:
        return f"{mib:.1f} MiB"
    return f"{mib * 1024:.0f} KiB"


def duration(seconds: float) -> str:
    # Each bound is where rounding would carry into the next form.
    if seconds < 0.995:
        return f"{seconds:.2f} s"
    if seconds < 9.95:
        return f"{seconds:.1f} s"
    if seconds < 59.5:
        return f"{seconds:.0f} s"
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    if hours >= 48:
        return f"{hours // 24} d {hours % 24} h"
    if hours:
        return f"{hours} h {minute:02} min"
    return f"{minute} min {second:02} s"


def table(rows: list[list[Any]]) -> str:
    """Columns aligned to the left, with a dash for None."""
    cells = [[_cell(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        padded = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append("  ".join(padded).rstrip())
    return "\n".join(lines)


def _cell(value: object) -> str:
    return "-" if value is None else printable(str(value))
