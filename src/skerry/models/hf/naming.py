"""Between the tensors that `transformers` computes with and those that it publishes, by its own rules.

Most only have another name. Some are joined as they load, such as a layer's experts.
"""

import copy
from collections.abc import Collection, Mapping
from typing import Any

import torch
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from skerry.models.published import Group, Tensors
from skerry.parallel.mesh import Shape


class _ConverterUse:
    """One use of a `WeightConverter`, which makes the tensor `name` and perhaps others."""

    def __init__(self, model: Any, name: str, rule: Any) -> None:
        self._model = model
        self._name = name
        self._rule = rule
        self.patterns: dict[str, str] = {}
        """By stored key, the pattern of the rule that it matched."""

    @property
    def names(self) -> list[str]:
        first, *_ = targets = self._rule.target_patterns
        return [self._name.replace(first, target) for target in targets]

    def to_canonical(self, stored: Tensors) -> Tensors:
        rule = copy.deepcopy(self._rule)
        for key, pattern in self.patterns.items():
            rule.add_tensor(self._name, key, pattern, stored[key])
        made = rule.convert(self._name, model=self._model, config=self._model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}

    def to_stored(self, canonical: Tensors) -> Tensors:
        """The rule's reverse gives the tensors in the order of their keys, but without the base's own prefixes."""
        model = copy.copy(self._model)
        model._weight_conversions = [self._rule]
        made = loading.revert_weight_conversion(model, canonical)
        by_pattern: dict[str, list[torch.Tensor]] = {}
        for key in sorted(made, key=loading.dot_natural_key):
            _, pattern = self._rule.rename_source_key(key)
            by_pattern.setdefault(pattern, []).append(made[key])
        return {key: by_pattern[pattern].pop(0) for key, pattern in self.patterns.items()}


def groups(model: Any, keys: Collection[str]) -> list[Group]:
    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    converter_of = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    tensors = model.state_dict(keep_vars=True)
    # A tied tensor has several names, of which the first is canonical.
    first_name = {id(tensor): name for name, tensor in reversed(tensors.items())}

    found = []
    conversions: dict[str, _ConverterUse] = {}
    for key in sorted(keys, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, tensors)
        if name not in tensors and key in tensors:
            name, pattern = key, None
        if name not in tensors:
            found.append(Group([key], []))
        elif pattern is None:
            found.append(Group([key], [first_name[id(tensors[name])]]))
        else:
            conversions.setdefault(name, _ConverterUse(model, name, converter_of[pattern])).patterns[key] = pattern
    return found + [Group(list(own.patterns), own.names, own) for own in conversions.values()]


def renamed(model: Any, keys: Collection[str]) -> list[str]:
    """Those that the rules for loading the model would give another name."""
    renamings = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, loading.WeightRenaming)]
    return [key for key in keys if loading.rename_source_key(key, renamings, [])[0] != key]


def published_shapes(model: Any, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    empty = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    return {key: tuple(tensor.shape) for key, tensor in loading.revert_weight_conversion(model, empty).items()}
