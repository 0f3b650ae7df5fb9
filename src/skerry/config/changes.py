"""Comparing a config with the one that a run was saved with. Both are JSON, as another version may have written one."""

from collections.abc import Mapping
from typing import TypeVar

from skerry.config.diloco import USUAL_ROUND
from skerry.config.schema import Config
from skerry.hashing import digest
from skerry.redaction import redacted

T = TypeVar("T")

Sections = Mapping[str, Mapping[str, object]]

LENGTH = ("run.steps", "run.tokens", "run.epochs")
ORDER = (
    "data.train",
    "data.seq_len",
    "data.pack",
    "data.shuffle_window",
    "data.limit",
    "data.val_fraction",
    "data.columns",
    "data.chat_template",
    "data.chat_date",
    "data.loss_on",
    "data.overlong",
    "data.special_tokens",
    "run.seed",
)
"""The settings to look at for why the data's fingerprint has changed."""
MERGING = ("inner_steps", "outer", "codec", "coarseness", "topk", "fragments", "delay")
"""How the keys of `diloco` begin that islands must agree on."""
_OF_GRPO = tuple(f"objective.{key}" for key in ("rewards", "reward_weights", "group_size", "max_tokens", "temperature"))
_WATCHING = ("optim.max_skipped", "optim.spike_steps", "optim.on_divergence")


def sections_of(config: Config) -> dict[str, dict[str, object]]:
    """As it may be shown and stored."""
    return redacted(config.model_dump(mode="json", exclude_none=True))


def dotted(sections: Mapping[str, Mapping[str, T]]) -> dict[str, T]:
    return {f"{section}.{key}": value for section, keys in sections.items() for key, value in keys.items()}


def by_section(settings: Mapping[str, T]) -> dict[str, dict[str, T]]:
    """The reverse of `dotted`."""
    sections: dict[str, dict[str, T]] = {}
    for key, value in settings.items():
        section, _, name = key.partition(".")
        sections.setdefault(section, {})[name] = value
    return sections


def selected(sections: Sections, keys: tuple[str, ...]) -> dict[str, object]:
    return {key: value for key, value in dotted(sections).items() if key in keys}


def recipe(sections: Sections) -> dict[str, object]:
    """The settings that decide what a model learns from given rows."""
    starts: tuple[str, ...] = ("optim.", "objective.beta", "data.batch_size", "data.doc_mask", "lora.dropout")
    starts += tuple(f"diloco.{start}" for start in MERGING)
    if sections.get("objective", {}).get("name") == "grpo":
        starts += _OF_GRPO
    return {key: value for key, value in dotted(sections).items() if key.startswith(starts) and key not in _WATCHING}


def model_settings(description: Mapping[str, T]) -> dict[str, T]:
    """A model's description by dotted key, without `code_from`: where its code is kept may change."""
    return {
        key if key.startswith("lora.") else f"model.{key}": value
        for key, value in description.items()
        if key != "code_from"
    }


def training_digest(config: Config) -> str:
    """Tells two attempts at a run apart. Defaults are left out, since a later version may have more, or others."""
    sections = sections_of(config)
    model = dotted({"model": sections["model"], "lora": sections["lora"]})
    settings = recipe(sections) | selected(sections, (*ORDER, "data.tokenizer", "checkpoint.init_from")) | model
    defaults = dotted(sections_of(Config())) | {"diloco.inner_steps": USUAL_ROUND}  # Stored digests leave that out.
    return digest({key: value for key, value in settings.items() if value != defaults.get(key)})[:16]


def differences(before: Mapping[str, object], now: Mapping[str, object]) -> list[str]:
    """The details of a key that has changed follow from it, and are left out."""

    def shown(value: object) -> str:
        return "unset" if value is None else repr(value)

    changed = [key for key in {**before, **now} if before.get(key) != now.get(key)]
    return [
        f"{key} was {shown(before.get(key))} and is now {shown(now.get(key))}"
        for key in changed
        if key.rpartition(".")[0] not in changed
    ]
