"""What the step asks of an objective."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch

from skerry.batch import Batch, StepBatches
from skerry.parallel.parts import Part


class Loss(NamedTuple):
    """Both are sums over a micro-batch."""

    objective: torch.Tensor
    """This rank's part of what is minimised."""
    sums: torch.Tensor
    """Of its whole rows: the loss as it is logged, and then each of the objective's `measures`."""


class Sums(NamedTuple):
    """Over some batches of the whole island."""

    loss: float
    terms: int
    measures: dict[str, float]

    @property
    def mean(self) -> float:
        return self.loss / max(self.terms, 1)


class Objective(Protocol):
    """Its loss is a mean over terms, such as targets or pairs. Its methods that compute are collective."""

    measures: tuple[str, ...]
    """The names of the other means that it logs."""
    untrained: float
    """The loss of a model that knows nothing."""

    def terms(self, batches: StepBatches) -> int:
        """Of the whole island."""

    def terms_in(self, batch: Batch) -> torch.Tensor: ...

    def losses(self, batches: list[Batch], terms_a_target: float) -> list[Callable[[], Loss]]:
        """A function for each forward pass. A sum over targets that the model adds is scaled by `terms_a_target`."""

    def begin(self) -> None:
        """Call while the model has the weights that the run began with."""

    def state(self) -> dict[str, Part]:
        """The live tensors, by the names that a checkpoint gives them."""
