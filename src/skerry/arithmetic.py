"""Whole-number arithmetic that Python has no operator for."""

from typing import Any


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple


def attended_keys(length: Any, window: Any) -> Any:
    """Summed over a document's queries, for a window that is no longer than it. It takes arrays too."""
    return window * (window + 1) // 2 + (length - window) * window
