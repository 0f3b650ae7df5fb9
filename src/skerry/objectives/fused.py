"""The head and the loss in one pass over chunks of tokens, which forms the gradients as it goes."""

from dataclasses import dataclass
from typing import Any

import torch

from skerry import kernels
from skerry.models.head import Head
from skerry.objectives.plain import plain_loss
from skerry.parallel.matmul import add_mm, in_slices, mm

# fp16 keeps the odds times this. A large vocabulary's least would vanish in it as they are.
_FP16_GAIN = 1024.0


@dataclass(frozen=True)
class _Options:
    z: float
    """The weight of the z-loss."""
    chunk: int
    """Tokens at a time."""
    use_triton: bool
    training: bool
    """Whether to form gradients. Inside `forward`, autograd is always off, so the caller has to say."""


def _exponentiate(logits: torch.Tensor, top: torch.Tensor, use_triton: bool) -> torch.Tensor:
    """logits = exp(logits - top), in place and through fp32. Returns the rows' sums."""
    if use_triton:  # Inductor would write to a copy of the logits.
        from skerry.kernels import gpu

        return gpu.exponentiate(logits, top)
    if kernels.take(logits):
        return kernels.exponentiate(logits, top)
    if logits.dtype == torch.float32:
        return logits.sub_(top[:, None]).exp_().sum(1)
    sums = []
    slices = in_slices(logits)
    for rows, own_top in zip(slices, top.split(len(slices[0])), strict=True):
        wide = torch.sub(rows, own_top[:, None]).exp_()
        rows.copy_(wide)
        sums.append(wide.sum(1))
        del wide
    return torch.cat(sums)


def _narrowed(wide: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`wide.to(dtype)` in the same memory, so that a large head's gradient is never held twice."""
    if wide.dtype == dtype:
        return wide
    narrow = wide.view(-1).view(dtype)[: wide.numel()]
    for low, high in zip(in_slices(narrow), in_slices(wide.view(-1)), strict=True):
        low.copy_(high.to(dtype))
    return narrow.view(wide.shape)


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        changes: torch.Tensor | None,
        head: Head,
        targets: torch.Tensor,
        options: _Options,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        z = options.z
        chunk = options.chunk
        tp = head.tp
        cap = head.softcap
        columns, mine = (t[:, None] for t in tp.local_ids(targets, head.vocab_size))
        real = targets >= 0
        buffer = hidden.new_empty(min(chunk, len(hidden)), len(weight))
        tokens = torch.arange(len(buffer), device=buffer.device)[:, None]
        # For each token, its target's logit if this rank has it, and the log-sum of all its logits.
        picked, lse = hidden.new_empty(2, len(hidden), dtype=torch.float32)
        if options.training:
            grad_hidden = torch.empty_like(hidden)
            grad_weight = torch.empty_like(weight, dtype=torch.float32) if weight.requires_grad else None
            grad_bias = torch.zeros_like(bias, dtype=torch.float32) if bias is not None and bias.requires_grad else None
            grad_changes = None if changes is None else torch.zeros_like(changes, dtype=torch.float32)

        for first in range(0, len(hidden), chunk):
            rows = slice(first, first + chunk)
            x = hidden[rows]
            logits = mm(x, weight.T, out=buffer[: len(x)])
            if bias is not None:
                logits += bias
            if head.changed:
                logits.index_add_(1, head.changed.rows, x @ head.changed.changes.T)
            if cap:
                slope = 1 - logits.div_(cap).tanh_().square()
                logits *= cap
            if head.padding:
                logits[:, -head.padding :] = -torch.inf
            places = (tokens[: len(x)], columns[rows])  # In 16 bits, a CPU's scatter copies all the logits.
            chosen = logits[places].float()
            picked[rows] = (chosen * mine[rows])[:, 0]
            top = tp.max(logits.amax(1).float())
            sums = tp.sum(_exponentiate(logits, top, options.use_triton))
            lse[rows] = sums.log() + top
            if not options.training:
                continue
            # The logits' gradient is (exp - sum at the target) / sum. Dividing the narrow side of each
            # matmul by the sum, in place of the logits, saves a pass over them.
            at_target = (chosen - top[:, None]).exp()
            pull = 1 + 2 * z * lse[rows, None] if z else None
            if logits.dtype == torch.float16:  # A sum may be as large as the vocabulary, and so past its range.
                gain = _FP16_GAIN / sums[:, None]
                pull = gain if pull is None else pull * gain
                sums = torch.full_like(sums, _FP16_GAIN)
            if pull is not None:
                logits *= pull
                at_target *= pull
            logits[places] = (at_target - sums[:, None] * mine[rows]).to(logits.dtype)
            if cap:
                logits *= slope
            scale = (real[rows] / sums)[:, None]
            grad_hidden[rows] = mm(logits, weight) * scale
            if head.changed and grad_changes is not None:
                of_changed = logits[:, head.changed.rows] * scale
                grad_hidden[rows] += of_changed @ head.changed.changes.float()
                grad_changes += of_changed.T @ x.float()
            if grad_weight is not None:
                add_mm(grad_weight, logits.T, (x * scale).to(x.dtype), first=first == 0)
            if grad_bias is not None:
                add_mm(grad_bias[:, None], logits.T, scale.to(x.dtype), first=False)

        if options.training:
            ctx.grads = [grad_hidden, grad_weight, grad_bias, grad_changes]
            ctx.dtype = weight.dtype
        total = ((lse - tp.sum(picked)) * real).sum()
        ctx.mark_non_differentiable(total)
        return total + z * (lse.square() * real).sum(), total

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        # Handing over the only reference lets autograd keep these buffers as the gradients, with no copy.
        held = ctx.grads
        ctx.grads = None
        scaled = [None if grad is None else _narrowed(grad.mul_(grads[0]), ctx.dtype) for grad in held]
        return *scaled, None, None, None


def fused_loss(
    hidden: torch.Tensor, head: Head, targets: torch.Tensor, z: float, chunk: int, use_triton: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """Holds `chunk` tokens' logits at a time. The head's gradient is summed in fp32."""
    if head.weight is None:
        return plain_loss(hidden, head, targets, z)
    head = head.aligned()
    options = _Options(z, chunk, use_triton, training=torch.is_grad_enabled())
    changes = head.changed.changes if head.changed else None
    return _FusedLoss.apply(hidden, head.weight, head.bias, changes, head, targets, options)
