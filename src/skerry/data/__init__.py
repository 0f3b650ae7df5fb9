"""From files to batches. Only `loader` imports torch, so that checks and `skerry prepare` start quickly."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from skerry.data.loader import Batch, Data, StepBatches, open_data

__all__ = ["Batch", "Data", "StepBatches", "open_data"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from skerry.data import loader

    return getattr(loader, name)
