"""The `lora` section."""

from typing import Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from skerry.config.section import Patterns, Section


class LoraConfig(Section):
    """Training low-rank adapters beside a frozen model. Only they are merged between islands, and saved."""

    rank: PositiveInt | None = Field(None, le=4096)
    """Setting it turns LoRA on."""
    alpha: PositiveFloat | None = None
    """An adapter's output is multiplied by `alpha / rank`. Unset, 32, with which one rate suits most ranks."""
    targets: Patterns | None = None
    """The linear layers to adapt, as patterns like those of `model.freeze`. Unset, all in the blocks."""
    also_train: Patterns | None = None
    """Tensors to train in full beside the adapters. Unset, the embedding and the head if tokens were added."""
    train_tokens: list[NonNegativeInt] | None = None
    """Ids whose rows in the embedding and the head are trained. Unset, those of the chat template's tokens, if the
    model has never been trained on them."""
    dropout: float | None = Field(None, ge=0, lt=1)
    """The share of an adapter's inputs that each training pass drops. Unset, 0."""
    adapter: str | None = Field(None, min_length=1)
    """A PEFT adapter to train further: a folder or a Hub id. It gives the keys above that are unset."""

    @model_validator(mode="after")
    def _nothing_ignored(self) -> Self:
        changed = self.changed()
        if changed and not self.rank and not self.adapter:
            raise ValueError(f"lora.{changed[0]} does nothing without lora.rank. Set that, as in 16, or remove it.")
        if self.targets == []:
            raise ValueError("lora.targets is empty, so nothing would be adapted. Name some layers, or remove it.")
        return self
