"""Samples from the model as it is laid out for training, with a cache of keys and values."""

from collections.abc import Collection, Sequence
from itertools import groupby
from typing import NamedTuple

import torch

from skerry.arithmetic import round_up
from skerry.batch import Batch
from skerry.models.build import Model
from skerry.parallel.world import World


class Limits(NamedTuple):
    most: int
    """Tokens after a prompt."""
    longest: int
    """The tokens of a prompt and its sample that the model may be given."""
    stops: Collection[int]
    vocab_size: int
    """The tokenizer's."""
    rows_multiple: int
    """A pass needs a multiple of this many rows."""

    def is_reached(self, prompt: list[int], reply: list[int]) -> bool:
        is_full = len(reply) >= self.most or len(prompt) + len(reply) > self.longest
        return is_full or bool(reply and reply[-1] in self.stops)


def _batch(rows: Sequence[list[int]], first: int, stop: int) -> Batch:
    """A row that has ended is filled up."""
    inputs = torch.tensor([row[first:stop] or [0] for row in rows])
    last = torch.arange(1, len(rows) + 1) * (stop - first) - 1
    return Batch(inputs, inputs, torch.arange(first, stop).repeat(len(rows), 1), bounds=None, scored=last)


def _together(model: Model, world: World, prompts: list[list[int]], limits: Limits) -> list[list[int]]:
    """All rows keep in step, and a longer prompt's last tokens go in one by one. So no model meets any padding."""
    replies: list[list[int]] = [[] for _ in prompts]
    first, stop = 0, min(map(len, prompts))
    with model.network.continuing():
        while not all(map(limits.is_reached, prompts, replies)):
            rows = [prompt + reply for prompt, reply in zip(prompts, replies, strict=True)]
            spare_rows = round_up(len(rows), limits.rows_multiple) - len(rows)
            rows += [rows[0]] * spare_rows
            batch = _batch(rows, first, stop).to(world.device)
            chosen, _ = model.network(batch, lambda hidden, head, _: head.likeliest(hidden, limits.vocab_size))
            # Replicas may round differently, and must all stop after the same pass.
            for prompt, reply, token in zip(prompts, replies, world.host.broadcast(chosen.tolist()), strict=False):
                if len(prompt) <= stop and not limits.is_reached(prompt, reply):
                    reply.append(token)
            first, stop = stop, stop + 1
    return replies


@torch.no_grad()
def continuations(model: Model, world: World, prompts: Sequence[list[int]], limits: Limits) -> list[list[int]]:
    """The likeliest tokens after each prompt. Collective."""
    model.network.eval()
    model.begin_pass()
    replies: dict[int, list[int]] = {}
    by_length = sorted(range(len(prompts)), key=lambda number: len(prompts[number]))
    with torch.compiler.set_stance("force_eager"):
        for _, alike in groupby(by_length, key=lambda number: len(prompts[number]) // limits.most):
            numbers = list(alike)
            found = _together(model, world, [prompts[own] for own in numbers], limits)
            replies.update(zip(numbers, found, strict=True))
    model.network.train()
    model.reshard()
    return [replies[number] for number in range(len(prompts))]
