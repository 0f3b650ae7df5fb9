"""Loss scaling, which keeps small gradients within fp16's range.

A pass whose gradients overflow is done again with a lower scale, so no batch is ever lost to it.
"""

import torch

from skerry.parallel.parts import Part

KEY = "optim/loss_scale"
"""In a checkpoint of a run in fp16."""
# The scale multiplies the loss summed over the targets, and not its mean, so that one value suits any batch.
_FIRST = 2.0**6
_LOWEST = 2.0**-14
_HIGHEST = 2.0**15
_STEPS_TO_DOUBLE = 500


class LossScale:
    """Every rank sees the same norms, and so has the same scale."""

    def __init__(self, primary: bool) -> None:
        self.part = Part.whole(torch.tensor(_FIRST), primary)

    @property
    def value(self) -> float:
        return self.part.tensor.item()

    def lower(self) -> bool:
        """False if it is at its lowest, where the gradients must be at fault. It then starts afresh."""
        can_fall = self.value > _LOWEST
        self.part.tensor.fill_(max(_LOWEST, self.value / 4) if can_fall else _FIRST)
        return can_fall

    def stepped(self, steps: int) -> None:
        if steps % _STEPS_TO_DOUBLE == 0:
            self.part.tensor.fill_(min(_HIGHEST, 2 * self.value))
