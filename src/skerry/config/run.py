"""The `run` section."""

from pydantic import Field, PositiveFloat, PositiveInt

from skerry.config.section import Section

DEFAULT_STEPS = 1000


class RunConfig(Section):
    """Where a run lives and how long it lasts. With several lengths set, the shortest ends it."""

    dir: str = Field("runs/default", min_length=1)
    """The run folder. Each island needs its own."""
    steps: PositiveInt | None = None
    """Length in steps; 1000 when no length is set."""
    tokens: PositiveInt | None = None
    """Length in tokens, summed over all islands."""
    epochs: PositiveFloat | None = None
    """Length in passes over the training data, summed over all islands."""
    seed: int = Field(0, ge=0, lt=2**63)
    """Decides the initial weights and the order of the rows."""
    stop_after: PositiveInt | None = None
    """Save and exit 0 at this step. The schedule still spans the whole length."""
    time_limit: PositiveFloat | None = None
    """Minutes after which to save and stop, as if preempted."""
