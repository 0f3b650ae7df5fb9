"""What a family of models tells the registry."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from skerry.config.model import ModelConfig
from skerry.errors import InputError
from skerry.models.hub import HfConfig, ModelSource
from skerry.models.spec import Description, ModelSpec

HUB_KEYS = ("pretrained", "revision", "implementation", "trust_remote_code")
"""The keys of the `model` section that say how to fetch a Hugging Face model. They mean nothing for a preset."""

Preset = Callable[[ModelConfig, int | None], ModelSpec]
"""From the `model` section, and the size of the tokenizer's vocabulary if there is one, to a spec."""


@dataclass(frozen=True)
class Family:
    """Every command imports every family, so the module that defines one must not import torch."""

    kind: str
    """The `kind` in its specs' `describe()`. Checkpoints store it, so it never changes."""
    from_hub: Callable[[HfConfig, ModelSource, ModelConfig, int | None], ModelSpec | None]
    """The spec of a Hugging Face model, given a size as for a preset; or None to leave it to the next family."""
    from_description: Callable[[Description, bool], ModelSpec]
    """Undoes `describe()`, given its result less the `kind`, and whether remote code is trusted."""
    presets: Mapping[str, Preset] = field(default_factory=dict)
    preset_name: Callable[[str], str | None] = lambda name: None
    """The key in `presets` that a user's `model.name` means, if any."""


def overridden_keys(model: ModelConfig) -> list[str]:
    """The keys that the user has set to change a model's shape."""
    return [key for key in model.changed() if key not in ("name", "freeze", "quantize", *HUB_KEYS)]


def rows_for(published: int, model: ModelConfig, tokens: int | None) -> int:
    """The rows of a Hugging Face model's embedding, which grows to hold the tokenizer's tokens."""
    if model.pretrained and model.vocab_size and model.vocab_size < published:
        raise InputError(
            f"model.vocab_size = {model.vocab_size} would drop rows of the {published} that {model.name} has. "
            "Remove it, or set model.pretrained = false."
        )
    return model.vocab_size or max(published, tokens or 0)
