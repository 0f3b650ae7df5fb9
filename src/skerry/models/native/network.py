"""The native Llama. Activations are [tokens, dim]; between blocks each tensor-parallel rank has its share."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from skerry.batch import Batch
from skerry.config import Config
from skerry.models.adapters import through
from skerry.models.native.attention import Attention, Sdpa, choose_attention
from skerry.models.native.shape import LlamaShape
from skerry.models.network import Head, Network
from skerry.parallel.matmul import project, project_gated
from skerry.parallel.tensor import TensorParallel
from skerry.parallel.world import World


def frequencies(shape: LlamaShape) -> torch.Tensor:
    """RoPE's angle a position for each pair of features."""
    exponents = torch.arange(0, shape.head_dim, 2, dtype=torch.float32) / shape.head_dim
    plain = 1.0 / shape.rope_theta**exponents
    scaling = shape.rope_scaling
    if not scaling:
        return plain
    if scaling["rope_type"] == "linear":
        return plain / scaling["factor"]
    # Llama 3 slows the long waves, keeps the short ones, and blends those in between.
    low = scaling["low_freq_factor"]
    high = scaling["high_freq_factor"]
    turns = scaling["original_max_position_embeddings"] / (2 * math.pi / plain)
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return (1 - kept) * plain / scaling["factor"] + kept * plain


def rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """Rotates halves, as transformers does. `x` is [tokens, heads, width]."""
    first, second = x.float().chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


class Products(Enum):
    """How a block multiplies by its weights."""

    LAYERS = auto()
    """By calling its linear layers, which torchao and asynchronous TP look for."""
    JOINED = auto()
    """Through the CPU's fastest library, with one product for the weights that share an input."""
    APART = auto()
    """The same with a product for each weight, so that selective checkpointing can choose among them."""


class Block(nn.Module):
    def __init__(self, shape: LlamaShape, tp: TensorParallel, attention: Attention, products: Products) -> None:
        super().__init__()
        self.tp = tp
        self.attention = attention
        self.products = products
        self.head_dim = shape.head_dim
        dim = shape.dim
        # The widths of this rank's slices.
        ffn = shape.ffn_dim // tp.size
        q = shape.attention_width // tp.size
        kv = shape.kv_heads * shape.head_dim // tp.size
        self.input_layernorm = nn.RMSNorm(dim, shape.norm_eps)
        self.self_attn = _linears(q_proj=(dim, q), k_proj=(dim, kv), v_proj=(dim, kv), o_proj=(q, dim))
        self.post_attention_layernorm = nn.RMSNorm(dim, shape.norm_eps)
        self.mlp = _linears(gate_proj=(dim, ffn), up_proj=(dim, ffn), down_proj=(ffn, dim))

    def project(self, x: torch.Tensor, *linears: Any) -> list[torch.Tensor]:
        if self.products is Products.LAYERS:
            return [linear(x) for linear in linears]
        if self.products is Products.APART:
            return [y for linear in linears for y in through(partial(project, x), [linear])]
        return through(partial(project, x), linears)

    def forward(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, documents: Any) -> torch.Tensor:
        tp = self.tp
        attn = self.self_attn
        mlp = self.mlp

        normed = tp.gather_tokens(self.input_layernorm(x))
        q, k, v = self.project(normed, attn.q_proj, attn.k_proj, attn.v_proj)
        q, k, v = (t.unflatten(1, (-1, self.head_dim)) for t in (q, k, v))
        attended = self.attention(rotate(q, cos, sin), rotate(k, cos, sin), v, documents)
        x = x + tp.scatter_tokens(self.project(attended.flatten(1), attn.o_proj)[0])

        normed = tp.gather_tokens(self.post_attention_layernorm(x))
        gate, up = self.project(normed, mlp.gate_proj, mlp.up_proj)
        down: Any = mlp.down_proj
        if self.products is Products.LAYERS:
            return x + tp.scatter_tokens(down(F.silu(gate) * up))
        return x + tp.scatter_tokens(through(partial(project_gated, gate, up), [down])[0])


def _linears(**sizes: tuple[int, int]) -> nn.ModuleDict:
    """Each size is (inputs, outputs)."""
    return nn.ModuleDict({name: _Linear(*size, bias=False) for name, size in sizes.items()})


class _Linear(nn.Linear):
    def reset_parameters(self) -> None:
        """The spec draws the values. Drawing on the meta device would import torch's compiler."""


class LlamaNetwork(Network):
    def __init__(self, shape: LlamaShape, config: Config, world: World, dtype: torch.dtype, compiled: bool) -> None:
        super().__init__()
        self.tp = world.tp
        self.vocab_size = shape.vocab_size
        self.attention = choose_attention(config, shape.head_dim, world.device, dtype, compiled)
        self.frequencies = frequencies(shape).to(world.device)
        products = Products.LAYERS
        if world.device.type == "cpu":
            products = Products.APART if config.compute.activation_checkpoint == "selective" else Products.JOINED
        rows = world.tp.span(shape.vocab_size).length
        with torch.device("meta"):
            body = {
                "embed_tokens": _Linear(shape.dim, rows, bias=False),
                "layers": nn.ModuleList(Block(shape, world.tp, self.attention, products) for _ in range(shape.layers)),
                "norm": nn.RMSNorm(shape.dim, shape.norm_eps),
            }
            head = {} if shape.tie_embeddings else {"lm_head": _Linear(shape.dim, rows, bias=False)}
        self.core: Any = nn.ModuleDict({"model": nn.ModuleDict(body), **head})

    def blocks(self) -> list[nn.Module]:
        return list(self.core.model.layers)

    @contextmanager
    def rows_of(self, length: int) -> Iterator[None]:
        usual = self.attention
        self._attend_with(Sdpa(length, masked=False, dtype=torch.float32, takes_groups=False))
        try:
            yield
        finally:
            self._attend_with(usual)

    def _attend_with(self, attention: Attention) -> None:
        self.attention = attention
        for block in self.core.model.layers:
            block.attention = attention

    def features(self, batch: Batch) -> tuple[torch.Tensor, Head, None]:
        body = self.core.model
        tp = self.tp
        if tp.size == 1:
            x = F.embedding(batch.inputs.flatten(), body.embed_tokens.weight)
        else:
            rows, mine = tp.local_ids(batch.inputs.flatten(), self.vocab_size)
            x = tp.scatter_tokens(F.embedding(rows, body.embed_tokens.weight) * mine[:, None])
        angles = batch.positions.reshape(-1, 1, 1) * self.frequencies
        cos = angles.cos()
        sin = angles.sin()
        documents = self.attention.documents(batch)
        for block in body.layers:
            x = block(x, cos, sin, documents)
        head = self.core.lm_head if "lm_head" in self.core else body.embed_tokens
        return tp.gather_tokens(body.norm(x)), Head(head.weight, self.vocab_size, tp), None
