"""Tokens through a stack of gated experts, as one operator with a gradient.

No shape depends on where the tokens go, so nothing compiles again as the load shifts. A GPU takes grouped kernels,
which read the counts on the device. A CPU takes one expert at a time, whose rows then stay in its cache.
"""

import functools
import logging
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch.nn import functional as F

from skerry.arithmetic import round_up
from skerry.parallel.device import is_ampere_or_later, is_nvidia
from skerry.parallel.matmul import ROWS_MULTIPLE, add_mm, mm
from skerry.parallel.toolchain import missing_tool

log = logging.getLogger(__name__)


class Routing(NamedTuple):
    """A choice is one token's choice of one expert, and is numbered as in the flattened `weights`."""

    weights: torch.Tensor
    """[tokens, experts a token], in fp32."""
    is_here: torch.Tensor
    """Of the same shape: whether the expert is in this stack."""
    order: torch.Tensor
    """The choices, expert by expert. What follows the last expert's is not used."""
    bounds: torch.Tensor
    """0, then where each expert's choices end in `order`."""


class _Stacks(NamedTuple):
    """The experts' weights, or their gradients."""

    gate_up: torch.Tensor
    down: torch.Tensor


class _Share(NamedTuple):
    expert: int
    rows: torch.Tensor
    """Of `order`."""
    choices: torch.Tensor
    tokens: torch.Tensor
    weights: torch.Tensor


def _shares(routing: Routing, dtype: torch.dtype) -> Iterator[_Share]:
    """In 16 bits, where a matmul library makes a plan for each new shape, an expert gets few different counts of rows.

    Its last choice then fills the spare rows, with a weight of zero.
    """
    multiple = 1 if dtype == torch.float32 else ROWS_MULTIPLE
    all_weights = routing.weights.flatten().to(dtype)
    for expert, (first, stop) in enumerate(pairwise(routing.bounds.tolist())):
        count = stop - first
        rows = torch.arange(first, first + round_up(count, multiple), device=all_weights.device).clamp_(max=stop - 1)
        choices = routing.order[rows]
        weights = all_weights[choices, None]
        weights[count:] = 0
        yield _Share(expert, rows, choices, choices // routing.weights.shape[1], weights)


def _forward_in_turn(
    x: torch.Tensor, gate_up: torch.Tensor, down: torch.Tensor, routing: Routing, kept: torch.Tensor
) -> torch.Tensor:
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert, rows, _, tokens, weights in _shares(routing, x.dtype):
        hidden = mm(x.index_select(0, tokens), gate_up[expert].T)
        if len(kept):
            kept.index_copy_(0, rows, hidden)
        gate, up = hidden.chunk(2, dim=1)
        out.index_add_(0, tokens, mm(F.silu(gate).mul_(up).mul_(weights), down[expert].T).float())
    return out.to(x.dtype)


def _backward_in_turn(
    grad: torch.Tensor, x: torch.Tensor, stacks: _Stacks, routing: Routing, kept: torch.Tensor, grads: _Stacks
) -> tuple[torch.Tensor, torch.Tensor]:
    gate_up, down = stacks
    grad_x = torch.zeros_like(x, dtype=torch.float32)
    grad_weights = torch.zeros_like(routing.weights)
    for expert, rows, choices, tokens, weights in _shares(routing, x.dtype):
        own_x = x.index_select(0, tokens)
        own_grad = grad.index_select(0, tokens)
        hidden = kept.index_select(0, rows) if len(kept) else mm(own_x, gate_up[expert].T)
        gate, up = hidden.chunk(2, dim=1)
        opened = F.silu(gate)
        gated = opened * up
        grad_gated = mm(own_grad, down[expert])
        grad_weights.view(-1)[choices] = (grad_gated * gated).sum(1, dtype=torch.float32)
        if len(grads.down):
            add_mm(grads.down[expert], own_grad.T, gated.mul_(weights), first=True)

        grad_hidden = torch.empty_like(hidden)
        grad_gate, grad_up = grad_hidden.chunk(2, dim=1)
        torch.mul(opened, grad_gated.mul_(weights), out=grad_up)
        torch.ops.aten.silu_backward.grad_input(grad_gated.mul_(up), gate, grad_input=grad_gate)
        if len(grads.gate_up):
            add_mm(grads.gate_up[expert], grad_hidden.T, own_x, first=True)
        grad_x.index_add_(0, tokens, mm(grad_hidden, gate_up[expert]).float())
    return grad_x.to(x.dtype), grad_weights


def _forward_grouped(
    x: torch.Tensor, gate_up: torch.Tensor, down: torch.Tensor, routing: Routing, kept: torch.Tensor
) -> torch.Tensor:
    from skerry.kernels import grouped

    weights, is_here, order, bounds = routing
    hidden = kept if len(kept) else x.new_empty(len(order), gate_up.shape[1])
    grouped.product(x, gate_up.mT, bounds, hidden, left_rows=order // weights.shape[1])
    gated = grouped.gate(hidden, weights, order, bounds)
    del hidden
    by_choice = x.new_empty(weights.numel(), x.shape[1])
    grouped.product(gated, down.mT, bounds, by_choice, out_rows=order)
    return grouped.sum_choices(by_choice, is_here)


def _backward_grouped(
    grad: torch.Tensor, x: torch.Tensor, stacks: _Stacks, routing: Routing, kept: torch.Tensor, grads: _Stacks
) -> tuple[torch.Tensor, torch.Tensor]:
    from skerry.kernels import grouped

    gate_up, down = stacks
    weights, is_here, order, bounds = routing
    tokens = order // weights.shape[1]
    grad_hidden = x.new_empty(len(order), gate_up.shape[1])
    hidden = kept if len(kept) else grouped.product(x, gate_up.mT, bounds, grad_hidden, left_rows=tokens)
    gated = grouped.product(grad, down, bounds, x.new_empty(len(order), down.shape[2]), left_rows=tokens)
    grad_weights = grouped.gate_backward(hidden, gated, grad_hidden, weights, order, bounds)
    if len(grads.down):
        grouped.outer_product(grad, gated, bounds, grads.down, left_rows=tokens)
    del gated
    if len(grads.gate_up):
        grouped.outer_product(grad_hidden, x, bounds, grads.gate_up, right_rows=tokens)
    by_choice = x.new_empty(weights.numel(), x.shape[1])
    grouped.product(grad_hidden, gate_up, bounds, by_choice, out_rows=order)
    return grouped.sum_choices(by_choice, is_here), grad_weights


@functools.cache
def has_grouped_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    # Triton leaves an older card's tensor cores idle, which costs more than waiting for the counts.
    wastes_tensor_cores = is_nvidia(device) and not is_ampere_or_later(device) and dtype == torch.float16
    if device.type == "cpu" or wastes_tensor_cores:
        return False
    if missing := missing_tool(device):
        log.warning("the experts take turns, which is slower. For grouped matmuls, install %s.", missing)
    return not missing


def _empty_outputs(
    x: torch.Tensor, gate_up: torch.Tensor, down: torch.Tensor, routing: list[torch.Tensor], keeps_hidden: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    rows = len(Routing(*routing).order) if keeps_hidden else 0
    return x.new_empty(x.shape), x.new_empty(rows, gate_up.shape[1])


def _forward(
    x: torch.Tensor, gate_up: torch.Tensor, down: torch.Tensor, routing: list[torch.Tensor], keeps_hidden: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    _, kept = _empty_outputs(x, gate_up, down, routing, keeps_hidden)
    forward = _forward_grouped if has_grouped_kernels(x.device, x.dtype) else _forward_in_turn
    return forward(x.contiguous(), gate_up, down, Routing(*(t.contiguous() for t in routing)), kept), kept


def _empty_stacks(stacks: list[torch.Tensor], trained: list[bool]) -> list[torch.Tensor]:
    """For their gradients. A frozen stack gets one with no experts."""
    return [stack.new_empty(stack.shape if wanted else 0) for stack, wanted in zip(stacks, trained, strict=True)]


def _empty_grads(
    grad: torch.Tensor, x: torch.Tensor, stacks: list[torch.Tensor], routing: list[torch.Tensor], *rest: Any
) -> tuple[torch.Tensor, ...]:
    _, trained = rest
    weights = Routing(*routing).weights
    return x.new_empty(x.shape), weights.new_empty(weights.shape), *_empty_stacks(stacks, trained)


def _backward(
    grad: torch.Tensor,
    x: torch.Tensor,
    stacks: list[torch.Tensor],
    routing: list[torch.Tensor],
    kept: torch.Tensor,
    trained: list[bool],
) -> tuple[torch.Tensor, ...]:
    grads = _Stacks(*_empty_stacks(stacks, trained))
    backward = _backward_grouped if has_grouped_kernels(x.device, x.dtype) else _backward_in_turn
    own = Routing(*(t.contiguous() for t in routing))
    grad_x, grad_weights = backward(grad.contiguous(), x.contiguous(), _Stacks(*stacks), own, kept, grads)
    return grad_x, grad_weights, *grads


_library = torch.library.Library("skerry", "FRAGMENT")
_library.define("experts(Tensor x, Tensor gate_up, Tensor down, Tensor[] routing, bool keeps) -> (Tensor, Tensor)")
_library.define(
    "experts_backward(Tensor grad, Tensor x, Tensor[] stacks, Tensor[] routing, Tensor kept, bool[] trained)"
    " -> (Tensor, Tensor, Tensor, Tensor)"
)
_library.impl("experts", _forward, "CompositeExplicitAutograd")
_library.impl("experts", _empty_outputs, "Meta")
_library.impl("experts_backward", _backward, "CompositeExplicitAutograd")
_library.impl("experts_backward", _empty_grads, "Meta")


def routing_of(chosen: torch.Tensor, weights: torch.Tensor, experts: int) -> Routing:
    is_here = (chosen >= 0) & (chosen < experts)
    in_order, order = chosen.where(is_here, experts).flatten().int().sort(stable=True)
    bounds = torch.searchsorted(in_order, torch.arange(experts + 1, dtype=torch.int32, device=chosen.device))
    tokens, per_token = chosen.shape
    return Routing(weights, is_here, order[: tokens * min(per_token, experts)], bounds)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, torch.Tensor]) -> None:
    x, gate_up, down, routing, _ = inputs
    _, kept = output
    ctx.save_for_backward(x, gate_up, down, kept, *routing)
    ctx.mark_non_differentiable(kept)
    ctx.set_materialize_grads(False)
    ctx.trained = [gate_up.requires_grad, down.requires_grad]


def _gradient(ctx: Any, grad: torch.Tensor, _: None) -> tuple[Any, ...]:
    x, gate_up, down, kept, *routing = ctx.saved_tensors
    grad_x, grad_weights, *grad_stacks = torch.ops.skerry.experts_backward(
        grad, x, [gate_up, down], routing, kept, ctx.trained
    )
    return grad_x, *(own if len(own) else None for own in grad_stacks), [grad_weights, None, None, None], None


# Compiled by torch 2.11, a checkpointed block would keep the outputs of an `autograd.Function`.
torch.library.register_autograd("skerry::experts", _gradient, setup_context=_save, lib=_library)


def through_experts(
    x: torch.Tensor,
    chosen: torch.Tensor,
    weights: torch.Tensor,
    gate_up: torch.Tensor,
    down: torch.Tensor,
    keeps_hidden: bool,
) -> torch.Tensor:
    """For each token, the weighted sum of what its experts make of it. A chosen one outside the stack adds nothing.

    `x` is [tokens, dim], `chosen` and `weights` [tokens, experts a token], `gate_up` [experts, 2 x width, dim] and
    `down` [experts, dim, width]. Unless it `keeps_hidden`, the backward pass forms the first product again.
    """
    routing = routing_of(chosen, weights, len(down))
    out, _ = torch.ops.skerry.experts(x, gate_up, down, list(routing), keeps_hidden)
    return out
