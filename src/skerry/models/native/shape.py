"""The native Llama's sizes, and reading them from a `config.json`. The spec and the network both build on it."""

from dataclasses import dataclass
from typing import TypedDict, cast

from skerry.errors import InputError
from skerry.models.hub import HfConfig
from skerry.parallel.mesh import divisors, either

# The name of each field in a config.json.
HF_NAMES = {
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
_REQUIRED = {"dim", "layers", "heads", "ffn_dim", "vocab_size"}
# Keys of a config.json that, when set, ask for something which the native model lacks.
_UNSUPPORTED = ("attention_bias", "mlp_bias", "attention_dropout", "auto_map", "quantization_config")


class ShapeFields(TypedDict, total=False):
    """The arguments of a LlamaShape, while they may still be overridden, and before they are checked."""

    dim: int
    layers: int
    heads: int
    kv_heads: int
    ffn_dim: int
    vocab_size: int
    rope_theta: float
    norm_eps: float
    tie_embeddings: bool
    head_dim: int
    rope_scaling: HfConfig | None
    positions: int | None


@dataclass
class LlamaShape:
    """Checkpoints store these fields, by these names and in this order."""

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
    rope_scaling: HfConfig | None = None
    """Llama 3's or linear scaling, with the keys of `transformers`."""
    positions: int | None = None
    """The context length that a checkpoint came with."""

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


def fields_in(settings: HfConfig) -> ShapeFields | None:
    """The shape in a `config.json`, or None if the native model would not compute the same function."""
    # transformers 4 has `rope_scaling` beside `rope_theta`; 5 has both in `rope_parameters`.
    rope = dict(settings.get("rope_scaling") or settings.get("rope_parameters") or {})
    theta = rope.pop("rope_theta", settings.get("rope_theta", 1e4))
    rope["rope_type"] = rope.pop("type", None) or rope.get("rope_type", "default")
    given = {own: settings[key] for own, key in HF_NAMES.items() if settings.get(key) is not None}

    # Without its window, Mistral is Llama, though with another default for the key and value heads.
    windowless = settings["model_type"] == "mistral" and settings.get("sliding_window", 1) is None
    is_llama = settings["model_type"] == "llama" or (windowless and "kv_heads" in given)
    if (
        not is_llama
        or any(settings.get(key) for key in _UNSUPPORTED)
        or settings.get("hidden_act", "silu") != "silu"
        or rope["rope_type"] not in ("default", "linear", "llama3")
        or not given.keys() >= _REQUIRED
    ):
        return None

    hf_defaults = {"kv_heads": given["heads"], "norm_eps": 1e-6}
    fields = cast(ShapeFields, hf_defaults | given)
    fields["rope_theta"] = theta
    fields["rope_scaling"] = None if rope["rope_type"] == "default" else rope
    fields["positions"] = settings.get("max_position_embeddings")
    return fields
