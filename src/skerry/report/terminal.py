"""A run's loss plot and summary, for the terminal."""

import importlib.util

import numpy as np

from skerry import text
from skerry.report.history import History


def facts(run: History) -> dict[str, str]:
    if not len(run.table):
        return {"steps": "none yet"}
    rates = run.column("tokens_per_s")[len(run.table) > 1 :]
    found = {
        "steps": f"{run.column('step')[-1]:,.0f}",
        "loss": text.fixed(float(run.column("loss")[-1])),
        "validation loss": text.fixed(run.last("eval").get("val_loss")),
        "tokens": text.count(float(run.column("tokens")[-1])),
        "tokens/s": text.count(float(np.median(rates))),
        "MFU": f"{np.median(run.column('mfu')[len(run.table) > 1 :]):.1%}",
        "peak memory": text.size(float(run.column("peak_mib").max())),
        "rounds": str(run.last("round").get("round", "nan")),
    }
    return {name: value for name, value in found.items() if "nan" not in value}


def headline(run: History) -> str:
    return "  ".join(f"{name} {value}" for name, value in facts(run).items())


def summary(run: History) -> str:
    rows = run.thinned("loss", 240)
    rows = rows[np.isfinite(run.column("loss")[rows])]
    lines = [headline(run)]
    if len(rows) > 2 and importlib.util.find_spec("uniplot"):
        from uniplot import plot_to_string

        steps, losses = run.column("step")[rows], run.column("loss")[rows]
        lines.insert(
            0,
            plot_to_string(losses, steps, lines=True, height=10, width=64, title="loss by step", color=False),
        )
    return "\n".join(lines)
