"""The `checkpoint` section."""

from collections.abc import Iterator

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from skerry.config.section import LocalPath, Section


class CheckpointConfig(Section):
    """When to save, what to keep and where to resume from."""

    enabled: bool = True
    """Set this to false to write no checkpoints at all, not even at the end."""
    every: NonNegativeInt = 1000
    """Save every this many steps, or set 0 to turn that off. A run always saves when it ends or is stopped."""
    minutes: NonNegativeFloat = 15.0
    """Also save when this many minutes have passed since the last save. Set 0 to turn that off."""
    keep: PositiveInt = 3
    """Keep this many of the newest checkpoints. A few others stay too, such as the last healthy one."""
    keep_every: PositiveInt | None = None
    """Never delete the first checkpoint at or after each multiple of this many steps."""
    keep_best: bool | None = None
    """Save whenever the validation loss is the best so far, and keep the latest such checkpoint. By default this is on
    if the run can overfit or end early: if it fine-tunes, repeats its data or has `run.patience`."""
    resume: str = Field("auto", min_length=1)
    """Where to start: `auto` (the newest checkpoint), `never` (step 0), the run's own `step-N`, or a checkpoint's path
    or URL. Later checkpoints move to `set-aside/`."""
    init_from: str | None = Field(None, min_length=1)
    """Start a new run from the weights in this checkpoint or run folder, at step 0 and with a fresh optimizer."""
    asynchronous: bool = True
    """Copy the state to host memory, and write it to disk while training continues."""
    stage_dir: LocalPath | None = None
    """Write first to this folder on each machine's own disk, and copy to the run folder in the background."""
    remote: str | None = Field(None, min_length=1)
    """Copy each checkpoint to this folder, bucket or other URL. `auto` resumes from there too."""
    patience: NonNegativeFloat = 1.0
    """If the final save fails, or three in a row do, keep trying for this many minutes before the run stops."""

    def _problems(self) -> Iterator[str]:
        unused = [key for key in self.changed() if key not in ("enabled", "resume", "init_from")]
        if unused and not self.enabled:
            yield f"checkpoint.{unused[0]} does nothing with checkpoint.enabled = false. Remove one."
