"""A model of any family with some tensors frozen, and with LoRA's adapters beside its linear layers."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from skerry.config import Config
from skerry.errors import InputError
from skerry.models.hub import ModelSource, vocabulary_in
from skerry.models.peft import DOWN, ROWS, UP
from skerry.models.sharding import Sharding
from skerry.models.spec import Description, LinearShape, ModelSpec
from skerry.parallel.mesh import Box, Shape

if TYPE_CHECKING:
    import torch

    from skerry.models.network import Network
    from skerry.parallel.parts import Part
    from skerry.parallel.world import World

_USUAL_ALPHA = 32.0
_EVERY_LINEAR = "all-linear"
"""PEFT's word for it."""


@dataclass(frozen=True)
class Lora:
    """What of `config.lora` fixes the model, with nothing unset."""

    rank: int
    alpha: float
    targets: list[str]
    also_train: list[str]
    train_tokens: list[int] = field(default_factory=list)

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


def matching(patterns: Iterable[str], names: Iterable[str]) -> list[str]:
    """The names that have a run of whole parts for which some pattern is a glob."""
    globs = [f"*.{pattern}.*" for pattern in patterns]
    return [name for name in names if any(fnmatchcase(f".{name}.", glob) for glob in globs)]


def shortest_patterns(chosen: Collection[str], modules: Iterable[str]) -> list[str]:
    """The last parts of the chosen modules' names, if those match no others; or else their whole names."""
    endings = sorted({name.rpartition(".")[2] for name in chosen})
    return endings if set(matching(endings, modules)) == set(chosen) else sorted(chosen)


def _rows_of(name: str) -> str:
    return name.removesuffix(".weight") + ROWS


def _with_adapters(plain: Sharding, modules: Iterable[str]) -> Sharding:
    """An adapter's matrix is cut where it shares the dimension that TP cuts in its layer."""
    sharding = copy.deepcopy(plain)
    for module in modules:
        cut = plain.tp_dims.get(f"{module}.weight")
        for ending, shared in ((DOWN, 1), (UP, 0)):
            if cut == shared:
                sharding.tp_dims[module + ending] = cut
            elif cut is not None:  # It meets only this rank's slice of the other matrix.
                sharding.partial.add(module + ending)
    return sharding


class TunedSpec(ModelSpec):
    """An adapter's matrices are named as PEFT saves them: MODULE.lora_A.weight is [rank, inputs], and B follows it."""

    def __init__(
        self, plain: ModelSpec, freeze: list[str], lora: Lora | None, adapter: ModelSource | None = None
    ) -> None:
        """`adapter` has the adapters' first values."""
        self._plain = plain
        self._freeze = freeze
        self._adapter = adapter
        self.lora = lora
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
        if lora:
            linears = plain.linears()
            without_adapter = frozen | self._trained
            for module in matching(lora.targets, linears):
                if f"{module}.weight" not in without_adapter:
                    self.adapted[module] = linears[module]
                    self._shapes[module + DOWN] = (lora.rank, linears[module].inputs)
                    self._shapes[module + UP] = (linears[module].outputs, lora.rank)
                    self._trained |= {module + DOWN, module + UP}
            for name in dict.fromkeys([self.embedding, self.head]) if lora.train_tokens else []:
                if name not in without_adapter:
                    self._shapes[_rows_of(name)] = (len(lora.train_tokens), self._shapes[name][1])
                    self._trained.add(_rows_of(name))
        self.sharding = _with_adapters(plain.sharding, self.adapted)

    @property
    def untuned(self) -> ModelSpec:
        return self._plain

    def trains(self, name: str) -> bool:
        return name in self._trained

    def describe(self) -> Description:
        description = self._plain.describe()
        if self._freeze:
            description["freeze"] = self._freeze
        if self.lora:
            description |= {f"lora.{key}": value for key, value in vars(self.lora).items()}
            if not self.lora.train_tokens:  # Islands compare descriptions, and those of older runs lack the key.
                del description["lora.train_tokens"]
        return description

    def check(self, config: Config) -> None:
        self._plain.check(config)
        if self.lora and config.compute.float8:
            raise InputError("compute.float8 does not work with LoRA. Remove one of them.")

    def network(self, config: Config, world: World, dtype: torch.dtype, compiled: bool) -> Network:
        import torch

        from skerry.models.adapters import TokenRows, attach, attach_rows

        network = self._plain.network(config, world, dtype, compiled)
        if self.lora is None:
            return network
        dropout = config.lora.dropout or 0
        network.draws_random_numbers |= bool(dropout)
        for module, linear in self.adapted.items():
            attach(network.core.get_submodule(module), self.lora.rank, self.lora.scale, dropout, linear.is_transposed)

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
        adapters = {name: part for name, part in parts.items() if name.endswith((DOWN, UP, ROWS))}
        if len(adapters) < len(parts):
            self._plain.initialise({name: part for name, part in parts.items() if name not in adapters}, seed)
        self.draw(adapters, seed)
        trained = {name: part for name, part in parts.items() if self.trains(name)}
        if self._adapter and trained:
            from skerry.models.adapter_files import read_adapter

            assert self.lora
            read_adapter(self._adapter, self, self.lora.train_tokens, trained)

    def draw(self, parts: Mapping[str, Part], seed: int) -> None:
        """All but A start at zero, so that the model starts as its base. A has the variance that PEFT gives it."""
        from skerry.models.network import fill_normal

        for name, part in parts.items():
            if name.endswith(DOWN):
                fill_normal(part, (3 * part.shape[1]) ** -0.5, seed, name)
            else:
                part.tensor.zero_()

    # The rest is the plain model's.

    def matrices(self, name: str, shape: Shape) -> list[Box]:
        return super().matrices(name, shape) if name.endswith((DOWN, UP)) else self._plain.matrices(name, shape)

    def is_of_experts(self, name: str) -> bool:
        return self._plain.is_of_experts(name)

    def linears(self) -> dict[str, LinearShape]:
        return self._plain.linears()


def merged(spec: ModelSpec, name: str, fill: Callable[[Mapping[str, Part]], None]) -> torch.Tensor:
    """A whole tensor in fp32, with the product of its adapter added, if it has one. `fill` reads the stored ones."""
    import torch

    from skerry.parallel.parts import Part

    module = name.removesuffix(".weight")
    names = [name, *(module + ending for ending in (DOWN, UP, ROWS) if module + ending in spec.shapes())]
    parts = {own: Part.whole(torch.empty(spec.shapes()[own])) for own in names}
    fill(parts)
    weight, *adapter = (part.tensor for part in parts.values())
    if not adapter:
        return weight
    assert isinstance(spec, TunedSpec)
    assert spec.lora
    if module in spec.adapted:
        down, up = adapter
        (weight.T if spec.adapted[module].is_transposed else weight).addmm_(up, down, alpha=spec.lora.scale)
    else:
        weight[spec.lora.train_tokens] += adapter[0]
    return weight


def has_adapter(spec: ModelSpec, name: str) -> bool:
    module = name.removesuffix(".weight")
    return module + DOWN in spec.shapes() or module + ROWS in spec.shapes()


def _require_matches(key: str, patterns: Iterable[str], names: Collection[str], what: str) -> None:
    for pattern in patterns:
        if not matching([pattern], names):
            examples = dict.fromkeys(name.removesuffix(".weight").rpartition(".")[2] for name in names)
            raise InputError(
                f"{key} has {pattern!r}, which matches none of the model's {what}. A pattern is a glob for whole "
                f"parts of a name like {list(names)[len(names) // 2]}; there are {', '.join(examples)}."
            )


def _has_grown(spec: ModelSpec) -> bool:
    if spec.weights is None:
        return False
    return spec.vocab_size > (vocabulary_in(spec.weights.config()) or spec.vocab_size)


def _lora_of(spec: ModelSpec, config: Config) -> Lora | None:
    given = config.lora
    if not given.rank:
        return None
    targets = given.targets
    also_train = given.also_train
    if given.adapter:
        from skerry.models.adapter_files import own_patterns

        targets, also_train = own_patterns(ModelSource(given.adapter), spec, targets or [], also_train or [])

    linears = spec.linears()
    bypassed = spec.bypassed()
    adaptable = [module for module in linears if module not in bypassed]
    if not adaptable:
        raise InputError("this model's blocks have no linear layers to adapt. Remove lora.rank.")
    targets = ["*" if pattern == _EVERY_LINEAR else pattern for pattern in targets or ["*"]]
    _require_matches("lora.targets", targets, adaptable, "layers that can take an adapter")

    if also_train is None:
        also_train = sorted(spec.by_token) if _has_grown(spec) else []
    also_train = [spec.head if pattern in ("lm_head", "lm_head.weight") else pattern for pattern in also_train]
    _require_matches("lora.also_train", also_train, spec.shapes(), "tensors")

    tokens = given.train_tokens or []
    if max(tokens, default=0) >= spec.vocab_size:
        raise InputError(f"lora.train_tokens has {max(tokens)}, and the model's ids end at {spec.vocab_size - 1}.")
    return Lora(
        rank=given.rank,
        alpha=given.alpha or _USUAL_ALPHA,
        # Islands compare these, so patterns that choose the same layers have to be spelt the same.
        targets=shortest_patterns(matching(targets, adaptable), linears),
        also_train=matching(also_train, spec.shapes()),
        train_tokens=sorted(set(tokens)),
    )


def tuned(spec: ModelSpec, config: Config) -> ModelSpec:
    """`spec` with what `model.freeze` and the `lora` section ask for."""
    freeze = config.model.freeze or []
    _require_matches("model.freeze", freeze, spec.shapes(), "tensors")
    freeze = sorted({*freeze, *spec.towers})
    lora = _lora_of(spec, config)
    if not freeze and not lora:
        return spec
    adapter = ModelSource(config.lora.adapter) if config.lora.adapter else None
    changed = TunedSpec(spec, freeze, lora, adapter)
    if not changed.counts.trained:
        raise InputError(f"model.freeze = {freeze} leaves nothing to train. Narrow it.")
    return changed


def untuned(description: Description) -> Description:
    return {key: value for key, value in description.items() if key != "freeze" and not key.startswith("lora.")}


def tuned_as(spec: ModelSpec, description: Description) -> ModelSpec:
    """Undoes `TunedSpec.describe`."""
    lora = {key.removeprefix("lora."): value for key, value in description.items() if key.startswith("lora.")}
    if not lora and "freeze" not in description:
        return spec
    return TunedSpec(spec, description.get("freeze", []), Lora(**lora) if lora else None)
