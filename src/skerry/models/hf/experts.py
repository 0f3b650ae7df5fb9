"""Skerry's grouped kernels in the place of those that `transformers` has for stacks of experts."""

import functools
from typing import Any

import torch
from transformers.activations import SiLUActivation
from transformers.integrations import moe

from skerry.models.spec import LinearShape
from skerry.models.stacks import through_stacks


def _holders(model: Any) -> dict[str, Any]:
    """The modules whose stacks the library itself lets other kernels multiply by."""
    return {name: own for name, own in model.named_modules() if hasattr(own, "has_post_expert_norm")}


def stacks_in(model: Any) -> dict[str, LinearShape]:
    stacks = {}
    for name, holder in _holders(model).items():
        for stack in ("gate_up_proj" if holder.has_gate else "up_proj", "down_proj"):
            experts, *sides = getattr(holder, stack).shape
            inputs, outputs = sides if holder.is_transposed else sides[::-1]
            stacks[f"{name}.{stack}"] = LinearShape(inputs, outputs, holder.is_transposed, experts)
    return stacks


def _is_swiglu(holder: Any) -> bool:
    has_usual_gate = holder.has_gate and type(holder)._apply_gate is moe._default_apply_gate
    has_more = holder.has_bias or holder.is_transposed or holder.has_post_expert_norm
    return has_usual_gate and not has_more and isinstance(holder.act_fn, SiLUActivation | torch.nn.SiLU)


@functools.cache
def _grouping(kind: Any) -> type:
    class Grouped(kind):
        def forward(self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> Any:
            return through_stacks(self, hidden_states, top_k_index, top_k_weights, self.stacked_experts)

    return Grouped


def use_grouped_kernels(model: Any) -> None:
    for holder in _holders(model).values():
        holder.is_swiglu = _is_swiglu(holder)
        holder.stacked_experts = len(holder.down_proj)
        holder.__class__ = _grouping(holder.__class__)
