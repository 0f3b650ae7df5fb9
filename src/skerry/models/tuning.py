"""A model of any family with some tensors frozen or quantised, and with LoRA's adapters beside its matrices."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from skerry.config import Config
from skerry.errors import InputError
from skerry.models.hub import ModelSource
from skerry.models.lora import Lora, lora_of
from skerry.models.patterns import matching, require_matches
from skerry.models.peft import ROWS, adapter_of
from skerry.models.quantization import Quantization, check_settings, quantization_for
from skerry.models.sharding import Sharding
from skerry.models.spec import Description, LinearShape, ModelSpec
from skerry.parallel.mesh import Box, Mesh, Shape

if TYPE_CHECKING:
    import torch

    from skerry.models.network import Network
    from skerry.parallel.parts import Part
    from skerry.parallel.world import World

_LORA_KEYS_IF_SET = ("train_tokens", "stacks", "expert_rank")
"""Islands compare descriptions, and those of older runs lack these."""


def _rows_of(name: str) -> str:
    return name.removesuffix(".weight") + ROWS


def _with_adapters(plain: Sharding, weights: Iterable[str]) -> Sharding:
    """An adapter's matrix is cut where it shares the dimension that TP cuts in its layer, or as its stack is."""
    sharding = copy.deepcopy(plain)
    for weight in weights:
        cut = plain.tp_dims.get(weight)
        for name, shared in zip(adapter_of(weight), (1, 0), strict=True):
            if plain.spreads_experts(weight):
                sharding.spread.add(name)
            elif cut == shared:
                sharding.tp_dims[name] = cut
            elif cut is not None:  # It meets only this rank's slice of the other matrix.
                sharding.partial.add(name)
    return sharding


class TunedSpec(ModelSpec):
    """An adapter's A is [rank, inputs], and its B [outputs, rank]. A stack's has one of each for every expert."""

    def __init__(
        self,
        plain: ModelSpec,
        freeze: list[str],
        lora: Lora | None,
        quantization: Quantization | None = None,
        adapter: ModelSource | None = None,
    ) -> None:
        """`adapter` has the adapters' first values."""
        self._plain = plain
        self._freeze = freeze
        self._adapter = adapter
        self.lora = lora
        self.quantization = quantization
        self.vocab_size = plain.vocab_size
        self.dim = plain.dim
        self.layers = plain.layers
        self.blocks = plain.blocks
        self.attention_width = plain.attention_width
        self.embedding = plain.embedding
        self.head = plain.head
        self.files = plain.files
        self.weights = plain.weights
        self.context = plain.context
        self.window = plain.window
        self.balance_loss = plain.balance_loss
        self.experts = plain.experts
        self.experts_per_token = plain.experts_per_token

        self._shapes = dict(plain.shapes())
        self._trained = set(matching(lora.also_train, self._shapes) if lora else self._shapes)
        frozen = set(matching(freeze, self._shapes))
        self._trained -= frozen
        self.adapted: dict[str, LinearShape] = {}
        """By the name of the weight."""
        if lora:
            self._add_adapters(lora, without=frozen | self._trained)
        self.sharding = _with_adapters(plain.sharding, self.adapted)
        if quantization:
            layers = plain.quantizable()
            weights = {plain.weight_of(layer): layers[layer] for layer in matching(quantization.layers, layers)}
            self.packings = {name: quantization.packing(own) for name, own in weights.items() if not self.trains(name)}
            self.sharding.spread -= self.packings.keys()

    def _add_adapters(self, lora: Lora, without: set[str]) -> None:
        for patterns, layers in ((lora.targets, self.linears()), (lora.stacks, self.stacks())):
            for layer in matching(patterns, layers):
                if self.weight_of(layer) not in without:
                    self.adapted[self.weight_of(layer)] = layers[layer]
        added: dict[str, Shape] = {}
        for weight, linear in self.adapted.items():
            down, up = adapter_of(weight)
            experts = [linear.experts] if linear.experts else []
            added[down] = (*experts, lora.rank_for(linear), linear.inputs)
            added[up] = (*experts, linear.outputs, lora.rank_for(linear))
        for name in dict.fromkeys([self.embedding, self.head]) if lora.train_tokens else []:
            if name not in without:
                added[_rows_of(name)] = (len(lora.train_tokens), self._shapes[name][1])
        self._shapes |= added
        self._trained |= added.keys()

    @property
    def untuned(self) -> ModelSpec:
        return self._plain

    def trains(self, name: str) -> bool:
        return name in self._trained

    def describe(self) -> Description:
        description = self._plain.describe()
        if self._freeze:
            description["freeze"] = self._freeze
        for key, value in vars(self.lora).items() if self.lora else []:
            if value or key not in _LORA_KEYS_IF_SET:
                description[f"lora.{key}"] = value
        if own := self.quantization:
            description |= {"quantize": own.format, "quantize.layers": own.layers, "quantize.tile": own.tile}
        return description

    def check(self, config: Config) -> None:
        if self.quantization:
            check_settings(self.quantization, config)
        self._plain.check(config)
        if self.lora and config.compute.float8:
            raise InputError("compute.float8 does not work with LoRA. Remove one of them.")

    def _own_shape(self, name: str, mesh: Mesh) -> Shape:
        """Of a rank's tensor, before FSDP cuts it."""
        shape = self._shapes[name]
        cut = self.sharding.cut(name)
        if cut.by_expert:
            return mesh.own_stack(shape)
        return shape if cut.tp_dim is None else Box.whole(shape).chunk(cut.tp_dim, 0, mesh.tp).shape

    def equip(self, core: Any, mesh: Mesh, dtype: torch.dtype, dropout: float = 0) -> None:
        """Gives a module with the canonical names its packed weights and its adapters, on the meta device."""
        from skerry.models.adapters import attach
        from skerry.models.quantized.layers import pack

        for weight, packing in self.packings.items():
            module, _, name = weight.rpartition(".")
            pack(core.get_submodule(module), name, packing, dtype)
        for weight, linear in self.adapted.items():
            assert self.lora
            module, _, name = weight.rpartition(".")
            down, up = (self._own_shape(own, mesh) for own in adapter_of(weight))
            attach(core.get_submodule(module), name, down, up, self.lora.scale_for(linear), dropout)

    def network(self, config: Config, world: World, dtype: torch.dtype, compiled: bool) -> Network:
        import torch

        from skerry.models.adapters import TokenRows, attach_rows
        from skerry.models.quantized.codes import levels_of

        network = self._plain.network(config, world, dtype, compiled)
        dropout = config.lora.dropout or 0
        network.draws_random_numbers |= bool(dropout)
        self.equip(network.core, world.mesh, dtype, dropout)
        if self.quantization:  # They are kept, so they must not be made while a CUDA graph is recorded.
            levels_of(self.quantization.format, world.device)
        if self.lora is None:
            return network

        holders = {}
        for name in {self.embedding, self.head}:
            if _rows_of(name) in self._shapes:
                holders[name] = network.core.get_submodule(name.removesuffix(".weight"))
                attach_rows(holders[name], len(self.lora.train_tokens))
        if holders:
            ids = torch.tensor(self.lora.train_tokens, device=world.device)
            network.train_tokens(TokenRows(ids, holders.get(self.embedding), holders.get(self.head)))
        return network

    def initialise(self, parts: Mapping[str, Part], seed: int) -> None:
        from skerry.models.filling import fill_rounded

        base = {name: part for name, part in parts.items() if name not in self._shapes or name in self._plain.shapes()}
        if base:
            published = self.files.published if self.weights else None
            fill_rounded(self, base, partial(self._plain.initialise, seed=seed), published)
        self.draw({name: part for name, part in parts.items() if name not in base}, seed)
        trained = {name: part for name, part in parts.items() if self.trains(name)}
        if self._adapter and trained:
            from skerry.models.adapter_files import read_adapter

            assert self.lora
            read_adapter(self._adapter, self, self.lora, trained)

    def draw(self, parts: Mapping[str, Part], seed: int) -> None:
        """All but A start at zero, so that the model starts as its base. A has the variance that PEFT gives it."""
        from skerry.models.network import fill_normal

        for name, part in parts.items():
            if ".lora_A." in name:
                fill_normal(part, (3 * part.shape[-1]) ** -0.5, seed, name)
            else:
                part.tensor.zero_()

    # The rest is the plain model's.

    def matrices(self, name: str, shape: Shape) -> list[Box]:
        return super().matrices(name, shape) if ".lora_" in name else self._plain.matrices(name, shape)

    def is_of_experts(self, name: str) -> bool:
        return self._plain.is_of_experts(name)

    def linears(self) -> dict[str, LinearShape]:
        return self._plain.linears()

    def stacks(self) -> dict[str, LinearShape]:
        return self._plain.stacks()


def merged(spec: ModelSpec, name: str, fill: Callable[[Mapping[str, Part]], None]) -> torch.Tensor:
    """A whole tensor in fp32, with the product of its adapter added, if it has one. `fill` reads the stored ones."""
    import torch

    from skerry.parallel.parts import Part

    names = [name, *_adapters_in(spec, name)]
    parts = {own: Part.whole(torch.empty(spec.shapes()[own])) for own in names}
    fill(parts)
    weight, *adapter = (part.tensor for part in parts.values())
    if not adapter:
        return weight
    assert isinstance(spec, TunedSpec)
    assert spec.lora
    if linear := spec.adapted.get(name):
        down, up = adapter
        (weight.mT if linear.is_transposed else weight).add_(up @ down, alpha=spec.lora.scale_for(linear))
    else:
        weight[spec.lora.train_tokens] += adapter[0]
    return weight


def _adapters_in(spec: ModelSpec, name: str) -> list[str]:
    return [own for own in (*adapter_of(name), _rows_of(name)) if own in spec.shapes()]


def has_adapter(spec: ModelSpec, name: str) -> bool:
    return bool(_adapters_in(spec, name))


def tuned(spec: ModelSpec, config: Config) -> ModelSpec:
    """`spec` with what `model.freeze`, `model.quantize` and the `lora` section ask for."""
    freeze = config.model.freeze or []
    require_matches("model.freeze", freeze, spec.shapes(), "tensors")
    freeze = sorted({*freeze, *spec.towers})
    given = config.lora
    adapter = ModelSource(given.adapter) if given.adapter else None
    if adapter:
        from skerry.models.adapter_files import own_patterns

        targets, also_train = own_patterns(adapter, spec, given.targets or [], given.also_train or [])
        given = given.model_copy(update={"targets": targets, "also_train": also_train})
    lora = lora_of(spec, given)
    changed = TunedSpec(spec, freeze, lora) if freeze or lora else spec
    if not changed.counts.trained:
        raise InputError(f"model.freeze = {freeze} leaves nothing to train. Narrow it.")
    quantization = quantization_for(spec, config, frozen=spec.shapes().keys() - changed.trained_shapes().keys())
    return TunedSpec(spec, freeze, lora, quantization, adapter) if quantization or adapter else changed


def _is_of_tuning(key: str) -> bool:
    return key.partition(".")[0] in ("freeze", "lora", "quantize")


def untuned(description: Description) -> Description:
    return {key: value for key, value in description.items() if not _is_of_tuning(key)}


def tuned_as(spec: ModelSpec, description: Description) -> ModelSpec:
    """Undoes `TunedSpec.describe`."""
    if not any(map(_is_of_tuning, description)):
        return spec
    lora = {key.removeprefix("lora."): value for key, value in description.items() if key.startswith("lora.")}
    quantization = None
    if format := description.get("quantize"):
        quantization = Quantization(format, description["quantize.layers"], description["quantize.tile"])
    return TunedSpec(spec, description.get("freeze", []), Lora(**lora) if lora else None, quantization)
