"""The settings that islands must agree on."""

from collections.abc import Mapping
from typing import Any

from pydantic import JsonValue

from skerry.config import Config
from skerry.config.changes import MERGING, by_section, model_settings
from skerry.config.diloco import DilocoConfig

Settings = dict[str, JsonValue]
"""By their config keys, so that a difference can be named. A `diloco` key that was left unset is absent."""

STRUCTURE = ("diloco.fragments", "diloco.delay_rule", "diloco.outer")
"""A checkpoint that was written with other values for these starts its rounds afresh."""


BASE_MODEL = "the base model"
IDENTITY = (BASE_MODEL, "the data's fingerprint", "run.seed")
"""The keys of a recipe that tell one experiment from another."""
REWARDS = "objective.rewards"
_REFERENCE = "the hash of DPO's reference (from model.name, lora.adapter and checkpoint.init_from)"


def settings_of(
    config: Config,
    model: Mapping[str, JsonValue],
    tokenizer: str | None,
    frozen: str | None = None,
    reference: str | None = None,
    rewards: str | None = None,
) -> Settings:
    """`model` is the spec's description. The rest are fingerprints, as `Provenance` and `Reward` have them."""
    diloco = config.diloco.model_dump(exclude_none=True)
    is_grpo = config.objective.name == "grpo"
    return {
        "data.tokenizer": tokenizer or "none",
        **({"the frozen weights' hash": frozen} if frozen else {}),
        **model_settings(model),
        "objective.name": "grpo" if is_grpo else None,  # Earlier runs of the others did not record it.
        **({REWARDS: rewards} if is_grpo else {}),
        "objective.beta": config.objective.beta,  # It is unset unless the objective is DPO.
        **({_REFERENCE: reference} if config.objective.beta else {}),
        "run.steps": config.run.step_limit,
        "run.tokens": config.run.tokens,
        "run.epochs": config.run.epochs,
        **{f"diloco.{key}": value for key, value in diloco.items() if key.startswith(MERGING)},
    }


def recipe_of(config: Config, data: str, first_weights: str | None) -> Settings:
    """What islands may differ in, and their owners should know of. Defaults are left out.

    `data` and `first_weights` are fingerprints. Weights that are drawn from the seed have none.
    """
    optim = config.optim.model_dump(mode="json", include=set(config.optim.changed()) | {"name", "lr"})
    return {
        BASE_MODEL: first_weights[:8] if first_weights else "random",
        "run.seed": config.run.seed,
        "data.seq_len": config.data.seq_len,
        "the data's fingerprint": data[:8],
        "data.doc_mask": config.data.doc_mask,
        **{f"optim.{key}": value for key, value in optim.items()},
    }


def recipe_differences(own: Settings, founders: Settings) -> list[str]:
    return [key for key in own | founders if own.get(key) != founders.get(key)]


def contrast(key: str, own: Settings, theirs: Settings) -> str:
    here, there = (repr(recipe[key]) if key in recipe else "the default" for recipe in (own, theirs))
    return f"{key} is {here} here and {there} there"


def merging_of(settings: Mapping[str, Any]) -> DilocoConfig:
    """The agreed keys of the `diloco` section. Those that each island sets for itself have their defaults."""
    return DilocoConfig.model_construct(**by_section(settings)["diloco"])
