"""Recorded sections."""

from typing import NamedTuple


class Span(NamedTuple):
    """One stay in a section. `path` joins the enclosing sections with "/"; `start` is in Unix seconds."""

    thread: str
    path: str
    start: float
    seconds: float
