"""Skerry's own fp32 kernels for x86 CPUs, on tensors. They run on torch's threads, outside autograd."""

import ctypes

import torch

from skerry.kernels.build import vector_kernels

# The attention kernel always reads this many tensors, each as an address and two strides.
_ATTENTION_TENSORS = 9

_enabled = False


def enable(wanted: bool) -> None:
    global _enabled
    _enabled = wanted


def enabled() -> bool:
    return _enabled


def take(*tensors: torch.Tensor) -> bool:
    """Whether the kernels are in use, and these are real fp32 tensors that they can work on."""
    return _enabled and all(
        type(t) in (torch.Tensor, torch.nn.Parameter) and t.is_cpu and t.dtype == torch.float32 and t.numel()
        for t in tensors
    )


def _words(*values: int | torch.Tensor) -> list[ctypes.c_int64]:
    """Every kernel takes the thread count, then sizes, strides and addresses."""
    numbers = [value.data_ptr() if isinstance(value, torch.Tensor) else value for value in values]
    return [ctypes.c_int64(number) for number in (torch.get_num_threads(), *numbers)]


def matmul(
    a: torch.Tensor, b: torch.Tensor, out: torch.Tensor, add: bool = False, symmetric: bool = False
) -> torch.Tensor:
    """out = a @ b, or out += a @ b. A result that is known to be `symmetric` takes half the work."""
    if a.shape[1] != len(b) or out.shape != (len(a), b.shape[1]) or not out.is_contiguous():
        raise ValueError(f"{a.shape} @ {b.shape} does not fill a contiguous {out.shape}")
    if symmetric and len(out) != out.shape[1]:
        raise ValueError(f"{out.shape} is not square")
    a, b = (t if 1 in t.stride() else t.contiguous() for t in (a, b))
    vector_kernels().matmul(*_words(*out.shape, len(b), a, *a.stride(), b, *b.stride(), out, add, symmetric))
    return out


def exponentiate(logits: torch.Tensor, top: torch.Tensor) -> torch.Tensor:
    """logits = exp(logits - top), in place. Returns the rows' sums."""
    if not logits.is_contiguous() or top.shape != logits.shape[:1]:
        raise ValueError("the logits must be contiguous, with one top a row")
    top = top.contiguous()
    sums = logits.new_empty(len(logits))
    vector_kernels().exponentiate(*_words(*logits.shape, logits, top, sums))
    return sums


def attention(bounds: torch.Tensor, window: int, *tensors: torch.Tensor) -> None:
    """Causal attention inside the documents that `bounds` mark out. A query sees at most `window` keys.

    Given q, k, v, the output and its log-sums, it fills the last two. Given also the output's gradient and those
    of q, k and v, it fills those three. What it fills must be contiguous.
    """
    held = [t if t.dim() == 2 or t.stride(2) == 1 else t.contiguous() for t in tensors]
    q, k = held[:2]
    bounds = bounds.long().contiguous()
    views: list[int | torch.Tensor] = []
    for tensor in held:
        views += [tensor, tensor.stride(0), tensor.stride(1)]
    for _ in range(len(held), _ATTENTION_TENSORS):
        views += [0, 0, 0]
    documents = len(bounds) - 1
    _, heads, width = q.shape
    kv_heads = k.shape[1]
    problem = _words(documents, heads, kv_heads, width, window, bounds, *views)
    vector_kernels().attention((ctypes.c_int64 * len(problem))(*problem))
