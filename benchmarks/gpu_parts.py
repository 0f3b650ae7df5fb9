"""The parts of `gpu.py`. Each row is a process of its own, and one that fails or runs out of time costs only itself."""

import gzip
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import SKERRY, chosen_parts, corpus_settings, events, flags, steady

from skerry.launch.island import end_children, start_child
from skerry.text import table

HERE = Path(__file__).resolve().parent
STEPS = 12
# The schedule is a real run's, so that `auto` compiles and tunes as it would for one.
SHORT_RUN = {"run.steps": 100_000, "run.stop_after": STEPS, "log.every": 1, "checkpoint.enabled": False}
PLAIN = {"data.train": "random", "data.doc_mask": False, "optim.name": "adamw", "optim.lr": 3e-4}
LLAMA = {"model.name": "llama3-1b", "model.vocab_size": 128256, "data.seq_len": 2048, "data.batch_size": 4}
AGPT = {"model.name": "agpt-2b", "data.seq_len": 8192, "data.batch_size": 2}
COLUMNS = ["tokens_per_s", "peak_mib", "mfu", "optimizer_share", "merge_share", "added_gb"]


class RowError(Exception):
    pass


class Bench:
    """Runs rows, and keeps their output and results in `out` as it goes."""

    def __init__(self, out, scratch, minutes, text):
        self.out, self.scratch, self.text = out, scratch, text
        self.results = {}
        self._deadline = time.monotonic() + 60 * minutes
        out.mkdir(parents=True, exist_ok=True)

    def row(self, name, measure, *arguments):
        started = time.monotonic()
        with open(self.out / "log.txt", "a") as log:
            print(f"\n==== {name}", file=log)
        try:
            result = measure(*arguments)
        except Exception as error:
            result = {"error": str(error) if isinstance(error, RowError) else repr(error)}
        self.results[name] = result | {"seconds": round(time.monotonic() - started)}
        (self.out / "results.json").write_text(json.dumps(self.results, indent=1))
        print(f"{name}: {json.dumps(self.results[name])}", flush=True)

    def run(self, *command):
        """The last line that a command prints. All of its output goes to the log."""
        if (left := self._deadline - time.monotonic()) <= 0:
            raise RowError("not run: --minutes were over")
        with open(self.out / "log.txt", "a+") as log, tempfile.TemporaryFile("w+") as printed:
            begin = log.tell()
            process = start_child(list(map(str, command)), os.environ, cwd=HERE.parent, stdout=printed, stderr=log)
            try:
                status = process.wait(left)
            except subprocess.TimeoutExpired:
                raise RowError("stopped: --minutes were over") from None
            finally:
                end_children([process])
                log.seek(begin)
                complaints = log.read()
                printed.seek(0)
                log.write(output := printed.read())
        if status:
            raise RowError(f"exit {status}: {_reason(complaints, output)}")
        return _last_line(output)

    def skerry(self, settings, *command):
        """Trains, and returns the run's folder."""
        run_dir = Path(tempfile.mkdtemp(dir=self.scratch))
        own = SHORT_RUN | settings | {"compute.device": "cuda", "run.dir": run_dir}
        self.run(*SKERRY, *(command or ["train"]), *flags(own))
        return run_dir

    def trained(self, settings):
        steps = events(self.skerry(settings), "step")
        return {
            "tokens_per_s": steady(steps),
            "peak_mib": steps[-1]["peak_mib"],
            "mfu": steady(steps, field="mfu") if "mfu" in steps[-1] else None,
            "optimizer_share": steady(steps, field="optimizer_s") / steady(steps, field="step_s"),
        }

    def peer(self, script, settings):
        own = {"run.steps": STEPS, "compute.device": "cuda", "compute.precision": "bf16", "compute.compile": True}
        return json.loads(self.run(sys.executable, HERE / script, json.dumps(own | settings, default=str)))

    def summary(self):
        """A row named "PART: WHO" is held against the part's first."""
        rows, firsts = [["", *COLUMNS, "first row's speed / its", ""]], {}
        for name, result in self.results.items():
            own = result.get("tokens_per_s")
            first = firsts.setdefault(name.partition(":")[0], own)
            numbers = [*(result.get(column) for column in COLUMNS), first and own and first / own]
            cells = ["" if number is None else f"{number:.4g}" for number in numbers]
            rows.append([name, *cells, result.get("error") or result.get("said", "")])
        return table(rows)


def _last_line(text):
    return (text.strip().splitlines() or ["nothing was printed"])[-1][:200]


def _reason(complaints, output):
    """Warnings at a process's exit often follow the error that ended it."""
    errors = re.findall(r"(?:\w*Error|\berror): .*", complaints)
    return _last_line("\n".join(errors) or output or complaints)


def tests(bench):
    """every GPU kernel and optimizer against fp32 on the CPU"""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "tests/test_gpu.py"]
    bench.row("tests", lambda: {"said": bench.run(*command)})


def llama(bench):
    """llama3-1b at 4 x 2,048 random tokens, with AdamW"""
    settings = LLAMA | PLAIN
    bench.row("llama: Skerry", bench.trained, settings)
    bench.row("llama: torchtitan", bench.peer, "torchtitan_peer.py", settings)
    bench.row("llama: transformers compiled", bench.peer, "peer.py", settings)
    bench.row("llama: transformers eager", bench.peer, "peer.py", settings | {"compute.compile": False})


def defaults(bench):
    """the same with Muon, on real text with documents kept apart; the peer has AdamW"""
    settings = LLAMA | bench.text
    bench.row("defaults: Skerry", bench.trained, settings)
    bench.row("defaults: Skerry with varlen", bench.trained, settings | {"compute.attention": "varlen"})
    bench.row("defaults: transformers compiled", bench.peer, "peer.py", settings)


def profile(bench):
    """three steps of the defaults, saved as a table of kernels and a Chrome trace"""

    def save():
        folder = bench.skerry(LLAMA | bench.text | {"profile.torch": True, "profile.wait": 3}) / "profile"
        shutil.copy(next(folder.glob("torch-*.txt")), bench.out / "profile.txt")
        (bench.out / "trace.json.gz").write_bytes(gzip.compress(next(folder.glob("torch-*.json")).read_bytes()))
        return {"said": "profile.txt and trace.json.gz"}

    bench.row("profile", save)


def float8(bench):
    """llama3-1b with AdamW again, with each kind of scaling"""
    for scaling in ("tensorwise", "rowwise"):
        settings = LLAMA | PLAIN | {"compute.float8": True, "compute.float8_scaling": scaling}
        bench.row(f"llama: Skerry in {scaling} float8", bench.trained, settings)


def agpt(bench):
    """agpt-2b at 2 x 8,192 tokens; the peers take a row at a time, or their logits would not fit"""
    bench.row("agpt: Skerry", bench.trained, AGPT | PLAIN)
    theirs = AGPT | PLAIN | {"data.micro_batch_size": 1}
    bench.row("agpt: torchtitan", bench.peer, "torchtitan_peer.py", theirs)
    bench.row("agpt: transformers compiled", bench.peer, "peer.py", theirs)


def mixture(bench):
    """four blocks of Qwen3-30B-A3B at 4 x 2,048 random tokens, with AdamW"""
    settings = LLAMA | PLAIN | {"model.name": "qwen3-30b-a3b", "model.layers": 4}
    bench.row("mixture: Skerry", bench.trained, settings)
    bench.row("mixture: transformers compiled", bench.peer, "peer.py", settings)


def loss(bench):
    """the memory that agpt-2b's loss takes beyond the head's gradient"""
    bench.row("loss", lambda: {"added_gb": float(bench.run(sys.executable, "-m", "benchmarks.loss_memory"))})


def islands(bench):
    """`small` at 16 x 2,048 tokens, alone and as two islands that share the card"""
    settings = bench.text | {"model.name": "small", "data.seq_len": 2048, "data.batch_size": 16}
    settings |= {"run.steps": 100, "run.stop_after": None, "compute.compile": True}

    def two():
        run_dir = bench.skerry(settings | {"diloco.inner_steps": 25}, "local", 2)
        # Totals and not medians, since only a few steps merge.
        runs = [events(run_dir / f"island-{number}", "step")[2:] for number in range(2)]
        seconds = [sum(step["step_s"] for step in steps) for steps in runs]
        tokens = [sum(step["tokens_per_s"] * step["step_s"] for step in steps) for steps in runs]
        return {
            "tokens_per_s": tokens[0] / seconds[0] + tokens[1] / seconds[1],
            "peak_mib": runs[0][-1]["peak_mib"],
            "merge_share": sum(step["merge_s"] for steps in runs for step in steps) / sum(seconds),
        }

    bench.row("islands: one", bench.trained, settings)
    bench.row("islands: two", two)


def main(description):
    parts = [tests, llama, defaults, profile, float8, agpt, mixture, loss, islands]
    args, parts = chosen_parts(description, parts, corpus=None, out=Path("runs/gpu"), minutes=60.0)
    # In another process, so that this one holds none of the card's memory.
    asking = "import torch; print(torch.cuda.get_device_name(), 'with torch', torch.__version__)"
    card = subprocess.run([sys.executable, "-c", asking], capture_output=True, text=True)
    if card.returncode:
        sys.exit(f"This needs a CUDA or ROCm GPU. {_last_line(card.stderr)}")
    text = corpus_settings(args.corpus.resolve()) | {"data.val": None} if args.corpus else {"data.train": "builtin"}
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(args.out.resolve(), scratch, args.minutes, text)
        for part in parts:
            print(f"== {part.__name__}: {part.__doc__}", flush=True)
            part(bench)
    summary = f"{bench.summary()}\n({card.stdout.strip()})\n"
    (bench.out / "summary.txt").write_text(summary)
    print(f"\n{summary}The log and the results are in {args.out}.")
    sys.exit(any("error" in result for result in bench.results.values()))
