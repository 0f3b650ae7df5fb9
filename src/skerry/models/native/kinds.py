"""The published families that the native decoder computes, each as what sets it apart from Llama."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple


class ExpertNames(NamedTuple):
    """In a published file: the module, and an expert's three matrices."""

    module: str
    gate: str
    up: str
    down: str


@dataclass(frozen=True)
class Kind:
    architecture: str
    defaults: Mapping[str, object] = field(default_factory=dict)
    """What `transformers` assumes for a key that a `config.json` leaves out, where Llama has another value."""
    keys: Mapping[str, str] = field(default_factory=dict)
    """The key in a `config.json` for each field of the shape that Llama lacks, or calls otherwise."""
    qkv_bias: bool = False
    qk_norm: bool = False
    window: Literal["never", "always", "switched", "by layer"] = "never"
    """Whether `sliding_window` counts: always, with `use_sliding_window`, or with that from some layer on."""
    experts: ExpertNames | None = None


_MOE_KEYS = {"experts_per_token": "num_experts_per_tok", "balance_loss": "router_aux_loss_coef"}

# By `model_type`.
KINDS = {
    "llama": Kind("LlamaForCausalLM"),
    "mistral": Kind("MistralForCausalLM", {"num_key_value_heads": 8, "sliding_window": 4096}, window="always"),
    "mixtral": Kind(
        "MixtralForCausalLM",
        {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_experts_per_tok": 2},
        _MOE_KEYS | {"experts": "num_local_experts"},
        window="always",
        experts=ExpertNames("block_sparse_moe", gate="w1", up="w3", down="w2"),
    ),
    "qwen2": Kind(
        "Qwen2ForCausalLM",
        {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28},
        qkv_bias=True,
        window="by layer",
    ),
    "qwen3": Kind(
        "Qwen3ForCausalLM",
        {"num_key_value_heads": 32, "head_dim": 128, "sliding_window": 4096, "max_window_layers": 28},
        qk_norm=True,
        window="by layer",
    ),
    "qwen3_moe": Kind(
        "Qwen3MoeForCausalLM",
        {"num_key_value_heads": 4, "sliding_window": 4096, "num_experts_per_tok": 8, "norm_topk_prob": False},
        _MOE_KEYS | {"experts": "num_experts", "ffn_dim": "moe_intermediate_size", "renormalises": "norm_topk_prob"},
        qk_norm=True,
        window="switched",
        experts=ExpertNames("mlp", gate="gate_proj", up="up_proj", down="down_proj"),
    ),
}
WITH_EXPERTS = {"llama": "mixtral", "mistral": "mixtral", "qwen3": "qwen3_moe"}
"""What a dense kind becomes when it is given experts."""
