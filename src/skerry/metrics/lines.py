"""Events as the lines that a terminal shows."""

from skerry.metrics.events import Event
from skerry.text import count, duration, fixed, size


def step_status(line: Event, brief: bool) -> str:
    parts = [f"loss {fixed(line['loss'])}"]
    if not brief:
        parts += [f"grad {fixed(line['grad_norm'], 3)}", f"lr {line['lr']:.2e}"]
    parts.append(f"{count(line['tokens_per_s'])} tokens/s")
    if "mfu" in line:
        parts.append(f"MFU {line['mfu']:.0%}")
    if not brief:
        parts.append(size(line["peak_mib"]))
    if line.get("skipped"):
        parts.append(f"{line['skipped']} skipped")
    if line.get("slowest_lag_s", 0) > max(0.01, 0.15 * line["step_s"]):
        parts.append(f"slowest: rank {line['slowest_rank']} on {line['slowest_host']}")
    if line["remaining_s"]:
        parts.append(f"{duration(line['remaining_s'])} left")
    return "  ".join(parts)


def eval_status(line: Event) -> str:
    status = f"step {line['step']}  validation loss {fixed(line['val_loss'])}"
    status += f"  perplexity {fixed(line['val_perplexity'], 2)}"
    return status + (f"  {fixed(line['bits_per_byte'], 3)} bits/byte" if "bits_per_byte" in line else "")


def startup_summary(ready: Event) -> str:
    mesh = " x ".join(f"{name} {ranks}" for name, ranks in ready["mesh"].items())
    ranks = len(ready["hosts"])
    dtypes = ", ".join(f"{dtype} {use}" for use, dtype in ready["dtypes"].items())
    peak = "unknown for this device, so no MFU; set log.peak_tflops"
    if ready["peak_tflops"]:
        peak = f"{ready['peak_tflops']:.4g} TFLOP/s ({ready['peak_source']})"
    native = ", native kernels" if ready.get("native_kernels") else ""
    phases = ", ".join(f"{name} {duration(seconds)}" for name, seconds in ready["phases"].items())
    return (
        f"model     {ready['model']}, {count(ready['parameters'])} parameters\n"
        f"mesh      {ranks} {ready['device']} rank{'s' * (ranks > 1)}: {mesh}\n"
        f"dtypes    {dtypes}; {'compiled' if ready['compiled'] else 'eager'}{native}\n"
        f"peak      {peak}\n"
        f"start-up  {phases}"
    )
