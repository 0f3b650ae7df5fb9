"""From the `lora` section to the adapters that a model gets. It imports no torch."""

from collections.abc import Collection
from dataclasses import dataclass, field

from skerry.config.lora import LoraConfig
from skerry.errors import InputError
from skerry.models.hub import vocabulary_in
from skerry.models.patterns import matching, require_matches, shortest_patterns
from skerry.models.spec import LinearShape, ModelSpec

_USUAL_ALPHA = 32.0
_EVERY_LINEAR = "all-linear"
"""PEFT's word for it."""


@dataclass(frozen=True)
class Lora:
    """What of `config.lora` fixes the model, with nothing unset."""

    rank: int
    alpha: float
    targets: list[str]
    """Among the linear layers."""
    also_train: list[str]
    train_tokens: list[int] = field(default_factory=list)
    stacks: list[str] = field(default_factory=list)
    """The targets among the stacks of experts."""
    expert_rank: int = 0

    def rank_for(self, linear: LinearShape) -> int:
        return self.expert_rank if linear.experts else self.rank

    def scale_for(self, linear: LinearShape) -> float:
        return self.alpha / self.rank_for(linear)


def _has_grown(spec: ModelSpec) -> bool:
    if spec.weights is None:
        return False
    return spec.vocab_size > (vocabulary_in(spec.weights.config()) or spec.vocab_size)


def _spellings(layers: Collection[str]) -> dict[str, str]:
    """Each layer by its name. A stack of gates and ups also goes by the name of either, as it does in PEFT."""
    halves = ("experts.gate_proj", "experts.up_proj")
    spellings = {layer.replace("experts.gate_up_proj", half): layer for layer in layers for half in halves}
    return spellings | {layer: layer for layer in layers}


def lora_of(spec: ModelSpec, given: LoraConfig) -> Lora | None:
    if not given.rank:
        return None
    linears = spec.linears()
    bypassed = spec.bypassed()
    stacks = spec.stacks() if given.expert_rank != 0 else {}
    adaptable = _spellings([*(module for module in linears if module not in bypassed), *stacks])
    if not adaptable:
        raise InputError("this model's blocks have no linear layers to adapt. Remove lora.rank.")
    targets = ["*" if pattern == _EVERY_LINEAR else pattern for pattern in given.targets or ["*"]]
    require_matches("lora.targets", targets, adaptable, "layers that can take an adapter")
    chosen = {adaptable[spelling] for spelling in matching(targets, adaptable)}
    chosen_stacks = chosen & stacks.keys()
    if given.expert_rank and not chosen_stacks:
        raise InputError("lora.expert_rank does nothing, since no stack of experts is adapted. Remove it.")
    # A token meets several experts, so together they have the rank that a dense layer's adapter has.
    expert_rank = given.expert_rank or max(1, given.rank // max(1, spec.experts_per_token))

    also_train = given.also_train
    if also_train is None:
        also_train = sorted(spec.by_token) if _has_grown(spec) else []
    also_train = [spec.head if pattern in ("lm_head", "lm_head.weight") else pattern for pattern in also_train]
    require_matches("lora.also_train", also_train, spec.shapes(), "tensors")

    tokens = given.train_tokens or []
    if max(tokens, default=0) >= spec.vocab_size:
        raise InputError(f"lora.train_tokens has {max(tokens)}, and the model's ids end at {spec.vocab_size - 1}.")
    return Lora(
        rank=given.rank,
        alpha=given.alpha or _USUAL_ALPHA,
        # Islands compare these, so patterns that choose the same layers have to be spelt the same.
        targets=shortest_patterns(chosen - chosen_stacks, linears),
        also_train=matching(also_train, spec.shapes()),
        train_tokens=sorted(set(tokens)),
        stacks=shortest_patterns(chosen_stacks, stacks),
        expert_rank=expert_rank if chosen_stacks else 0,
    )
