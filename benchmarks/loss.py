"""What merging costs in validation loss, and what it saves in bytes: islands against one with their whole batch.

The islands get a folder as their store, and no other `diloco` key unless the case's name says so. Each result is kept
in --out, so the same command carries on. A case takes from 2 to 30 minutes of one core.
"""

import argparse
import itertools
import json
import statistics
import sys
from dataclasses import dataclass, field
from pathlib import Path

from fine_tuning import sentence_pairs, write_chats
from harness import LOSS_WORKLOAD, MIXTURE, SKERRY, corpus_settings, events, finish, flags, show, start, train

from skerry.config.defaults import AMONG_ISLANDS
from skerry.diloco.log.defaults import muon_momentum

BOOKS = LOSS_WORKLOAD | {"compute.precision": "auto", "compute.compile": True}
SMALL = {"model.dim": 64, "model.layers": 2, "model.heads": 2, "model.kv_heads": 2, "model.ffn_dim": 192}
LARGE = {"model.dim": 384, "model.layers": 5, "model.heads": 6, "model.kv_heads": 6, "model.ffn_dim": 1024}
UNSET_SCHEDULE = {"optim.warmup_steps": None, "optim.decay_steps": None}
WORKLOADS = {
    "books": BOOKS,
    "code": BOOKS | {"data.train": "builtin", "data.val": "builtin"},
    "mixture": BOOKS | MIXTURE,
    "small": BOOKS | SMALL | UNSET_SCHEDULE | {"data.seq_len": 64, "optim.lr": 8e-3},
    "large": BOOKS | LARGE | UNSET_SCHEDULE | {"run.steps": 360, "optim.lr": 3e-3},
    "long": BOOKS
    | UNSET_SCHEDULE
    | {"model.dim": 32, "model.layers": 1, "model.heads": 1, "model.kv_heads": 1, "model.ffn_dim": 96}
    | {"data.seq_len": 32, "data.batch_size": 4, "run.steps": 52_000, "optim.lr": 1.5e-3, "log.every": 1000},
    "lora": {
        "model.name": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "lora.rank": 16,
        "data.seq_len": 160,
        "data.batch_size": 4,
        "run.steps": 80,
        "log.eval_every": 0,
        "compute.threads": 1,
    },
}
STEP_SECONDS = 0.2
"""On a slow link, steps are drawn out to this, so that the link's rate for each step is known."""


@dataclass(frozen=True)
class Case:
    batches: list[int] = field(default_factory=list)
    """Each island's, in 32nds of the workload's. With none, it is a plain run."""
    settings: dict = field(default_factory=dict)
    is_tuned: bool = True
    """A plain run then gets the optimizer settings that islands get."""
    script: list = field(default_factory=list)
    fewer_bytes: int = 0
    """The uplinks carry this many times less than an all-reduce would need."""


FOUR = [8] * 4
# On machines of their own, an island with an eighth of the batch and of the compute takes as long for a step.
EVEN = ["slowed.py", 0.2]
FP32 = {"compute.precision": "fp32"}
# Eager and with attention written out, more is rounded to 16 bits than on any GPU.
IMITATED = {"compute.compile": False, "compute.attention": "math"}
# So many share a few cores that some would be taken for late or lost.
PATIENT = {"diloco.pacing": False, "diloco.grace": 600, "diloco.stall_timeout": 600, "diloco.min_islands": 32}
THIRTY_TWO = PATIENT | FP32 | {"diloco.inner_steps": 20, "diloco.delay": 2, "compute.compile": False}
CASES = {
    "one": Case(),
    "one-untuned": Case(is_tuned=False),
    "one-adamw": Case(settings={"optim.name": "adamw", "optim.lr": 3e-3}, is_tuned=False),
    "one-fp32": Case(settings=FP32, is_tuned=False),
    "one-fp16": Case(settings=IMITATED | {"compute.precision": "fp16"}, is_tuned=False, script=["imitated.py"]),
    "one-bf16": Case(settings=IMITATED | {"compute.precision": "bf16"}, is_tuned=False, script=["imitated.py"]),
    "one-unbalanced": Case(settings=FP32 | {"optim.balance_loss": 0}, is_tuned=False),
    "one-weakly-balanced": Case(settings=FP32 | {"optim.balance_loss": 0.001}, is_tuned=False),
    "alone": Case([8]),
    "alone-and-small": Case([8, 1]),
    "four": Case(FOUR),
    "four-and-small": Case([*FOUR, 1]),
    "four-even": Case(FOUR, script=EVEN),
    "four-and-small-even": Case([*FOUR, 1], script=EVEN),
    "eight": Case([4] * 8),
    "four-on-a-100th": Case(FOUR, fewer_bytes=100),
    "four-on-a-300th": Case(FOUR, fewer_bytes=300),
    "four-rounds-of-20": Case(FOUR, {"diloco.inner_steps": 20}),
    "four-rounds-of-50": Case(FOUR, {"diloco.inner_steps": 50}),
    "four-int4": Case(FOUR, {"diloco.codec": "int4"}),
    "four-topk": Case(FOUR, {"diloco.codec": "topk"}),
    "32-shares": Case([1] * 32, THIRTY_TWO),
    "32-whole": Case([1] * 32, THIRTY_TWO, script=["unshared.py"]),
}


def settings_of(workload, corpus, out):
    if workload != "lora":
        return corpus_settings(corpus) | WORKLOADS[workload]
    # The reply is the next sentence of a book.
    files = {
        f"data.{role}": write_chats(
            out / f"{role}.jsonl", itertools.islice(sentence_pairs(sorted(corpus.glob(f"{role}*"))), count)
        )
        for role, count in (("train", 2000), ("val", 100))
    }
    return files | WORKLOADS[workload]


def all_reduce_bytes(parameters):
    """A ring over four islands sends 2 x 3/4 of the bf16 gradients from each, at every step."""
    return 1.5 * 2 * parameters


def command_of(script):
    return [sys.executable, Path(__file__).with_name(script[0]), *script[1:]] if script else SKERRY


def train_islands(folder, settings, case):
    """Returns their run folders. A small island adds its tokens to those of the others."""
    script = case.script
    if case.fewer_bytes:
        parameters = json.loads(finished_plan(folder, settings))["trained_parameters"]
        script = ["narrowed.py", all_reduce_bytes(parameters) / case.fewer_bytes / STEP_SECONDS, STEP_SECONDS]
    rows = [part * settings["data.batch_size"] // 32 for part in case.batches]
    steps = settings["run.steps"] * 32 // sum(part for part in case.batches if part == max(case.batches))
    tokens = steps * sum(rows) * settings["data.seq_len"]
    # In tokens, since an island that comes late or is paced takes fewer steps.
    shared = settings | {"diloco.store": folder / "store", "run.steps": None, "run.tokens": tokens}
    run_dirs = [folder / f"island-{number}" for number in range(len(rows))]
    commands = [
        [*command_of(script), "train", *flags(shared | {"run.dir": run_dir, "data.batch_size": batch})]
        for run_dir, batch in zip(run_dirs, rows, strict=True)
    ]
    finish([start(command, f"{run_dir}.log") for command, run_dir in zip(commands, run_dirs, strict=True)], 7200)
    return run_dirs


def finished_plan(folder, settings):
    finish([start([*SKERRY, "plan", "--json", *flags(settings)], folder / "plan.json")], 600)
    return (folder / "plan.json").read_text()


def measure(folder, settings, case):
    settings = settings | case.settings
    run_dirs = [folder]
    if case.batches:
        run_dirs = train_islands(folder, settings, case)
    else:
        tuning = AMONG_ISLANDS["adamw" if "lora.rank" in settings else "muon"] if case.is_tuned else {}
        if "momentum" in tuning:
            tuning = tuning | {"momentum": muon_momentum(settings["run.steps"])}
        train(
            folder, settings | {f"optim.{key}": value for key, value in tuning.items()}, skerry=command_of(case.script)
        )
    first = run_dirs[0]
    parameters = events(first, "ready")[-1]["trained_parameters"]
    rounds = [events(run_dir, "round") for run_dir in run_dirs]
    steps = events(first, "step")
    all_reduce = all_reduce_bytes(parameters) * settings["run.steps"]
    found = {"loss": events(first, "eval")[-1]["val_loss"], "bytes": all_reduce, "all_reduce": all_reduce}
    found["loads"] = [steps[-1].get(f"expert_load_{end}") for end in ("min", "max")]
    if case.batches:
        received = max(statistics.mean(event["bytes_received"] for event in own) for own in rounds)
        found["bytes"] = statistics.mean(sum(event["bytes_sent"] for event in own) for own in rounds)
        found["rounds"] = max(map(len, rounds))
        found["bits_received"] = 8 * received / parameters
        found["waiting"] = sum(event["blocked_s"] for event in rounds[0]) / (steps[-1]["time"] - steps[0]["time"])
    return found


def plot(results, path):
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(6.5, 3.4), layout="constrained")
    for name, (loss, sent) in results.items():
        case = CASES[name]
        axes.scatter(
            sent / 1e6, loss, color="#64748b" if not case.batches else "#f59e0b" if case.settings else "#3b82f6"
        )
        axes.annotate(name.replace("-", " "), (sent / 1e6, loss), (0, 7), textcoords="offset points", ha="center")
    axes.set(xscale="log", xlabel="MB from each island (grey: as a bf16 all-reduce)", ylabel="validation loss")
    axes.margins(0.16)
    figure.savefig(path, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/loss"))
    parser.add_argument("--workload", choices=WORKLOADS, default="books")
    parser.add_argument("--cases", nargs="*", choices=CASES, default=["one", "four", "eight", "four-on-a-300th"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    parser.add_argument("--plot", type=Path, help="write loss against bytes here; needs matplotlib")
    args = parser.parse_args()
    out = args.out / args.workload
    out.mkdir(parents=True, exist_ok=True)
    settings = settings_of(args.workload, args.corpus, out)
    for seed, name in itertools.product(args.seeds, args.cases):
        if not (path := out / f"{name}@{seed}.json").exists():
            path.write_text(json.dumps(measure(path.with_suffix(""), settings | {"run.seed": seed}, CASES[name])))

    results = {
        name: {path.stem[-1]: json.loads(path.read_text()) for path in out.glob(f"{name}@?.json")} for name in CASES
    }
    rows = [["case", "losses", "against one, %", "rounds", "fewer bytes", "waiting", "bits received", "expert loads"]]
    points = {}
    for name, runs in ((name, dict(sorted(runs.items()))) for name, runs in results.items() if runs):

        def mean(key, runs=runs):
            return statistics.mean(run.get(key, 0) for run in runs.values()) or None

        points[name] = mean("loss"), mean("bytes")
        gaps = [
            100 * (runs[seed]["loss"] / results["one"][seed]["loss"] - 1) for seed in runs if seed in results["one"]
        ]
        rows.append(
            [
                name,
                ", ".join(f"{run['loss']:.4f}" for run in runs.values()),
                ", ".join(f"{gap:+.2f}" for gap in gaps),
                mean("rounds"),
                mean("all_reduce") / mean("bytes"),
                mean("waiting"),
                mean("bits_received"),
                ", ".join("{:.2f} to {:.2f}".format(*run["loads"]) for run in runs.values() if run["loads"][0]),
            ]
        )
    show(rows)
    if args.plot:
        plot({name: points[name] for name in args.cases}, args.plot)


if __name__ == "__main__":
    main()
