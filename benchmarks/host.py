"""What merging takes of an island's host: its cores, its memory and its time. Needs an idle machine."""

import json
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import (
    LOSS_WORKLOAD,
    REFERENCE_WORKLOAD,
    SKERRY,
    config_of,
    events,
    flags,
    free_address,
    run_parts,
    show,
    start,
    timed,
    train,
)

from skerry.diloco.log.header import Contribution
from skerry.diloco.log.records import OuterStep
from skerry.diloco.merge.lanes import lanes_of
from skerry.diloco.merge.state import GlobalState
from skerry.diloco.merge.updates import Result, Summand
from skerry.launch.island import end_children
from skerry.models.registry import model_spec

STEP = OuterStep(kind="nesterov", lr=0.9, momentum=0.5, beta2=0, weight_decay=0)


def merge_seconds(codec, cores, repeats):
    """For 100M parameters: encoding an update, checking three, decoding all four, the outer step and its hash."""
    config = config_of(REFERENCE_WORKLOAD)
    lanes = lanes_of(model_spec(config, None))
    state = GlobalState(lanes, config.diloco, cores)
    generator = np.random.default_rng(0)

    def encoded():
        sent = {lane.index: generator.standard_normal(lane.length, np.float32) for lane in lanes}
        return state.encode(state.codecs[codec], sent)

    def summand(update):
        return Summand(update.codec, 0.25, update.payload)

    others = [{index: summand(update) for index, update in encoded().items()} for _ in range(3)]
    sent = {index: update.sent for index, update in encoded().items()}

    def merge():
        updates = state.encode(state.codecs[codec], sent)
        state.each(lambda index: [other[index].check() for other in others], updates)
        results = {at: Result(STEP, [summand(own), *(other[at] for other in others)]) for at, own in updates.items()}
        state.commit(results, updates, Contribution("", 0, [], 1, 1, 0.25))

    per_100m = 1e8 / sum(lane.length for lane in lanes)
    copying = timed(lambda: [np.copyto(sent[index], weights) for index, weights in state.weights().items()])
    for values in sent.values():
        generator.standard_normal(out=values, dtype=np.float32)
    return timed(merge, repeats) * per_100m, copying * per_100m


def codecs(args):
    """a merge among four islands, on the lanes of llama2-70m, against copying the same fp32 values"""
    rows = [["codec", "s for 100M, one core", "copies", "two cores", "ratio"]]
    for codec in args.codecs.split(","):
        one, copying = merge_seconds(codec, 1, args.repeats)
        two, _ = merge_seconds(codec, 2, args.repeats)
        rows.append([codec, one, one / copying, two, two / one])
    show(rows)


def rounds_of(run_dir):
    return len(events(run_dir, "round")) if (run_dir / "metrics.jsonl").exists() else 0


def islands(folder, settings, rounds, joiner=False):
    """Runs two islands, and a `joiner` from their first round on, until each has `rounds`. Returns their folders."""
    address = free_address()
    folders = [Path(folder) / f"island-{number}" for number in range(2 + joiner)]
    coordinator = [*SKERRY, "coordinator", "--bind", address, "--dir", Path(folder) / "log"]
    running = [start(coordinator, Path(folder) / "coordinator.log")]

    def begin(run_dir):
        own = {"run.dir": run_dir, "run.steps": 10_000, "diloco.coordinator": address, "diloco.island": run_dir.name}
        running.append(start([*SKERRY, "train", *flags(settings | own)], f"{run_dir}.log"))

    def await_rounds(run_dirs, count):
        while min(map(rounds_of, run_dirs)) < count:
            for process in running:
                assert process.poll() is None, Path(process.log).read_text()
            time.sleep(1)

    try:
        begin(folders[0])
        begin(folders[1])
        if joiner:
            await_rounds(folders[:2], 1)
            begin(folders[2])
        await_rounds(folders, rounds)
    finally:
        end_children(running)
    return folders


def memory(args):
    """peak RSS above a plain run's, at 41M parameters, with saves, validation and an update in flight"""
    settings = REFERENCE_WORKLOAD | {"model.name": None, "model.dim": 512, "model.layers": 8, "model.ffn_dim": 1536}
    settings |= {"model.vocab_size": 15360, "data.seq_len": 32, "data.batch_size": 1}
    settings |= {"data.val": "random", "data.val_tokens": 64, "log.eval_every": 9, "log.every": 1}
    settings |= {"checkpoint.every": 9, "checkpoint.keep": 1, "compute.threads": 1, "compute.compile": False}
    merging = {"diloco.inner_steps": 4, "diloco.delay": 2, "diloco.fragments": 1}
    with tempfile.TemporaryDirectory() as folder:
        plain = train(Path(folder) / "plain", settings | {"run.steps": 20})[-1]["peak_mib"]
        parameters = events(Path(folder) / "plain", "ready")[0]["parameters"]
        rows = [["", "islands", "peak MiB", "bytes a parameter more", "by plan", "plan / measured"]]
        rows.append([f"plain, {parameters:,}", 1, plain, "", "", ""])
        for count in (2, 3):
            command = [*SKERRY, "plan", "--json", "--islands", str(count), *flags(settings | merging)]
            planned = json.loads(subprocess.check_output(command))["host_memory"]["outer state"] / parameters
            for run_dir in islands(Path(folder) / str(count), settings | merging, 5, joiner=count == 3):
                assert events(run_dir, "save")
                peak = events(run_dir, "step")[-1]["peak_mib"]
                more = (peak - plain) * 2**20 / parameters
                rows.append([run_dir.name, count, peak, more, planned, planned / more])
    show(rows)


SMALL = LOSS_WORKLOAD | {"data.batch_size": 8, "compute.compile": False, "checkpoint.enabled": False, "log.every": 1}
SMALL |= {"data.train": "builtin", "optim.decay": "none", "optim.decay_steps": None}


def waiting(args):
    """the share of their time that two equal islands spend on merges, over a fast link"""
    rows = [["delay", "time in merging"]]
    for delay in (0, None):
        with tempfile.TemporaryDirectory() as folder:
            folders = islands(folder, SMALL | {"diloco.delay": delay}, rounds=6)
            steps = [step for run_dir in folders for step in events(run_dir, "step")[50:300]]
            chosen = events(folders[0], "settings")[-1]["delay"]
        rows.append([chosen, sum(step["merge_s"] for step in steps) / sum(step["step_s"] for step in steps)])
    show(rows)


def joiner(args):
    """the norms of a joiner's first updates, against its peer's"""
    with tempfile.TemporaryDirectory() as folder:
        folders = islands(folder, SMALL | {"diloco.inner_steps": 20}, rounds=3, joiner=True)
        rounds = [event["members"] for event in events(folders[0], "round") if "island-2" in event["islands"]]
    show([["first", "second", "third"], [own["island-2"]["norm"] / own["island-0"]["norm"] for own in rounds[:3]]])


if __name__ == "__main__":
    run_parts(__doc__, [codecs, memory, waiting, joiner], repeats=5, codecs="entropy,none,bf16,int8,int4,topk")
