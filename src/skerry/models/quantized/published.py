"""Recognising a model that is published quantised, by its `config.json` and its tensors' keys. It imports no torch."""

from collections.abc import Collection
from typing import NamedTuple

from skerry.errors import InputError
from skerry.models.hub import HfConfig

_KEY = "quantization_config"
BNB_STATE = ".quant_state.bitsandbytes__"
_BNB_OTHERS = (".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map")
FP8_SCALES = "_scale_inv"
MXFP4_CODES = "_blocks"
MXFP4_SCALES = "_scales"


def settings_in(config: HfConfig) -> HfConfig:
    return config.get(_KEY) or (config.get("text_config") or {}).get(_KEY) or {}


def tile_in(config: HfConfig) -> list[int] | None:
    """The rows and the columns that share a scale in FP8."""
    return settings_in(config).get("weight_block_size")


def without_quantization(config: HfConfig) -> HfConfig:
    """The config of the same model, decoded."""
    plain = {key: value for key, value in config.items() if key != _KEY}
    if config.get("text_config"):
        plain["text_config"] = without_quantization(config["text_config"])
    return plain


def check_method(config: HfConfig, name: str) -> None:
    settings = settings_in(config)
    method = settings.get("quant_method", "bitsandbytes")
    if method == "bitsandbytes" and not settings.get("load_in_4bit"):
        method = "bitsandbytes in 8 bits"
    if settings and method not in ("bitsandbytes", "fp8", "mxfp4"):
        raise InputError(
            f"the weights of {name} are quantised with {method}, and Skerry reads only bnb-4bit, block FP8 and MXFP4. "
            "Use the original, with model.quantize if memory is short."
        )


class Form(NamedTuple):
    format: str | None
    """None for a tensor that is stored as it is."""
    keys: list[str]
    """Of all that is stored of it."""


def published_forms(keys: Collection[str]) -> dict[str, Form]:
    """By the key that each tensor would have if it were not quantised."""
    forms = {}
    for key in keys:
        weight, is_bnb, format = key.partition(BNB_STATE)
        if is_bnb and format in ("nf4", "fp4"):
            forms[weight] = Form(format, [weight, key, *(weight + own for own in _BNB_OTHERS if weight + own in keys)])
        elif key + FP8_SCALES in keys:
            forms[key] = Form("fp8", [key, key + FP8_SCALES])
        elif key.endswith(MXFP4_CODES) and (weight := key.removesuffix(MXFP4_CODES)) + MXFP4_SCALES in keys:
            forms[weight] = Form("mxfp4", [key, weight + MXFP4_SCALES])
    taken = {key for form in forms.values() for key in form.keys}
    return {key: Form(None, [key]) for key in keys if key not in taken} | forms
