"""The native decoder's family: from a preset or a `config.json`, with the user's overrides, to a spec."""

from functools import partial
from typing import cast

from skerry.arithmetic import ceil_div, round_up
from skerry.config.model import ModelConfig
from skerry.errors import InputError
from skerry.models.family import Family, overridden_keys, rows_for
from skerry.models.hub import HfConfig, ModelSource
from skerry.models.native.hf_config import fields_in
from skerry.models.native.kinds import WITH_EXPERTS
from skerry.models.native.presets import BALANCE_LOSS, PRESETS, ffn_width, preset_name
from skerry.models.native.shape import ShapeFields
from skerry.models.native.spec import KIND, DecoderSpec
from skerry.models.spec import Description, ModelSpec

# The keys of the `model` section that replace the shape's field of the same name.
_OVERRIDES = (
    *("dim", "layers", "heads", "kv_heads", "head_dim", "ffn_dim", "vocab_size", "tie_embeddings"),
    *("window", "experts", "experts_per_token", "rope_theta", "norm_eps"),
)


def _with_experts(dense: ShapeFields) -> ShapeFields:
    """The fields that a dense model gains with its experts."""
    model_type = dense.get("model_type", "llama")
    if model_type not in WITH_EXPERTS:
        raise InputError(f"model.experts would make a {model_type} model one that has no published form. Use Qwen3.")
    return ShapeFields(model_type=WITH_EXPERTS[model_type], experts_per_token=2, balance_loss=BALANCE_LOSS)


def _with_yarn(shape: ShapeFields, factor: float, original: int | None) -> ShapeFields:
    scaling = shape.get("rope_scaling") or {}
    if scaling and scaling["rope_type"] != "yarn":
        raise InputError(f"model.yarn_factor would undo this model's own {scaling['rope_type']} scaling. Remove it.")
    original = original or scaling.get("original_max_position_embeddings") or shape.get("positions")
    if not original:
        raise InputError("model.yarn_factor needs the context that the model was trained at. Set model.yarn_positions.")
    scaling = scaling | {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original}
    return shape | ShapeFields(rope_scaling=scaling, positions=round(factor * original))


def _reshaped(old: ShapeFields, model: ModelConfig) -> ShapeFields:
    """Applies the user's overrides. Sizes that the user has left alone follow those that they depend on."""
    gains_experts = bool(model.experts) and not old.get("experts")
    given = {key: getattr(model, key) for key in _OVERRIDES if getattr(model, key) is not None}
    new = cast(ShapeFields, {**old, **(_with_experts(old) if gains_experts else {}), **given})
    if model.experts_per_token and not new.get("experts"):
        raise InputError("model.experts_per_token does nothing in a model with no experts. Set model.experts.")
    if model.window and new.get("model_type", "llama") == "llama":
        new["model_type"] = "mistral"

    new_dim = new["dim"] != old["dim"]
    new_heads = new["heads"] != old["heads"]
    if not model.ffn_dim and (model.ffn_multiplier or model.ffn_multiple_of or new_dim or gains_experts):
        multiple = model.ffn_multiple_of or 128
        whole = ffn_width(new["dim"], model.ffn_multiplier, multiple)
        new["ffn_dim"] = round_up(ceil_div(whole, new.get("experts_per_token") or 1), multiple)
    if not model.kv_heads and old["kv_heads"] == old["heads"]:
        new["kv_heads"] = new["heads"]
    if not model.head_dim and (new_dim or new_heads):
        new["head_dim"] = 0
    return _with_yarn(new, model.yarn_factor, model.yarn_positions) if model.yarn_factor else new


def _from_preset(preset: ShapeFields, model: ModelConfig, tokens: int | None) -> ModelSpec:
    fields = preset.copy()
    if tokens:
        fields["vocab_size"] = tokens
    return DecoderSpec(**_reshaped(fields, model))


def _from_hub(settings: HfConfig, source: ModelSource, model: ModelConfig, tokens: int | None) -> ModelSpec | None:
    published = fields_in(settings)
    if published is None:
        return None
    published["vocab_size"] = rows_for(published["vocab_size"], model, tokens)
    weights = source if model.pretrained else None
    spec = DecoderSpec(**_reshaped(published, model), weights=weights)
    if weights and spec.shapes() != DecoderSpec(**published).shapes():
        raise InputError(
            f"model.{', model.'.join(overridden_keys(model))} would not fit the weights of {model.name}. "
            "Remove the change, or set model.pretrained = false."
        )
    return spec


def _from_description(description: Description, trust_remote_code: bool) -> ModelSpec:
    return DecoderSpec(**description)


NATIVE = Family(
    kind=KIND,
    from_hub=_from_hub,
    from_description=_from_description,
    presets={name: partial(_from_preset, fields) for name, fields in PRESETS.items()},
    preset_name=preset_name,
)
