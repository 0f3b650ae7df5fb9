"""The Llama family: from a preset or a `config.json`, with the user's overrides, to a spec."""

from functools import partial
from typing import cast

from skerry.config.model import ModelConfig
from skerry.errors import InputError
from skerry.models.family import Family, overridden_keys, rows_for
from skerry.models.hub import HfConfig, Source
from skerry.models.native.presets import PRESETS, ffn_width, preset_name
from skerry.models.native.shape import ShapeFields, fields_in
from skerry.models.native.spec import KIND, LlamaSpec
from skerry.models.spec import Description, ModelSpec

# The keys of the `model` section that replace the shape's field of the same name.
_OVERRIDES = ("dim", "layers", "heads", "kv_heads", "ffn_dim", "vocab_size", "rope_theta", "norm_eps", "tie_embeddings")


def _reshaped(old: ShapeFields, model: ModelConfig) -> ShapeFields:
    """Applies the user's overrides. Sizes that the user has left alone follow those that they depend on."""
    given = {key: getattr(model, key) for key in _OVERRIDES if getattr(model, key) is not None}
    new = cast(ShapeFields, {**old, **given})
    new_dim = new["dim"] != old["dim"]
    new_heads = new["heads"] != old["heads"]
    if not model.ffn_dim and (model.ffn_multiplier or model.ffn_multiple_of or new_dim):
        new["ffn_dim"] = ffn_width(new["dim"], model.ffn_multiplier, model.ffn_multiple_of or 128)
    if not model.kv_heads and old["kv_heads"] == old["heads"]:
        new["kv_heads"] = new["heads"]
    if new_dim or new_heads:
        new["head_dim"] = 0
    return new


def _from_preset(preset: ShapeFields, model: ModelConfig, tokens: int | None) -> ModelSpec:
    fields = preset.copy()
    if tokens:
        fields["vocab_size"] = tokens
    return LlamaSpec(**_reshaped(fields, model))


def _from_hub(settings: HfConfig, source: Source, model: ModelConfig, tokens: int | None) -> ModelSpec | None:
    published = fields_in(settings)
    if published is None:
        return None
    published["vocab_size"] = rows_for(published["vocab_size"], model, tokens)
    weights = source if model.pretrained else None
    spec = LlamaSpec(**_reshaped(published, model), weights=weights)
    if weights and spec.shapes() != LlamaSpec(**published).shapes():
        raise InputError(
            f"model.{', model.'.join(overridden_keys(model))} would not fit the weights of {model.name}. "
            "Remove the change, or set model.pretrained = false."
        )
    return spec


def _from_description(description: Description, trust_remote_code: bool) -> ModelSpec:
    return LlamaSpec(**description)


LLAMA = Family(
    kind=KIND,
    from_hub=_from_hub,
    from_description=_from_description,
    presets={name: partial(_from_preset, fields) for name, fields in PRESETS.items()},
    preset_name=preset_name,
)
