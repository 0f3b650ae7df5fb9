"""How tensor and expert parallelism cut a model's tensors."""

from abc import ABC, abstractmethod

from skerry.parallel.mesh import Cut


class Sharding(ABC):
    @abstractmethod
    def tp_dim(self, name: str) -> int | None:
        """The dimension that tensor parallelism cuts, or None if every rank holds it all."""

    @abstractmethod
    def tp_partial(self, name: str) -> bool:
        """Whether each tensor-parallel rank holds the whole tensor, but computes part of its gradient."""

    @abstractmethod
    def tp_must_divide(self, seq_len: int) -> dict[str, int]:
        """The sizes that `parallel.tp` has to divide, by the names that users know."""

    def spreads_experts(self, name: str) -> bool:
        """Whether a tensor is a stack of experts that `parallel.ep` can spread over ranks."""
        return False

    def cut(self, name: str) -> Cut:
        return Cut(self.tp_dim(name), self.spreads_experts(name))
