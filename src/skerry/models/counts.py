"""A model's parameters and FLOPs."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from skerry.parallel.budget import Gathered
from skerry.parallel.mesh import Mesh


class CountedTensor(NamedTuple):
    size: int
    active: int
    """How many of its weights one token meets."""
    is_trained: bool
    is_spread: bool
    """It is a stack of experts that `parallel.ep` can spread."""
    is_hidden_matrix: bool

    @property
    def flops_a_token(self) -> int:
        """Two for each product: the forward one, its input's gradient, and the weight's own unless it is frozen."""
        return (6 if self.is_trained else 4) * self.active


def _sizes(tensors: Iterable[CountedTensor], is_wanted: Callable[[CountedTensor], bool]) -> Gathered:
    wanted = list(filter(is_wanted, tensors))
    return Gathered(sum(own.size for own in wanted), sum(own.size for own in wanted if own.is_trained))


class Counts:
    def __init__(self, tensors: list[CountedTensor], head: CountedTensor, attention_widths: int) -> None:
        """`attention_widths` is summed over the blocks."""
        self.parameters, self.trained = _sizes(tensors, lambda own: True)
        self.active = sum(own.active for own in tensors)
        self.experts = _sizes(tensors, lambda own: own.is_spread)
        self._matrix_flops = sum(own.flops_a_token for own in tensors if own.is_hidden_matrix)
        self._head_flops = head.flops_a_token
        self._attention_widths = attention_widths

    def gathered(self, mesh: Mesh) -> Gathered:
        experts = self.experts
        return Gathered(
            parameters=(self.parameters - experts.parameters) // mesh.tp + experts.parameters // mesh.ep,
            trained=(self.trained - experts.trained) // mesh.tp + experts.trained // mesh.ep,
        )

    def flops(self, tokens: int, attended: int, targets: int | None = None) -> int:
        """Forward and backward, without recomputation. `attended` sums, over tokens, the keys that each sees.

        Only `targets` go through the head; unset, all the tokens.
        """
        head = self._head_flops * (tokens if targets is None else targets)
        return self._matrix_flops * tokens + head + 12 * self._attention_widths * attended
