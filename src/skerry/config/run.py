"""The `run` section."""

import math

from pydantic import Field, PositiveFloat, PositiveInt

from skerry.config.section import LocalPath, Section

DEFAULT_STEPS = 1000


class RunConfig(Section):
    """Where a run is kept and how long it lasts. If you set several lengths, the shortest one ends the run."""

    dir: LocalPath = "runs/default"
    """The run folder, which holds the checkpoints, metrics and report. Each island needs its own."""
    steps: PositiveInt | None = None
    """The run's length in steps. With no length set, a fine-tune lasts about 3 epochs, and any other run 1000 steps."""
    tokens: PositiveInt | None = None
    """The run's length in tokens, summed over all islands."""
    epochs: PositiveFloat | None = None
    """The run's length in passes over the training data, summed over all islands."""
    seed: int = Field(0, ge=0, lt=2**63)
    """The seed for the initial weights and the order of the data."""
    stop_after: PositiveInt | None = None
    """Save and exit with status 0 at this step. The learning rate schedule still spans the whole run."""
    patience: PositiveInt | None = None
    """Stop early, and exit with status 0, after this many validations in a row without improvement."""
    time_limit: PositiveFloat | None = None
    """Save and stop after this many minutes, as if the job had been preempted."""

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
