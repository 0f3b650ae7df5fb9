"""Running the `skerry` command as a user does, and reading what it leaves."""

import json
import subprocess
import time
from pathlib import Path

from benchmarks.harness import SKERRY as SKERRY
from benchmarks.harness import flags as flags
from benchmarks.harness import free_address as free_address

TINY = {
    "model.dim": 32,
    "model.layers": 2,
    "model.heads": 4,
    "model.kv_heads": 2,
    "model.ffn_dim": 64,
    "model.vocab_size": 300,
    "data.train": "random",
    "data.seq_len": 16,
    "data.batch_size": 4,
    "compute.device": "cpu",
    "compute.precision": "fp32",
    "compute.compile": False,
    "compute.matmul": "blas",
    "log.every": 1,
}


def skerry(*words, status=0, timeout=300, **options):
    done = subprocess.run([*SKERRY, *map(str, words)], capture_output=True, text=True, timeout=timeout, **options)
    assert done.returncode == status, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def events(run_dir, event):
    path = Path(run_dir) / "metrics.jsonl"
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    records = [json.loads(line) for line in lines if line.endswith("}\n")]
    return [record for record in records if record["event"] == event]


def wait_for(condition, timeout=180):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return value


def hashes(run_dir):
    """Of the files in a run's newest checkpoint: its weights and optimizer, bit for bit."""
    newest = max(Path(run_dir).glob("checkpoints/step-*"), key=lambda path: int(path.name[5:]))
    return newest.name, json.loads((newest / "checkpoint.json").read_text())["files"]
