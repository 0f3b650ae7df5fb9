"""Samples from the model as it is laid out for training, with a cache of keys and values.

Every rank knows every answer, and computes its own share of them. So all can choose passes of one shape, as FSDP and
expert parallelism need.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch

from skerry.arithmetic import round_up
from skerry.batch import Batch
from skerry.models.build import Model
from skerry.models.head import Head
from skerry.parallel.device import sent_to
from skerry.parallel.world import World

_FEWEST_LIVE = 0.8
"""Of a pass's rows. Dropping those that have ended copies the cache, so it waits until there are this few others."""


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
    at_once: int
    """Answers on one rank."""

    def room_after(self, prompt: list[int]) -> int:
        return min(self.most, self.longest + 1 - len(prompt))


class Request(NamedTuple):
    prompt: list[int]
    seeds: Sequence[int]
    """One for each answer. Up to rounding, the answer is a function of its seed."""


@dataclass
class Answer:
    ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    """Of each token, as it was drawn. They are 0 at a temperature of 0."""
    has_stopped: bool = False
    """Whether the model has ended it. Its last token then says so."""


class _Row(NamedTuple):
    prompt: list[int]
    chances: np.ndarray
    """One for each token that it has room for."""
    answer: Answer

    @property
    def is_live(self) -> bool:
        return not self.answer.has_stopped and len(self.answer.ids) < len(self.chances)


class _Wave:
    """Answers that are sampled together. A share is one data-parallel rank's."""

    def __init__(self, model: Model, world: World, limits: Limits, temperature: float) -> None:
        self._network = model.network
        self._world = world
        self._limits = limits
        self._temperature = temperature

    def _size(self, shares: Sequence[Sequence[object]]) -> int:
        return round_up(max(map(len, shares)), self._limits.rows_multiple)

    def _on_device(self, values: Sequence[object], size: int, filling: object = 0) -> torch.Tensor:
        return sent_to(self._world.device, torch.tensor([*values, *[filling] * (size - len(values))]))

    def _of_prompts(self, shares: list[list[list[int]]]) -> Batch:
        """Padding goes before a short prompt, so that all go on in step."""
        size = self._size(shares)
        length = max(len(prompt) for share in shares for prompt in share)
        own = shares[self._world.dp_rank]
        inputs = self._on_device([[0] * (length - len(prompt)) + prompt for prompt in own], size, [0] * length)
        padding = self._on_device([length - len(prompt) for prompt in own], size)
        positions = (torch.arange(length, device=inputs.device) - padding[:, None]).clamp(min=0)
        last = torch.arange(1, size + 1, device=inputs.device) * length - 1
        return Batch(inputs, inputs, positions, bounds=None, scored=last)

    def _of_last_tokens(self, rows: list[_Row], size: int) -> Batch:
        inputs = self._on_device([row.answer.ids[-1] for row in rows], size)[:, None]
        places = [min(len(row.prompt) + len(row.answer.ids), self._limits.longest) - 1 for row in rows]
        return Batch(inputs, inputs, self._on_device(places, size)[:, None], bounds=None)

    def _choose(self, sources: torch.Tensor, rows: list[_Row], hidden: torch.Tensor, head: Head, _: object) -> list:
        """The next token of each row, and then its log-probability."""
        vocab_size = self._limits.vocab_size
        if not self._temperature:
            return [head.likeliest(hidden[sources], vocab_size).tolist(), [0.0] * len(sources)]
        chances = [float(row.chances[len(row.answer.ids)]) if row.is_live else 0.0 for row in rows]
        drawn = head.drawn(hidden[sources], vocab_size, self._temperature, self._on_device(chances, len(sources), 0.0))
        return drawn.tolist()

    def _extend(self, shares: list[list[_Row]], chosen: list) -> None:
        """Ranks with the same rows may round differently, so the first of them decides."""
        world = self._world
        by_share = world.host.gather(chosen)[:: world.size // world.dp_size]
        for rows, (ids, log_probs) in zip(shares, by_share, strict=True):
            for row, token, log_prob in zip(rows, ids, log_probs, strict=False):
                if row.is_live:
                    # The logits of a ruined model may be NaN, and lead anywhere.
                    row.answer.ids.append(int(token) if 0 <= token < self._limits.vocab_size else 0)
                    row.answer.log_probs.append(log_prob)
                    row.answer.has_stopped = row.answer.ids[-1] in self._limits.stops

    def sample(self, groups: list[list[_Row]], may_drop_rows: bool) -> None:
        network = self._network
        rank = self._world.dp_rank
        dealt = [groups[own :: self._world.dp_size] for own in range(self._world.dp_size)]
        shares = [[row for group in own for row in group] for own in dealt]
        batch = self._of_prompts([[group[0].prompt for group in own] for own in dealt])
        # For each of this rank's rows, the one of the last pass that it goes on from.
        sources = [number for number, group in enumerate(dealt[rank]) for _ in group]
        is_first = True
        with network.continuing():
            while True:
                readout = partial(self._choose, self._on_device(sources, self._size(shares)), shares[rank])
                self._extend(shares, network(batch, readout)[0])
                live = [[row for row in own if row.is_live] for own in shares]
                if not any(live):
                    return
                if may_drop_rows and (is_first or self._size(live) <= _FEWEST_LIVE * self._size(shares)):
                    kept = [source for source, row in zip(sources, shares[rank], strict=True) if row.is_live]
                    shares = live
                    network.keep_rows(self._on_device(kept, self._size(shares)))
                    sources = list(range(len(kept)))
                batch = self._of_last_tokens(shares[rank], self._size(shares))
                is_first = False


def _in_waves(rows: list[list[_Row]], at_once: int, ranks: int, takes_any_rows: bool) -> Iterator[list[list[_Row]]]:
    """Prompts of about one length go together. For a model that takes no padding, they are of just one."""
    size = min(at_once, max(map(len, rows))) if takes_any_rows else 1
    groups = [own[first : first + size] for own in rows for first in range(0, len(own), size)]
    groups.sort(key=lambda group: len(group[0].prompt))
    most = at_once // size * ranks
    for _, alike in groupby(groups, key=lambda group: takes_any_rows or len(group[0].prompt)):
        own = list(alike)
        yield from (own[first : first + most] for first in range(0, len(own), most))


@torch.no_grad()
def answers_to(
    model: Model, world: World, requests: Sequence[Request], limits: Limits, temperature: float
) -> list[list[Answer]]:
    """At a temperature of 0 they are the likeliest tokens. Collective."""
    rows = [
        [_Row(prompt, np.random.default_rng(seed).random(limits.room_after(prompt)), Answer()) for seed in seeds]
        for prompt, seeds in requests
    ]
    model.network.eval()
    model.begin_pass()
    with torch.compiler.set_stance("force_eager"):
        takes_any_rows = model.network.takes_any_rows()
        for groups in _in_waves(rows, limits.at_once, world.dp_size, takes_any_rows):
            _Wave(model, world, limits, temperature).sample(groups, may_drop_rows=takes_any_rows)
    model.network.train()
    model.reshard()
    return [[row.answer for row in own] for own in rows]
