"""Prints the GB that agpt-2b's loss takes on a GPU, for 16,384 tokens, beyond its inputs and the head's gradient."""

import torch

from skerry import Config
from skerry.models.head import Head
from skerry.objectives.likelihood import choose_loss
from skerry.parallel.tensor import TensorParallel

TOKENS, DIM, VOCABULARY = 16384, 2048, 256128


def added_bytes(compiled):
    hidden = torch.randn(TOKENS, DIM, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    weight = torch.randn(VOCABULARY, DIM, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    targets = torch.randint(VOCABULARY, (TOKENS,), device="cuda")
    loss = choose_loss(Config(), VOCABULARY, hidden.device, compiled)
    before = torch.cuda.memory_allocated()
    objective, _ = loss(hidden, Head(weight, VOCABULARY, TensorParallel()), targets)
    objective.backward()
    return torch.cuda.max_memory_allocated() - before - weight.grad.nbytes


if __name__ == "__main__":
    print(added_bytes(compiled=True) / 1e9)
