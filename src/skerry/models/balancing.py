"""The loss that spreads tokens evenly over a mixture's experts, and a count of where they went.

It is the Switch Transformer's, for each row and block on its own. A row's loss thus depends on no other row, and so
on neither the layout nor the micro-batches.
"""

from collections.abc import Sequence

import torch

from skerry.batch import Batch
from skerry.config import Config
from skerry.parallel.peers import Peers


def weight_for(config: Config, models_own: float | None) -> float:
    given = config.optim.balance_loss
    return (models_own or 0.0) if given is None else given


def members_of(batch: Batch, sharing: Sequence[Peers] = ()) -> torch.Tensor:
    """[rows, this rank's tokens]: 1 where a token is of that row, and is no padding.

    `sharing` are the peers that split the tokens, from the outermost on.
    """
    rows = torch.arange(len(batch.inputs), device=batch.inputs.device)
    row_of = torch.where(batch.is_real, rows[:, None], -1).flatten()
    for peers in sharing:
        row_of = peers.own_tokens(row_of)
    return (row_of == rows[:, None]).float()


def tally(members: torch.Tensor, odds: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
    """[rows, 2 x experts]: for each row, the tokens that chose each expert, and then the sum of their odds for it.

    `members` is [rows, tokens], `odds` [tokens, experts] and `chosen` [tokens, experts a token].
    """
    taken = torch.zeros_like(odds).scatter(1, chosen, 1.0)
    return members @ torch.cat([taken, odds], dim=1)


class Balancer:
    def __init__(self, weight: float) -> None:
        self._weight = weight
        self._load: torch.Tensor | None = None

    def loss(self, batch: Batch, tallies: Sequence[torch.Tensor], sharing: Sequence[Peers] = ()) -> torch.Tensor | None:
        """This rank's part of the sum over the batch's targets, from each block's tally. Collective."""
        if not torch.is_grad_enabled():
            return None
        counts, odds = torch.stack(list(tallies)).chunk(2, dim=2)  # Each is [blocks, rows, experts].
        counts = counts.detach()
        own_load = counts.sum(1)
        self._load = own_load if self._load is None else self._load + own_load
        if not self._weight:
            return None

        # The odds need no sum over peers: the loss is linear in them, so each rank adds its own part.
        for peers in sharing:
            counts = peers.sum(counts)
        experts = counts.shape[2]
        tokens = batch.is_real.sum(1).clamp(min=1)
        targets = (batch.targets >= 0).sum(1)

        # Switch's loss is the number of experts, times the sum over them of (share of the tokens) x (mean odds).
        by_block_and_row = (counts * odds).sum(2)
        by_row = experts * by_block_and_row.mean(0) / tokens.square()
        return self._weight * (by_row * targets).sum()

    def take_load(self) -> torch.Tensor | None:
        """[blocks, experts]: where this rank's tokens have gone in training, since the last call."""
        load = self._load
        self._load = None
        return load
