"""A checkpoint's model as a whole: the tensors that it holds, and the frozen ones that it leaves to its base."""

from collections.abc import Mapping
from functools import cached_property, partial

import torch

from skerry.checkpoint.format.manifest import BaseRecord
from skerry.checkpoint.load.checkpoint import Checkpoint
from skerry.checkpoint.load.provenance import base_of, find_base
from skerry.data.tokens.tokenizer import Tokenizer, load_tokenizer
from skerry.errors import InputError
from skerry.models.filling import fill_decoded, fill_rounded
from skerry.models.hub import ModelSource
from skerry.models.published import Published
from skerry.models.registry import spec_from
from skerry.models.tuning import merged
from skerry.parallel.mesh import Box
from skerry.parallel.parts import Part


class TrainedModel:
    def __init__(self, saved: Checkpoint, trust_remote_code: bool = False, base: str | None = None) -> None:
        """`base` says where the model that the run began with is, if it has moved."""
        self.saved = saved
        self.spec = spec_from(saved.manifest.model, trust_remote_code)
        self.provenance = saved.manifest.provenance
        self.needs_base = self.provenance.leaves_frozen_to_base
        self.held = set(saved.names("model/"))
        """The tensors that the checkpoint has itself."""
        self.moved_base = base
        if base and self.record is None:
            raise InputError(f"--base is for a run that began with a Hugging Face model, and {saved.path} did not.")

    @cached_property
    def record(self) -> BaseRecord | None:
        return base_of(self.saved.manifest)

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        return load_tokenizer(self.saved.path / "tokenizer") if self.saved.manifest.tokenizer else None

    @cached_property
    def base(self) -> ModelSource:
        assert self.record
        try:
            return find_base(self.record, self.moved_base)
        except InputError as reason:
            raise InputError(
                f"the run began with {self.record.name}, but {reason} If that has moved, give it as --base."
            ) from None

    @cached_property
    def published(self) -> Published:
        return Published(self.base, self.spec.files.groups, self.spec.by_token)

    def fill(self, parts: Mapping[str, Part]) -> None:
        """With the global weights, for a run of islands."""
        left = {name: part for name, part in parts.items() if name not in self.held} if self.needs_base else {}
        fill_decoded(self.spec, {name: part for name, part in parts.items() if name not in left}, self._fill_held)
        if left:
            fill_rounded(self.spec, left, partial(self.published.fill, required=self.spec.shapes()), self.published)

    def _fill_held(self, parts: Mapping[str, Part]) -> None:
        self.saved.fill({self.saved.weights_key(name): part for name, part in parts.items()})

    def tensor(self, name: str) -> torch.Tensor:
        """A whole parameter in fp32, with any adapter merged into it; or a buffer as it is stored."""
        return merged(self.spec, name, self.fill) if name in self.spec.shapes() else self.saved.weights(name)

    def fill_merged(self, parts: Mapping[str, Part]) -> None:
        for name, part in parts.items():
            part.fill_from(self.tensor(name), Box.whole(part.shape))
