"""Gated DeltaNet hybrids on packed rows, by taking over two functions that all their modules in `transformers` have.

Both do as they did before unless a pass is given `Documents`, so other users of the library notice nothing.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn import functional as F
from transformers.activations import ACT2FN

from skerry.batch import Batch
from skerry.models.delta_rule import delta_rule, short_convolution
from skerry.models.fla_delta_rule import Chunks, Heads, fla_delta_rule, fla_works
from skerry.parallel.device import sent_to

_RULE = "torch_chunk_gated_delta_rule"
_FEWEST_BOUNDS = 32


class Documents(NamedTuple):
    positions: torch.Tensor
    chunks: Chunks | None
    """If flash-linear-attention is in use."""


def _convolution(own: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def convolve(
        x: torch.Tensor, weight: torch.Tensor, bias: Any = None, activation: Any = None, **options: Any
    ) -> Any:
        documents = options.pop("skerry_documents", None)
        if documents is None:
            return own(x, weight, bias, activation=activation, **options)
        out = short_convolution(x.mT, weight, bias, documents.positions, options.get("dilation", 1))
        return (ACT2FN[activation](out) if activation else out).mT

    return convolve


def _rule(own: Callable[..., Any]) -> Callable[..., Any]:
    def rule(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *rest: Any, **options: Any) -> Any:
        documents = options.pop("skerry_documents", None)
        if documents is None:
            return own(q, k, v, *rest, **options)
        if rest or not options.get("use_qk_l2norm_in_kernel"):
            raise ValueError("it calls the delta rule in a way that Skerry does not know")
        if documents.chunks is None:
            return delta_rule(q, k, v, options["g"], options["beta"], documents.positions), None
        return fla_delta_rule(q, k, v, options["g"], options["beta"], documents.chunks), None

    return rule


@functools.cache
def _take_over(module: Any) -> None:
    module.causal_conv1d_fn = _convolution(module.causal_conv1d_fn)
    setattr(module, _RULE, _rule(getattr(module, _RULE)))


class Hybrid:
    def __init__(self, text: Any, device: torch.device, dtype: torch.dtype) -> None:
        """`text` is the config of its text model."""
        keys = (text.linear_num_key_heads, text.linear_key_head_dim)
        values = (text.linear_num_value_heads, text.linear_value_head_dim)
        self._uses_fla = fla_works(Heads(*keys, *values), device, dtype)
        self.has_index = "indexed_attention" in text.layer_types
        """Such attention keeps documents apart only in a pass of one row."""

    @classmethod
    def of(cls, model: Any, text: Any, device: torch.device, dtype: torch.dtype) -> "Hybrid | None":
        module = sys.modules[type(model).__module__]
        is_known = hasattr(module, _RULE) and hasattr(module, "causal_conv1d_fn")
        if not (is_known and module.__name__.startswith("transformers.") and hasattr(text, "linear_num_key_heads")):
            return None
        _take_over(module)
        return cls(text, device, dtype)

    def options_for(self, batch: Batch) -> dict[str, object]:
        """What the model is to be called with."""
        chunks = Chunks.of(batch) if self._uses_fla else None
        options: dict[str, object] = {"skerry_documents": Documents(batch.positions, chunks)}
        if self.has_index and batch.bounds is not None:
            # Empty documents bring their number to a power of two, so that the blocks compile for few shapes.
            count = max(_FEWEST_BOUNDS, 1 << (len(batch.bounds) - 1).bit_length())
            bounds = F.pad(batch.bounds, (0, count - len(batch.bounds)), value=batch.inputs.numel())
            options["cu_seq_lens_q"] = sent_to(batch.inputs.device, bounds)
            options["seq_idx"] = (batch.positions == 0).cumsum(1)  # For the table of n-grams.
        return options
