"""The native decoder in Hugging Face's files."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from skerry.models.files import ModelFiles
from skerry.models.hub import HfConfig, ModelSource
from skerry.models.native import hf_config
from skerry.models.native.shape import DOWNS, GATES_AND_UPS, ROUTER, DecoderShape
from skerry.parallel.mesh import Box, Shape

if TYPE_CHECKING:
    from skerry.models.published import Group


class DecoderFiles(ModelFiles):
    def __init__(
        self, shape: DecoderShape, shapes: Mapping[str, Shape], by_token: set[str], weights: ModelSource | None
    ) -> None:
        super().__init__(shapes, by_token, weights)
        self._shape = shape

    def hf_config(self) -> HfConfig:
        return hf_config.config_of(self._shape)

    def export_config(self, published: HfConfig | None, is_whole: bool) -> HfConfig:
        return hf_config.changed_to(self._shape, published) if published else self.hf_config()

    def _published_boxes(self, name: str) -> dict[str, Box]:
        """The keys that a tensor is published under, each with its box. An expert's matrices are files' own tensors."""
        whole = Box.whole(self._shapes[name])
        names = self._shape.kind.experts
        if names is None or ".mlp." not in name:
            return {name: whole}
        module = f"{name.partition('.mlp.')[0]}.{names.module}"
        if name.endswith(ROUTER):
            return {f"{module}.gate.weight": whole}
        matrices = [names.down] if name.endswith(DOWNS) else [names.gate, names.up]
        return {
            f"{module}.experts.{expert}.{matrix}.weight": whole.narrow(0, expert, 1).chunk(1, number, len(matrices))
            for expert in range(self._shape.experts)
            for number, matrix in enumerate(matrices)
        }

    def published_shapes(self, shapes: Mapping[str, Shape]) -> Mapping[str, Shape]:
        return {key: box.shape[-2:] for name in shapes for key, box in self._published_boxes(name).items()}

    def groups(self, keys: Collection[str]) -> list[Group]:
        from skerry.models.published import Group, Stack

        names = {name: name for name in self._shapes} | {"lm_head.weight": self._shape.head}
        boxes = {}
        for name in self._shapes:
            for key, box in self._published_boxes(name).items():
                names[key] = name
                if key != name and name.endswith((GATES_AND_UPS, DOWNS)):
                    boxes[key] = box

        groups = []
        stacks: dict[str, dict[str, Box]] = {}
        for key in keys:
            known = key if key in names else f"model.{key}"  # A model that was saved without its head has no prefix.
            if known in boxes:
                stacks.setdefault(names[known], {})[key] = boxes[known]
            else:
                groups.append(Group([key], [names[known]] if known in names else []))
        return groups + [Group(list(own), [name], Stack(name, own)) for name, own in stacks.items()]

    def hf_model(self, settings: HfConfig) -> Any:
        from skerry.models.hf.architecture import Architecture

        return Architecture(settings, source=None, trust=False).instantiate()
