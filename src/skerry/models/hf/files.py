"""A model of `transformers` in Hugging Face's files."""

import copy
import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from skerry.models.files import ModelFiles
from skerry.models.hf import naming
from skerry.models.hf.architecture import Architecture, parsed_config
from skerry.models.hub import HfConfig, ModelSource
from skerry.models.published import Group
from skerry.parallel.mesh import Shape

_VOCABULARY_KEYS = ("vocab_size", "text_config")


def with_vocabulary(settings: HfConfig, rows: int) -> HfConfig:
    """A multimodal model keeps the size in its text model's config, and some at the top too."""
    changed = dict(settings)
    if "text_config" in settings:
        changed["text_config"] = settings["text_config"] | {"vocab_size": rows}
    if "vocab_size" in settings or "text_config" not in settings:
        changed["vocab_size"] = rows
    return changed


class TransformersFiles(ModelFiles):
    def __init__(
        self, architecture: Architecture, shapes: Mapping[str, Shape], by_token: set[str], weights: ModelSource | None
    ) -> None:
        super().__init__(shapes, by_token, weights)
        self._architecture = architecture

    def hf_config(self) -> HfConfig:
        settings = copy.deepcopy(self._architecture.settings)
        if source := self._architecture.code_from:  # "REPOSITORY--module.Class" says where the code is.
            repository = source.name
            places = settings["auto_map"].items()
            settings["auto_map"] = {
                auto: place if "--" in place else f"{repository}--{place}" for auto, place in places
            }
        return settings

    def export_config(self, published: HfConfig | None, is_whole: bool) -> HfConfig:
        model = self._architecture.model
        if model.config.model_type != self._architecture.config.model_type and not is_whole:
            # transformers builds only the text model of this one, so that is all there is to export.
            return json.loads(model.config.to_json_string()) | {"architectures": [type(model).__name__]}
        if published is None or (self._architecture.code_from and not is_whole):
            return self.hf_config()
        has_grown = any(published.get(key) != self._architecture.settings.get(key) for key in _VOCABULARY_KEYS)
        settings = with_vocabulary(published, self._architecture.vocab_size) if has_grown else dict(published)
        if not is_whole:  # The base may have had another head.
            settings["architectures"] = [type(model).__name__]
        return settings

    def groups(self, keys: Collection[str]) -> list[Group]:
        return naming.groups(self._architecture.model, keys)

    def published_shapes(self, shapes: Mapping[str, Shape]) -> Mapping[str, Shape]:
        return naming.published_shapes(self._architecture.model, shapes)

    def accepts(self, settings: HfConfig) -> bool:
        try:
            type(self._architecture.config).from_dict(parsed_config(settings))
        except Exception:  # Each config checks its own values, in its own way.
            return False
        return True

    def ignores(self, key: str) -> bool:
        patterns = self._architecture.model._keys_to_ignore_on_load_unexpected or []
        return any(re.search(pattern, key) for pattern in patterns)

    def misread_by_peft(self, keys: Collection[str]) -> list[str]:
        return naming.renamed(self._architecture.declared_model() or self._architecture.model, keys)

    def declared_names(self) -> dict[str, str]:
        declared = self._architecture.declared_model()
        if declared is None:
            return super().declared_names()
        # Both classes load the same files, so their tensors are matched by the keys in those.
        shapes = {name: tuple(parameter.shape) for name, parameter in declared.named_parameters()}
        keys = naming.published_shapes(declared, shapes)
        own = {key: group.names for group in self.groups(keys) for key in group.keys}
        names = dict.fromkeys(shapes, "")
        for group in naming.groups(declared, keys):
            names.update(zip(group.names, own[group.keys[0]], strict=False))
        return names

    def stays_in_fp32(self, name: str) -> bool:
        modules = getattr(self._architecture.model, "_keep_in_fp32_modules_strict", None) or []
        return name not in self._shapes or any(module in name for module in modules)

    def hf_model(self, settings: HfConfig) -> Any:
        # It is built from its own config, which knows where the model's code is.
        return self._architecture.instantiate()
