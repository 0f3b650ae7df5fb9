"""Causal attention that stays inside each document, with one class for each kernel.

q, k and v are [tokens, heads, width], with fewer heads in k and v. Whatever describes the documents is made
once a micro-batch, outside the compiled blocks, and never makes them compile again.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.nn import functional as F

from skerry import kernels
from skerry.config import Config
from skerry.errors import InputError

if TYPE_CHECKING:
    from skerry.data.loader import Batch


class Attention:
    """torch's own choice of kernel. Documents need a dense mask, which the fastest kernels do not take."""

    def __init__(self, seq_len: int, masked: bool) -> None:
        self.seq_len, self.masked = seq_len, masked

    def documents(self, batch: Batch) -> Any:
        if not self.masked:
            return None
        columns = torch.arange(self.seq_len, device=batch.positions.device)
        behind = columns[:, None] - columns
        return ((behind >= 0) & (behind <= batch.positions[:, :, None]))[:, None]

    def __call__(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, documents: Any) -> torch.Tensor:
        q, k, v = (t.unflatten(0, (-1, self.seq_len)).transpose(1, 2) for t in (q, k, v))
        return self.by_rows(q, k, v, documents).transpose(1, 2).flatten(0, 1)

    def by_rows(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, documents: Any) -> torch.Tensor:
        grouped = q.shape[1] != k.shape[1]
        return F.scaled_dot_product_attention(q, k, v, documents, is_causal=documents is None, enable_gqa=grouped)


class Math(Attention):
    """The formula, written out."""

    def by_rows(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, documents: Any) -> torch.Tensor:
        k, v = (t.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for t in (k, v))
        if documents is None:
            documents = torch.ones(self.seq_len, self.seq_len, dtype=torch.bool, device=q.device).tril()
        scores = (q @ k.mT).float() * q.shape[-1] ** -0.5
        return scores.masked_fill(~documents, -torch.inf).softmax(-1).to(v.dtype) @ v


class Flex(Attention):
    """FlexAttention, which skips the blocks that the mask rules out."""

    def __init__(self, seq_len: int, masked: bool) -> None:
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        super().__init__(seq_len, masked)
        self._mask = torch.compile(create_block_mask, dynamic=False)
        self._kernel, self._compiled = flex_attention, torch.compile(flex_attention, dynamic=False)

    def documents(self, batch: Batch) -> Any:
        # The kernel asks about whole blocks of 128, past the row's end too.
        positions = F.pad(batch.positions, (0, -self.seq_len % 128))

        def visible(row: Any, head: Any, query: Any, key: Any) -> torch.Tensor:
            return (key <= query) & (query - key <= positions[row, query])

        return self._mask(visible, len(positions), None, self.seq_len, self.seq_len, device=positions.device)

    def by_rows(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, documents: Any) -> torch.Tensor:
        kernel: Any = self._kernel if torch.compiler.is_compiling() else self._compiled
        return kernel(q, k, v, block_mask=documents, enable_gqa=q.shape[1] != k.shape[1])


class Varlen(Attention):
    """FlashAttention over documents laid end to end."""

    def __init__(self, seq_len: int, masked: bool) -> None:
        from torch.nn.attention.varlen import varlen_attn

        super().__init__(seq_len, masked)
        self._kernel: Any = varlen_attn
        self._takes_groups = "enable_gqa" in inspect.signature(varlen_attn).parameters

    def documents(self, batch: Batch) -> Any:
        bounds = batch.bounds
        if bounds is None:
            bounds = torch.arange(len(batch.inputs) + 1, dtype=torch.int32) * self.seq_len
        bounds = bounds.to(batch.inputs.device, non_blocking=True)
        torch._dynamo.maybe_mark_dynamic(bounds, 0)
        return bounds

    def __call__(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, documents: Any) -> torch.Tensor:
        options = {"enable_gqa": True} if self._takes_groups else {}
        if not options:
            k, v = (t.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for t in (k, v))
        longest = self.seq_len
        return self._kernel(q, k, v, documents, documents, longest, longest, window_size=(-1, 0), **options)


class Slices(Attention):
    """The CPU's causal kernel on each document's slice, which beats both a mask and whole rows."""

    def documents(self, batch: Batch) -> Any:
        return batch.positions.flatten()

    def __call__(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, documents: Any) -> torch.Tensor:
        return _Attend.apply(q, k, v, documents)


def _bounds(positions: torch.Tensor) -> torch.Tensor:
    return F.pad(positions, (0, 1)).eq(0).nonzero().flatten()


def _runs(positions: torch.Tensor, *tensors: torch.Tensor) -> Iterator[list[torch.Tensor]]:
    """The tensors as [documents, heads, length, ...], for each run of documents of one length."""
    lengths, counts = _bounds(positions).diff().unique_consecutive(return_counts=True)
    first = 0
    for length, count in zip(lengths.tolist(), counts.tolist(), strict=True):
        yield [t[first : first + length * count].unflatten(0, (count, length)).transpose(1, 2) for t in tensors]
        first += length * count


def _empty_outputs(q: torch.Tensor, *_: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)


def _empty_grads(grad: torch.Tensor, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return tuple(t.new_empty(t.shape) for t in tensors[:3])


def _attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, positions: torch.Tensor) -> Any:
    outputs = _empty_outputs(q)
    if kernels.take(q):
        kernels.attention(_bounds(positions), q, k, v, *outputs)
        return outputs
    for *inputs, out, lse in _runs(positions, q, k, v, *outputs):
        results = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*inputs, 0.0, True)
        out.copy_(results[0])
        lse.copy_(results[1])
    return outputs


def _attend_backward(*tensors: torch.Tensor) -> Any:
    """Takes the output's gradient, q, k, v, the output, its log-sums and the positions."""
    grads = _empty_grads(*tensors)
    if kernels.take(tensors[0]):
        kernels.attention(_bounds(tensors[-1]), *tensors[1:-1], tensors[0], *grads)
        return grads
    for run in _runs(tensors[-1], *tensors[:-1], *grads):
        results = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(*run[:6], 0.0, True)
        for grad, result in zip(run[6:], results, strict=True):
            grad.copy_(result)
    return grads


# Operators, so that the loop over documents is hidden from the compiler.
_library = torch.library.Library("skerry", "FRAGMENT")
_library.define("attend(Tensor q, Tensor k, Tensor v, Tensor positions) -> (Tensor, Tensor)")
_library.define(
    "attend_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor positions)"
    " -> (Tensor, Tensor, Tensor)"
)
_library.impl("attend", _attend, "CPU")
_library.impl("attend", _empty_outputs, "Meta")
_library.impl("attend_backward", _attend_backward, "CPU")
_library.impl("attend_backward", _empty_grads, "Meta")


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, positions: torch.Tensor) -> Any:
        out, lse = torch.ops.skerry.attend(q, k, v, positions)
        ctx.save_for_backward(q, k, v, out, lse, positions)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        return *torch.ops.skerry.attend_backward(grads[0].contiguous(), *ctx.saved_tensors), None


def choose_attention(config: Config, device: torch.device, dtype: torch.dtype, compiled: bool) -> Attention:
    data, name = config.data, config.compute.attention
    real = any(source.path != "random" for source in data.sources("train") + data.sources("val"))
    masked = data.doc_mask and data.pack and real
    flash = device.type == "cuda" and dtype == torch.bfloat16
    if name == "auto" and device.type == "cpu":
        return Slices(data.seq_len, masked)
    if name == "auto":
        name = "sdpa" if not masked else "flex" if compiled else "varlen" if flash else "sdpa"
    if name == "flex" and device.type == "cpu":
        raise InputError("compute.attention = 'flex' has no backward pass on a CPU. Use auto.")
    if name == "varlen" and not flash:
        raise InputError("compute.attention = 'varlen' needs bf16 on a CUDA or ROCm device. Use auto.")
    return {"sdpa": Attention, "math": Math, "flex": Flex, "varlen": Varlen}[name](data.seq_len, masked)
