"""What training needs to know about a model of any family. It imports no torch, so `plan` starts at once."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from skerry.config import Config
from skerry.errors import InputError
from skerry.models.hub import HfConfig
from skerry.parallel.mesh import Box, Shape, divisors, either

if TYPE_CHECKING:
    import torch

    from skerry.models.network import Network
    from skerry.parallel.parts import Part
    from skerry.parallel.world import World

Description = dict[str, Any]
"""A model as checkpoints store it, in JSON: its family's `kind`, and whatever else that family needs."""


class ModelSpec(ABC):
    """A model's shape. Canonical tensors carry the names and layout that `transformers` gives them."""

    vocab_size: int
    dim: int
    layers: int
    attention_width: int
    """Heads times their width."""
    embedding: str
    head: str
    """The two matrices' names, which are the same when they are tied."""

    @abstractmethod
    def shapes(self) -> dict[str, Shape]:
        """Every parameter, trained or not."""

    @abstractmethod
    def layer_of(self, name: str) -> int | None:
        """The block that a tensor belongs to."""

    @abstractmethod
    def tp_dim(self, name: str) -> int | None:
        """The dimension that tensor parallelism cuts, or None if every rank holds it all."""

    @abstractmethod
    def tp_partial(self, name: str) -> bool:
        """Whether each tensor-parallel rank holds the whole tensor, but computes part of its gradient."""

    @abstractmethod
    def tp_must_divide(self, seq_len: int) -> dict[str, int]:
        """The sizes that `parallel.tp` has to divide, by the names that users know."""

    @abstractmethod
    def describe(self) -> Description:
        """JSON that fixes the function that the weights compute. `spec_from` turns it back into a spec."""

    @abstractmethod
    def hf_config(self) -> HfConfig:
        """The `config.json` with which `transformers` computes the same function."""

    @abstractmethod
    def export_config(self, seq_len: int) -> HfConfig:
        """`hf_config`, completed for the export of a run whose rows had `seq_len` tokens."""

    @abstractmethod
    def hf_model(self, settings: HfConfig) -> Any:
        """This model in `transformers`, with its parameters on the meta device. `settings` are its export's."""

    @abstractmethod
    def network(self, config: Config, world: World, dtype: torch.dtype, compiled: bool) -> Network:
        """This rank's tensor-parallel slice, with its parameters on the meta device."""

    @abstractmethod
    def initialise(self, parts: Mapping[str, Part], seed: int) -> None:
        """Fills the parts with values that depend on the seed and the name alone, or with pretrained ones."""

    def trains(self, name: str) -> bool:
        """Whether training changes a tensor. One that it does not has no gradient, and is never merged."""
        return True

    def trained_shapes(self) -> dict[str, Shape]:
        return {name: shape for name, shape in self.shapes().items() if self.trains(name)}

    def matrices(self, name: str, shape: Shape) -> list[Box]:
        """The hidden matrices in a tensor, for Muon. A box of three dimensions is a stack of them."""
        hidden = len(shape) in (2, 3) and min(shape[-2:]) > 1 and self.layer_of(name) is not None
        return [Box.whole(shape)] if hidden else []

    @cached_property
    def parameters(self) -> int:
        return sum(map(math.prod, self.shapes().values()))

    @cached_property
    def matmul_params(self) -> int:
        """The weights that multiply each token: the blocks' matrices and the head, tied or not."""
        shapes = self.shapes()
        hidden = (box.numel for name, shape in shapes.items() for box in self.matrices(name, shape))
        return sum(hidden) + math.prod(shapes[self.head])

    def flops(self, tokens: int, attended: int) -> int:
        """Forward and backward, without recomputation. `attended` sums, over tokens, the keys that each sees."""
        return 6 * self.matmul_params * tokens + 12 * self.layers * self.attention_width * attended

    def check(self, config: Config) -> None:
        """Refuses settings that cannot work with this model."""
        tp = config.parallel.tp
        sizes = self.tp_must_divide(config.data.seq_len) if tp > 1 else {}
        for name, size in sizes.items():
            if size % tp:
                fits = either(divisors(math.gcd(*sizes.values())))
                raise InputError(f"parallel.tp = {tp} does not divide {name} = {size}. Use {fits}.")
        last_slice = Box.whole((self.vocab_size,)).chunk(0, tp - 1, tp)
        if not last_slice.numel:
            raise InputError(f"a vocabulary of {self.vocab_size} is too small for parallel.tp = {tp}.")
        every = config.compute.activation_checkpoint_every
        if every > self.layers:
            raise InputError(
                f"compute.activation_checkpoint_every = {every} would checkpoint none of the "
                f"{self.layers} blocks. Use {self.layers} or less."
            )
