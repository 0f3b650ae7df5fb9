"""The module that FSDP wraps: a model's body and its head, so that a tied head's weight is whole for both."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TypeVar

import torch
import xxhash
from torch import nn

from skerry.batch import Batch
from skerry.models.adapters import TokenRows
from skerry.models.balancing import Balancer
from skerry.models.head import Head
from skerry.parallel.device import host_buffer
from skerry.parallel.mesh import Box
from skerry.parallel.parts import Part
from skerry.parallel.peers import Peers

# About this many initial values are drawn from one seed. Changing it changes every initial weight.
_DRAW = 1 << 18

T = TypeVar("T")
Readout = Callable[[torch.Tensor, Head, torch.Tensor], T]
"""From hidden states [tokens, dim], the head and targets [tokens] to what a caller wants of them."""


class Network(nn.Module):
    """`core` has the canonical names."""

    core: nn.Module
    draws_random_numbers = False
    embeds_on_host = False
    shares_prompts = False
    """Whether it takes a batch of answers that share their prompts as it is, and so computes each prompt once."""
    cp = Peers()
    balancer: Balancer | None = None
    """Of a mixture of experts."""
    token_rows: TokenRows | None = None

    def blocks(self) -> list[nn.Module]:
        raise NotImplementedError

    def experts(self) -> list[nn.Module]:
        """For each block, the module that holds the stacks which `parallel.ep` spreads. None in a dense model."""
        return []

    def own_head(self) -> nn.Module | None:
        """The module that holds the head's weights, unless another holds them too."""
        raise NotImplementedError

    def head(self) -> Head:
        raise NotImplementedError

    def features(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The last hidden states of this rank's tokens, and any sum to add to the objective."""
        raise NotImplementedError

    def read_out(self, hidden: torch.Tensor, targets: torch.Tensor, readout: Readout[T]) -> T:
        """The only method that reads the head's weights. FSDP has them gathered for it."""
        head = self.head()
        if self.token_rows and self.token_rows.head is not None and head.weight is not None:
            head = replace(head, changed=self.token_rows.of_head(head.tp, head.vocab_size))
        return readout(hidden, head, targets)

    def train_tokens(self, tokens: TokenRows) -> None:
        """From here `features` has to add the embedding's changes."""
        self.token_rows = tokens

    def ready(self, device: torch.device) -> None:
        """Called once the weights are in place. Collective."""

    def passes(self, batches: list[Batch]) -> list[Batch]:
        """Micro-batches with the same targets, in the form in which this network takes them. Collective."""
        return batches

    def continuing(self) -> AbstractContextManager[None]:
        """While this is open, each pass has the next tokens of the last one's rows, and each row is one document."""
        raise NotImplementedError

    def takes_any_rows(self) -> bool:
        """Whether such rows may begin with padding, whose positions are 0, and `keep_rows` works. Collective."""
        return True

    def keep_rows(self, rows: torch.Tensor) -> None:
        """The next pass goes on from these rows of the last one, in which a row may stand several times."""
        raise NotImplementedError

    def leave_embedding_on_host(self) -> None:
        """From here `features` has to look its rows up with `embedded_on_host`."""
        self.embeds_on_host = True

    def forward(self, batch: Batch, readout: Readout[T]) -> tuple[T, torch.Tensor | None]:
        """The readout of this rank's tokens, and any sum that the model itself adds to the objective."""
        hidden, auxiliary = self.features(batch)
        if batch.scored is not None:
            hidden = hidden.index_select(0, batch.scored)
        return self.read_out(hidden, self.of_scored(batch, batch.targets), readout), auxiliary

    def of_scored(self, batch: Batch, values: torch.Tensor) -> torch.Tensor:
        """From a value for each of a batch's tokens to those of the tokens that a readout gets."""
        own = self.cp.own_tokens(values.flatten())
        return own if batch.scored is None else own[batch.scored]


def with_exact_gradient(embedded: torch.Tensor, ids: torch.Tensor, vocab_size: int) -> torch.Tensor:
    """What an embedding gave for `ids`, with the gradients of one id's tokens summed in fp32.

    A CPU would sum them in 16 bits, where a frequent token's row comes out wrong by several percent. So one token
    of each id stands for all of them, and is looked up again in fp32.
    """
    if not embedded.is_cpu or embedded.dtype == torch.float32 or not embedded.requires_grad:
        return embedded
    token_of_id = ids.new_empty(vocab_size).scatter_(0, ids.flatten(), torch.arange(ids.numel()))
    return nn.functional.embedding(token_of_id[ids], embedded.flatten(0, -2).float()).to(embedded.dtype)


def embedded_on_host(table: torch.Tensor, ids: torch.Tensor, batch: Batch) -> torch.Tensor:
    """[tokens, dim] on the device of `ids`. Unless those are the batch's own, it waits for the device."""
    host_ids = batch.host_inputs if ids is batch.inputs and batch.host_inputs is not None else ids.cpu()
    rows = host_buffer((ids.numel(), table.shape[1]), table.dtype, ids.device)
    return torch.index_select(table, 0, host_ids.flatten(), out=rows).to(ids.device, non_blocking=True)


def seed_of(*key: object) -> int:
    """A seed of 63 bits, the same in every process."""
    return xxhash.xxh3_64_intdigest(repr(key).encode()) >> 1


def fill_normal(part: Part, std: float, seed: int, name: str) -> None:
    """A normal cut at three deviations. Each run of rows has its own seed, so a rank draws only its own."""
    if len(part.shape) == 3:
        box = Box(part.box.offset[1:], part.box.shape[1:])
        for expert, matrix in enumerate(part.tensor, part.box.offset[0]):
            fill_normal(Part(matrix, box, part.shape[1:]), std, seed, f"{name}.{expert}")
        return
    rows = max(1, _DRAW // part.shape[1])
    first = part.box.offset[0]
    stop = first + part.box.shape[0]
    # The inverse of erf turns a uniform on (-inside, inside) into the cut normal.
    inside = torch.erf(torch.tensor(3 / 2**0.5)).item()
    for start in range(first - first % rows, stop, rows):
        generator = torch.Generator().manual_seed(seed_of(seed, name, start))
        values = torch.empty(rows, part.shape[1])[: part.shape[0] - start]
        values.uniform_(-inside, inside, generator=generator).erfinv_().mul_(std * 2**0.5)
        part.fill_from(values, Box((start, 0), tuple(values.shape)))
