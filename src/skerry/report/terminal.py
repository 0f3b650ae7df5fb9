"""A run's loss plot and summary, for the terminal."""

import importlib.util

import numpy as np

from skerry import text
from skerry.metrics.events import SPLIT
from skerry.report.history import RunMetrics

_PLOT_POINTS = 240


def facts(run: RunMetrics) -> dict[str, str]:
    """A run's headline figures, without those that it lacks."""
    if not len(run.table):
        return {"steps": "none yet"}
    step = run.column("step")[-1]
    validation = run.last("eval")
    when = f" (at step {validation['step']:,})" if validation.get("step", step) < step else ""
    if run.has_rewards:
        learnt = {"reward": text.fixed(float(run.column("reward")[-1]))}
        speed = {"answers/s": f"{np.median(run.steady('answers_per_s')):,.1f}"}
    else:
        learnt = {
            "loss": text.fixed(float(run.column("loss")[-1])),
            "validation loss": text.fixed(validation.get("val_loss")) + when,
        }
        speed = {
            "tokens": text.count(float(run.column("tokens")[-1])),
            "tokens/s": text.count(float(np.median(run.steady("tokens_per_s")))),
            "MFU": f"{np.median(run.steady('mfu')):.1%}",
        }
    found = {
        "steps": f"{step:,.0f}",
        **learnt,
        "validation reward": text.fixed(validation.get("reward")) + when,
        **speed,
        "peak memory": text.size_of(float(run.column("peak_mib").max()) * text.MIB),
        "rounds": str(run.last("round").get("round", "nan")),
    }
    if whole := run.last("run"):  # What a store says of the whole run.
        found = {"run": whole["state"]} | found | {"epochs": text.fixed(whole["epochs"], 2)}
        best = whole["best_val_loss"]
        shown = 0 - best if best is not None and validation.get("best_by") == "reward" else best
        found["best step"] = f"{whole['best_step']} ({text.fixed(shown)})"
    if waiting := run.waiting():
        step_seconds = sum(np.nan_to_num(run.steady(f"{name}_s")).mean() for name in SPLIT)
        found["waiting"] = f"{waiting / max(waiting, step_seconds):.1%}"
    return {name: value for name, value in found.items() if "nan" not in value}


def headline(run: RunMetrics) -> str:
    return "  ".join(f"{name} {value}" for name, value in facts(run).items())


def summary(run: RunMetrics) -> str:
    """The headline, under a plot of the loss or the reward if there is enough to plot."""
    name = "reward" if run.has_rewards else "loss"
    rows = run.thinned(name, _PLOT_POINTS)
    rows = rows[np.isfinite(run.column(name)[rows])]
    if len(rows) <= 2 or not importlib.util.find_spec("uniplot"):
        return headline(run)
    from uniplot import plot_to_string

    steps = run.column("step")[rows]
    values = run.column(name)[rows]
    plot = plot_to_string(values, steps, lines=True, height=10, width=64, title=f"{name} by step", color=False)
    return f"{plot}\n{headline(run)}"
