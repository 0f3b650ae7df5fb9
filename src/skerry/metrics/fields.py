"""The fields of the `start`, `ready`, `step`, `eval` and `sample` events, as they are written.

A field that ends in `_s` is in seconds, and one that ends in `_mib` in MiB.
"""

from collections.abc import Mapping
from typing import NotRequired, TypedDict

from skerry.metrics.events import Counters


class Environment(TypedDict):
    skerry: str
    torch: str
    python: str
    system: str
    host: str
    device: str
    cores: int | None
    threads: int
    host_memory_gib: float


class StartFields(TypedDict):
    """All that is known before the slow part of start-up."""

    format: int
    project: str
    name: str
    island: str | None
    config: Mapping[str, object]
    environment: Environment


class Setup(TypedDict):
    """What start-up has built."""

    model: str
    shape: Mapping[str, object]
    parameters: int
    trained_parameters: int
    active_parameters: int
    """Those that one token meets."""
    mesh: dict[str, int]
    """The ranks along each axis."""
    hosts: list[str]
    """By rank."""
    device: str
    dtypes: dict[str, str]
    """By use: compute, weights and reduction."""
    compiled: bool
    native_kernels: bool
    peak_tflops: float | None
    """Of the whole island."""
    peak_source: str


class FitFields(TypedDict):
    """The settings that trade speed for memory, as they were given or chosen, and what they were chosen by."""

    micro_batch_size: int
    activation_checkpoint: str
    cpu_offload: bool
    host_blocks: NotRequired[int]
    host_embedding: NotRequired[bool]
    planned_mib: float
    """The peak of a rank's tensors."""
    free_mib: float
    """On the device that had least."""


class ReadyFields(Setup):
    fit: FitFields
    step: int
    steps: int
    phases: dict[str, float]
    """The seconds that each part of start-up took."""
    restart_s: NotRequired[float]


class Preferences(TypedDict, total=False):
    """Under DPO. Each is a mean over pairs."""

    accuracy: float
    """The share in which the chosen answer has gained more on the reference than the rejected one has."""
    margin: float
    """By how much, times beta."""
    chosen_log_prob: float
    rejected_log_prob: float


class Rollouts(TypedDict, total=False):
    """Under GRPO. `batch.Outcome` describes most of them."""

    reward: float
    rewards: dict[str, float]
    answer_tokens: float
    cut_off: float
    flat_groups: float
    entropy: float
    mismatch: float
    """The mean difference between a token's log-probabilities in the sampler and in training."""
    answers_per_s: float


class Progress(Preferences, Rollouts):
    """The steps since the line before. `loss`, `perplexity` and `grad_norm` are those of the last one."""

    loss: float
    loss_max: float | None
    perplexity: float | None
    grad_norm: float
    tokens_per_s: float
    targets_per_s: float
    """Of the tokens that carry loss."""
    remaining_s: float
    skipped: NotRequired[int]


class Utilisation(TypedDict):
    tflops: float
    mfu: NotRequired[float]


class TimeSplit(TypedDict):
    """The mean time of a step, and its part in each kind of work of `events.SPLIT`."""

    step_s: float
    data_s: float
    sample_s: float
    reward_s: float
    forward_s: float
    backward_s: float
    optimizer_s: float
    merge_s: float
    checkpoint_s: float
    eval_s: float
    other_s: float


class Memory(TypedDict):
    peak_mib: float
    device_mib: NotRequired[float]
    reserved_mib: NotRequired[float]
    host_mib: float


class RankMeasures(TimeSplit, Memory):
    """What one rank measures about itself."""


class IslandMeasures(RankMeasures, total=False):
    """The mean of each time over the ranks, the largest of each memory figure, and how several ranks differ."""

    spread: dict[str, list[float]]
    """For each measure, its least, mean, most and standard deviation."""
    slowest_rank: int
    slowest_host: str
    slowest_lag_s: float


class Training(Progress, Utilisation, Counters):
    """The part of a `step` event that does not say where the time and the memory went."""

    step: int
    steps: int
    lr: float


class ExpertLoad(TypedDict, total=False):
    """Over all blocks. A load is an expert's tokens since the line before, as a multiple of an even share."""

    expert_load_max: float
    expert_load_min: float
    idle_experts: int
    """Those that got no token."""


class StepFields(Training, IslandMeasures, ExpertLoad):
    epochs: NotRequired[dict[str, float]]
    """The passes made over each source."""


class RewardScores(TypedDict, total=False):
    """Of greedy answers to the validation prompts, in a run with rewards."""

    reward: float
    rewards: dict[str, float]
    reward_sets: dict[str, float]
    """The reward on each source, by its name."""
    prompts: int
    answer_tokens: float
    cut_off: float
    scored_by: str
    """The rewards' fingerprint."""
    best_by: str
    """Set if the best checkpoint goes by the `reward`."""


class Scores(Preferences, RewardScores):
    val_loss: float
    """Under GRPO it is minus the reward."""
    val_perplexity: float | None
    targets: int
    """What the loss is a mean over. Under DPO those are pairs, and under GRPO prompts."""
    bits_per_byte: NotRequired[float]
    sets: dict[str, float]
    """The loss on each source, by its name."""


class EvalFields(Scores):
    step: int


class Sample(TypedDict):
    prompt: str
    text: str
    stopped: bool
    """Whether the model ended it, and not the limit on its length."""
