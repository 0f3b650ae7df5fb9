"""The native Llama's tensors, sharding plan and initial weights. Torch is imported only to build or fill one."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

from skerry.config import Config
from skerry.models.hub import HfConfig, Source
from skerry.models.native.shape import HF_NAMES, LlamaShape, fields_in
from skerry.models.spec import Description, Linear, ModelSpec
from skerry.parallel.mesh import Shape

if TYPE_CHECKING:
    import torch

    from skerry.models.network import Network
    from skerry.models.published import Group
    from skerry.parallel.parts import Part
    from skerry.parallel.world import World

KIND = "llama"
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
_STD = 0.02


@dataclass
class LlamaSpec(LlamaShape, ModelSpec):
    weights: Source | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.embedding = "model.embed_tokens.weight"
        self.head = self.embedding if self.tie_embeddings else "lm_head.weight"

    def shapes(self) -> dict[str, Shape]:
        dim = self.dim
        ffn = self.ffn_dim
        kv = self.kv_heads * self.head_dim
        block = {
            "input_layernorm": (dim,),
            "self_attn.q_proj": (self.attention_width, dim),
            "self_attn.k_proj": (kv, dim),
            "self_attn.v_proj": (kv, dim),
            "self_attn.o_proj": (dim, self.attention_width),
            "post_attention_layernorm": (dim,),
            "mlp.gate_proj": (ffn, dim),
            "mlp.up_proj": (ffn, dim),
            "mlp.down_proj": (dim, ffn),
        }
        shapes: dict[str, Shape] = {self.embedding: (self.vocab_size, dim)}
        for layer in range(self.layers):
            for module, shape in block.items():
                shapes[f"model.layers.{layer}.{module}.weight"] = shape
        shapes["model.norm.weight"] = (dim,)
        shapes[self.head] = (self.vocab_size, dim)
        return shapes

    def layer_of(self, name: str) -> int | None:
        return int(name.split(".")[2]) if name.startswith("model.layers.") else None

    def tp_dim(self, name: str) -> int | None:
        return _TP_DIMS.get(name.split(".")[-2])

    def tp_partial(self, name: str) -> bool:
        return self.tp_dim(name) is None  # The norms see only their rank's tokens.

    def tp_must_divide(self, seq_len: int) -> dict[str, int]:
        return {"model.kv_heads": self.kv_heads, "model.ffn_dim": self.ffn_dim, "data.seq_len": seq_len}

    def describe(self) -> Description:
        return {"kind": KIND} | {own.name: getattr(self, own.name) for own in fields(LlamaShape)}

    def hf_config(self) -> HfConfig:
        settings: HfConfig = {
            "model_type": "llama",
            "architectures": ["LlamaForCausalLM"],
            "hidden_act": "silu",
            **{key: getattr(self, own) for own, key in HF_NAMES.items()},
            # The older spelling of the RoPE keys, which both transformers 4 and 5 read.
            "rope_theta": self.rope_theta,
            "rope_scaling": self.rope_scaling and dict(self.rope_scaling),
        }
        if self.positions:
            settings["max_position_embeddings"] = self.positions
        return settings

    def export_config(self, published: HfConfig | None, is_whole: bool) -> HfConfig:
        before = fields_in(published) if published else None
        if published is None or before is None:
            return self.hf_config()
        old = LlamaShape(**before)
        settings = dict(published)
        for own, key in HF_NAMES.items():
            if getattr(self, own) != getattr(old, own) or (own in ("head_dim", "kv_heads") and self.heads != old.heads):
                settings[key] = getattr(self, own)
        if self.rope_theta != old.rope_theta:
            settings["rope_theta"] = self.rope_theta
            for key in ("rope_parameters", "rope_scaling"):
                if "rope_theta" in (settings.get(key) or {}):
                    settings[key] = settings[key] | {"rope_theta": self.rope_theta}
        return settings

    def linears(self) -> dict[str, Linear]:
        return {
            name.removesuffix(".weight"): Linear(inputs=shape[1], outputs=shape[0])
            for name, shape in self.shapes().items()
            if name.endswith("_proj.weight")
        }

    def groups(self, keys: Collection[str]) -> list[Group]:
        from skerry.models.published import Group

        names = {name: name for name in self.shapes()} | {"lm_head.weight": self.head}
        # A model that was saved without its head has no prefix either.
        found = {key: names.get(key) or names.get(f"model.{key}") for key in keys}
        return [Group([key], [name] if name else []) for key, name in found.items()]

    def hf_model(self, settings: HfConfig) -> Any:
        from skerry.models.hf.architecture import Architecture

        return Architecture(settings, source=None, trust=False).instantiate()

    def network(self, config: Config, world: World, dtype: torch.dtype, compiled: bool) -> Network:
        from skerry.models.native.network import LlamaNetwork

        return LlamaNetwork(self, config, world, dtype, compiled)

    def draw(self, parts: Mapping[str, Part], seed: int) -> None:
        from skerry.models.network import fill_normal

        for name, part in parts.items():
            if len(part.shape) == 1:
                part.tensor.fill_(1.0)
                continue
            # Matrices that write to the residual stream start smaller, the deeper their block.
            residual = name.endswith(("o_proj.weight", "down_proj.weight"))
            depth = 2 * ((self.layer_of(name) or 0) + 1) if residual else 1
            fill_normal(part, _STD / math.sqrt(depth), seed, name)
