"""Kills a supervised run with SIGKILL at random moments, and compares its end with an unbroken run's, bit for bit."""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path

import psutil
from harness import SKERRY, events, finish, flags, show, start, train

RUN = {"model.dim": 64, "model.layers": 2, "data.seq_len": 32, "data.batch_size": 2, "compute.compile": False}
RUN |= {"compute.threads": 1, "compute.device": "cpu", "checkpoint.every": 1, "log.every": 1000}


def files(run_dir, steps):
    return json.loads((run_dir / f"checkpoints/step-{steps}/checkpoint.json").read_text())["files"]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--kills", type=int, default=100)
count, generator = parser.parse_args().kills, random.Random(0)
with tempfile.TemporaryDirectory() as folder:
    whole, broken, settings = Path(folder) / "whole", Path(folder) / "broken", RUN | {"run.steps": 20 * count}
    command = [*SKERRY, "launch", "--patience", 0, "--backoff", 0, *flags(settings | {"run.dir": broken})]
    launcher, in_save = start(command, f"{broken}.log"), 0
    for kill in range(count):
        started, early = len(events(broken, "ready")), kill % 10 == 9
        while not (ranks := psutil.Process(launcher.pid).children()) or (
            not early and len(events(broken, "ready")) == started
        ):
            assert launcher.poll() is None, Path(launcher.log).read_text()[-2000:]
            time.sleep(0.01)
        time.sleep(generator.uniform(0, 1.5 if early else 0.2))
        ranks[0].kill()
        while ranks[0].is_running():
            time.sleep(0.01)
        in_save += not early and any(broken.glob("checkpoints/.step-*"))
    finish([launcher], 3600)
    train(whole, settings | {"checkpoint.every": 0})
    same = files(whole, 20 * count) == files(broken, 20 * count)
    show([["kills", "in mid-save", "same bits"], [Path(launcher.log).read_text().count("SIGKILL"), in_save, same]])
    raise SystemExit(not same)
