"""Tokens through a module that holds stacks of experts, which may be quantised, adapted, or gated in any way.

The module has the attributes that `transformers` gives its own: the stacks, `has_gate`, `is_transposed`, `_apply_gate`
and so on.
"""

from typing import Any

import torch
from torch.nn import functional as F

from skerry.models.quantized.layers import PACKED, packing_of
from skerry.models.quantized.product import decoded_product
from skerry.parallel.experts import routing_of, through_experts
from skerry.parallel.grouped import grouped_linear


def _stack(holder: Any, name: str, experts: int) -> torch.Tensor:
    """FSDP may have needed it in slices of experts."""
    stack = getattr(holder, name)
    return stack.view(experts, -1, stack.shape[2])


def _has_adapter(module: Any, name: str) -> bool:
    return hasattr(module, "lora_A") and hasattr(module.lora_A, name)


def _linear(module: Any, name: str, rows: torch.Tensor, bounds: torch.Tensor, of_rows: torch.Tensor) -> torch.Tensor:
    """`of_rows` has each row's expert."""
    experts = len(bounds) - 1
    packing = packing_of(module, name)
    if packing is None:
        out = grouped_linear(rows, _stack(module, name, experts), bounds, module.is_transposed)
    else:
        out = decoded_product(rows, getattr(module, name + PACKED), packing, bounds)
    if module.has_bias:
        out = out + getattr(module, f"{name}_bias")[of_rows]
    if _has_adapter(module, name):
        if module.lora_dropout:
            rows = F.dropout(rows, module.lora_dropout, module.training)
        narrow = grouped_linear(rows, _stack(module.lora_A, name, experts), bounds)
        out = out + grouped_linear(narrow * module.lora_scale, _stack(module.lora_B, name, experts), bounds)
    return out


def _is_plain(module: Any) -> bool:
    is_packed = hasattr(module, "gate_up_proj" + PACKED) or hasattr(module, "down_proj" + PACKED)
    return module.is_swiglu and not is_packed and not hasattr(module, "lora_A")


def through_stacks(
    module: Any, x: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor, experts: int, keeps_hidden: bool = True
) -> torch.Tensor:
    """As `through_experts`, which does it in fewer passes over memory where it can."""
    if _is_plain(module):
        gate_up = _stack(module, "gate_up_proj", experts)
        down = _stack(module, "down_proj", experts)
        return through_experts(x, chosen, weights.float(), gate_up, down, keeps_hidden)

    tokens, per_token = chosen.shape
    _, is_here, order, bounds = routing_of(chosen, weights, experts)
    of_rows = chosen.flatten()[order].clamp(0, experts - 1)
    # Each choice has a place of its own, so that the gradient is summed in a fixed order.
    rows = x[:, None].expand(-1, per_token, -1)[order // per_token, order % per_token]
    if module.has_gate:
        hidden = module._apply_gate(_linear(module, "gate_up_proj", rows, bounds, of_rows))
    else:
        hidden = module.act_fn(_linear(module, "up_proj", rows, bounds, of_rows))
    out = _linear(module, "down_proj", hidden, bounds, of_rows)
    if module.has_post_expert_norm:
        out = module._apply_post_expert_norm(out, of_rows)
    by_choice = out.new_zeros(tokens * per_token, out.shape[1]).index_put((order,), out)
    shares = (weights * is_here).to(out.dtype)
    return (by_choice.view(tokens, per_token, -1) * shares[:, :, None]).sum(1)
