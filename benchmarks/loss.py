"""What merging costs in validation loss, and what it saves in bytes: four islands against one.

Each run takes about eight minutes of one core, and is kept in --out, so the same command carries on.
"""

import argparse
import json
import statistics
import sys
from pathlib import Path

from harness import LOSS_WORKLOAD, MIXTURE, SKERRY, corpus_settings, events, finish, show, train
from network import Network

from skerry.config.defaults import ISLANDS_WITH_MUON

FOUR = {"data.batch_size": 8, "diloco.inner_steps": 20, "diloco.delay": 2}
# Eager and with attention written out, more is rounded to 16 bits than on any GPU.
IMITATED = {"compute.compile": False, "compute.attention": "math"}
RUNS = {
    "adamw": {"optim.name": "adamw", "optim.lr": 3e-3},
    "muon": {},
    "tuned": {f"optim.{key}": value for key, value in ISLANDS_WITH_MUON.items()},
    "fp16": IMITATED | {"compute.precision": "fp16"},
    "bf16": IMITATED | {"compute.precision": "bf16"},
    "default": FOUR,
    "int4": FOUR | {"diloco.codec": "int4"},
    "none": FOUR | {"diloco.codec": "none"},
    "topk": FOUR | {"diloco.codec": "topk"},
    "mixture": MIXTURE,
    "mixture-unbalanced": MIXTURE | {"optim.balance_loss": 0},
    "mixture-weak": MIXTURE | {"optim.balance_loss": 0.001},
    "mixture-islands": MIXTURE | FOUR,
}


def measure(folder, settings):
    if "diloco.inner_steps" not in settings:
        is_imitated = settings["compute.precision"] != "fp32"
        train(
            folder,
            settings,
            skerry=[sys.executable, Path(__file__).with_name("imitated.py")] if is_imitated else SKERRY,
        )
        run_dir, sent, update = folder, None, None
    else:
        with Network(4, folder, heartbeat_timeout=60) as network:
            network.coordinator()
            finish(
                [network.island(number, settings | {"checkpoint.resume": "never"}) for number in range(4)],
                7200,
            )
            run_dir, sent = network.run_dir(0), statistics.mean(map(network.bytes_sent, range(4)))
        # What an island serves in a round goes to three others: whole with some codecs, and else as shares.
        served = sum(event["bytes_sent"] for event in events(run_dir, "round"))
        update = served / (3 if settings.get("diloco.codec", "entropy") in ("entropy", "topk") else 1.5)
    # A ring all-reduce over four islands sends 2 x 3/4 of the bf16 gradients, at every step.
    all_reduce = 1.5 * 2 * events(run_dir, "ready")[-1]["parameters"] * settings["run.steps"]
    return {
        "loss": events(run_dir, "eval")[-1]["val_loss"],
        "bytes": sent or all_reduce,
        "all_reduce": all_reduce,
        "update": update,
        "loads": [events(run_dir, "step")[-1].get(f"expert_load_{end}") for end in ("min", "max")],
    }


def plot(results, path):
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(6.5, 3.4), layout="constrained")
    names = {"adamw": "one island, AdamW", "muon": "one island, Muon", "tuned": "", "default": "entropy"}
    for name, (loss, sent) in results.items():
        axes.scatter(sent / 1e6, loss, color="#3b82f6" if RUNS[name].keys() >= FOUR.keys() else "#64748b")
        axes.annotate(names.get(name, name), (sent / 1e6, loss), (0, 7), textcoords="offset points", ha="center")
    axes.set(xscale="log", xlabel="MB sent by each island (grey: as a bf16 all-reduce)", ylabel="validation loss")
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
                path.write_text(json.dumps(measure(path.with_suffix(""), {"compute.compile": True} | settings)))
    rows, points = (
        [["run", "seeds", "losses", "mean", "MB sent", "fewer bytes", "its update alone", "expert loads"]],
        {},
    )
    for name in RUNS:
        if runs := [json.loads(path.read_text()) for path in sorted(args.out.glob(f"{name}-[0-9]*.json"))]:
            loss, sent = points[name] = [statistics.mean(run[key] for run in runs) for key in ("loss", "bytes")]
            losses = ", ".join(f"{run['loss']:.3f}" for run in runs)
            alone = statistics.mean(run["all_reduce"] / run["update"] for run in runs) if runs[0]["update"] else None
            loads = ", ".join("{:.2f} to {:.2f}".format(*run["loads"]) for run in runs) if "mixture" in name else None
            rows.append([name, len(runs), losses, loss, sent / 1e6, runs[0]["all_reduce"] / sent, alone, loads])
    show(rows)
    if args.plot:
        plot(
            {name: point for name, point in points.items() if not name.startswith(("mixture", "fp16", "bf16"))},
            args.plot,
        )


if __name__ == "__main__":
    main()
