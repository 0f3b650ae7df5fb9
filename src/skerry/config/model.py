"""The `model` section."""

from typing import Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from skerry.config.section import Patterns, Section


class ModelConfig(Section):
    """Which model to train."""

    name: str = Field("debug", min_length=1)
    """A preset, a Hugging Face Hub id or a folder. A PEFT adapter stands for its base with `lora.adapter`."""
    dim: PositiveInt | None = None
    """Width of the hidden states. This key and those down to `tie_embeddings` override a preset."""
    layers: PositiveInt | None = Field(None, le=4096)
    """Number of blocks."""
    heads: PositiveInt | None = None
    """Query heads."""
    kv_heads: PositiveInt | None = None
    """Key and value heads."""
    head_dim: PositiveInt | None = None
    """Width of a head. Unset, the preset's, or `dim / heads` when either is changed."""
    window: PositiveInt | None = None
    """The most tokens that each one attends to, itself included (a sliding window)."""
    experts: PositiveInt | None = Field(None, ge=2, le=65536)
    """Experts in each block of a mixture."""
    experts_per_token: PositiveInt | None = None
    """How many of them each token goes to."""
    ffn_dim: PositiveInt | None = None
    """Width of a feed-forward layer, or of one expert. Unset, the preset's, or 8/3 of `dim` when that is changed,
    which a token's experts share."""
    ffn_multiplier: PositiveFloat | None = None
    """Sets the feed-forward width to this times 8/3 of `dim`."""
    ffn_multiple_of: PositiveInt | None = None
    """Sets the feed-forward width to 8/3 of `dim`, rounded up to a multiple of this (otherwise of 128)."""
    vocab_size: PositiveInt | None = None
    """Rows of the embedding. Unset, it follows the tokenizer, added tokens included. A pretrained one can only grow."""
    rope_theta: PositiveFloat | None = None
    """Base of the rotary embedding."""
    yarn_factor: float | None = Field(None, gt=1)
    """Stretches the rotary embedding to this many times the context, by YaRN."""
    yarn_positions: PositiveInt | None = None
    """The context that `yarn_factor` multiplies. Unset, the model's `max_position_embeddings`."""
    norm_eps: PositiveFloat | None = None
    """Epsilon of the RMS norms."""
    tie_embeddings: bool | None = None
    """Share one matrix between the embedding and the head."""
    pretrained: bool = True
    """Load a Hugging Face model's weights. With false, only its config is used."""
    revision: str | None = None
    """Branch, tag or commit of a Hub model."""
    implementation: Literal["auto", "transformers"] = "auto"
    """`auto` loads Llama, Mistral, Mixtral and Qwen into the native model, and the rest through transformers."""
    trust_remote_code: bool = False
    """Run the Python code that a Hugging Face model ships."""
    freeze: Patterns | None = None
    """Tensors to leave as they are. A pattern is a glob for whole parts of a name: `embed_tokens`, `layers.[0-3]`,
    `*_proj`. A multimodal model's vision and audio towers are always left."""

    @model_validator(mode="after")
    def _nothing_ignored(self) -> Self:
        if self.ffn_dim and (self.ffn_multiplier or self.ffn_multiple_of):
            raise ValueError(
                "model.ffn_dim gives the width outright, so model.ffn_multiplier and "
                "model.ffn_multiple_of would do nothing. Remove one or the other."
            )
        if self.yarn_positions and not self.yarn_factor:
            raise ValueError("model.yarn_positions does nothing on its own. Set model.yarn_factor, or remove it.")
        return self
