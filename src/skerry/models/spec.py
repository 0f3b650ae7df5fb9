"""What training needs to know about a model of any family. It imports no torch, so `plan` starts at once."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

from skerry.config import Config
from skerry.errors import InputError
from skerry.models.counts import Counts
from skerry.models.files import ModelFiles
from skerry.models.hub import ModelSource
from skerry.models.quantized.formats import Packing
from skerry.models.sharding import Sharding
from skerry.parallel.budget import Gathered
from skerry.parallel.mesh import Box, Shape

if TYPE_CHECKING:
    import torch

    from skerry.models.network import Network
    from skerry.parallel.parts import Part
    from skerry.parallel.world import World

Description = dict[str, Any]
"""A model as checkpoints store it, in JSON: its family's `kind`, and whatever else that family needs."""


class LinearShape(NamedTuple):
    inputs: int
    outputs: int
    is_transposed: bool = False
    """Its weight is [inputs, outputs], as in GPT-2."""
    experts: int = 0
    """In a stack, which has such a matrix for each."""


class ModelSpec(ABC):
    """A model's shape. Canonical tensors carry the names and layout that `transformers` gives them."""

    _shapes: dict[str, Shape]
    vocab_size: int
    dim: int
    layers: int
    blocks: str
    """The name of the list of blocks."""
    attention_width: int
    """Heads times their width."""
    embedding: str
    head: str
    """The two matrices' names, which are the same when they are tied."""
    sharding: Sharding
    files: ModelFiles
    weights: ModelSource | None
    """Where the pretrained weights are, if the run starts from any."""
    context: int | None = None
    """The most positions that the model was made for, if it says."""
    window: int | None = None
    """The most keys that a query sees, if that is the same in every block."""
    experts: int = 0
    experts_per_token: int = 0
    """Both are 0 in a dense model."""
    balance_loss: float | None = None
    """The model's own weight for it, if it has one."""
    towers: Sequence[str] = ()
    """The modules that text never passes through."""
    packings: Mapping[str, Packing] = MappingProxyType({})
    """The frozen tensors that are held quantised."""

    @abstractmethod
    def describe(self) -> Description:
        """JSON that fixes the function that the weights compute. `spec_from` turns it back into a spec."""

    @abstractmethod
    def network(self, config: Config, world: World, dtype: torch.dtype, compiled: bool) -> Network:
        """This rank's tensor-parallel slice, with its parameters on the meta device."""

    @abstractmethod
    def draw(self, parts: Mapping[str, Part], seed: int) -> None:
        """Fills the parts with values that depend on the seed and the name alone."""

    @abstractmethod
    def linears(self) -> dict[str, LinearShape]:
        """The blocks' linear layers, which can take an adapter."""

    @abstractmethod
    def stacks(self) -> dict[str, LinearShape]:
        """The tensors that have a matrix for each expert, and can take an adapter."""

    def quantizable(self) -> dict[str, LinearShape]:
        """The linear layers and the stacks that do no more with their weights than multiply by them."""
        return self.linears() | self.stacks()

    def weight_of(self, layer: str) -> str:
        """The tensor of a linear layer. A stack is its own."""
        return layer if layer in self._shapes else f"{layer}.weight"

    @cached_property
    def frozen_matrices(self) -> dict[int, list[str]]:
        """By block, the weights of `quantizable` that are frozen. A block with none is left out."""
        by_block: dict[int, list[str]] = {}
        for name in map(self.weight_of, self.untuned.quantizable()):
            if not self.trains(name):
                by_block.setdefault(self.layer_of(name) or 0, []).append(name)
        return dict(sorted(by_block.items()))

    def frozen_bytes(self, name: str, element: int) -> int:
        """That hold a tensor, where a value has `element` bytes. 0 for one that is trained."""
        if name in self.packings:
            return math.prod(self.packings[name].shape)
        return 0 if self.trains(name) else element * math.prod(self._shapes[name])

    def shapes(self) -> dict[str, Shape]:
        """Every parameter, trained or not."""
        return self._shapes

    def layer_of(self, name: str) -> int | None:
        """The block that a tensor belongs to."""
        inside = name.removeprefix(self.blocks + ".")
        return int(inside.partition(".")[0]) if inside != name else None

    def is_of_experts(self, name: str) -> bool:
        """Whether a tensor belongs to the experts that a router chooses among."""
        return ".experts." in name

    def bypassed(self) -> set[str]:
        """Those of `linears` that an adapter would not serve, as when a fused kernel takes the layer's weight."""
        return set()

    def is_fine_tuned(self, config: Config) -> bool:
        """Whether a run gets the defaults of a fine-tune."""
        return bool(self.weights or config.lora.rank)

    @property
    def untuned(self) -> ModelSpec:
        """This model with no adapters, and nothing frozen."""
        return self

    @property
    def by_token(self) -> set[str]:
        """The tensors with a row for each token, which grow with the vocabulary."""
        return {self.embedding, self.head, self.head.removesuffix("weight") + "bias"} & self.shapes().keys()

    def initialise(self, parts: Mapping[str, Part], seed: int) -> None:
        """Gives some of the tensors their first values."""
        if self.weights:
            self.files.published.fill(parts, required=self.shapes())
        else:
            self.draw(parts, seed)

    def trains(self, name: str) -> bool:
        """Whether training changes a tensor. One that it does not has no gradient, and is never merged."""
        return True

    def trained_shapes(self) -> dict[str, Shape]:
        return {name: shape for name, shape in self.shapes().items() if self.trains(name)}

    def matrices(self, name: str, shape: Shape) -> list[Box]:
        """The hidden matrices in a tensor, for Muon. A box of three dimensions is a stack of them."""
        return [Box.whole(shape)] if self._is_hidden_matrix(name, shape) else []

    def _is_hidden_matrix(self, name: str, shape: Shape) -> bool:
        return len(shape) in (2, 3) and min(shape[-2:]) > 1 and self.layer_of(name) is not None

    def _active(self, name: str) -> int:
        """How many of a tensor's weights one token meets."""
        size = math.prod(self._shapes[name])
        return size * self.experts_per_token // self.experts if self.experts and self.is_of_experts(name) else size

    def _flops_a_token(self, name: str) -> int:
        """Two for each product: the forward one, its input's gradient, and the weight's own unless it is frozen."""
        return (6 if self.trains(name) else 4) * self._active(name)

    @cached_property
    def counts(self) -> Counts:
        sizes = {name: math.prod(shape) for name, shape in self._shapes.items()}
        experts = self.sharding.spread
        hidden = [name for name, shape in self._shapes.items() if self._is_hidden_matrix(name, shape)]
        return Counts(
            parameters=sum(sizes.values()),
            trained=sum(sizes[name] for name in sizes if self.trains(name)),
            packed=sum(sizes[name] for name in self.packings),
            packed_bytes=sum(math.prod(packing.shape) for packing in self.packings.values()),
            active=sum(map(self._active, sizes)),
            experts=Gathered(
                parameters=sum(sizes[name] for name in experts),
                trained=sum(sizes[name] for name in experts if self.trains(name)),
            ),
            matrix_flops=sum(map(self._flops_a_token, hidden)),
            head_flops=self._flops_a_token(self.head),
            attention_widths=self.layers * self.attention_width,
        )

    def check(self, config: Config) -> None:
        """Refuses settings that cannot work with this model."""
        tp = config.parallel.tp
        last_slice = Box.whole((self.vocab_size,)).chunk(0, tp - 1, tp)
        if not last_slice.numel:
            raise InputError(f"a vocabulary of {self.vocab_size} is too small for parallel.tp = {tp}.")
        if not self.experts and config.parallel.ep > 1:
            raise InputError("parallel.ep does nothing for a model with no experts. Remove it.")
        if not self.experts and config.optim.balance_loss is not None:
            raise InputError("optim.balance_loss does nothing for a model with no experts. Remove it.")
        if not self.experts and "experts" in config.log.diagnostics:
            raise InputError("log.diagnostics has 'experts', and this model has none. Remove it.")
        every = config.compute.activation_checkpoint_every
        if every > self.layers:
            raise InputError(
                f"compute.activation_checkpoint_every = {every} would checkpoint none of the "
                f"{self.layers} blocks. Use {self.layers} or less."
            )
