"""What the benchmarks share: running Skerry as a user does, reading its metrics, and printing tables."""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from skerry.launch.island import end_children, start_child
from skerry.parallel.device import cpu_info
from skerry.report.metrics import read_events
from skerry.report.text import table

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


def corpus_settings(corpus):
    """A corpus is a folder with train and val files, and a `tokenizer` folder."""
    return {"data.train": corpus, "data.val": corpus, "data.tokenizer": Path(corpus) / "tokenizer"}


def flags(settings):
    words = []
    for key, value in settings.items():
        if value is not None:
            words += [f"--{key}", str(value) if isinstance(value, str | Path) else json.dumps(value)]
    return words


def start(command, log, env=None):
    Path(log).parent.mkdir(parents=True, exist_ok=True)
    with open(log, "a") as file:
        return start_child(list(map(str, command)), os.environ | (env or {}), stdout=file, stderr=file)


def finish(processes, timeout):
    """Waits for processes that must all succeed."""
    deadline = time.monotonic() + timeout
    try:
        for process in processes:
            if process.wait(max(0, deadline - time.monotonic())):
                sys.exit(f"failed: {' '.join(process.args)}")
    finally:
        end_children(processes)


def train(run_dir, settings, prefix=(), timeout=7200):
    command = [*prefix, *SKERRY, "train", *flags(settings | {"run.dir": run_dir})]
    finish([start(command, f"{run_dir}.log")], timeout)
    return events(run_dir, "step")


def events(run_dir, kind):
    return [event for event in read_events(run_dir) if event["event"] == kind]


def steady(steps, skip=2):
    """The median tokens/s of logged steps, after those that warm up."""
    return statistics.median(step["tokens_per_s"] for step in steps[skip:])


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

    print(table([[f"{cell:.4g}" if isinstance(cell, float) else cell for cell in row] for row in rows]))
    cpu = f"{cpu_info().get('model name')}, {torch.backends.cpu.get_cpu_capability()}"
    print(f"({cpu}, {len(os.sched_getaffinity(0))} cores, torch {torch.__version__})\n", flush=True)
