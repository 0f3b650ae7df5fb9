"""Events as the lines that a terminal shows."""

from skerry.metrics.events import Event
from skerry.metrics.fields import EvalFields, FitFields, ReadyFields, Sample, StepFields
from skerry.text import MIB, count, duration, fixed, printable, size_of

# The slowest rank is named only when its lag exceeds both of these, since ranks always differ a little.
_NOTABLE_LAG_SECONDS = 0.01
_NOTABLE_LAG_SHARE = 0.15


def step_status(line: StepFields, brief: bool) -> str:
    """A `brief` status fits beside a progress bar."""
    parts = [f"loss {fixed(line['loss'])}"]
    if "accuracy" in line:
        parts.append(f"accuracy {fixed(line['accuracy'], 2)}")
    if not brief:
        parts.append(f"grad {fixed(line['grad_norm'], 3)}")
        parts.append(f"lr {line['lr']:.2e}")
    parts.append(f"{count(line['tokens_per_s'])} tokens/s")
    if "mfu" in line:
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
    parts = [f"step {line['step']}", f"validation loss {fixed(line['val_loss'])}"]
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
        parts.append(f"({', '.join(f'{printable(name)} {fixed(loss)}' for name, loss in sets.items())})")
    return "  ".join(parts)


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
