"""The `lora` section."""

from collections.abc import Iterator

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from skerry.config.section import Patterns, Section


class LoraConfig(Section):
    """Low-rank adapters on a frozen model. Only the tensors that train are saved, and merged between islands."""

    rank: PositiveInt | None = Field(None, le=4096)
    """The rank of the adapters (PEFT's `r`). Setting it turns LoRA on."""
    alpha: PositiveFloat | None = None
    """An adapter's output is scaled by `alpha / rank`. With the default of 32, one learning rate suits most ranks."""
    targets: Patterns | None = None
    """The linear layers and the stacks of experts to adapt, as patterns like those of `model.freeze`. The default is
    all those in the blocks."""
    expert_rank: NonNegativeInt | None = Field(None, le=4096)
    """The rank of each stacked expert's adapters, or 0 for none. The default is `rank`, divided among the experts that
    a token is routed to."""
    also_train: Patterns | None = None
    """Tensors to train in full as well. If tokens were added, the default is the embedding and the output head."""
    train_tokens: list[NonNegativeInt] | None = None
    """Train the rows of the embedding and the output head for these token ids. The default is the chat template's
    tokens, if the model has never been trained on them."""
    dropout: float | None = Field(None, ge=0, lt=1)
    """The dropout probability for each adapter's inputs. The default is 0."""
    adapter: str | None = Field(None, min_length=1)
    """The folder or Hub id of a PEFT adapter to train further. It supplies any of the keys above that are unset."""

    def _problems(self) -> Iterator[str]:
        changed = self.changed()
        if changed and not self.rank and not self.adapter:
            yield f"lora.{changed[0]} does nothing without lora.rank. Set that, as in 16, or remove it."
        if self.targets == []:
            yield "lora.targets is empty, so nothing would be adapted. Name some layers, or remove it."
