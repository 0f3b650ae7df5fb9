"""What training needs to know about a model of any family. It imports no torch, so `plan` starts at once."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from skerry.config import Config
from skerry.errors import InputError
from skerry.models.hub import HfConfig, Source
from skerry.parallel.budget import Gathered
from skerry.parallel.mesh import Box, Cut, Mesh, Shape, divisors, either

if TYPE_CHECKING:
    import torch

    from skerry.models.network import Network
    from skerry.models.published import Group, Published
    from skerry.parallel.parts import Part
    from skerry.parallel.world import World

Description = dict[str, Any]
"""A model as checkpoints store it, in JSON: its family's `kind`, and whatever else that family needs."""


class Linear(NamedTuple):
    inputs: int
    outputs: int
    is_transposed: bool = False
    """Its weight is [inputs, outputs], as in GPT-2."""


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
    weights: Source | None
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
    def export_config(self, published: HfConfig | None, is_whole: bool) -> HfConfig:
        """The base's `config.json`, if there is one, with the values that this spec has changed.

        Unless `is_whole`, the export lacks any tensors of the base that this model does not have.
        """

    @abstractmethod
    def hf_model(self, settings: HfConfig) -> Any:
        """This model in `transformers`, with its parameters on the meta device. `settings` are its export's."""

    @abstractmethod
    def network(self, config: Config, world: World, dtype: torch.dtype, compiled: bool) -> Network:
        """This rank's tensor-parallel slice, with its parameters on the meta device."""

    @abstractmethod
    def draw(self, parts: Mapping[str, Part], seed: int) -> None:
        """Fills the parts with values that depend on the seed and the name alone."""

    @abstractmethod
    def linears(self) -> dict[str, Linear]:
        """The blocks' linear layers, which can take an adapter."""

    @abstractmethod
    def groups(self, keys: Collection[str]) -> list[Group]:
        """How the tensors that a model's files hold under these keys make canonical ones."""

    def published_shapes(self, shapes: Mapping[str, Shape]) -> Mapping[str, Shape]:
        """Canonical tensors by the keys, and in the shapes, that `save_pretrained` gives them."""
        return shapes

    def is_of_experts(self, name: str) -> bool:
        """Whether a tensor belongs to the experts that a router chooses among."""
        return ".experts." in name

    def spreads_experts(self, name: str) -> bool:
        """Whether a tensor is a stack of experts that `parallel.ep` can spread over ranks."""
        return False

    def cut(self, name: str) -> Cut:
        return Cut(self.tp_dim(name), self.spreads_experts(name))

    def accepts(self, settings: HfConfig) -> bool:
        """Whether `transformers` reads this as the model's `config.json`."""
        return True

    def ignores(self, key: str) -> bool:
        """Whether the model's own library knows a stored tensor to be of no use."""
        return False

    def bypassed(self) -> set[str]:
        """Those of `linears` that an adapter would not serve, as when a fused kernel takes the layer's weight."""
        return set()

    def misread_by_peft(self, keys: Collection[str]) -> list[str]:
        """Those of an adapter's keys that PEFT would take for an older form, and rename."""
        return []

    def declared_names(self) -> dict[str, str]:
        """For each tensor of the class that the model's config declares, its name here, or "" if it has none.

        PEFT and vLLM load that class, so an adapter's files go by its names.
        """
        return {name: name for name in self.shapes()}

    def stays_in_fp32(self, name: str) -> bool:
        """Whether the model needs a tensor in fp32 where the others are narrower."""
        return False

    def towers(self) -> list[str]:
        """The modules that text never passes through."""
        return []

    def is_fine_tuned(self, config: Config) -> bool:
        """Whether a run gets the defaults of a fine-tune."""
        return bool(self.weights or config.lora.rank)

    @property
    def untuned(self) -> ModelSpec:
        """This model with no adapters, and nothing frozen."""
        return self

    @cached_property
    def published(self) -> Published:
        from skerry.models.published import Published

        assert self.weights
        return Published(self.weights, self.groups, self.by_token)

    @property
    def by_token(self) -> set[str]:
        """The tensors with a row for each token, which grow with the vocabulary."""
        return {self.embedding, self.head, self.head.removesuffix("weight") + "bias"} & self.shapes().keys()

    def initialise(self, parts: Mapping[str, Part], seed: int) -> None:
        """Gives some of the tensors their first values."""
        if self.weights:
            self.published.fill(parts, required=self.shapes())
        else:
            self.draw(parts, seed)

    def first_rows(self, name: str, first: int, count: int) -> torch.Tensor:
        """Some rows of a pretrained matrix, in fp32."""
        import torch

        from skerry.parallel.parts import Part

        shape = self.shapes()[name]
        box = Box.whole(shape).narrow(0, first, count)
        part = Part(torch.empty(box.shape), box, shape)
        self.published.fill({name: part}, required=[name])
        return part.tensor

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

    @cached_property
    def parameters(self) -> int:
        return sum(map(math.prod, self.shapes().values()))

    @cached_property
    def trained_parameters(self) -> int:
        return sum(map(math.prod, self.trained_shapes().values()))

    @cached_property
    def expert_parameters(self) -> Gathered:
        """Of the stacks that `parallel.ep` can spread."""
        sizes = {name: math.prod(shape) for name, shape in self.shapes().items() if self.spreads_experts(name)}
        return Gathered(sum(sizes.values()), sum(size for name, size in sizes.items() if self.trains(name)))

    def gathered_parameters(self, mesh: Mesh) -> Gathered:
        experts = self.expert_parameters
        return Gathered(
            parameters=(self.parameters - experts.parameters) // mesh.tp + experts.parameters // mesh.ep,
            trained=(self.trained_parameters - experts.trained) // mesh.tp + experts.trained // mesh.ep,
        )

    def _used(self, name: str, count: int) -> int:
        """How many of some weights of a tensor one token meets."""
        if self.experts and self.is_of_experts(name):
            return count * self.experts_per_token // self.experts
        return count

    @cached_property
    def active_parameters(self) -> int:
        return sum(self._used(name, math.prod(shape)) for name, shape in self.shapes().items())

    def _flops_a_weight(self, name: str) -> int:
        """Two for each product: the forward one, its input's gradient, and the weight's own unless it is frozen."""
        return 6 if self.trains(name) else 4

    @cached_property
    def _matrix_flops(self) -> int:
        """Of the blocks, for one token."""
        return sum(
            self._flops_a_weight(name) * self._used(name, math.prod(shape))
            for name, shape in self.shapes().items()
            if self._is_hidden_matrix(name, shape)
        )

    def flops(self, tokens: int, attended: int, targets: int | None = None) -> int:
        """Forward and backward, without recomputation. `attended` sums, over tokens, the keys that each sees.

        Only `targets` go through the head; unset, all the tokens.
        """
        head = self._flops_a_weight(self.head) * math.prod(self.shapes()[self.head])
        attention = 12 * self.layers * self.attention_width * attended
        return self._matrix_flops * tokens + head * (tokens if targets is None else targets) + attention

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
