"""Causal attention on a CPU, one document at a time, as an operator with a gradient.

It computes in fp32 whatever it is given. In 16 bits torch's kernel goes to oneDNN for each small block, which makes a
plan for each length of a document, and is slower in the backward pass than fp32 is.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from skerry import kernels

# torch's kernel takes 512 keys at a time, and so computes much of what the causal mask then drops.
_STRIP = 256


def _bounds(positions: torch.Tensor) -> torch.Tensor:
    """0, then the end of each document."""
    return F.pad(positions, (0, 1)).eq(0).nonzero().flatten()


def _runs(positions: torch.Tensor, *tensors: torch.Tensor) -> Iterator[list[torch.Tensor]]:
    """The tensors as [documents, heads, length, ...], for each run of documents of one length."""
    lengths, counts = _bounds(positions).diff().unique_consecutive(return_counts=True)
    first = 0
    for length, count in zip(lengths.tolist(), counts.tolist(), strict=True):
        yield [t[first : first + length * count].unflatten(0, (count, length)).transpose(1, 2) for t in tensors]
        first += length * count


def _bands(length: int, window: int) -> Iterator[tuple[Any, Any, torch.Tensor]]:
    """For a document longer than the window: a strip of queries, the keys that they see, and a bias that masks."""
    for first in range(0, length, _STRIP):
        stop = min(first + _STRIP, length)
        first_key = max(0, first - window + 1)
        behind = torch.arange(first, stop)[:, None] - torch.arange(first_key, stop)
        bias = torch.zeros(behind.shape).masked_fill_((behind < 0) | (behind >= window), -torch.inf)
        yield np.s_[:, :, first:stop], np.s_[:, :, first_key:stop], bias


def _empty_outputs(q: torch.Tensor, *_: object) -> tuple[torch.Tensor, torch.Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)


def _empty_grads(grad: torch.Tensor, *rest: Any) -> tuple[torch.Tensor, ...]:
    return tuple(t.new_empty(t.shape) for t in rest[:3])


def _attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, positions: torch.Tensor, window: int) -> Any:
    dtype = q.dtype
    q, k, v = (t.float() for t in (q, k, v))
    out, lse = _empty_outputs(q)
    if kernels.take(q):
        kernels.attention(_bounds(positions), window, q, k, v, out, lse)
    else:
        for run in _runs(positions, q, k, v, out, lse):
            _attend_in(run, window)
    return out.to(dtype), lse


def _attend_in(run: list[torch.Tensor], window: int) -> None:
    forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    q, k, v, out, lse = run
    if q.shape[2] <= window:
        out[:], lse[:] = forward(q, k, v, is_causal=True)
        return
    for queries, keys, bias in _bands(q.shape[2], window):
        out[queries], lse[queries] = forward(q[queries], k[keys], v[keys], attn_mask=bias)


def _attend_backward(*arguments: Any) -> Any:
    """Takes the output's gradient, q, k, v, the output, its log-sums, the positions and the window."""
    *given, positions, window = arguments
    grad_out, *saved = (t.float() for t in given)
    grads = _empty_grads(grad_out, *saved)
    if kernels.take(grad_out):
        kernels.attention(_bounds(positions), window, *saved, grad_out, *grads)
    else:
        for run in _runs(positions, grad_out, *saved, *grads):
            length = run[0].shape[2]
            if length > window:
                _backward_in_bands(run, window)
            else:
                _backward_in_strips(run)
    return tuple(grad.to(given[0].dtype) for grad in grads)


def _backward_in_bands(run: list[torch.Tensor], window: int) -> None:
    backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    grad, q, k, v, out, lse, grad_q, grad_k, grad_v = run
    grad_k.zero_()
    grad_v.zero_()
    for queries, keys, bias in _bands(q.shape[2], window):
        band = (grad[queries], q[queries], k[keys], v[keys], out[queries], lse[queries])
        grad_q[queries], band_k, band_v = backward(*band, dropout_p=0.0, is_causal=False, attn_mask=bias)
        grad_k[keys].add_(band_k)
        grad_v[keys].add_(band_v)


def _backward_in_strips(run: list[torch.Tensor]) -> None:
    backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    grad, q, k, v, out, lse, grad_q, grad_k, grad_v = run
    for first in range(0, q.shape[2], _STRIP):
        # A strip of keys is seen by the queries from its first on. The log-sums make the strips add up.
        keys = np.s_[:, :, first : first + _STRIP]
        queries = np.s_[:, :, first:]
        strip = (grad[queries], q[queries], k[keys], v[keys], out[queries], lse[queries])
        strip_q, grad_k[keys], grad_v[keys] = backward(*strip, dropout_p=0.0, is_causal=True)
        if first:
            grad_q[queries].add_(strip_q)
        else:
            grad_q.copy_(strip_q)


# Operators, so that the loop over documents is hidden from the compiler.
_library = torch.library.Library("skerry", "FRAGMENT")
_library.define("attend(Tensor q, Tensor k, Tensor v, Tensor positions, int window) -> (Tensor, Tensor)")
_library.define(
    "attend_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor positions, int window)"
    " -> (Tensor, Tensor, Tensor)"
)
_library.impl("attend", _attend, "CPU")
_library.impl("attend", _empty_outputs, "Meta")
_library.impl("attend_backward", _attend_backward, "CPU")
_library.impl("attend_backward", _empty_grads, "Meta")


class AttendByDocument(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, positions: torch.Tensor, window: int
    ) -> Any:
        out, lse = torch.ops.skerry.attend(q, k, v, positions, window)
        ctx.save_for_backward(q, k, v, out, lse, positions)
        ctx.window = window
        return out

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        return *torch.ops.skerry.attend_backward(grads[0].contiguous(), *ctx.saved_tensors, ctx.window), None, None
