"""A block of the native decoder. Activations are [tokens, dim]; between blocks each TP rank has its share."""

from functools import partial
from typing import Any

import torch
from torch import nn

from skerry.models.attention import Attention
from skerry.models.native.experts import MixtureOfExperts
from skerry.models.native.linear import Linear, Projector
from skerry.models.native.rope import Turns, rotate
from skerry.models.native.shape import DecoderShape
from skerry.parallel.context import attend_across
from skerry.parallel.world import World


class Block(nn.Module):
    def __init__(self, shape: DecoderShape, world: World, attention: Attention, project: Projector) -> None:
        super().__init__()
        self.tp = world.tp
        self.cp = world.cp
        self.attention = attention
        self.project = project
        self.head_dim = shape.head_dim
        kind = shape.kind
        dim = shape.dim
        # The widths of this rank's slices.
        ffn = shape.ffn_dim // world.tp.size
        q = shape.attention_width // world.tp.size
        kv = shape.kv_heads * shape.head_dim // world.tp.size

        self.input_layernorm = nn.RMSNorm(dim, shape.norm_eps)
        self.self_attn: Any = nn.ModuleDict()
        self.self_attn.q_proj = Linear(dim, q, kind.qkv_bias)
        self.self_attn.k_proj = Linear(dim, kv, kind.qkv_bias)
        self.self_attn.v_proj = Linear(dim, kv, kind.qkv_bias)
        self.self_attn.o_proj = Linear(q, dim)
        self.norms_heads = kind.qk_norm
        if kind.qk_norm:
            self.self_attn.q_norm = nn.RMSNorm(shape.head_dim, shape.norm_eps)
            self.self_attn.k_norm = nn.RMSNorm(shape.head_dim, shape.norm_eps)
        self.post_attention_layernorm = nn.RMSNorm(dim, shape.norm_eps)
        self.mlp: Any = MixtureOfExperts(shape, world) if shape.experts else nn.ModuleDict()
        if not shape.experts:
            self.mlp.gate_proj = Linear(dim, ffn)
            self.mlp.up_proj = Linear(dim, ffn)
            self.mlp.down_proj = Linear(ffn, dim)

    def _attend(self, x: torch.Tensor, turns: Turns, documents: Any) -> torch.Tensor:
        attn = self.self_attn
        q, k, v = self.project(self.tp.gather_tokens(x), attn.q_proj, attn.k_proj, attn.v_proj)
        q, k, v = (t.unflatten(1, (-1, self.head_dim)) for t in (q, k, v))
        if self.norms_heads:
            q = attn.q_norm(q)
            k = attn.k_norm(k)
        attend = partial(self.attention, documents=documents)
        attended = attend_across(self.cp, attend, rotate(q, turns), rotate(k, turns), v)
        return self.tp.scatter_tokens(self.project(attended.flatten(1), attn.o_proj)[0])

    def _feed_forward(self, x: torch.Tensor) -> torch.Tensor:
        mlp = self.mlp
        gate, up = self.project(self.tp.gather_tokens(x), mlp.gate_proj, mlp.up_proj)
        return self.tp.scatter_tokens(self.project.swiglu(gate, up, mlp.down_proj))

    def forward(
        self, x: torch.Tensor, turns: Turns, documents: Any, members: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """With experts, it takes the balancer's `members`, and gives their tally too."""
        x = x + self._attend(self.input_layernorm(x), turns, documents)
        normed = self.post_attention_layernorm(x)
        if members is None:
            return x + self._feed_forward(normed), None
        mixed, tally = self.mlp(normed, members)
        return x + mixed, tally
