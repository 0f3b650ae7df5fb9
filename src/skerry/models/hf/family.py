"""The family that takes every model which no other does. Its specs need torch, so they are imported late."""

from skerry.config.model import ModelConfig
from skerry.errors import InputError
from skerry.models.family import Family, overridden_keys, rows_for
from skerry.models.hub import HfConfig, ModelSource
from skerry.models.spec import Description, ModelSpec


def _from_hub(settings: HfConfig, source: ModelSource, model: ModelConfig, tokens: int | None) -> ModelSpec:
    if changed := [key for key in overridden_keys(model) if key != "vocab_size"]:
        raise InputError(f"model.{changed[0]} is for the native model. Edit {model.name}'s config.json instead.")
    from skerry.models.hf.files import with_vocabulary
    from skerry.models.hf.spec import TransformersSpec

    spec = TransformersSpec(settings, source, model.pretrained, model.trust_remote_code)
    rows = rows_for(spec.vocab_size, model, tokens)
    if rows == spec.vocab_size:
        return spec
    return TransformersSpec(with_vocabulary(settings, rows), source, model.pretrained, model.trust_remote_code)


def _from_description(description: Description, trust_remote_code: bool) -> ModelSpec:
    from skerry.models.hf.spec import TransformersSpec

    settings = dict(description)
    source = ModelSource(settings.pop("code_from")) if "code_from" in settings else None
    return TransformersSpec(settings, source, pretrained=False, trust=trust_remote_code)


TRANSFORMERS = Family(kind="transformers", from_hub=_from_hub, from_description=_from_description)
