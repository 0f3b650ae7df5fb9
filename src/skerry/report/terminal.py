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
    found = {
        "steps": f"{run.column('step')[-1]:,.0f}",
        "loss": text.fixed(float(run.column("loss")[-1])),
        "validation loss": text.fixed(run.last("eval").get("val_loss")),
        "tokens": text.count(float(run.column("tokens")[-1])),
        "tokens/s": text.count(float(np.median(run.steady("tokens_per_s")))),
        "MFU": f"{np.median(run.steady('mfu')):.1%}",
        "peak memory": text.size_of(float(run.column("peak_mib").max()) * text.MIB),
        "rounds": str(run.last("round").get("round", "nan")),
    }
    if whole := run.last("run"):  # What a store says of the whole run.
        found = {"run": whole["state"]} | found | {"epochs": text.fixed(whole["epochs"], 2)}
        found["best step"] = f"{whole['best_step']} ({text.fixed(whole['best_val_loss'])})"
    if waiting := run.waiting():
        step_seconds = sum(np.nan_to_num(run.steady(f"{name}_s")).mean() for name in SPLIT)
        found["waiting"] = f"{waiting / max(waiting, step_seconds):.1%}"
    return {name: value for name, value in found.items() if "nan" not in value}


def headline(run: RunMetrics) -> str:
    return "  ".join(f"{name} {value}" for name, value in facts(run).items())


def summary(run: RunMetrics) -> str:
    """The headline, under a plot of the loss if there is enough to plot."""
    rows = run.thinned("loss", _PLOT_POINTS)
    rows = rows[np.isfinite(run.column("loss")[rows])]
    if len(rows) <= 2 or not importlib.util.find_spec("uniplot"):
        return headline(run)
    from uniplot import plot_to_string

    steps = run.column("step")[rows]
    losses = run.column("loss")[rows]
    plot = plot_to_string(losses, steps, lines=True, height=10, width=64, title="loss by step", color=False)
    return f"{plot}\n{headline(run)}"
