"""How a model's canonical tensors and its shape appear in Hugging Face's files, for loading and for exporting."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from skerry.models.hub import HfConfig, ModelSource
from skerry.parallel.mesh import Box, Shape

if TYPE_CHECKING:
    import torch

    from skerry.models.published import Group, Published


class ModelFiles(ABC):
    def __init__(self, shapes: Mapping[str, Shape], by_token: set[str], weights: ModelSource | None) -> None:
        """Each as `ModelSpec` has it, for a model with no adapters."""
        self._shapes = shapes
        self._by_token = by_token
        self._weights = weights

    @abstractmethod
    def hf_config(self) -> HfConfig:
        """The `config.json` with which `transformers` computes the same function."""

    @abstractmethod
    def export_config(self, published: HfConfig | None, is_whole: bool) -> HfConfig:
        """The base's `config.json`, if there is one, with the values that this model has changed.

        Unless `is_whole`, the export lacks any tensors of the base that this model does not have.
        """

    @abstractmethod
    def hf_model(self, settings: HfConfig) -> Any:
        """This model in `transformers`, with its parameters on the meta device. `settings` are its export's."""

    @abstractmethod
    def groups(self, keys: Collection[str]) -> list[Group]:
        """How the tensors that a model's files hold under these keys make canonical ones."""

    def published_shapes(self, shapes: Mapping[str, Shape]) -> Mapping[str, Shape]:
        """Canonical tensors by the keys, and in the shapes, that `save_pretrained` gives them."""
        return shapes

    def accepts(self, settings: HfConfig) -> bool:
        """Whether `transformers` reads this as the model's `config.json`."""
        return True

    def ignores(self, key: str) -> bool:
        """Whether the model's own library knows a stored tensor to be of no use."""
        return False

    def misread_by_peft(self, keys: Collection[str]) -> list[str]:
        """Those of an adapter's keys that PEFT would take for an older form, and rename."""
        return []

    def declared_names(self) -> dict[str, str]:
        """For each tensor of the class that the model's config declares, its name here, or "" if it has none.

        PEFT and vLLM load that class, so an adapter's files go by its names.
        """
        return {name: name for name in self._shapes}

    def stays_in_fp32(self, name: str) -> bool:
        """Whether the model needs a tensor in fp32 where the others are narrower."""
        return False

    @cached_property
    def published(self) -> Published:
        from skerry.models.published import Published

        assert self._weights
        return Published(self._weights, self.groups, self._by_token)

    def first_rows(self, name: str, first: int, count: int) -> torch.Tensor:
        """Some rows of a pretrained matrix, in fp32."""
        import torch

        from skerry.parallel.parts import Part

        shape = self._shapes[name]
        box = Box.whole(shape).narrow(0, first, count)
        part = Part(torch.empty(box.shape), box, shape)
        self.published.fill({name: part}, required=[name])
        return part.tensor
