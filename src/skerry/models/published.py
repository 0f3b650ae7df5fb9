"""A pretrained model's tensors as its files hold them, and reading canonical ones from those."""

import copy
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple, Protocol

import torch

from skerry.errors import InputError
from skerry.models.hub import ModelSource
from skerry.models.quantized.files import DecodingFiles, Plane
from skerry.models.quantized.published import tile_in
from skerry.parallel.mesh import Box, Shape
from skerry.parallel.parts import Part

Tensors = dict[str, torch.Tensor]


class Converter(Protocol):
    def to_canonical(self, stored: Tensors) -> Tensors: ...

    def to_stored(self, canonical: Tensors) -> Tensors: ...


class Stack(NamedTuple):
    """A stack of experts that is stored as its matrices, each under a key of its own."""

    name: str
    boxes: Mapping[str, Box]

    def to_stored(self, canonical: Tensors) -> Tensors:
        stack = canonical[self.name]
        return {key: stack[box.within(Box.whole(stack.shape))][0] for key, box in self.boxes.items()}


class Group(NamedTuple):
    """Stored tensors, and the canonical ones that they make: none, if the model has no use for them."""

    keys: list[str]
    names: list[str]
    converter: Converter | Stack | None = None
    """None if there is one of each, and they differ in name at most."""


class Published:
    def __init__(
        self, source: ModelSource, group: Callable[[Collection[str]], list[Group]], by_token: set[str]
    ) -> None:
        """`by_token` names the tensors that may have more rows in the model than in the files."""
        self._source = source
        self._by_token = by_token
        self.files = DecodingFiles(source.weight_files(), tile_in(source.config()))
        self.groups = group(self.files.stored.keys())
        self._groups_of: dict[str, list[Group]] = {}
        """Tied tensors may be stored under each of their names."""
        for own in self.groups:
            for name in own.names:
                self._groups_of.setdefault(name, []).append(own)

    def format_of(self, name: str) -> str | None:
        """Of a tensor that is published quantised, and all in one way."""
        formats = {self.files.forms[key].format for group in self._groups_of.get(name, []) for key in group.keys}
        return formats.pop() if len(formats) == 1 else None

    def of_plane(self, plane: Plane) -> "Published":
        other = copy.copy(self)
        other.files = self.files.of_plane(plane)
        return other

    def rows(self, name: str) -> int:
        """Of a tensor with one for each token."""
        return self.files.stored[self._groups_of[name][0].keys[0]].shape[0]

    def fill(self, parts: Mapping[str, Part], required: Collection[str]) -> None:
        """Parts that are neither stored nor `required` keep their values."""
        converted: Tensors = {}
        for name, part in parts.items():
            if name not in self._groups_of:
                if name in required:
                    raise InputError(
                        f"{self._source.name} has no weights for {name}. Check that its config.json is its own, or "
                        "set model.pretrained = false to train from that alone."
                    )
                continue
            group, *twins = self._groups_of[name]
            if group.converter is None:
                self._check_twins(group, twins)
                self._read(name, group.keys[0], part)
                continue
            if isinstance(group.converter, Stack):
                self._read_stack(group.converter, part)
                continue
            if name not in converted:
                converted = group.converter.to_canonical({key: self.files.tensor(key) for key in group.keys})
            self._check_shape(name, tuple(converted[name].shape), part.shape)
            part.fill_from(converted.pop(name), Box.whole(part.shape))

    def _read(self, name: str, key: str, part: Part) -> None:
        shape = self.files.stored[key].shape
        added = part.shape[0] - shape[0] if name in self._by_token else 0
        self._check_shape(key, (shape[0] + added, *shape[1:]) if added > 0 else shape, part.shape)
        self.files.fill(key, part)
        new_rows = Box.whole(part.shape).narrow(0, shape[0], added) if added else None
        if new_rows and new_rows.overlap(part.box):
            # The mean row gives a new token a middling logit, so that the model's other odds hardly change.
            mean = self.files.tensor(key).mean(0, dtype=torch.float32)
            part.fill_from(mean.expand(new_rows.shape), new_rows)

    def _read_stack(self, stack: Stack, part: Part) -> None:
        """Reads only the experts that the part has."""
        if sum(box.numel for box in stack.boxes.values()) != Box.whole(part.shape).numel:
            raise InputError(f"{self._source.name} lacks some of the experts of {stack.name}. Download it again.")
        for key, box in stack.boxes.items():
            self._check_shape(key, self.files.stored[key].shape, box.shape[1:])
            if box.overlap(part.box):
                part.fill_from(self.files.tensor(key)[None], box)

    def _check_shape(self, key: str, found: Shape, expected: Shape) -> None:
        if found != expected:
            raise InputError(f"{key} of {self._source.name} is {found}, but its config.json makes it {expected}.")

    def _check_twins(self, group: Group, twins: list[Group]) -> None:
        (key,) = group.keys
        for twin in twins:
            if not torch.equal(self.files.tensor(key), self.files.tensor(twin.keys[0])):
                raise InputError(
                    f"{self._source.name} has different weights in {key} and {twin.keys[0]}, which its config.json "
                    "ties. Set tie_word_embeddings to false there."
                )
