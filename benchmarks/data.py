"""Preparing, opening and loading data, and turning metrics into a report."""

import gzip
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from harness import SKERRY, config_of, corpus_settings, events, finish, flags, run_parts, show, start, timed, train

from skerry.data.sampling.loader import open_data
from skerry.data.sources.inputs import Inputs
from skerry.data.tokens import prepared
from skerry.data.tokens.tokenizer import ByteTokenizer
from skerry.parallel.world import World


def command_cost(words, log):
    """A command's seconds, and its peak MiB."""
    started, process, peak = time.perf_counter(), start([*SKERRY, *words], log), 0
    status = Path(f"/proc/{process.pid}/status")
    while process.poll() is None:
        peak = max([peak, *(int(line.split()[1]) for line in status.read_text().splitlines() if "VmHWM" in line)])
        time.sleep(0.02)
    assert process.returncode == 0, Path(log).read_text()
    return time.perf_counter() - started, peak / 1024


def prepare(args):
    """the whole `skerry prepare` command, against the bare tokenizer on texts in memory"""
    from tokenizers import Tokenizer

    folder = corpus_settings(args.corpus)["data.tokenizer"]
    raw = b"".join(gzip.decompress(path.read_bytes()) for path in sorted(args.corpus.glob("train*.gz")))
    texts, tokenizer = (
        [json.loads(line)["text"] for line in raw.splitlines()],
        Tokenizer.from_file(f"{folder}/tokenizer.json"),
    )
    rows = []
    for copies in (1, 10):
        bare = timed(lambda: tokenizer.encode_batch_fast(texts, add_special_tokens=False), 2)
        with tempfile.TemporaryDirectory() as scratch:
            (source := Path(scratch) / "text.jsonl").write_bytes(raw * copies)
            seconds, mib = command_cost(
                ["prepare", source, "--tokenizer", folder, "--out", f"{scratch}/out"], f"{scratch}/log"
            )
        rows.append([copies, seconds, mib, bare * copies / seconds])
    show([["copies of the corpus", "seconds", "peak MiB", "speed / tokenizer's"], *rows])


def opened(settings):
    config = config_of(settings | {"data.seq_len": 2048, "data.batch_size": 32})
    return open_data(config, World(), Inputs(config), 1 << 16, {})


def trillion(args):
    """opening a store of a trillion tokens, in sparse files, and reading its last step"""
    with tempfile.TemporaryDirectory() as folder:
        counts = {"bits": 16, "eos_id": 256, "tokens": 10**9, "documents": 10**6, "text_bytes": 0}
        shards = [counts | {"name": f"shard-{number}", "hash": str(number)} for number in range(1000)]
        for shard in shards:
            with open(f"{folder}/{shard['name']}.bin", "wb") as file:
                file.truncate(2 * 10**9)
        ByteTokenizer().save(f"{folder}/tokenizer")
        prepared.write_json(
            Path(folder) / "store.json", {"format": prepared.FORMAT, "tokenizer": "bytes", "shards": shards}
        )
        started, before = time.perf_counter(), psutil.Process().memory_info().rss
        data = opened({"data.train": folder})
        data.batches(np.arange(data.rows_per_epoch - 32, data.rows_per_epoch))
        show(
            [
                ["seconds", "added MB"],
                [time.perf_counter() - started, (psutil.Process().memory_info().rss - before) / 1e6],
            ]
        )


def loader(args):
    """tokens a second from the loader on one core, at sequence 2,048, against copying them in memory"""
    data, cores = opened(corpus_settings(args.corpus)), os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    rate = 200 * 32 * 2048 / timed(lambda: [data.batches(np.arange(32) + 32 * step).tokens for step in range(200)])
    copied = (ids := np.ones(1 << 24, np.uint16)).size / timed(lambda: ids.astype(np.int64))
    os.sched_setaffinity(0, cores)
    show([["million tokens/s", "of a bare copy's"], [rate / 1e6, rate / copied]])


def files(args):
    """100,000 small files: the seconds until a run says something, and until its first step, cold and warm"""
    rows = [["", "first line", "first step"]]
    with tempfile.TemporaryDirectory() as folder:
        (texts := Path(folder, "texts")).mkdir()
        for number in range(100_000):
            (texts / f"{number}.txt").write_text(f"document number {number} says hello")
        time.sleep(2)  # A file that is newer than this is read every time.
        for label, data in {"cold": texts, "warm": texts, "random data": "random"}.items():
            settings = {"data.train": data, "data.seq_len": 16, "run.steps": 1, "run.dir": Path(folder, label)}
            started = time.time()
            process = start([*SKERRY, "train", *flags(settings)], log := Path(folder, f"{label}.log"))
            while not log.stat().st_size:
                time.sleep(0.01)
            first = time.time() - started
            finish([process], 600)
            rows.append([label, first, events(Path(folder, label), "step")[0]["time"] - started])
    show(rows)


def report(args):
    """a million steps of real metrics lines as a report, against parsing them with `json`"""
    with tempfile.TemporaryDirectory() as folder:
        line = train(run_dir := Path(folder) / "run", {"run.steps": 1, "data.seq_len": 16})[0]
        noise = np.random.default_rng(0).random(10**6).tolist()
        with open(run_dir / "metrics.jsonl", "a") as file:
            for step, value in enumerate(noise, 2):
                varied = dict.fromkeys(("loss", "loss_max", "grad_norm", "tokens_per_s", "mfu", "host_mib"), 2 + value)
                file.write(
                    json.dumps(line | varied | {"step": step, "time": line["time"] + step}, separators=(",", ":"))
                    + "\n"
                )
        seconds = statistics.median(command_cost(["report", run_dir], f"{folder}/log")[0] for _ in range(3))
        started = time.perf_counter()
        with open(run_dir / "metrics.jsonl") as file:
            sum(1 for _ in map(json.loads, file))
        ratio = seconds / (time.perf_counter() - started)
        show([["seconds", "MB", "time / json's"], [seconds, (run_dir / "report.html").stat().st_size / 1e6, ratio]])


if __name__ == "__main__":
    run_parts(__doc__, [prepare, trillion, loader, files, report], corpus=None)
