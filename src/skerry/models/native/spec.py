"""The native Llama's shape, sharding plan and initial weights."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

from skerry.errors import InputError
from skerry.models.spec import ModelSpec
from skerry.parallel.mesh import Shape, divisors, either

if TYPE_CHECKING:
    import torch

    from skerry.config import Config
    from skerry.models.hub import Source
    from skerry.models.network import Network
    from skerry.parallel.parts import Part
    from skerry.parallel.world import World

_TP_DIMS = {
    **dict.fromkeys(("embed_tokens", "lm_head", "q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"), 0),
    **dict.fromkeys(("o_proj", "down_proj"), 1),
}
_HF_NAMES = {
    "dim": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "ffn_dim": "intermediate_size",
    "vocab_size": "vocab_size",
    "norm_eps": "rms_norm_eps",
    "tie_embeddings": "tie_word_embeddings",
}
_STD = 0.02


@dataclass
class LlamaSpec(ModelSpec):
    dim: int
    layers: int
    heads: int
    kv_heads: int
    ffn_dim: int
    vocab_size: int
    rope_theta: float = 1e4
    norm_eps: float = 1e-5
    tie_embeddings: bool = False
    head_dim: int = 0
    """0 means dim / heads."""
    rope_scaling: dict[str, Any] | None = None
    """Llama 3's or linear scaling, with the keys of `transformers`."""
    positions: int | None = None
    """The context length that a checkpoint came with."""
    weights: Source | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        if not self.head_dim and self.dim % (2 * self.heads):
            fits = f"Use {either(divisors(self.dim // 2))} heads." if self.dim % 2 == 0 else "Use an even dim."
            raise InputError(
                f"model.heads = {self.heads} does not cut model.dim = {self.dim} into heads of even width. {fits}"
            )
        if self.heads % self.kv_heads:
            raise InputError(
                f"model.kv_heads = {self.kv_heads} does not divide model.heads = {self.heads}. "
                f"Use {either(divisors(self.heads))}."
            )
        self.head_dim = self.head_dim or self.dim // self.heads
        self.attention_width = self.heads * self.head_dim
        self.embedding = "model.embed_tokens.weight"
        self.head = self.embedding if self.tie_embeddings else "lm_head.weight"

    @staticmethod
    def shape_in(settings: dict[str, Any]) -> dict[str, Any] | None:
        """This class's arguments for a `config.json`, or None if the native model would not be the same."""
        rope = dict(settings.get("rope_scaling") or settings.get("rope_parameters") or {})
        theta = rope.pop("rope_theta", settings.get("rope_theta", 1e4))
        rope["rope_type"] = rope.pop("type", None) or rope.get("rope_type", "default")
        windowless = settings["model_type"] == "mistral" and settings.get("sliding_window", 1) is None
        extras = ("attention_bias", "mlp_bias", "attention_dropout", "auto_map", "quantization_config")
        shape = {own: settings[key] for own, key in _HF_NAMES.items() if settings.get(key) is not None}
        if (
            not (settings["model_type"] == "llama" or (windowless and "kv_heads" in shape))
            or any(settings.get(key) for key in extras)
            or settings.get("hidden_act", "silu") != "silu"
            or rope["rope_type"] not in ("default", "linear", "llama3")
            or not {"dim", "layers", "heads", "ffn_dim", "vocab_size"} <= shape.keys()
        ):
            return None
        return {"kv_heads": shape["heads"], "norm_eps": 1e-6} | shape | {
            "rope_theta": theta,
            "rope_scaling": None if rope["rope_type"] == "default" else rope,
            "positions": settings.get("max_position_embeddings"),
        }  # fmt: skip

    def shapes(self) -> dict[str, Shape]:
        dim, ffn, kv = self.dim, self.ffn_dim, self.kv_heads * self.head_dim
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
        return {
            self.embedding: (self.vocab_size, dim),
            **{f"model.layers.{n}.{k}.weight": shape for n in range(self.layers) for k, shape in block.items()},
            "model.norm.weight": (dim,),
            self.head: (self.vocab_size, dim),
        }

    def layer_of(self, name: str) -> int | None:
        return int(name.split(".")[2]) if name.startswith("model.layers.") else None

    def tp_dim(self, name: str) -> int | None:
        return _TP_DIMS.get(name.split(".")[-2])

    def tp_partial(self, name: str) -> bool:
        return self.tp_dim(name) is None  # The norms see only their rank's tokens.

    def tp_must_divide(self, seq_len: int) -> dict[str, int]:
        return {"model.kv_heads": self.kv_heads, "model.ffn_dim": self.ffn_dim, "data.seq_len": seq_len}

    def describe(self) -> dict[str, Any]:
        return {"kind": "llama"} | {f.name: getattr(self, f.name) for f in fields(self) if f.compare}

    def hf_config(self) -> dict[str, Any]:
        # The older spelling of the RoPE keys, which both transformers 4 and 5 read.
        return {
            "model_type": "llama",
            "architectures": ["LlamaForCausalLM"],
            "hidden_act": "silu",
            **{key: getattr(self, own) for own, key in _HF_NAMES.items()},
            "rope_theta": self.rope_theta,
            "rope_scaling": self.rope_scaling and dict(self.rope_scaling),
            **({"max_position_embeddings": self.positions} if self.positions else {}),
        }

    def network(self, config: Config, world: World, dtype: torch.dtype, compiled: bool) -> Network:
        from skerry.models.native.network import LlamaNetwork

        return LlamaNetwork(self, config, world, dtype, compiled)

    def initialise(self, parts: Mapping[str, Part], seed: int) -> None:
        from skerry.models.network import fill_normal

        if self.weights:
            return self.weights.stream_or_load(parts)
        for name, part in parts.items():
            if len(part.shape) == 1:
                part.tensor.fill_(1.0)
                continue
            residual = name.endswith(("o_proj.weight", "down_proj.weight"))
            depth = 2 * ((self.layer_of(name) or 0) + 1) if residual else 1
            fill_normal(part, _STD / math.sqrt(depth), seed, name)
