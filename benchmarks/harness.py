"""What the benchmarks share: running Skerry as a user does, reading its metrics, and printing tables."""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

from skerry.config import load_config
from skerry.launch.island import end_children, start_child
from skerry.metrics.events import read_events
from skerry.text import table

SKERRY = [sys.executable, "-m", "skerry"]
# Four islands share its 32 rows a step.
LOSS_WORKLOAD = {
    "model.dim": 128,
    "model.layers": 3,
    "model.heads": 4,
    "model.kv_heads": 4,
    "model.ffn_dim": 384,
    "data.seq_len": 128,
    "data.batch_size": 32,
    "data.doc_mask": False,
    "run.steps": 720,
    "optim.lr": 6e-3,
    "optim.warmup_steps": 40,
    "optim.decay_steps": 288,
    "compute.device": "cpu",
    "compute.precision": "fp32",
    "compute.threads": 1,
}
# On top of that. A token meets as many weights as in the dense model.
MIXTURE = {"model.name": "qwen3-moe-debug", "model.experts": 8, "model.experts_per_token": 2, "model.ffn_dim": 192}
REFERENCE_WORKLOAD = {
    "model.name": "llama2-70m",
    "data.train": "random",
    "data.seq_len": 1024,
    "data.batch_size": 2,
    "data.doc_mask": False,
    "optim.name": "adamw",
    "optim.lr": 3e-4,
    "compute.device": "cpu",
    "compute.precision": "fp32",
}
TRANSFORMERS = {"transformers eager": ("peer.py", False), "transformers compiled": ("peer.py", True)}


def corpus_settings(corpus):
    if corpus is None:
        sys.exit("This needs --corpus DIR: a folder with train and val files, and a `tokenizer` folder.")
    return {"data.train": corpus, "data.val": corpus, "data.tokenizer": Path(corpus) / "tokenizer"}


def flags(settings):
    """{"run.steps": 3} as ["--run.steps", "3"]; a value of None leaves the key out."""
    words = []
    for key, value in settings.items():
        if value is not None:
            words += [f"--{key}", str(value) if isinstance(value, str | Path) else json.dumps(value)]
    return words


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def start(command, log, env=None):
    Path(log).parent.mkdir(parents=True, exist_ok=True)
    with open(log, "a") as file:
        process = start_child(list(map(str, command)), os.environ | (env or {}), stdout=file, stderr=file)
    process.log = log
    return process


def finish(processes, timeout):
    """Waits for processes that must all succeed."""
    deadline = time.monotonic() + timeout
    try:
        for process in processes:
            if process.wait(max(0, deadline - time.monotonic())):
                sys.exit(f"failed: {' '.join(process.args)}\n{Path(process.log).read_text()[-2000:]}")
    finally:
        end_children(processes)


def train(run_dir, settings, prefix=(), timeout=7200, skerry=SKERRY):
    command = [*prefix, *skerry, "train", *flags(settings | {"run.dir": run_dir})]
    finish([start(command, f"{run_dir}.log")], timeout)
    return events(run_dir, "step")


def events(run_dir, kind):
    return [event for event in read_events(run_dir) if event["event"] == kind]


def steady(steps, skip=2, field="tokens_per_s"):
    """The median of logged steps, after those that warm up."""
    return statistics.median(step[field] for step in steps[skip:])


def in_process(script, *arguments, timeout=3600):
    """Runs a script in a process of its own, and returns the JSON on its last line."""
    done = subprocess.run(
        [sys.executable, script, *map(str, arguments)], capture_output=True, text=True, timeout=timeout
    )
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def show(rows):
    import torch

    from skerry.parallel.device import cpu_info

    print(table([[f"{cell:.4g}" if isinstance(cell, float) else cell for cell in row] for row in rows]))
    cpu = f"{cpu_info().get('model name')}, {torch.backends.cpu.get_cpu_capability()}"
    print(f"({cpu}, {len(os.sched_getaffinity(0))} cores, torch {torch.__version__})\n", flush=True)


def config_of(settings):
    words = flags(settings)
    return load_config(None, [(key[2:], value) for key, value in zip(words[::2], words[1::2], strict=True)])


def measured(settings, prefix=()):
    """Speed and memory of a run that leaves nothing behind."""
    with tempfile.TemporaryDirectory() as folder:
        steps = train(Path(folder) / "run", {"checkpoint.enabled": False, "log.every": 1} | settings, prefix)
    return steps[-1] | {"tokens_per_s": steady(steps)}


def against_peers(settings, repeats, peers=TRANSFORMERS, theirs=None):
    """Medians of alternating runs of Skerry, compiled, and its peers, which get `theirs` on top of the settings."""
    runs = {name: [] for name in ("skerry", *peers)}
    for _ in range(repeats):
        runs["skerry"].append(measured(settings | {"compute.compile": True}))
        for name, (script, compiled) in peers.items():
            own = json.dumps(settings | (theirs or {}) | {"compute.compile": compiled}, default=str)
            runs[name].append(in_process(Path(__file__).with_name(script), own))
    medians = {
        n: [statistics.median(r[k] for r in own) for k in ("tokens_per_s", "peak_mib")] for n, own in runs.items()
    }
    rows = [["", "tokens/s", "peak MiB", "Skerry's speed / its", "Skerry's memory / its", "each run's tokens/s"]]
    for name, (speed, memory) in medians.items():
        each = " ".join(f"{run['tokens_per_s']:.0f}" for run in runs[name])
        rows.append([name, speed, memory, medians["skerry"][0] / speed, medians["skerry"][1] / memory, each])
    show(rows)
    return runs["skerry"][-1]


def timed(action, repeats=3):
    """The median seconds of an action, after one run to warm up."""
    action()
    return statistics.median(timeit.repeat(action, number=1, repeat=repeats))


def chosen_parts(description, parts, **options):
    """Parses a command line that names some of a benchmark's parts, or none for all. Returns it, and those parts."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(part.__name__ for part in parts)}")
    for name, default in options.items():
        parser.add_argument(f"--{name}", type=Path if default is None else type(default), default=default)
    args = parser.parse_args()
    if unknown := set(args.parts) - {part.__name__ for part in parts}:
        parser.error(f"there is no part {unknown.pop()}")
    return args, [part for part in parts if part.__name__ in args.parts or not args.parts]


def run_parts(description, parts, **options):
    """Runs the parts that the command line names, each a function of the parsed arguments."""
    args, chosen = chosen_parts(description, parts, **options)
    for part in chosen:
        print(f"== {part.__name__}: {part.__doc__}", flush=True)
        part(args)
