"""The `run` section."""

import math

from pydantic import Field, PositiveFloat, PositiveInt

from skerry.config.section import LocalPath, Section

DEFAULT_STEPS = 1000


class RunConfig(Section):
    """Where a run lives and how long it lasts. With several lengths set, the shortest ends it."""

    dir: LocalPath = "runs/default"
    """The run folder. Each island needs its own."""
    steps: PositiveInt | None = None
    """Length in steps. When no length is set, a fine-tune lasts about three epochs, and any other run 1000 steps."""
    tokens: PositiveInt | None = None
    """Length in tokens, summed over all islands."""
    epochs: PositiveFloat | None = None
    """Length in passes over the training data, summed over all islands."""
    seed: int = Field(0, ge=0, lt=2**63)
    """Decides the initial weights and the order of the rows."""
    stop_after: PositiveInt | None = None
    """Save and exit 0 at this step. The schedule still spans the whole length."""
    patience: PositiveInt | None = None
    """Save and exit 0 after this many validations in a row without a better one."""
    time_limit: PositiveFloat | None = None
    """Minutes after which to save and stop, as if preempted."""

    @property
    def step_limit(self) -> int | None:
        """None if the run's length is in tokens or epochs alone."""
        if self.steps is None and not self.tokens and not self.epochs:
            return DEFAULT_STEPS
        return self.steps

    def token_limit(self, rows_per_epoch: int | None, seq_len: int) -> int | None:
        """The shorter of `tokens` and `epochs`. None if neither is set."""
        limits = [self.tokens] if self.tokens else []
        if self.epochs and rows_per_epoch:
            limits.append(math.ceil(self.epochs * rows_per_epoch) * seq_len)
        return min(limits, default=None)
