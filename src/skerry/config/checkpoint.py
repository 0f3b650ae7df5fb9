"""The `checkpoint` section."""

from pydantic import NonNegativeInt, PositiveInt

from skerry.config.section import Section


class CheckpointConfig(Section):
    """When to save, what to keep and where to resume from."""

    enabled: bool = True
    """Set to false to write no checkpoint at all, not even at the end."""
    every: NonNegativeInt = 1000
    """Steps between saves; 0 saves only at the end."""
    keep: PositiveInt = 3
    """How many of the newest checkpoints to keep."""
    resume: str = "auto"
    """`auto`, `never`, or a checkpoint's path."""
