"""From `model.name` and its overrides to a spec. Presets and Llama checkpoints need no torch."""

import difflib
import re
from pathlib import Path
from typing import Any

from skerry.config import Config
from skerry.config.model import ModelConfig
from skerry.errors import InputError
from skerry.models.hub import Source
from skerry.models.native.presets import PRESETS, ffn_width, preset_name
from skerry.models.native.spec import LlamaSpec
from skerry.models.spec import ModelSpec

_OVERRIDES = (*PRESETS["debug"], "norm_eps", "tie_embeddings")
_HUB_KEYS = ("pretrained", "revision", "implementation", "trust_remote_code")


def _reshaped(shape: dict[str, Any], model: ModelConfig) -> dict[str, Any]:
    given = {key: value for key in _OVERRIDES if (value := getattr(model, key)) is not None}
    new = shape | given
    if not model.ffn_dim and (model.ffn_multiplier or model.ffn_multiple_of or new["dim"] != shape["dim"]):
        new["ffn_dim"] = ffn_width(new["dim"], model.ffn_multiplier, model.ffn_multiple_of or 128)
    if not model.kv_heads and shape["kv_heads"] == shape["heads"]:
        new["kv_heads"] = new["heads"]
    if (new["dim"], new["heads"]) != (shape["dim"], shape["heads"]):
        new["head_dim"] = 0
    return new


def _from_preset(preset: str, model: ModelConfig, tokens: int | None) -> ModelSpec:
    for key in model.changed():
        if key in _HUB_KEYS:
            raise InputError(f"model.{key} is for Hugging Face models, and {preset} is a preset. Remove it.")
    shape = PRESETS[preset] | ({"vocab_size": tokens} if tokens else {})
    return LlamaSpec(**_reshaped(shape, model))


def _from_hub(model: ModelConfig) -> ModelSpec:
    name = model.name
    if not Path(name).expanduser().is_dir():
        near = difflib.get_close_matches(name.lower(), PRESETS, n=1, cutoff=0.75)
        if ("/" not in name and near) or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
            fix = f"Did you mean {near[0]}?" if near else f"The presets are {', '.join(PRESETS)}."
            raise InputError(f"model.name = {name!r} is not a preset, a folder or a Hub id. {fix}")
    source = Source(name, model.revision)
    settings = source.config()
    weights = source if model.pretrained else None
    shape = LlamaSpec.shape_in(settings) if model.implementation == "auto" else None
    changed = [key for key in model.changed() if key != "name" and key not in _HUB_KEYS]
    if shape is not None:
        spec = LlamaSpec(**_reshaped(shape, model), weights=weights)
        if weights and spec.shapes() != LlamaSpec(**shape).shapes():
            raise InputError(
                f"model.{', model.'.join(changed)} would not fit the weights of {name}. "
                "Remove the change, or set model.pretrained = false."
            )
        return spec
    if changed:
        raise InputError(f"model.{changed[0]} applies to Llama models only. Edit {name}'s config.json instead.")
    from skerry.models.hf.spec import TransformersSpec

    return TransformersSpec(settings, source, model.pretrained, model.trust_remote_code)


def model_spec(config: Config, tokens: int | None) -> ModelSpec:
    """`tokens` is the size of the tokenizer's vocabulary, if the data has one."""
    preset = preset_name(config.model.name)
    spec = _from_preset(preset, config.model, tokens) if preset else _from_hub(config.model)
    if tokens and spec.vocab_size < tokens:
        raise InputError(
            f"the model's vocabulary is {spec.vocab_size}, but the tokenizer has {tokens} tokens. "
            f"Set model.vocab_size to {tokens} or more, or use the model's own tokenizer."
        )
    spec.check(config)
    return spec


def spec_from(description: dict[str, Any], trust_remote_code: bool = False) -> ModelSpec:
    """The spec that `describe` gave, as a checkpoint keeps it."""
    fields = dict(description)
    if fields.pop("kind") == "llama":
        return LlamaSpec(**fields)
    from skerry.models.hf.spec import TransformersSpec

    source = Source(fields.pop("code_from")) if "code_from" in fields else None
    return TransformersSpec(fields, source, False, trust_remote_code)
