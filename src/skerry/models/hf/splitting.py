"""Tensor parallelism for a `transformers` model, by its published plan."""

from typing import Any

import torch
from torch.nn import functional as F

from skerry.models.adapters import adapted
from skerry.models.hf.architecture import STYLES, Architecture
from skerry.parallel.tensor import TensorParallel


def _split_linear(linear: Any, style: str, tp: TensorParallel) -> None:
    def colwise(x: torch.Tensor) -> torch.Tensor:
        x = tp.share(x)
        y = adapted(linear, x, F.linear(x, linear.weight, linear.bias))
        return y if style == "colwise" else tp.gather_features(y)

    def rowwise(x: torch.Tensor) -> torch.Tensor:
        x = x if style == "rowwise" else tp.own_features(x)
        y = tp.sum(adapted(linear, x, F.linear(x, linear.weight)))
        return y if linear.bias is None else y + linear.bias

    linear.forward = rowwise if STYLES[style] == 1 else colwise


def _split_embedding(embedding: Any, vocab_size: int, tp: TensorParallel) -> None:
    first, length = tp.span(vocab_size)
    pad = embedding.padding_idx
    whole = embedding.forward
    embedding.padding_idx = pad - first if pad is not None and first <= pad < first + length else None

    def forward(ids: torch.Tensor) -> torch.Tensor:
        rows, mine = tp.local_ids(ids, vocab_size)
        return tp.sum(whole(rows) * mine[..., None])

    embedding.forward = forward


def split(core: Any, architecture: Architecture, tp: TensorParallel) -> None:
    """In place, before it has weights."""
    for name, parameter in core.named_parameters():
        if (dim := architecture.tp_dim(name)) is not None:
            shape = list(parameter.shape)
            shape[dim] = tp.span(shape[dim]).length
            parameter.data = parameter.new_empty(shape)
    for name, module in core.named_modules():
        style = architecture.style(name)
        if style and STYLES.get(style) is not None:
            _split_linear(module, style, tp)
    _split_embedding(core.get_input_embeddings(), architecture.vocab_size, tp)
