"""The `checkpoint` section."""

from typing import Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from skerry.config.section import LocalPath, Section


class CheckpointConfig(Section):
    """When to save, what to keep and where to resume from."""

    enabled: bool = True
    """Set to false to write no checkpoint at all, not even at the end."""
    every: NonNegativeInt = 1000
    """Steps between saves; with 0, steps cause none. A run always saves when it ends or is stopped."""
    minutes: NonNegativeFloat = 15.0
    """Also save when this many minutes have passed since the last save; with 0, time causes none."""
    keep: PositiveInt = 3
    """How many of the newest checkpoints to keep. A few others stay too, such as the last healthy one."""
    keep_every: PositiveInt | None = None
    """Keep for good the first checkpoint at or after each multiple of this many steps."""
    keep_best: bool | None = None
    """Save at each validation that is the best so far, and keep the latest such checkpoint. Unset, a run does so if it
    can overfit or end early: if it fine-tunes, repeats its data or has `run.patience`."""
    resume: str = Field("auto", min_length=1)
    """`auto`, `never`, the run's own `step-N`, or a checkpoint's path or URL. What is abandoned is set aside."""
    init_from: str | None = Field(None, min_length=1)
    """A checkpoint or run folder whose weights a new run starts from, at step 0 and with a fresh optimizer."""
    asynchronous: bool = True
    """Copy the state in host memory, and write it while training goes on."""
    stage_dir: LocalPath | None = None
    """A folder on each machine's own disk to write to first. The copy to the run folder is in the background."""
    remote: str | None = Field(None, min_length=1)
    """A folder, a bucket or another URL that gets a copy of each checkpoint. `auto` resumes from there too."""
    patience: NonNegativeFloat = 1.0
    """Minutes to keep trying the last save, or the third in a row to fail, before the run stops."""

    @model_validator(mode="after")
    def _nothing_ignored(self) -> Self:
        unused = [key for key in self.changed() if key not in ("enabled", "resume", "init_from")]
        if unused and not self.enabled:
            raise ValueError(f"checkpoint.{unused[0]} does nothing with checkpoint.enabled = false. Remove one.")
        return self
