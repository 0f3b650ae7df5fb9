"""The native decoder's sizes. The spec and the network both build on it."""

from dataclasses import dataclass, fields
from typing import TypedDict

from skerry.errors import InputError
from skerry.models.hub import HfConfig
from skerry.models.native.kinds import KINDS
from skerry.parallel.mesh import divisors, either

ROUTER = "mlp.gate.weight"
GATES_AND_UPS = "mlp.experts.gate_up_proj"
DOWNS = "mlp.experts.down_proj"


class ShapeFields(TypedDict, total=False):
    """The arguments of a DecoderShape, while they may still be overridden, and before they are checked."""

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
    model_type: str
    window: int | None
    experts: int
    experts_per_token: int
    renormalises: bool
    balance_loss: float


_BEYOND_LLAMA = ("model_type", "window", "experts", "experts_per_token", "renormalises", "balance_loss")


@dataclass
class DecoderShape:
    """Checkpoints store these fields, by these names and in this order."""

    dim: int
    layers: int
    heads: int
    kv_heads: int
    ffn_dim: int
    """With experts, of one of them."""
    vocab_size: int
    rope_theta: float = 1e4
    norm_eps: float = 1e-5
    tie_embeddings: bool = False
    head_dim: int = 0
    """0 means dim / heads."""
    rope_scaling: HfConfig | None = None
    """Linear, Llama 3's or YaRN, with the keys of `transformers`."""
    positions: int | None = None
    """The context length that a checkpoint came with."""
    model_type: str = "llama"
    """A key of KINDS."""
    window: int | None = None
    experts: int = 0
    experts_per_token: int = 0
    renormalises: bool = True
    """Whether the weights of a token's experts are scaled to a sum of 1."""
    balance_loss: float | None = None

    def __post_init__(self) -> None:
        if not self.head_dim and self.dim % (2 * self.heads):
            fits = f"Use {either(divisors(self.dim // 2))} heads." if self.dim % 2 == 0 else "Use an even dim."
            raise InputError(
                f"model.heads = {self.heads} does not cut model.dim = {self.dim} into heads of even width. {fits}"
            )
        if self.head_dim % 2:
            raise InputError(f"model.head_dim = {self.head_dim} is odd, and RoPE turns pairs. Use an even width.")
        if self.heads % self.kv_heads:
            raise InputError(
                f"model.kv_heads = {self.kv_heads} does not divide model.heads = {self.heads}. "
                f"Use {either(divisors(self.heads))}."
            )
        if self.experts_per_token > self.experts:
            raise InputError(
                f"model.experts_per_token = {self.experts_per_token} is more than model.experts = {self.experts}. "
                "Lower the one, or raise the other."
            )
        self.kind = KINDS[self.model_type]
        self.head_dim = self.head_dim or self.dim // self.heads
        self.attention_width = self.heads * self.head_dim
        self.embedding = "model.embed_tokens.weight"
        self.head = self.embedding if self.tie_embeddings else "lm_head.weight"

    def stored(self) -> dict[str, object]:
        """A Llama has none of the other kinds' fields, so that it equals what every release has stored of one."""
        return {
            own.name: getattr(self, own.name)
            for own in fields(DecoderShape)
            if own.name not in _BEYOND_LLAMA or getattr(self, own.name) != own.default
        }
