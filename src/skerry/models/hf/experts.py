"""Skerry's grouped kernels in the place of those that `transformers` has for stacks of experts."""

import functools
from typing import Any

import torch
from transformers.activations import SiLUActivation
from transformers.integrations import moe

from skerry.models.spec import LinearShape
from skerry.models.stacks import through_stacks


def _expert_modules(model: torch.nn.Module) -> dict[str, Any]:
    """Those that the library's `use_experts_implementation` has marked: it lets other kernels take their stacks."""
    return {name: own for name, own in model.named_modules() if hasattr(own, "has_post_expert_norm")}


def stacks_in(model: torch.nn.Module) -> dict[str, LinearShape]:
    stacks = {}
    for name, experts in _expert_modules(model).items():
        for stack in ("gate_up_proj" if experts.has_gate else "up_proj", "down_proj"):
            count, *sides = getattr(experts, stack).shape
            inputs, outputs = sides if experts.is_transposed else sides[::-1]
            stacks[f"{name}.{stack}"] = LinearShape(inputs, outputs, experts.is_transposed, count)
    return stacks


def _is_swiglu(experts: Any) -> bool:
    has_usual_gate = experts.has_gate and type(experts)._apply_gate is moe._default_apply_gate
    has_more = experts.has_bias or experts.is_transposed or experts.has_post_expert_norm
    return has_usual_gate and not has_more and isinstance(experts.act_fn, SiLUActivation | torch.nn.SiLU)


@functools.cache
def _grouping(kind: Any) -> type:
    class Grouped(kind):
        def forward(self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> Any:
            return through_stacks(self, hidden_states, top_k_index, top_k_weights, self.stacked_experts)

    return Grouped


def use_grouped_kernels(model: torch.nn.Module) -> None:
    for experts in _expert_modules(model).values():
        experts.is_swiglu = _is_swiglu(experts)
        experts.stacked_experts = len(experts.down_proj)
        experts.__class__ = _grouping(experts.__class__)
