"""What merging costs in validation loss, and what it saves in bytes: several islands against one.

Each run takes about eight minutes of one core, and is kept in --out, so the same command carries on.
"""

import argparse
import json
import statistics
import sys
from pathlib import Path

from harness import LOSS_WORKLOAD, MIXTURE, SKERRY, corpus_settings, events, finish, flags, show, start, train

from skerry.cli.stores import open_store
from skerry.config.defaults import _ISLANDS_WITH_MUON
from skerry.diloco.log.reading import Reader

FOUR = {"data.batch_size": 8, "diloco.inner_steps": 20, "diloco.delay": 2}
THIRTY_TWO = FOUR | {"data.batch_size": 1, "compute.compile": False}
# They share a few cores, so none is taken for late or lost.
PATIENT = {"diloco.pacing": False, "diloco.grace": 600, "diloco.stall_timeout": 600}
# Eager and with attention written out, more is rounded to 16 bits than on any GPU.
IMITATED = {"compute.compile": False, "compute.attention": "math"}
RUNS = {
    "adamw": {"optim.name": "adamw", "optim.lr": 3e-3},
    "muon": {},
    "tuned": {f"optim.{key}": value for key, value in _ISLANDS_WITH_MUON.items()},
    "fp16": IMITATED | {"compute.precision": "fp16"},
    "bf16": IMITATED | {"compute.precision": "bf16"},
    "default": FOUR,
    "int4": FOUR | {"diloco.codec": "int4"},
    "none": FOUR | {"diloco.codec": "none"},
    "topk": FOUR | {"diloco.codec": "topk"},
    "32-shares": THIRTY_TWO,
    "32-whole": THIRTY_TWO,
    "mixture": MIXTURE,
    "mixture-unbalanced": MIXTURE | {"optim.balance_loss": 0},
    "mixture-weak": MIXTURE | {"optim.balance_loss": 0.001},
    "mixture-islands": MIXTURE | FOUR,
}


SCRIPTS = {"fp16": "imitated.py", "bf16": "imitated.py", "32-whole": "unshared.py"}


def train_islands(folder, settings, skerry):
    """Returns their run folders, and the bytes of the updates that each has sent."""
    count = LOSS_WORKLOAD["data.batch_size"] // settings["data.batch_size"]
    run_dirs = [folder / f"island-{number}" for number in range(count)]
    shared = settings | PATIENT | {"diloco.store": folder / "store", "diloco.min_islands": count}
    islands = []
    for run_dir in run_dirs:
        own = {"run.dir": run_dir, "diloco.island": run_dir.name}
        islands.append(start([*skerry, "train", *flags(shared | own)], f"{run_dir}.log"))
    finish(islands, 7200)
    store = open_store(str(folder / "store"))
    return run_dirs, store.run_steps(Reader().last_record(store.run())).uploaded / count


def measure(folder, settings, script):
    skerry = [sys.executable, Path(__file__).with_name(script)] if script else SKERRY
    run_dirs, sent = [folder], None
    if "diloco.inner_steps" in settings:
        run_dirs, sent = train_islands(folder, settings, skerry)
    else:
        train(folder, settings, skerry=skerry)
    parameters = events(run_dirs[0], "ready")[-1]["parameters"]
    # A ring all-reduce over four islands sends 2 x 3/4 of the bf16 gradients, at every step.
    all_reduce = 1.5 * 2 * parameters * settings["run.steps"]
    received = [[event["bytes_received"] for event in events(run_dir, "round")] for run_dir in run_dirs]
    return {
        "loss": events(run_dirs[0], "eval")[-1]["val_loss"],
        "bytes": sent or all_reduce,
        "all_reduce": all_reduce,
        "bits_received": sent and 8 * max(map(statistics.mean, received)) / parameters,
        "loads": [events(run_dirs[0], "step")[-1].get(f"expert_load_{end}") for end in ("min", "max")],
    }


def plot(results, path):
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(6.5, 3.4), layout="constrained")
    names = {"adamw": "one island, AdamW", "muon": "one island, Muon", "tuned": "", "default": "entropy"}
    for name, (loss, sent) in results.items():
        axes.scatter(sent / 1e6, loss, color="#3b82f6" if RUNS[name].keys() >= FOUR.keys() else "#64748b")
        axes.annotate(names.get(name, name), (sent / 1e6, loss), (0, 7), textcoords="offset points", ha="center")
    axes.set(
        xscale="log", xlabel="MB of updates from each island (grey: as a bf16 all-reduce)", ylabel="validation loss"
    )
    axes.margins(0.16)
    figure.savefig(path, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/loss"))
    parser.add_argument("--runs", nargs="*", choices=RUNS, default=list(RUNS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    parser.add_argument("--plot", type=Path, help="write loss against bytes here; needs matplotlib")
    args = parser.parse_args()
    for seed in args.seeds:
        for name in args.runs:
            if not (path := args.out / f"{name}-{seed}.json").exists():
                settings = LOSS_WORKLOAD | corpus_settings(args.corpus) | RUNS[name] | {"run.seed": seed}
                measured = measure(path.with_suffix(""), {"compute.compile": True} | settings, SCRIPTS.get(name))
                path.write_text(json.dumps(measured))
    received = "most bits received, a parameter and round"
    rows = [["run", "seeds", "losses", "mean", "MB sent", "fewer bytes", received, "expert loads"]]
    points = {}
    for name in RUNS:
        if runs := [json.loads(path.read_text()) for path in sorted(args.out.glob(f"{name}-[0-9]*.json"))]:
            loss, sent = points[name] = [statistics.mean(run[key] for run in runs) for key in ("loss", "bytes")]
            losses = ", ".join(f"{run['loss']:.3f}" for run in runs)
            bits = max(run["bits_received"] or 0 for run in runs) or None
            loads = ", ".join("{:.2f} to {:.2f}".format(*run["loads"]) for run in runs) if "mixture" in name else None
            rows.append([name, len(runs), losses, loss, sent / 1e6, runs[0]["all_reduce"] / sent, bits, loads])
    show(rows)
    if args.plot:
        plot(
            {name: point for name, point in points.items() if not name.startswith(("mixture", "fp16", "bf16", "32"))},
            args.plot,
        )


if __name__ == "__main__":
    main()
