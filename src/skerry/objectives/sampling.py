"""Samples from the model as it is laid out for training. That has no KV cache, so each token is a forward pass."""

from collections.abc import Collection, Sequence

import torch

from skerry.arithmetic import round_up
from skerry.batch import Batch
from skerry.models.build import Model
from skerry.parallel.world import World

_LENGTH_MULTIPLE = 16
"""For each tensor-parallel rank. float8 needs it, and the matmuls then meet few shapes."""


def _batch(rows: Sequence[list[int]], length: int) -> Batch:
    """Padding follows each row, where no real token sees it."""
    inputs = torch.tensor([row + [0] * (length - len(row)) for row in rows])
    last = torch.tensor([number * length + len(row) - 1 for number, row in enumerate(rows)])
    return Batch(inputs, inputs, torch.arange(length).repeat(len(rows), 1), bounds=None, scored=last)


@torch.no_grad()
def continuations(
    model: Model,
    world: World,
    prompts: Sequence[list[int]],
    most: int,
    longest: int,
    stops: Collection[int],
    tokens: int,
) -> list[list[int]]:
    """Up to `most` of the likeliest tokens after each prompt, in rows of up to `longest`. Collective."""
    network = model.network
    rows = [list(prompt) for prompt in prompts]
    going = rows
    network.eval()
    model.begin_pass()
    for _ in range(most):
        length = min(longest, round_up(max(map(len, going)), _LENGTH_MULTIPLE * world.tp.size))
        with network.rows_of(length), torch.compiler.set_stance("force_eager"):
            batch = _batch(going, length).to(world.device)
            chosen, _ = network(batch, lambda hidden, head, targets: head.likeliest(hidden, tokens))
        # Replicas may round differently, and must all stop after the same pass.
        for row, token in zip(going, world.host.broadcast(chosen.tolist()), strict=True):
            row.append(token)
        going = [row for row in going if row[-1] not in stops and len(row) <= longest]
        if not going:
            break
    network.train()
    model.reshard()
    return [row[len(prompt) :] for row, prompt in zip(rows, prompts, strict=True)]
