"""The `log` and `profile` sections."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from skerry.config.section import AT_COMMAS, LocalPath, Section, Text

Diagnostic = Literal["ranks", "hash", "batch", "stats", "layers", "histograms", "nonfinite", "experts"]


class LogConfig(Section):
    """What is measured and where it goes."""

    every: PositiveInt = 10
    """Log metrics every this many steps. The first and the last step are always logged."""
    eval_every: NonNegativeInt | None = None
    """Validate every this many steps. With 0, validate only at the start and the end. The default is a tenth of the run
    for a fine-tune or with `run.patience`, and otherwise 0."""
    prompts: list[Text] = Field(default_factory=list)
    """Prompts to sample from during training. In a run on conversations, each is a user's message."""
    sample_every: NonNegativeInt | None = None
    """Sample every this many steps, as well as at the start and the end. The default is `log.eval_every`."""
    sample_tokens: PositiveInt = 48
    """The most tokens in a sample. Sampling is greedy."""
    level: Literal["debug", "info", "warning", "error"] = "info"
    """The lowest level of message to show."""
    all_ranks: bool = False
    """Show messages from every rank. By default, ranks other than the first show only warnings and errors."""
    project: str = Field("skerry", min_length=1)
    """The project's name, in the report and the trackers."""
    name: str | None = Field(None, min_length=1)
    """The run's name, in the report and the trackers. The default is the run folder's name."""
    trackers: Annotated[list[Literal["jsonl", "csv", "tensorboard", "wandb", "mlflow"]], AT_COMMAS] = Field(
        default_factory=list
    )
    """Where to send metrics, besides `metrics.jsonl`."""
    tracker_timeout: PositiveFloat = 30.0
    """A tracker that is busy for this many seconds counts as stalled. This also limits the wait for trackers at the
    end."""
    peak_tflops: PositiveFloat | None = None
    """One rank's peak TFLOP/s, for computing MFU. By default it is looked up, or measured on a CPU."""
    diagnostics: Annotated[list[Diagnostic], AT_COMMAS] = Field(default_factory=list)
    """Extra things to log: a file for each of the `ranks`, a `hash` of the weights, the `batch`'s ids and targets,
    `stats` of parameters and gradients, the gradient norms of `layers`, `histograms` of logits and activations, a check
    for `nonfinite` values at every step, and the load of all `experts`."""
    diagnostics_every: PositiveInt | None = None
    """Log diagnostics every this many steps. The default is `log.every`."""

    @field_validator("prompts", mode="before")
    @classmethod
    def _one_prompt(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value

    def _problems(self) -> Iterator[str]:
        for key in ("sample_every", "sample_tokens"):
            if key in self.changed() and not self.prompts:
                yield f"log.{key} has nothing to sample from. Set log.prompts, or remove it."
        if self.diagnostics_every and not set(self.diagnostics) - {"ranks", "nonfinite", "experts"}:
            yield (
                "log.diagnostics_every has nothing to pace. "
                "Add hash, batch, stats, layers or histograms to log.diagnostics, or remove it."
            )
        if "tracker_timeout" in self.changed() and not set(self.trackers) - {"jsonl"}:
            yield "log.tracker_timeout needs a tracker. Set log.trackers, or remove it."


_TORCH_OPTIONS = (
    "wait",
    "warmup",
    "active",
    "repeat",
    "memory",
    "record_shapes",
    "with_stack",
    "with_flops",
    "with_modules",
)


class ProfileConfig(Section):
    """Profilers, which write to `profile/` in the run folder."""

    sections: bool = False
    """Time Skerry's own sections of work. This gives a printed tree, a Perfetto trace and an animation of rounds."""
    pyinstrument: bool = False
    """Sample Python's call stack with pyinstrument."""
    snapshot_every: NonNegativeInt = 0
    """Take a snapshot of device memory every this many steps. With 0, none is taken."""
    snapshot_dir: LocalPath | None = None
    """Write snapshots to this folder instead of `profile/`. Their names then include a hash of `run.dir`."""
    all_ranks: bool = False
    """Profile every rank, not only the first."""
    torch: bool = False
    """Run the torch profiler, for a Chrome trace and a table of operators."""
    wait: NonNegativeInt = 1
    """The number of idle steps at the start of each of the torch profiler's cycles."""
    warmup: NonNegativeInt = 2
    """The number of steps in each cycle that are traced and then discarded."""
    active: PositiveInt = 3
    """The number of steps in each cycle that are recorded."""
    repeat: NonNegativeInt = 1
    """The number of cycles. With 0, they repeat until the run ends."""
    memory: bool = False
    """Have the torch profiler record allocations."""
    record_shapes: bool = False
    """Have the torch profiler record the shapes of operators' inputs."""
    with_stack: bool = False
    """Have the torch profiler record Python stacks."""
    with_flops: bool = False
    """Have the torch profiler estimate operators' FLOPs."""
    with_modules: bool = False
    """Have the torch profiler record the module that each operator belongs to."""

    def _problems(self) -> Iterator[str]:
        unused = [f"profile.{key}" for key in self.changed() if key in _TORCH_OPTIONS]
        if unused and not self.torch:
            yield f"{', '.join(unused)} needs the torch profiler. Set profile.torch = true."
        if self.snapshot_dir and not self.snapshot_every:
            yield "profile.snapshot_dir needs an interval. Set profile.snapshot_every."
        if self.all_ranks and not (self.sections or self.pyinstrument or self.snapshot_every or self.torch):
            yield "profile.all_ranks needs a profiler. Set one, such as profile.torch = true."
