"""A mixture of experts: each token goes to the few that its router likes best, and none is dropped."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from skerry.models.balancing import tally
from skerry.models.native.shape import DecoderShape
from skerry.models.stacks import through_stacks
from skerry.parallel.mesh import Mesh
from skerry.parallel.world import World


class _Stacks(nn.Module):
    """As `through_stacks` takes them."""

    is_swiglu = has_gate = True
    has_bias = is_transposed = has_post_expert_norm = False

    def __init__(self, shape: DecoderShape, mesh: Mesh) -> None:
        super().__init__()
        self.gate_up_proj = nn.Parameter(torch.empty(mesh.own_stack((shape.experts, 2 * shape.ffn_dim, shape.dim))))
        self.down_proj = nn.Parameter(torch.empty(mesh.own_stack((shape.experts, shape.dim, shape.ffn_dim))))

    def _apply_gate(self, hidden: torch.Tensor) -> torch.Tensor:
        gate, up = hidden.chunk(2, dim=1)
        return F.silu(gate) * up


class MixtureOfExperts(nn.Module):
    def __init__(self, shape: DecoderShape, world: World) -> None:
        super().__init__()
        self.ep = world.ep
        self.own = world.ep.span(shape.experts)
        self.per_token = shape.experts_per_token
        self.renormalises = shape.renormalises
        self.gate: Any = nn.Module()  # No linear layer, so that float8 leaves it alone.
        self.gate.weight = nn.Parameter(torch.empty(shape.experts, shape.dim))
        self.experts = _Stacks(shape, world.mesh)

    def forward(self, x: torch.Tensor, members: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Collective."""
        odds = F.linear(x, self.gate.weight).softmax(-1, dtype=torch.float32)
        weights, chosen = odds.topk(self.per_token)
        if self.renormalises:
            weights = weights / weights.sum(-1, keepdim=True)

        # Every peer gets all the tokens, and takes those that chose its experts. To send each only its own, the host
        # would have to wait for the counts.
        ep = self.ep
        mixed = through_stacks(
            self.experts,
            ep.gather_tokens(x),
            ep.gather_tokens(chosen) - self.own.first,
            ep.gather_tokens(weights),
            self.own.length,
            keeps_hidden=ep.size == 1,  # With peers it has room for all their tokens, and is mostly empty.
        )
        return ep.scatter_tokens(mixed), tally(members, odds, chosen)
