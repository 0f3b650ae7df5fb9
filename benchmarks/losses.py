"""Each loss's time and peak memory at a vocabulary of 256,128, dim 256 and 4,096 tokens, in fp32."""

import json
import sys

import torch
from harness import config_of, in_process, show, timed

from skerry.models.head import Head
from skerry.objectives.likelihood import choose_loss
from skerry.parallel.device import peak_mib, synchronize
from skerry.parallel.tensor import TensorParallel

VOCAB, DIM, TOKENS = 256_128, 256, 4096


def measure(name):
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    hidden, weight = (torch.randn(rows, DIM, device=device).mul_(0.2).requires_grad_() for rows in (TOKENS, VOCAB))
    targets = torch.randint(VOCAB, (TOKENS,), device=device)
    loss = choose_loss(config_of({"compute.loss": name}), VOCAB, device, compiled=False)
    before = peak_mib(device)

    def step():
        hidden.grad = weight.grad = None
        loss(hidden, Head(weight, VOCAB, TensorParallel()), targets)[0].backward()
        synchronize(device)

    return [timed(step, 1), peak_mib(device) - before]


if len(sys.argv) > 1:
    print(json.dumps(measure(sys.argv[1])))
else:  # On one rank `vocab-parallel` is `plain`, and `chunked-backward` and `auto` are always `fused-linear`.
    results = {name: in_process(__file__, name) for name in ("plain", "chunked", "compiled", "fused-linear")}
    rows = [[name, s, mib, s / results["plain"][0], mib / results["plain"][1]] for name, (s, mib) in results.items()]
    show([["loss", "seconds", "added MiB", "time / plain's", "memory / plain's"], *rows])
