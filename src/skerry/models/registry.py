"""The families of models, and the way from `model.name` or a checkpoint to a spec."""

import difflib

from skerry.config import Config
from skerry.config.model import ModelConfig
from skerry.errors import InputError
from skerry.models import peft
from skerry.models.family import HUB_KEYS, Family
from skerry.models.hf.family import TRANSFORMERS
from skerry.models.hub import HUB_ID, ModelSource
from skerry.models.native.family import NATIVE
from skerry.models.on_host import check_on_host
from skerry.models.quantized.published import check_method, without_quantization
from skerry.models.spec import Description, ModelSpec
from skerry.models.tuning import tuned, tuned_as, untuned

# A model goes to the first family that takes it. transformers declines none, so it comes last.
FAMILIES: list[Family] = [
    NATIVE,
    TRANSFORMERS,
]


def model_spec(config: Config, tokens: int | None, tuning: Description | None = None) -> ModelSpec:
    """`tokens` is how many the embedding must hold, if the data has a tokenizer.

    `tuning` is a checkpoint's model, whose frozen tensors and adapters then count in place of the config's.
    """
    config = with_adapter_settings(config)
    spec = _from_preset(config.model, tokens) or _from_hub(config.model, tokens)
    if tokens and spec.vocab_size < tokens:
        raise InputError(
            f"the model's vocabulary is {spec.vocab_size}, but the tokenizer has {tokens} tokens. "
            f"Set model.vocab_size to {tokens} or more, or use the model's own tokenizer."
        )
    spec = tuned_as(spec, tuning) if tuning else tuned(spec, config)
    spec.check(config)
    check_on_host(config, spec)
    return spec


def is_in_transformers(description: Description) -> bool:
    return _family_of(description) is TRANSFORMERS


def _family_of(description: Description) -> Family:
    # A transformers model is described by its config.json, which may have a `kind` of its own.
    return next((family for family in FAMILIES if family.kind == description.get("kind")), TRANSFORMERS)


def spec_from(description: Description, trust_remote_code: bool = False) -> ModelSpec:
    """The spec that `describe` gave, as a checkpoint keeps it."""
    fields = untuned(description)
    del fields["kind"]
    return tuned_as(_family_of(description).from_description(fields, trust_remote_code), description)


def is_preset(name: str) -> bool:
    """Whether a `model.name` means a preset of any family, and so is neither a folder nor a Hub id."""
    return any(family.preset_name(name) for family in FAMILIES)


def with_adapter_settings(config: Config) -> Config:
    """For a run that goes on from a PEFT adapter: with its base as the model, and its `lora` keys filled in."""
    model = config.model
    if not is_preset(model.name):
        source = ModelSource(model.name, model.revision)
        if source.folder is None:
            _check_hub_id(model.name)
        if peft.is_adapter(source):
            if config.lora.adapter:
                raise InputError(f"model.name = {model.name!r} is an adapter, and so is lora.adapter. Name its base.")
            base = peft.base_of(source)
            config = config.replace(model={"name": base.name, "revision": base.revision}, lora={"adapter": model.name})
    lora = config.lora
    if not lora.adapter or (lora.rank and lora.alpha and lora.targets):
        return config
    given = lora.model_dump(exclude_none=True)
    adapter = ModelSource(lora.adapter)
    config = config.replace(lora=peft.lora_settings(adapter) | given)
    if model.quantize is None and (rounding := peft.rounding_of(adapter)):
        config = config.replace(model={"quantize": rounding})
    return config


def _from_preset(model: ModelConfig, tokens: int | None) -> ModelSpec | None:
    for family in FAMILIES:
        preset = family.preset_name(model.name)
        if preset is None:
            continue
        for key in model.changed():
            if key in HUB_KEYS:
                raise InputError(f"model.{key} is for Hugging Face models, and {preset} is a preset. Remove it.")
        return family.presets[preset](model, tokens)
    return None


def _from_hub(model: ModelConfig, tokens: int | None) -> ModelSpec:
    source = ModelSource(model.name, model.revision)
    if model.pretrained:
        check_method(source.config(), source.name)
    settings = without_quantization(source.config())
    families = FAMILIES if model.implementation == "auto" else [TRANSFORMERS]
    for family in families:
        spec = family.from_hub(settings, source, model, tokens)
        if spec is not None:
            return spec
    raise AssertionError("transformers declines no model")


def _check_hub_id(name: str) -> None:
    """Catches a misspelt preset before the Hub is asked for it."""
    presets = [preset for family in FAMILIES for preset in family.presets]
    near = difflib.get_close_matches(name.lower(), presets, n=1, cutoff=0.75)
    misspelt = "/" not in name and bool(near)
    if misspelt or not HUB_ID.fullmatch(name):
        fix = f"Did you mean {near[0]}?" if near else f"The presets are {', '.join(presets)}."
        raise InputError(f"model.name = {name!r} is not a preset, a folder or a Hub id. {fix}")
