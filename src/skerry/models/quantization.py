"""Which of a model's tensors are held quantised, and in what format. It imports no torch."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from skerry.config import Config
from skerry.errors import InputError
from skerry.models.patterns import shortest_patterns
from skerry.models.quantized.formats import FORMATS, Packing
from skerry.models.quantized.published import published_forms, settings_in, tile_in
from skerry.models.spec import LinearShape, ModelSpec


@dataclass(frozen=True)
class Quantization:
    format: str
    layers: list[str]
    """Patterns for linear layers and stacks of experts. Those of them that are frozen are quantised."""
    tile: int = 0
    """The columns that share a scale in a published FP8 model."""

    def packing(self, linear: LinearShape) -> Packing:
        block = FORMATS[self.format].block or math.gcd(linear.inputs, self.tile)
        return Packing(self.format, block, linear.experts or 1, linear.outputs, linear.inputs, linear.is_transposed)


def _as_published(spec: ModelSpec, layers: Mapping[str, str]) -> Quantization | None:
    """`layers` has the layer of each tensor that could be held quantised."""
    if not spec.weights or not settings_in(spec.weights.config()):
        return None
    forms = published_forms(spec.weights.weight_keys())
    formats: dict[str, str] = {}
    for group in spec.files.groups(forms):
        format, *others = {forms[key].format for key in group.keys}
        if format and not others:
            formats |= {layers[name]: format for name in group.names if name in layers}
    if len(set(formats.values())) != 1:
        return None
    (format,) = set(formats.values())
    tile = tile_in(spec.weights.config())
    return Quantization(format, shortest_patterns(formats, layers.values()), tile[1] if tile else 0)


def quantization_for(spec: ModelSpec, config: Config, frozen: Collection[str]) -> Quantization | None:
    """What `model.quantize` asks for. If that is unset, a model that is published quantised stays as it is."""
    wanted = config.model.quantize
    if wanted == "none":
        return None
    layers = {spec.weight_of(layer): layer for layer in spec.quantizable()} if frozen else {}
    if not layers.keys() & frozen:
        if wanted:
            raise InputError(
                f"model.quantize = {wanted!r} is for the frozen matrices in the blocks, and this run has none. "
                "Set lora.rank, as in 16, or remove it."
            )
        return None
    published = _as_published(spec, layers)
    if wanted is None or (published and published.format == wanted):
        return published
    return Quantization(wanted, shortest_patterns(layers.values(), layers.values()))


def check_settings(quantization: Quantization, config: Config) -> None:
    is_set = {
        "parallel.tp": config.parallel.tp > 1,
        "parallel.ep": config.parallel.ep > 1,
        "compute.float8": config.compute.float8,
    }
    for key in filter(is_set.get, is_set):
        raise InputError(
            f"{key} does not work with weights that are held in {quantization.format}. Remove it; FSDP shards them."
        )
