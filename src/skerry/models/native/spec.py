"""The native decoder's tensors and initial weights. Torch is imported only to build or fill one."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from skerry.config import Config
from skerry.errors import InputError
from skerry.models.hub import ModelSource
from skerry.models.native.files import DecoderFiles
from skerry.models.native.shape import DOWNS, GATES_AND_UPS, ROUTER, DecoderShape
from skerry.models.sharding import Sharding, check_tp_divides
from skerry.models.spec import Description, LinearShape, ModelSpec
from skerry.parallel.mesh import Box, Shape, divisors, either

if TYPE_CHECKING:
    import torch

    from skerry.models.network import Network
    from skerry.parallel.parts import Part
    from skerry.parallel.world import World

KIND = "llama"
"""Checkpoints have always called the native decoder so."""
_STD = 0.02
_TP_DIMS = {
    "embed_tokens": 0,
    "lm_head": 0,
    "q_proj": 0,
    "k_proj": 0,
    "v_proj": 0,
    "o_proj": 1,
    "gate_proj": 0,
    "up_proj": 0,
    "down_proj": 1,
}


@dataclass
class DecoderSpec(DecoderShape, ModelSpec):
    weights: ModelSource | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.context = self.positions
        self.blocks = "model.layers"
        self._shapes = {self.embedding: (self.vocab_size, self.dim)}
        for layer in range(self.layers):
            self._shapes |= {f"{self.blocks}.{layer}.{name}": shape for name, shape in self._block().items()}
        self._shapes["model.norm.weight"] = (self.dim,)
        self._shapes[self.head] = (self.vocab_size, self.dim)
        self.files = DecoderFiles(self, self._shapes, self.by_token, self.weights)

        self.sharding = Sharding()
        for name in self._shapes:
            module = name.split(".")[-2]
            if module in _TP_DIMS:
                self.sharding.tp_dims[name] = _TP_DIMS[module]
            elif module == "experts":
                self.sharding.spread.add(name)
            else:  # The norms and the router see only their rank's tokens, or its heads.
                self.sharding.partial.add(name)

    def _block(self) -> dict[str, Shape]:
        dim = self.dim
        ffn = self.ffn_dim
        kv = self.kv_heads * self.head_dim
        block: dict[str, Shape] = {"input_layernorm.weight": (dim,)}
        for module, outputs in (("q_proj", self.attention_width), ("k_proj", kv), ("v_proj", kv)):
            block[f"self_attn.{module}.weight"] = (outputs, dim)
            if self.kind.qkv_bias:
                block[f"self_attn.{module}.bias"] = (outputs,)
        block["self_attn.o_proj.weight"] = (dim, self.attention_width)
        if self.kind.qk_norm:
            block["self_attn.q_norm.weight"] = (self.head_dim,)
            block["self_attn.k_norm.weight"] = (self.head_dim,)
        block["post_attention_layernorm.weight"] = (dim,)
        if self.experts:
            block[ROUTER] = (self.experts, dim)
            block[GATES_AND_UPS] = (self.experts, 2 * ffn, dim)
            block[DOWNS] = (self.experts, dim, ffn)
        else:
            block["mlp.gate_proj.weight"] = (ffn, dim)
            block["mlp.up_proj.weight"] = (ffn, dim)
            block["mlp.down_proj.weight"] = (dim, ffn)
        return block

    def check(self, config: Config) -> None:
        parallel = config.parallel
        seq_len = config.data.seq_len
        ffn = {} if self.experts else {"model.ffn_dim": self.ffn_dim}
        check_tp_divides(parallel.tp, {"model.kv_heads": self.kv_heads, **ffn, "data.seq_len": seq_len})
        super().check(config)
        if seq_len % (parallel.cp * parallel.tp):
            ranks = f"parallel.cp{' x tp' if parallel.tp > 1 else ''} = {parallel.cp * parallel.tp}"
            raise InputError(f"{ranks} does not divide data.seq_len = {seq_len}. Change either.")
        if self.experts % parallel.ep:
            raise InputError(
                f"parallel.ep = {parallel.ep} does not divide model.experts = {self.experts}. "
                f"Use {either(divisors(self.experts))}."
            )

    def matrices(self, name: str, shape: Shape) -> list[Box]:
        if name.endswith(ROUTER):
            return []  # It is a classifier, like the head, and has a row for each expert to learn apart.
        if name.endswith(GATES_AND_UPS):
            return [Box.whole(shape).chunk(1, half, 2) for half in range(2)]
        return super().matrices(name, shape)

    def describe(self) -> Description:
        return {"kind": KIND} | self.stored()

    def linears(self) -> dict[str, LinearShape]:
        return {
            name.removesuffix(".weight"): LinearShape(inputs=shape[1], outputs=shape[0])
            for name, shape in self.shapes().items()
            if name.endswith("_proj.weight")
        }

    def stacks(self) -> dict[str, LinearShape]:
        return {
            name: LinearShape(inputs=shape[2], outputs=shape[1], experts=shape[0])
            for name, shape in self.shapes().items()
            if len(shape) == 3
        }

    def network(self, config: Config, world: World, dtype: torch.dtype, compiled: bool) -> Network:
        from skerry.models.native.network import DecoderNetwork

        return DecoderNetwork(self, config, world, dtype, compiled)

    def draw(self, parts: Mapping[str, Part], seed: int) -> None:
        from skerry.models.network import fill_normal

        for name, part in parts.items():
            if len(part.shape) == 1:
                part.tensor.fill_(0.0 if name.endswith(".bias") else 1.0)
                continue
            # Matrices that write to the residual stream start smaller, the deeper their block.
            residual = name.endswith(("o_proj.weight", "down_proj.weight", DOWNS))
            depth = 2 * ((self.layer_of(name) or 0) + 1) if residual else 1
            fill_normal(part, _STD / math.sqrt(depth), seed, name)
