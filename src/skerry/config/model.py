"""The `model` section."""

from collections.abc import Iterator
from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt

from skerry.config.section import Patterns, Section


class ModelConfig(Section):
    """Which model to train."""

    name: str = Field("debug", min_length=1)
    """A preset, a Hugging Face Hub id or a folder. If it is a PEFT adapter, that is trained further on its base."""
    dim: PositiveInt | None = None
    """The hidden size. This key, and those down to `tie_embeddings`, override a preset."""
    layers: PositiveInt | None = Field(None, le=4096)
    """The number of transformer blocks."""
    heads: PositiveInt | None = None
    """The number of query heads."""
    kv_heads: PositiveInt | None = None
    """The number of key and value heads."""
    head_dim: PositiveInt | None = None
    """The width of a head. The default is the preset's, or `dim / heads` if you change either of those."""
    window: PositiveInt | None = None
    """The size of the sliding window: the most tokens that a token attends to, including itself."""
    experts: PositiveInt | None = Field(None, ge=2, le=65536)
    """The number of experts in each block. Setting it makes the model a mixture of experts."""
    experts_per_token: PositiveInt | None = None
    """The number of experts that each token is routed to."""
    ffn_dim: PositiveInt | None = None
    """The width of a feed-forward layer, or of one expert. The default is the preset's. If you change `dim`, it is 8/3
    of `dim`, divided among the experts that a token is routed to."""
    ffn_multiplier: PositiveFloat | None = None
    """Set the feed-forward width to 8/3 of `dim`, times this."""
    ffn_multiple_of: PositiveInt | None = None
    """Set the feed-forward width to 8/3 of `dim`, rounded up to a multiple of this (by default, of 128)."""
    vocab_size: PositiveInt | None = None
    """The vocabulary size. The default is the tokenizer's, with added tokens. A pretrained model's can only grow."""
    rope_theta: PositiveFloat | None = None
    """The base of the rotary embedding (RoPE)."""
    yarn_factor: float | None = Field(None, gt=1)
    """Extend the context length by this factor, with YaRN."""
    yarn_positions: PositiveInt | None = None
    """The context length that `yarn_factor` multiplies. The default is the model's `max_position_embeddings`."""
    norm_eps: PositiveFloat | None = None
    """The epsilon of the RMS norms."""
    tie_embeddings: bool | None = None
    """Share one matrix between the embedding and the output head."""
    pretrained: bool = True
    """Load a Hugging Face model's weights. With false, only its config is used."""
    revision: str | None = None
    """The branch, tag or commit of a model on the Hub."""
    implementation: Literal["auto", "transformers"] = "auto"
    """`auto` trains Llama, Mistral, Mixtral and Qwen in Skerry's own model, and others through `transformers`."""
    trust_remote_code: bool = False
    """Run the Python code that comes with a Hugging Face model."""
    freeze: Patterns | None = None
    """Freeze the tensors that match these patterns. Each is a glob for whole parts of a name, such as `embed_tokens`,
    `layers.[0-3]` or `*_proj`. A multimodal model's vision and audio towers are always frozen."""
    quantize: Literal["nf4", "int8", "none"] | None = None
    """Hold the blocks' frozen matrices in four or eight bits, as QLoRA does. This changes the result a little. Unset, a
    model that is published quantised stays as it is, and an exported adapter gets the base that it was trained on."""

    def _problems(self) -> Iterator[str]:
        if self.ffn_dim and (self.ffn_multiplier or self.ffn_multiple_of):
            yield (
                "model.ffn_dim gives the width outright, so model.ffn_multiplier and "
                "model.ffn_multiple_of would do nothing. Remove one or the other."
            )
        if self.yarn_positions and not self.yarn_factor:
            yield "model.yarn_positions does nothing on its own. Set model.yarn_factor, or remove it."
