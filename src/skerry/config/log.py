"""The `log` and `profile` sections."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from skerry.config.section import AT_COMMAS, LocalPath, Section, Text

Diagnostic = Literal["ranks", "hash", "batch", "stats", "layers", "histograms", "nonfinite", "experts"]


class LogConfig(Section):
    """What is measured and where it goes."""

    every: PositiveInt = 10
    """Steps between lines of metrics. The first and the last step are always logged."""
    eval_every: NonNegativeInt | None = None
    """Steps between validations; 0 validates only at the start and the end. Unset, a tenth of the run for a fine-tune
    or with `run.patience`, and otherwise 0."""
    prompts: list[Text] = Field(default_factory=list)
    """To sample from as the model learns. In a run on conversations, each is a user's message."""
    sample_every: NonNegativeInt | None = None
    """Steps between samples, besides those at the start and the end. Unset, `log.eval_every`."""
    sample_tokens: PositiveInt = 48
    """The most tokens of a sample. Each is the likeliest one, and costs a forward pass."""
    level: Literal["debug", "info", "warning", "error"] = "info"
    """The least serious messages to show."""
    all_ranks: bool = False
    """Show messages from every rank. Otherwise the others show only warnings and errors."""
    project: str = Field("skerry", min_length=1)
    """The project's name, in the report and the trackers."""
    name: str | None = Field(None, min_length=1)
    """The run's name, in the report and the trackers. Unset, the run folder's name."""
    trackers: Annotated[list[Literal["jsonl", "csv", "tensorboard", "wandb", "mlflow"]], AT_COMMAS] = Field(
        default_factory=list
    )
    """Where metrics go besides `metrics.jsonl`."""
    tracker_timeout: PositiveFloat = 30.0
    """Seconds before a busy tracker counts as stalled, and the longest wait for trackers at the end."""
    peak_tflops: PositiveFloat | None = None
    """One rank's peak TFLOP/s, for MFU. Unset, it is looked up, or measured on a CPU."""
    diagnostics: Annotated[list[Diagnostic], AT_COMMAS] = Field(default_factory=list)
    """Extra measurements: a file for each of the `ranks`, a `hash` of the weights, the `batch`'s ids and
    targets, parameter and gradient `stats`, gradient norms of `layers`, `histograms` of logits and
    activations, a check for `nonfinite` values at every step, and with each line the load of all `experts`."""
    diagnostics_every: PositiveInt | None = None
    """Steps between diagnostics. Unset, `log.every`."""

    @field_validator("prompts", mode="before")
    @classmethod
    def _one_prompt(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        for key in ("sample_every", "sample_tokens"):
            if key in self.changed() and not self.prompts:
                raise ValueError(f"log.{key} has nothing to sample from. Set log.prompts, or remove it.")
        if self.diagnostics_every and not set(self.diagnostics) - {"ranks", "nonfinite", "experts"}:
            raise ValueError(
                "log.diagnostics_every has nothing to pace. "
                "Add hash, batch, stats, layers or histograms to log.diagnostics, or remove it."
            )
        if "tracker_timeout" in self.changed() and not set(self.trackers) - {"jsonl"}:
            raise ValueError("log.tracker_timeout needs a tracker. Set log.trackers, or remove it.")
        return self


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
    """Profilers. They write to the run's `profile` folder."""

    sections: bool = False
    """Record Skerry's nested sections, for a printed tree, a Perfetto trace and an animation of rounds."""
    pyinstrument: bool = False
    """Sample Python's call stack with pyinstrument."""
    snapshot_every: NonNegativeInt = 0
    """Steps between snapshots of device memory; 0 takes none."""
    snapshot_dir: LocalPath | None = None
    """Where snapshots go instead of the `profile` folder. Their names then have a hash of `run.dir`."""
    all_ranks: bool = False
    """Profile every rank, not only the first."""
    torch: bool = False
    """Run the torch profiler, for a Chrome trace and a table of operators."""
    wait: NonNegativeInt = 1
    """Idle steps at the start of each of the torch profiler's cycles."""
    warmup: NonNegativeInt = 2
    """Steps in a cycle that are traced and thrown away."""
    active: PositiveInt = 3
    """Steps in a cycle that are recorded."""
    repeat: NonNegativeInt = 1
    """Cycles; 0 repeats until the run ends."""
    memory: bool = False
    """Have the torch profiler record allocations."""
    record_shapes: bool = False
    """Have it record operators' input shapes."""
    with_stack: bool = False
    """Have it record Python stacks."""
    with_flops: bool = False
    """Have it estimate operators' FLOPs."""
    with_modules: bool = False
    """Have it record the module that each operator belongs to."""

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        unused = [f"profile.{key}" for key in self.changed() if key in _TORCH_OPTIONS]
        if unused and not self.torch:
            raise ValueError(f"{', '.join(unused)} needs the torch profiler. Set profile.torch = true.")
        if self.snapshot_dir and not self.snapshot_every:
            raise ValueError("profile.snapshot_dir needs an interval. Set profile.snapshot_every.")
        if self.all_ranks and not (self.sections or self.pyinstrument or self.snapshot_every or self.torch):
            raise ValueError("profile.all_ranks needs a profiler. Set one, such as profile.torch = true.")
        return self
