"""What a job's model and data are: the part of start-up that asks the network, and needs no torch."""

from typing import NamedTuple

from skerry.checkpoint.format.manifest import Manifest
from skerry.checkpoint.load.provenance import with_pinned_revision
from skerry.config import Config
from skerry.config.changes import sections_of
from skerry.config.objective import taken_over
from skerry.data.sources.inputs import Inputs
from skerry.data.sources.lookups import Lookups
from skerry.models.hub import ModelSource
from skerry.models.registry import is_preset, model_spec, with_adapter_settings
from skerry.models.spec import ModelSpec


class LookedUp(NamedTuple):
    config: Config
    """With the settings of any adapter that it names, and those that its checkpoint's model needs."""
    pinned: Config
    """And with the commit of a model from the Hub."""
    inputs: Inputs
    spec: ModelSpec


def look_up(given: Config, saved: Manifest | None, first_weights: Manifest | None = None) -> LookedUp:
    """A job that goes on from `saved` has the commits that its run began with."""
    is_no_adapter = with_pinned_revision(given, saved) is not given and not given.lora.adapter
    config = given if is_no_adapter else with_adapter_settings(given)
    if (source := saved or first_weights) and config.model.implementation == "auto":
        config = config.replace(model={"implementation": source.settings.model.implementation})
    if saved and config.lora.rank and config.lora.train_tokens is None:
        config = config.replace(lora={"train_tokens": saved.settings.lora.train_tokens})
    if saved and config.objective.name in (None, saved.settings.objective.name or "likelihood"):
        kept = taken_over(saved.config.get("objective", {}), names_rewards=bool(config.objective.rewards))
        config = config.replace(objective=kept | config.objective.model_dump(exclude_unset=True, exclude_none=True))

    pinned = with_pinned_revision(config, saved)
    model = ModelSource(pinned.model.name, pinned.model.revision)
    if not is_preset(model.name) and not model.folder:
        pinned = pinned.replace(model={"revision": model.pinned().revision})
    return with_model(config, pinned, Lookups(saved.provenance.data_commits if saved else None), saved)


def with_model(config: Config, pinned: Config, lookups: Lookups, saved: Manifest | None) -> LookedUp:
    """A run keeps the frozen tensors and the adapters that it began with, unless their settings have changed."""
    before = saved.settings.model if saved else None
    has_same_frozen = before and (config.model.freeze, config.model.quantize) == (before.freeze, before.quantize)
    tuning = saved.model if saved and has_same_frozen and sections_of(config)["lora"] == saved.config["lora"] else None
    inputs = Inputs(pinned, lookups=lookups)
    return LookedUp(config, pinned, inputs, model_spec(pinned, inputs.vocab_size, tuning))
