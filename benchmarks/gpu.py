"""On one GPU: the GPU tests, then Skerry beside transformers, and beside torchtitan where that is installed."""

import importlib.util
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from harness import against_transformers, config_of, measured, run_parts, show

from skerry.losses import choose_loss
from skerry.models.network import Head
from skerry.parallel.tensor import TensorParallel

COMMON = {"data.train": "random", "data.doc_mask": False, "optim.name": "adamw", "optim.lr": 3e-4, "run.steps": 8}
COMMON |= {"compute.precision": "bf16"}
# torchtitan's own 1B shape.
TITAN_1B = {"model.name": "llama3-1b", "model.layers": 16, "model.heads": 32, "model.ffn_dim": 8192}


def tests(args):
    """every GPU kernel and optimizer against fp32 on the CPU"""
    subprocess.run([sys.executable, "-m", "pytest", "-q", "-m", "gpu"], cwd=Path(__file__).parents[1], check=True)


def llama(args):
    """llama3-1b at 4 x 2,048 tokens"""
    last = against_transformers(COMMON | {"model.name": "llama3-1b", "data.seq_len": 2048, "data.batch_size": 4}, 1)
    show([["Skerry's MFU"], [last.get("mfu")]])


def agpt(args):
    """agpt-2b at 2 x 8,192 tokens; a row at a time, or transformers' logits would not fit"""
    settings = COMMON | {"model.name": "agpt-2b", "data.seq_len": 8192, "data.batch_size": 2}
    against_transformers(settings | {"data.micro_batch_size": 1}, 1)
    whole = measured(settings | {"compute.compile": True})
    hidden, weight = (
        torch.randn(n, 2048, device="cuda", dtype=torch.bfloat16, requires_grad=True) for n in (16384, 256128)
    )
    loss, before = choose_loss(config_of({}), 256128, hidden.device, True), torch.cuda.memory_allocated()
    loss(hidden, Head(weight, 256128, TensorParallel()), torch.randint(256128, (16384,), device="cuda"))[0].backward()
    added = (torch.cuda.max_memory_allocated() - before - weight.grad.nbytes) / 1e9
    show(
        [
            ["both rows at once: MFU", "peak MiB", "GB that the loss adds to its gradient"],
            [whole.get("mfu"), whole["peak_mib"], added],
        ]
    )


def torchtitan(args):
    """torchtitan's 1B Llama at 4 x 2,048 tokens; --titan is the command that trains it, with {steps} and {dir}"""
    if not importlib.util.find_spec("torchtitan"):
        return print("torchtitan is not installed.\n")
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(args.titan.format(steps=12, dir=folder).split(), capture_output=True, text=True)
    rates = [int(rate.replace(",", "")) for rate in re.findall(r"tps: *([\d,]+)", done.stdout + done.stderr)]
    if len(rates) < 4:
        sys.exit(
            f"torchtitan did not run. Its options change between versions, so pass --titan.\n{done.stderr[-2000:]}"
        )
    own = measured(COMMON | TITAN_1B | {"data.seq_len": 2048, "data.batch_size": 4, "compute.compile": True})
    theirs = statistics.median(rates[2:])
    show([["Skerry, tokens/s", "torchtitan", "ratio"], [own["tokens_per_s"], theirs, own["tokens_per_s"] / theirs]])


TITAN = (
    "torchrun --standalone -m torchtitan.train --model.name llama3 --model.flavor 1B --training.dataset c4_test "
    "--training.seq_len 2048 --training.local_batch_size 4 --training.steps {steps} --metrics.log_freq 1 "
    "--compile.enable --activation_checkpoint.mode none --job.dump_folder {dir}"
)

if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("This needs a CUDA or ROCm GPU.")
    run_parts(__doc__, [tests, llama, agpt, torchtitan], titan=TITAN)
