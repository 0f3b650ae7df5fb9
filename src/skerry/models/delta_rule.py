"""The gated delta rule and its short convolution on packed rows, in plain torch and with fixed shapes.

For each head, a state S of [key width, value width] is zero at a document's start. A token with the log-decay g makes
it S' = exp(g) S, then S = S' + beta k (v - k S'), and reads q S. The tokens of a chunk are taken at once, as in
"Gated Delta Networks" (arXiv 2412.06464), and only the chunks in turn.
"""

from typing import Any

import torch
from torch.nn import functional as F

CHUNK = 64


def short_convolution(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, positions: torch.Tensor, dilation: int = 1
) -> torch.Tensor:
    """Causal, and for each channel apart. `x` is [rows, length, channels], and `weight` [channels, taps]."""
    *earlier_taps, last_tap = weight.T.contiguous()
    out = x * last_tap if bias is None else torch.addcmul(bias, x, last_tap)
    for steps, tap in enumerate(reversed(earlier_taps), 1):
        behind = steps * dilation
        shifted = F.pad(x, (0, 0, behind, 0))[:, :-behind]
        out = torch.addcmul(out, shifted * (positions >= behind)[:, :, None], tap)
    return out


def _empty_scan(values: torch.Tensor, readers: torch.Tensor, *_: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    chunks, heads, _, key_width = readers.shape  # type: ignore[assignment]
    return values.new_empty(chunks, heads, key_width, values.shape[3]), values.new_empty(values.shape)


def _scan(
    values: torch.Tensor, readers: torch.Tensor, writers: torch.Tensor, decays: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The state that each chunk meets, and what its tokens write. All are [chunks, heads, ...]."""
    states, written = _empty_scan(values, readers)
    states[0] = 0
    for chunk, state in enumerate(states):
        torch.baddbmm(values[chunk], readers[chunk], state, alpha=-1, out=written[chunk])
        if chunk + 1 < len(states):
            torch.mul(state, decays[chunk], out=states[chunk + 1]).baddbmm_(writers[chunk].mT, written[chunk])
    return states, written


def _scan_backward(
    of_states: torch.Tensor,
    of_written: torch.Tensor,
    readers: torch.Tensor,
    writers: torch.Tensor,
    decays: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """From the gradients of the scan's results to those of the state that each chunk leaves, and of its values."""
    of_left, of_values = _empty_scan(of_written, readers)
    of_left[-1] = 0
    for chunk in reversed(range(len(of_left))):
        torch.baddbmm(of_written[chunk], writers[chunk], of_left[chunk], out=of_values[chunk])
        if chunk:
            of_met = torch.addcmul(of_states[chunk], of_left[chunk], decays[chunk], out=of_left[chunk - 1])
            of_met.baddbmm_(readers[chunk].mT, of_values[chunk], alpha=-1)
    return of_left, of_values


# Operators, so that the compiler does not unroll their loops.
_library = torch.library.Library("skerry", "FRAGMENT")
_library.define("scan(Tensor values, Tensor readers, Tensor writers, Tensor decays) -> (Tensor, Tensor)")
_library.define(
    "scan_backward(Tensor of_states, Tensor of_written, Tensor readers, Tensor writers, Tensor decays)"
    " -> (Tensor, Tensor)"
)
_library.impl("scan", _scan, "CompositeExplicitAutograd")
_library.impl("scan", _empty_scan, "Meta")
_library.impl("scan_backward", _scan_backward, "CompositeExplicitAutograd")
_library.impl("scan_backward", lambda of_states, *rest: _empty_scan(*rest), "Meta")


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Any, readers: Any, writers: Any, decays: Any) -> Any:
        states, written = torch.ops.skerry.scan(values, readers, writers, decays)
        ctx.save_for_backward(states, written, readers, writers, decays)
        return states, written

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        states, written, *factors = ctx.saved_tensors
        of_left, of_values = torch.ops.skerry.scan_backward(*grads, *factors)
        return of_values, -of_values @ states.mT, written @ of_left.mT, (of_left * states).sum((2, 3), keepdim=True)


def _in_chunks(tensor: torch.Tensor, key_heads: int) -> torch.Tensor:
    """From [rows, length, heads, width] to [chunks, rows, key heads, heads for each, tokens, width], in fp32."""
    padded = F.pad(tensor, (0, 0, 0, 0, 0, -tensor.shape[1] % CHUNK))
    split = padded.unflatten(2, (key_heads, -1)).unflatten(1, (-1, CHUNK))
    return split.permute(1, 0, 3, 4, 2, 5).to(torch.float32, memory_format=torch.contiguous_format)


def _of_length_one(x: torch.Tensor) -> torch.Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)


def delta_rule(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, g: torch.Tensor, beta: torch.Tensor, positions: torch.Tensor
) -> torch.Tensor:
    """`q`, `k` and `v` are [rows, length, heads, width], with perhaps more heads in `v`, as in `g` and `beta`.

    Queries and keys are first brought to length 1. Masks keep the documents apart, so not even rounding crosses them.
    """
    rows, length, key_heads, key_width = k.shape
    dtype = v.dtype
    q, k, v, g, beta = (_in_chunks(own, key_heads) for own in (q, k, v, g[..., None], beta[..., None]))
    q = _of_length_one(q) * key_width**-0.5
    k = _of_length_one(k)

    places = torch.arange(CHUNK, device=k.device)[:, None]
    behind = places - places.T
    reach = _in_chunks(positions[:, :, None, None], key_heads=1)
    sees = (behind >= 0) & (behind <= reach)
    # From each token to each later one. A difference of two running sums would lose the gradient's low bits.
    decay = torch.where(sees, torch.where(behind > 0, g, 0).cumsum(-2), -torch.inf).exp()
    from_state = g.cumsum(-2).exp() * (reach > places)  # None of it is left in a document that begins in this chunk.

    # What a token writes depends on what the earlier ones wrote, which makes a triangular system.
    system = (k @ k.mT) * decay * beta
    identity = torch.eye(CHUNK, device=k.device)
    mixing = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True) * beta.mT
    for_scan = (mixing @ v, (mixing * from_state.mT) @ k, k * decay[..., -1, :, None], from_state[..., -1:, :])
    states, written = (own.unflatten(1, v.shape[1:4]) for own in _Scan.apply(*(own.flatten(1, 3) for own in for_scan)))

    out = (q @ states) * from_state + ((q @ k.mT) * decay) @ written
    return out.permute(1, 0, 4, 2, 3, 5).to(dtype).reshape(rows, -1, g.shape[2] * g.shape[3], v.shape[5])[:, :length]
