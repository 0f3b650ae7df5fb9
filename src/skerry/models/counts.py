"""A model's parameters and FLOPs."""

from typing import NamedTuple

from skerry.parallel.budget import Gathered
from skerry.parallel.mesh import Mesh


class Counts(NamedTuple):
    parameters: int
    trained: int
    packed: int
    packed_bytes: int
    """The parameters that are held quantised, and what they take."""
    active: int
    """How many of the weights one token meets."""
    experts: Gathered
    """In the stacks that `parallel.ep` can spread."""
    matrix_flops: int
    head_flops: int
    """Both are for one token."""
    attention_widths: int
    """Summed over the blocks."""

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
        head = self.head_flops * (tokens if targets is None else targets)
        return self.matrix_flops * tokens + head + 12 * self.attention_widths * attended
