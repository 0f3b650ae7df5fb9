"""On one GPU: the GPU tests, then Skerry beside transformers, and beside torchtitan 0.2.2 where that is installed."""

import importlib.metadata
import subprocess
import sys
from pathlib import Path

import torch
from harness import TRANSFORMERS, against_peers, config_of, run_parts, show

from skerry.losses import choose_loss
from skerry.models.network import Head
from skerry.parallel.tensor import TensorParallel

COMMON = {"data.train": "random", "data.doc_mask": False, "optim.name": "adamw", "optim.lr": 3e-4, "run.steps": 8}
COMMON |= {"compute.precision": "bf16"}


def compare(settings, repeats, theirs=None):
    peers = dict(TRANSFORMERS)
    # Every later release has another interface.
    if any(found.version == "0.2.2" for found in importlib.metadata.distributions(name="torchtitan")):
        peers["torchtitan"] = "torchtitan_peer.py", True
    else:
        print("For torchtitan's row, run `pip install torchtitan==0.2.2`.")
    show([["Skerry's MFU"], [against_peers(COMMON | settings, repeats, peers, theirs).get("mfu")]])


def tests(args):
    """every GPU kernel and optimizer against fp32 on the CPU"""
    command = [sys.executable, "-m", "pytest", "-q", "tests/test_gpu.py"]
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True)


def llama(args):
    """llama3-1b at 4 x 2,048 tokens"""
    compare({"model.name": "llama3-1b", "data.seq_len": 2048, "data.batch_size": 4}, args.repeats)


def agpt(args):
    """agpt-2b at 2 x 8,192 tokens; the peers take a row at a time, or their logits would not fit"""
    settings = {"model.name": "agpt-2b", "data.seq_len": 8192, "data.batch_size": 2}
    compare(settings, args.repeats, {"data.micro_batch_size": 1})


def loss(args):
    """the memory that agpt-2b's loss takes beyond the head's gradient"""
    hidden, weight = (
        torch.randn(n, 2048, device="cuda", dtype=torch.bfloat16, requires_grad=True) for n in (16384, 256128)
    )
    fused, before = choose_loss(config_of({}), 256128, hidden.device, True), torch.cuda.memory_allocated()
    fused(hidden, Head(weight, 256128, TensorParallel()), torch.randint(256128, (16384,), device="cuda"))[0].backward()
    show([["GB"], [(torch.cuda.max_memory_allocated() - before - weight.grad.nbytes) / 1e9]])


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("This needs a CUDA or ROCm GPU.")
    run_parts(__doc__, [tests, llama, agpt, loss], repeats=1)
