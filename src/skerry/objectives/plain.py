"""The likelihood loss from the targets' log-probabilities, with its gradients left to autograd."""

import torch
from torch.nn import functional as F

from skerry.models.head import Head


def plain_loss(
    hidden: torch.Tensor, head: Head, targets: torch.Tensor, z: float = 0.0, chunk: int | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Two sums: the objective, with the z-loss at the weight `z`, and the cross-entropy."""
    if head.tp.size == 1 and not z and not chunk:  # torch's own kernel makes fewer passes over the logits.
        total = F.cross_entropy(head.aligned().logits(hidden), targets, reduction="sum")
        return total, total.detach()
    log_probs, log_sums = head.log_probs(hidden, targets, chunk)
    total = -log_probs.sum()
    return total + z * log_sums.square().sum(), total.detach()
