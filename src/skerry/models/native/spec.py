"""The native decoder's tensors, sharding plan and initial weights. Torch is imported only to build or fill one."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from skerry.config import Config
from skerry.errors import InputError
from skerry.models.hub import HfConfig, Source
from skerry.models.native import hf_config
from skerry.models.native.shape import DecoderShape
from skerry.models.spec import Description, Linear, ModelSpec
from skerry.parallel.mesh import Box, Shape, divisors, either

if TYPE_CHECKING:
    import torch

    from skerry.models.network import Network
    from skerry.models.published import Group
    from skerry.parallel.parts import Part
    from skerry.parallel.world import World

KIND = "llama"
"""Checkpoints have always called the native decoder so."""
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
_ROUTER = "mlp.gate.weight"
_GATES_AND_UPS = "mlp.experts.gate_up_proj"
_DOWNS = "mlp.experts.down_proj"
_STD = 0.02


@dataclass
class DecoderSpec(DecoderShape, ModelSpec):
    weights: Source | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.context = self.positions
        self.embedding = "model.embed_tokens.weight"
        self.head = self.embedding if self.tie_embeddings else "lm_head.weight"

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
            block[_ROUTER] = (self.experts, dim)
            block[_GATES_AND_UPS] = (self.experts, 2 * ffn, dim)
            block[_DOWNS] = (self.experts, dim, ffn)
        else:
            block["mlp.gate_proj.weight"] = (ffn, dim)
            block["mlp.up_proj.weight"] = (ffn, dim)
            block["mlp.down_proj.weight"] = (dim, ffn)
        return block

    @cached_property
    def _shapes(self) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {self.embedding: (self.vocab_size, self.dim)}
        for layer in range(self.layers):
            shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in self._block().items()}
        shapes["model.norm.weight"] = (self.dim,)
        shapes[self.head] = (self.vocab_size, self.dim)
        return shapes

    def shapes(self) -> dict[str, Shape]:
        return self._shapes

    def layer_of(self, name: str) -> int | None:
        return int(name.split(".")[2]) if name.startswith("model.layers.") else None

    def tp_dim(self, name: str) -> int | None:
        return _TP_DIMS.get(name.split(".")[-2])

    def spreads_experts(self, name: str) -> bool:
        return name.endswith((_GATES_AND_UPS, _DOWNS))

    def tp_partial(self, name: str) -> bool:
        # The norms and the router see only their rank's tokens, or its heads.
        return self.tp_dim(name) is None and not self.spreads_experts(name)

    def tp_must_divide(self, seq_len: int) -> dict[str, int]:
        ffn = {} if self.experts else {"model.ffn_dim": self.ffn_dim}
        return {"model.kv_heads": self.kv_heads, **ffn, "data.seq_len": seq_len}

    def check(self, config: Config) -> None:
        super().check(config)
        parallel = config.parallel
        seq_len = config.data.seq_len
        if seq_len % (parallel.cp * parallel.tp):
            ranks = f"parallel.cp{' x tp' if parallel.tp > 1 else ''} = {parallel.cp * parallel.tp}"
            raise InputError(f"{ranks} does not divide data.seq_len = {seq_len}. Change either.")
        if self.experts % parallel.ep:
            raise InputError(
                f"parallel.ep = {parallel.ep} does not divide model.experts = {self.experts}. "
                f"Use {either(divisors(self.experts))}."
            )

    def matrices(self, name: str, shape: Shape) -> list[Box]:
        if name.endswith(_ROUTER):
            return []  # It is a classifier, like the head, and has a row for each expert to learn apart.
        if name.endswith(_GATES_AND_UPS):
            return [Box.whole(shape).chunk(1, half, 2) for half in range(2)]
        return super().matrices(name, shape)

    def describe(self) -> Description:
        return {"kind": KIND} | self.stored()

    def hf_config(self) -> HfConfig:
        return hf_config.config_of(self)

    def export_config(self, published: HfConfig | None, is_whole: bool) -> HfConfig:
        return hf_config.changed_to(self, published) if published else self.hf_config()

    def linears(self) -> dict[str, Linear]:
        return {
            name.removesuffix(".weight"): Linear(inputs=shape[1], outputs=shape[0])
            for name, shape in self.shapes().items()
            if name.endswith("_proj.weight")
        }

    def _published_boxes(self, name: str) -> dict[str, Box]:
        """The keys that a tensor is published under, each with its box. An expert's matrices are files' own tensors."""
        whole = Box.whole(self.shapes()[name])
        names = self.kind.experts
        if names is None or ".mlp." not in name:
            return {name: whole}
        module = f"model.layers.{self.layer_of(name)}.{names.module}"
        if name.endswith(_ROUTER):
            return {f"{module}.gate.weight": whole}
        matrices = [names.down] if name.endswith(_DOWNS) else [names.gate, names.up]
        return {
            f"{module}.experts.{expert}.{matrix}.weight": whole.narrow(0, expert, 1).chunk(1, number, len(matrices))
            for expert in range(self.experts)
            for number, matrix in enumerate(matrices)
        }

    def published_shapes(self, shapes: Mapping[str, Shape]) -> Mapping[str, Shape]:
        return {key: box.shape[-2:] for name in shapes for key, box in self._published_boxes(name).items()}

    def groups(self, keys: Collection[str]) -> list[Group]:
        from skerry.models.published import Group, Stack

        names = {name: name for name in self.shapes()} | {"lm_head.weight": self.head}
        boxes = {}
        for name in self.shapes():
            for key, box in self._published_boxes(name).items():
                names[key] = name
                if key != name and self.spreads_experts(name):
                    boxes[key] = box

        groups = []
        stacks: dict[str, dict[str, Box]] = {}
        for key in keys:
            known = key if key in names else f"model.{key}"  # A model that was saved without its head has no prefix.
            if known in boxes:
                stacks.setdefault(names[known], {})[key] = boxes[known]
            else:
                groups.append(Group([key], [names[known]] if known in names else []))
        return groups + [Group(list(own), [name], Stack(name, own)) for name, own in stacks.items()]

    def hf_model(self, settings: HfConfig) -> Any:
        from skerry.models.hf.architecture import Architecture

        return Architecture(settings, source=None, trust=False).instantiate()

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
            residual = name.endswith(("o_proj.weight", "down_proj.weight", _DOWNS))
            depth = 2 * ((self.layer_of(name) or 0) + 1) if residual else 1
            fill_normal(part, _STD / math.sqrt(depth), seed, name)
