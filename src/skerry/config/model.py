"""The `model` section."""

from pydantic import PositiveFloat, PositiveInt

from skerry.config.section import Section


class ModelConfig(Section):
    """Which model to train."""

    name: str = "debug"
    """A preset, a Hugging Face Hub id or a folder."""
    dim: PositiveInt | None = None
    """Width of the hidden states. This and the keys below override a preset."""
    layers: PositiveInt | None = None
    """Number of blocks."""
    heads: PositiveInt | None = None
    """Query heads."""
    kv_heads: PositiveInt | None = None
    """Key and value heads."""
    ffn_dim: PositiveInt | None = None
    """Width of the feed-forward layers."""
    vocab_size: PositiveInt | None = None
    """Rows of the embedding. Unset, it follows the tokenizer, added tokens included."""
    rope_theta: PositiveFloat | None = None
    """Base of the rotary embedding."""
    norm_eps: PositiveFloat | None = None
    """Epsilon of the RMS norms."""
    tie_embeddings: bool | None = None
    """Share one matrix between the embedding and the head."""
