"""The head and the loss in one pass over chunks of tokens, which forms the gradients as it goes."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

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


def _trainable(head: Head) -> tuple[torch.Tensor | None, ...]:
    return head.weight, head.bias, head.changed.changes if head.changed else None


class _Found(NamedTuple):
    log_probs: torch.Tensor
    log_sums: torch.Tensor
    grads: list[torch.Tensor | None]
    """Of the hidden states, and then of `_trainable`. Empty unless it is training."""


def _in_chunks(
    hidden: torch.Tensor, head: Head, targets: torch.Tensor, weights: torch.Tensor, options: _Options
) -> _Found:
    """The gradients are those of the sum of each token's loss times its weight, which is 0 if it has no target."""
    weight, bias, changes = _trainable(head)
    assert weight is not None
    z = options.z
    chunk = options.chunk
    tp = head.tp
    cap = head.softcap
    columns, mine = (t[:, None] for t in tp.local_ids(targets, head.vocab_size))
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
        scale = (weights[rows] / sums)[:, None]
        grad_hidden[rows] = mm(logits, weight) * scale
        if head.changed and grad_changes is not None:
            of_changed = logits[:, head.changed.rows] * scale
            grad_hidden[rows] += of_changed @ head.changed.changes.float()
            grad_changes += of_changed.T @ x.float()
        if grad_weight is not None:
            add_mm(grad_weight, logits.T, (x * scale).to(x.dtype), first=first == 0)
        if grad_bias is not None:
            add_mm(grad_bias[:, None], logits.T, scale.to(x.dtype), first=False)

    real = targets >= 0
    grads = [grad_hidden, grad_weight, grad_bias, grad_changes] if options.training else []
    return _Found((tp.sum(picked) - lse) * real, lse * real, grads)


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
        log_probs, log_sums, ctx.grads = _in_chunks(hidden, head, targets, targets >= 0, options)
        ctx.dtype = weight.dtype
        total = -log_probs.sum()
        ctx.mark_non_differentiable(total)
        return total + options.z * log_sums.square().sum(), total

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        # Handing over the only reference lets autograd keep these buffers as the gradients, with no copy.
        held = ctx.grads
        ctx.grads = None
        scaled = [None if grad is None else _narrowed(grad.mul_(grads[0]), ctx.dtype) for grad in held]
        return *scaled, None, None, None


class _FusedLogProbs(torch.autograd.Function):
    """A token's weight is known only in the backward pass, so the logits are formed again there.

    A frozen head is spared that: each token's gradient can be formed at once, and scaled later.
    """

    @staticmethod
    def forward(ctx: Any, head: Head, targets: torch.Tensor, options: _Options, *inputs: Any) -> torch.Tensor:
        hidden, *of_head = inputs
        is_frozen = not any(own is not None and own.requires_grad for own in of_head)
        at_once = replace(options, training=options.training and is_frozen)
        log_probs, _, ctx.grads = _in_chunks(hidden, head, targets, targets >= 0, at_once)
        ctx.save_for_backward(None if is_frozen else hidden, targets)
        ctx.again = (head, options)
        return log_probs

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        hidden, targets = ctx.saved_tensors
        head, options = ctx.again
        weights = -grads[0] * (targets >= 0)
        found = ctx.grads
        ctx.grads = ctx.again = None
        if found:
            found[0] *= weights[:, None]
        else:
            found = _in_chunks(hidden, head, targets, weights, options).grads
        return None, None, None, *(None if grad is None else _narrowed(grad, found[0].dtype) for grad in found)


def fused_log_probs(
    hidden: torch.Tensor, head: Head, targets: torch.Tensor, chunk: int, use_triton: bool = False
) -> torch.Tensor:
    """Of each token's target, or 0. It holds `chunk` tokens' logits at a time."""
    if head.weight is None:
        return head.log_probs(hidden, targets).of_targets
    head = head.aligned()
    options = _Options(0.0, chunk, use_triton, training=torch.is_grad_enabled())
    return _FusedLogProbs.apply(head, targets, options, hidden, *_trainable(head))


def fused_loss(
    hidden: torch.Tensor, head: Head, targets: torch.Tensor, z: float, chunk: int, use_triton: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """Holds `chunk` tokens' logits at a time. The head's gradient is summed in fp32."""
    if head.weight is None:
        return plain_loss(hidden, head, targets, z)
    head = head.aligned()
    options = _Options(z, chunk, use_triton, training=torch.is_grad_enabled())
    return _FusedLoss.apply(hidden, *_trainable(head), head, targets, options)
