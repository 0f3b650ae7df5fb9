"""How tensor and expert parallelism cut a model's tensors."""

import math
from dataclasses import dataclass, field

from skerry.errors import InputError
from skerry.parallel.mesh import Cut, divisors, either


@dataclass
class Sharding:
    tp_dims: dict[str, int | None] = field(default_factory=dict)
    """The dimension that tensor parallelism cuts. Every rank holds all of a tensor that has none."""
    partial: set[str] = field(default_factory=set)
    """Each tensor-parallel rank holds these whole, but computes part of their gradient."""
    spread: set[str] = field(default_factory=set)
    """The stacks of experts that `parallel.ep` can spread over ranks."""

    def tp_partial(self, name: str) -> bool:
        return name in self.partial

    def spreads_experts(self, name: str) -> bool:
        return name in self.spread

    def cut(self, name: str) -> Cut:
        return Cut(self.tp_dims.get(name), name in self.spread)


def check_tp_divides(tp: int, sizes: dict[str, int]) -> None:
    """`sizes` go by the names that users know."""
    for name, size in sizes.items():
        if size % tp:
            fits = either(divisors(math.gcd(*sizes.values())))
            raise InputError(f"parallel.tp = {tp} does not divide {name} = {size}. Use {fits}.")
