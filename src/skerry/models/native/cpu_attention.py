"""Causal attention on a CPU, one document at a time, as an operator with a gradient."""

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


def _empty_outputs(q: torch.Tensor, *_: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)


def _empty_grads(grad: torch.Tensor, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return tuple(t.new_empty(t.shape) for t in tensors[:3])


def _attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, positions: torch.Tensor) -> Any:
    outputs = _empty_outputs(q)
    if kernels.take(q):
        kernels.attention(_bounds(positions), q, k, v, *outputs)
        return outputs
    forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    for *inputs, out, lse in _runs(positions, q, k, v, *outputs):
        run_out, run_lse = forward(*inputs, dropout_p=0.0, is_causal=True)
        out.copy_(run_out)
        lse.copy_(run_lse)
    return outputs


def _attend_backward(*tensors: torch.Tensor) -> Any:
    """Takes the output's gradient, q, k, v, the output, its log-sums and the positions."""
    grad_out, *saved, positions = tensors
    grads = _empty_grads(*tensors)
    if kernels.take(grad_out):
        kernels.attention(_bounds(positions), *saved, grad_out, *grads)
        return grads
    backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    for grad, q, k, v, out, lse, grad_q, grad_k, grad_v in _runs(positions, grad_out, *saved, *grads):
        for first in range(0, q.shape[2], _STRIP):
            # A strip of keys is seen by the queries from its first on. The log-sums make the strips add up.
            keys = np.s_[:, :, first : first + _STRIP]
            queries = np.s_[:, :, first:]
            strip_q, strip_k, strip_v = backward(
                grad[queries], q[queries], k[keys], v[keys], out[queries], lse[queries], dropout_p=0.0, is_causal=True
            )
            if first:
                grad_q[queries].add_(strip_q)
            else:
                grad_q.copy_(strip_q)
            grad_k[keys] = strip_k
            grad_v[keys] = strip_v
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


class AttendByDocument(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, positions: torch.Tensor) -> Any:
        out, lse = torch.ops.skerry.attend(q, k, v, positions)
        ctx.save_for_backward(q, k, v, out, lse, positions)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        return *torch.ops.skerry.attend_backward(grads[0].contiguous(), *ctx.saved_tensors), None
