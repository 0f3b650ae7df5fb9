"""A mixture of experts: each token goes to the few that its router likes best, and none is dropped."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from skerry.models.balancing import tally
from skerry.models.native.shape import DecoderShape
from skerry.parallel.experts import through_experts
from skerry.parallel.mesh import Mesh, Shape
from skerry.parallel.world import World


def _stack(shape: Shape, mesh: Mesh) -> nn.Parameter:
    """This rank's experts, in as many slices as FSDP needs in order to cut them along the first dimension."""
    experts, rows, columns = shape
    slices = mesh.slices_an_expert(shape)
    return nn.Parameter(torch.empty(experts // mesh.ep * slices, rows // slices, columns))


class MixtureOfExperts(nn.Module):
    def __init__(self, shape: DecoderShape, world: World) -> None:
        super().__init__()
        self.ep = world.ep
        self.own = world.ep.span(shape.experts)
        self.per_token = shape.experts_per_token
        self.renormalises = shape.renormalises
        self.gate: Any = nn.Module()  # No linear layer, so that float8 leaves it alone.
        self.gate.weight = nn.Parameter(torch.empty(shape.experts, shape.dim))
        self.experts: Any = nn.Module()
        self.experts.gate_up_proj = _stack((shape.experts, 2 * shape.ffn_dim, shape.dim), world.mesh)
        self.experts.down_proj = _stack((shape.experts, shape.dim, shape.ffn_dim), world.mesh)

    def forward(self, x: torch.Tensor, members: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Collective."""
        odds = F.linear(x, self.gate.weight).softmax(-1, dtype=torch.float32)
        weights, chosen = odds.topk(self.per_token)
        if self.renormalises:
            weights = weights / weights.sum(-1, keepdim=True)

        # Every peer gets all the tokens, and takes those that chose its experts. To send each only its own, the host
        # would have to wait for the counts.
        ep = self.ep
        gate_up = self.experts.gate_up_proj
        down = self.experts.down_proj
        mixed = through_experts(
            ep.gather_tokens(x),
            ep.gather_tokens(chosen) - self.own.first,
            ep.gather_tokens(weights),
            gate_up.view(self.own.length, -1, gate_up.shape[2]),
            down.view(self.own.length, -1, down.shape[2]),
            keeps_hidden=ep.size == 1,  # With peers it has room for all their tokens, and is mostly empty.
        )
        return ep.scatter_tokens(mixed), tally(members, odds, chosen)
