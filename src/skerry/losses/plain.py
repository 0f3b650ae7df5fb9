"""The losses that leave their gradients to autograd."""

import torch
from torch.nn import functional as F

from skerry.models.network import Head


def plain_loss(
    hidden: torch.Tensor, head: Head, targets: torch.Tensor, z: float = 0.0
) -> tuple[torch.Tensor, torch.Tensor]:
    """Holds all of this rank's logits. Under TP the ranks exchange three numbers a token, never logits."""
    logits = head.aligned().logits(hidden)
    tp = head.tp
    if tp.size == 1 and not z:
        total = F.cross_entropy(logits, targets, reduction="sum")
        return total, total.detach()
    columns, mine = tp.local_ids(targets, head.vocab_size)
    picked = tp.sum(logits.gather(1, columns[:, None])[:, 0] * mine)
    # The log-sum over the whole vocabulary, from each rank's over its own slice.
    own = logits.logsumexp(1)
    top = tp.max(own).detach()
    lse = tp.sum((own - top).exp()).log() + top
    real = targets >= 0
    total = ((lse - picked) * real).sum()
    return total + z * (lse.square() * real).sum(), total.detach()


def chunked_loss(
    hidden: torch.Tensor, head: Head, targets: torch.Tensor, z: float, chunk: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The plain loss on a chunk of tokens at a time, whose logits are made again for the backward pass."""
    from torch.utils.checkpoint import checkpoint

    head = head.aligned()
    sums = [
        checkpoint(plain_loss, own_hidden, head, own_targets, z, use_reentrant=False)
        for own_hidden, own_targets in zip(hidden.split(chunk), targets.split(chunk), strict=True)
    ]
    objectives, totals = zip(*sums, strict=True)
    return torch.stack(objectives).sum(), torch.stack(totals).sum()
