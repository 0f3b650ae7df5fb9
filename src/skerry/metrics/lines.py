"""Events as the lines that a terminal shows."""

from collections.abc import Mapping

from skerry.metrics.events import Event
from skerry.metrics.fields import EvalFields, FitFields, ReadyFields, Sample, StepFields
from skerry.text import MIB, count, duration, fixed, printable, size_of

# The slowest rank is named only when its lag exceeds both of these, since ranks always differ a little.
_NOTABLE_LAG_SECONDS = 0.01
_NOTABLE_LAG_SHARE = 0.15


def _rewards(line: StepFields | EvalFields | Event, brief: bool = False) -> str:
    words = f"reward {fixed(line['reward'], 3)}"
    if brief:
        return words
    if len(line["rewards"]) > 1:
        words += " " + _by_name(line["rewards"], digits=3)
    return f"{words}  {line['answer_tokens']:.0f} tokens an answer  cut off {line['cut_off']:.0%}"


def _by_name(values: Mapping[str, float], digits: int) -> str:
    return f"({', '.join(f'{printable(name)} {fixed(value, digits)}' for name, value in values.items())})"


def step_status(line: StepFields, brief: bool) -> str:
    """A `brief` status fits beside a progress bar."""
    has_rewards = "reward" in line
    parts = [_rewards(line, brief) if has_rewards else f"loss {fixed(line['loss'])}"]
    if "accuracy" in line:
        parts.append(f"accuracy {fixed(line['accuracy'], 2)}")
    if has_rewards and not brief:
        parts.append(f"flat groups {line['flat_groups']:.0%}  entropy {fixed(line['entropy'], 2)}")
    if not brief:
        parts.append(f"grad {fixed(line['grad_norm'], 3)}")
        parts.append(f"lr {line['lr']:.2e}")
    parts.append(
        f"{line['answers_per_s']:,.1f} answers/s" if has_rewards else f"{count(line['tokens_per_s'])} tokens/s"
    )
    if "mfu" in line and not has_rewards:
        parts.append(f"MFU {line['mfu']:.0%}")
    if not brief:
        parts.append(size_of(line["peak_mib"] * MIB))
    if "expert_load_max" in line and not brief:
        parts.append(f"expert load {line['expert_load_min']:.2f} to {line['expert_load_max']:.2f}")
    if line.get("skipped"):
        parts.append(f"{line['skipped']} skipped")
    notable_lag = max(_NOTABLE_LAG_SECONDS, _NOTABLE_LAG_SHARE * line["step_s"])
    if line.get("slowest_lag_s", 0) > notable_lag:
        parts.append(f"slowest: rank {line['slowest_rank']} on {line['slowest_host']}")
    if line["remaining_s"]:
        parts.append(f"{duration(line['remaining_s'])} left")
    return "  ".join(parts)


def eval_status(line: EvalFields | Event) -> str:
    has_loss = not ("reward" in line and line["val_perplexity"] is None and "accuracy" not in line)
    parts = [f"step {line['step']}", *(_losses(line) if has_loss else [])]
    if "reward" in line:
        parts.append(f"validation {_rewards(line)}  {line['prompts']:,} prompts")
        if len(line["reward_sets"]) > 1:
            parts.append(_by_name(line["reward_sets"], digits=3))
    return "  ".join(parts)


def _losses(line: EvalFields | Event) -> list[str]:
    parts = [f"validation loss {fixed(line['val_loss'])}"]
    if "accuracy" in line:
        parts.append(f"accuracy {fixed(line['accuracy'], 3)}  margin {fixed(line['margin'], 3)}")
        chosen, rejected = fixed(line["chosen_log_prob"], 1), fixed(line["rejected_log_prob"], 1)
        parts.append(f"log-probability {chosen} chosen, {rejected} rejected")
    else:
        parts.append(f"perplexity {fixed(line['val_perplexity'], 2)}")
    if "bits_per_byte" in line:
        parts.append(f"{fixed(line['bits_per_byte'], 3)} bits/byte")
    sets = line.get("sets", {})
    if len(sets) > 1:
        parts.append(_by_name(sets, digits=4))
    return parts


def sample_status(step: int, sample: Sample) -> str:
    return f"step {step}  {sample['prompt']!r} -> {sample['text']!r}{'' if sample['stopped'] else ' ...'}"


def fit_settings(fit: FitFields) -> str:
    checkpointing = fit["activation_checkpoint"].replace("none", "no")
    parts = [f"micro-batches of {fit['micro_batch_size']}", f"{checkpointing} checkpointing"]
    if fit["cpu_offload"]:
        parts.append("offloaded to the host")
    on_host = ["the embedding"] if fit.get("host_embedding") else []
    if blocks := fit.get("host_blocks"):
        on_host.append(f"{blocks} frozen blocks")
    if on_host:
        parts.append(f"{' and '.join(on_host)} on the host")
    return ", ".join(parts)


def fit_summary(fit: FitFields) -> str:
    planned, free = size_of(fit["planned_mib"] * MIB), size_of(fit["free_mib"] * MIB)
    return f"{fit_settings(fit)}; tensors take about {planned} of {free}"


def startup_summary(ready: ReadyFields) -> str:
    mesh = " x ".join(f"{axis} {ranks}" for axis, ranks in ready["mesh"].items())
    ranks = len(ready["hosts"])
    noun = "ranks" if ranks > 1 else "rank"
    dtypes = ", ".join(f"{dtype} {use}" for use, dtype in ready["dtypes"].items())
    mode = "compiled" if ready["compiled"] else "eager"
    if ready["native_kernels"]:
        mode += ", native kernels"
    if ready["peak_tflops"]:
        peak = f"{ready['peak_tflops']:.4g} TFLOP/s ({ready['peak_source']})"
    else:
        peak = "unknown for this device, so no MFU; set log.peak_tflops"
    phases = ", ".join(f"{name} {duration(seconds)}" for name, seconds in ready["phases"].items())
    parameters = f"{count(ready['parameters'])} parameters"
    if ready["trained_parameters"] < ready["parameters"]:
        parameters += f", {count(ready['trained_parameters'])} trained"
    if ready["active_parameters"] < ready["parameters"]:
        parameters += f", {count(ready['active_parameters'])} active"
    return (
        f"model     {ready['model']}, {parameters}\n"
        f"mesh      {ranks} {ready['device']} {noun}: {mesh}\n"
        f"dtypes    {dtypes}; {mode}\n"
        f"memory    {fit_summary(ready['fit'])}\n"
        f"peak      {peak}\n"
        f"start-up  {phases}"
    )
