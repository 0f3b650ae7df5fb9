"""One island's speed and memory on a CPU. Run it on an idle machine."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import (
    LOSS_WORKLOAD,
    REFERENCE_WORKLOAD,
    against_peers,
    config_of,
    corpus_settings,
    events,
    measured,
    run_parts,
    show,
    start,
    timed,
    train,
)

from skerry.launch.island import end_children


def reference(args):
    """llama2-70m, 2 rows of 1,024 random tokens, AdamW: in the precision that `auto` takes here, and in fp32"""
    import torch

    from skerry.config.compute import ComputeConfig
    from skerry.parallel.device import precision_on

    for precision in dict.fromkeys([precision_on(torch.device("cpu"), ComputeConfig()), "fp32"]):
        print(precision)
        against_peers(REFERENCE_WORKLOAD | {"run.steps": args.steps, "compute.precision": precision}, args.repeats)


def blas(args):
    """the same in fp32 with torch's own kernels, as on every CPU but AMD's"""
    against_peers(REFERENCE_WORKLOAD | {"run.steps": args.steps, "compute.matmul": "blas"}, args.repeats)


def crowded(args):
    """the loss workload on two threads against one, beside a process that keeps a core busy"""
    settings = LOSS_WORKLOAD | corpus_settings(args.corpus) | {"run.steps": 14, "data.val": None}
    settings |= {"compute.compile": False, "optim.warmup_steps": None, "optim.decay_steps": None}
    busy = start([sys.executable, "-c", "while True: pass"], os.devnull)
    try:
        runs = [[measured(settings | {"compute.threads": n}) for n in (1, 2)] for _ in range(args.repeats)]
    finally:
        end_children([busy])
    one, two = (statistics.median(run["tokens_per_s"] for run in own) for own in zip(*runs, strict=True))
    show([["one thread, tokens/s", "two", "ratio"], [one, two, two / one]])


def peak(args):
    """the peak that each of several starts holds its MFU against, from an empty cache"""
    settings = REFERENCE_WORKLOAD | {"run.steps": 3, "compute.compile": False}
    with tempfile.TemporaryDirectory() as cache:
        runs = [measured(settings, ["env", f"SKERRY_CACHE={cache}"]) for _ in range(args.repeats)]
    show([["GFLOP/s", "MFU"], *([1000 * run["tflops"] / run["mfu"], run["mfu"]] for run in runs)])


def documents(args):
    """the same model on real text, with documents kept apart on both sides"""
    text = corpus_settings(args.corpus) | {"data.val": None, "data.doc_mask": True, "model.vocab_size": 32000}
    against_peers(REFERENCE_WORKLOAD | text | {"run.steps": args.steps}, args.repeats)


QWEN = {"model.dim": 512, "model.layers": 6, "model.heads": 8, "model.kv_heads": 4, "model.vocab_size": 32000}


def qwen3(args):
    """the reference workload on a Qwen3 of 52M"""
    model = QWEN | {"model.name": "qwen3-debug", "model.ffn_dim": 1536}
    against_peers(REFERENCE_WORKLOAD | model | {"run.steps": args.steps}, args.repeats)


def mixture(args):
    """and on a Qwen3-MoE of 113M, with 4 of 32 experts a token"""
    model = QWEN | {"model.name": "qwen3-moe-debug", "model.experts": 32, "model.experts_per_token": 4}
    against_peers(REFERENCE_WORKLOAD | model | {"model.ffn_dim": 256, "run.steps": args.steps}, args.repeats)


def ranks(args):
    """two ranks of one core each at 8 rows a step, against two independent one-core processes"""
    one = REFERENCE_WORKLOAD | {
        "run.steps": args.steps,
        "compute.threads": 1,
        "compute.compile": True,
        "data.batch_size": 4,
    }
    rates = {"independent": [], "fsdp": [], "tp": []}
    for _ in range(args.repeats):
        with ThreadPoolExecutor() as pool:
            rates["independent"].append(sum(run["tokens_per_s"] for run in pool.map(measured, [one, one])))
        for name, layout in (("fsdp", {"parallel.shard": 2}), ("tp", {"parallel.tp": 2})):
            rates[name].append(measured(one | layout | {"data.batch_size": 8})["tokens_per_s"])
    medians = {name: statistics.median(own) for name, own in rates.items()}
    show([["", "tokens/s", "ratio"], *([name, rate, rate / medians["independent"]] for name, rate in medians.items())])


def muon(args):
    """Muon's whole update on llama2-70m, against a large matmul"""
    import torch

    from skerry.models.build import build_model
    from skerry.models.registry import model_spec
    from skerry.optim.muon import Muon
    from skerry.parallel.matmul import mm
    from skerry.parallel.parts import balance
    from skerry.parallel.world import open_world

    config = config_of(REFERENCE_WORKLOAD | {"optim.name": "muon", "compute.compile": False})
    with open_world(config) as world:
        model = build_model(config, model_spec(config, None), world)
        optimizer, square = Muon(config.optim, model, world), torch.randn(2048, 2048)
        grads = {name: torch.randn_like(part.tensor.normal_()) for name, part in model.parts.items()}
        costs, ratios = [optimizer.flops(region.box.shape) for region in optimizer.regions], []
        for _ in range(args.repeats):
            rate = sum(costs) / timed(lambda: optimizer.step(grads, 1e-3, torch.ones(()), torch.zeros(())))
            ratios.append([rate / 1e9, rate * timed(lambda: mm(square, square)) / (2 * 2048**3)])
    show([["GFLOP/s", "of the matmul's rate"], [statistics.median(column) for column in zip(*ratios, strict=True)]])
    loads = {
        n: [sum(c for c, o in zip(costs, balance(costs, n), strict=True) if o == r) for r in range(n)]
        for n in (2, 4, 8)
    }
    show([["ranks", "busiest / mean"], *([count, max(own) / statistics.mean(own)] for count, own in loads.items())])


def startup(args):
    """from the command to the first step of `debug`, beyond `import torch`"""
    extra = []
    for _ in range(args.repeats + 1):
        started = time.time()
        imported = (
            float(subprocess.check_output([sys.executable, "-c", "import time, torch; print(time.time())"])) - started
        )
        with tempfile.TemporaryDirectory() as folder:
            started = time.time()
            settings = {
                "run.steps": 1,
                "compute.compile": False,
                "data.seq_len": 256,
                "data.batch_size": 1,
                "data.train": "random",
            }
            extra.append([imported, train(Path(folder) / "run", settings)[0]["time"] - started - imported])
    show([["import torch, s", "more, s"], [statistics.median(column) for column in zip(*extra[1:], strict=True)]])


def growth(args):
    """time and memory as the steps, the sequence and the model grow tenfold"""
    base = {
        "data.train": "random",
        "model.vocab_size": 2048,
        "data.batch_size": 1,
        "data.seq_len": 400,
        "run.steps": 20,
    }
    base |= {"compute.compile": False, "compute.precision": "fp32", "compute.device": "cpu"}
    changes = {"base": {}, "10 x steps": {"run.steps": 200}, "10 x sequence": {"data.seq_len": 4000}}
    changes["10 x parameters"] = {"model.dim": 480, "model.ffn_dim": 1408}
    runs = {name: measured(base | change) | change for name, change in changes.items()}
    rows = [[name, (base | run)["data.seq_len"] / run["tokens_per_s"], run["peak_mib"]] for name, run in runs.items()]
    show([["", "seconds a step", "peak MiB"], *rows])


def saving(args):
    """how long a save of llama2-70m stalls training"""
    stalls = {True: [], False: []}
    for _ in range(args.repeats):
        for background, own in stalls.items():
            with tempfile.TemporaryDirectory(dir=".") as folder:
                settings = {"run.steps": 4, "checkpoint.every": 1, "checkpoint.asynchronous": background}
                train(run_dir := Path(folder) / "run", REFERENCE_WORKLOAD | settings | {"compute.compile": False})
                own += [event["stall_s"] for event in events(run_dir, "save")[:-1]]
    background, blocking = map(statistics.median, stalls.values())
    show([["asynchronous, s", "synchronous, s", "ratio"], [background, blocking, background / blocking]])


def overhead(args):
    """the share of a step that goes to waiting for data, and to all but the step's own work, logging included"""
    with tempfile.TemporaryDirectory() as folder:
        settings = (
            LOSS_WORKLOAD | corpus_settings(args.corpus) | {"run.steps": 100, "data.batch_size": 8, "data.val": None}
        )
        steps = train(Path(folder) / "run", settings | {"compute.compile": False, "compute.threads": None})[2:]
    show(
        [
            ["data", "other"],
            [statistics.median(s[f"{part}_s"] / s["step_s"] for s in steps) for part in ("data", "other")],
        ]
    )


if __name__ == "__main__":
    parts = [reference, blas, documents, qwen3, mixture, ranks, muon, crowded, peak, startup, growth, saving, overhead]
    run_parts(__doc__, parts, corpus=None, repeats=5, steps=6)
