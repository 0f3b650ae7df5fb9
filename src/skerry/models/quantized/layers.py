"""Modules whose weights are packed."""

import functools
from typing import Any

import torch
from torch import nn

from skerry.models.quantized.codes import as_canonical
from skerry.models.quantized.formats import Packing
from skerry.models.quantized.product import decoded_product

PACKED = "_packed"
"""Follows a parameter's name, so that no model's code can take the bytes for values."""


@functools.cache
def _decoding(kind: Any) -> type:
    """One class serves all layers of a kind, so that the blocks share their compiled code."""

    class Quantized(kind):
        @property
        def weight(self) -> torch.Tensor:
            """For a model that does more with a layer than call it."""
            return as_canonical(self.weight_packed, self.weight_packing, self.precision.dtype)

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            y = decoded_product(x, self.weight_packed, self.weight_packing)
            return y if self.bias is None else y + self.bias

    return Quantized


def pack(module: Any, name: str, packing: Packing, dtype: torch.dtype) -> None:
    """Replaces a linear layer's `weight`, or a stack of experts, by its bytes on the meta device."""
    delattr(module, name)
    blocks = torch.empty(packing.shape, dtype=torch.uint8, device="meta")
    module.register_parameter(name + PACKED, nn.Parameter(blocks, requires_grad=False))
    setattr(module, f"{name}_packing", packing)
    if name == "weight":
        module.register_buffer("precision", torch.empty(0, dtype=dtype), persistent=False)
        module.__class__ = _decoding(module.__class__)


def packing_of(module: Any, name: str = "weight") -> Packing | None:
    return getattr(module, f"{name}_packing", None)
