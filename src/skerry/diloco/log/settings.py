"""The settings that islands must agree on."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from pydantic import JsonValue

from skerry.config import Config
from skerry.config.changes import MERGING, model_settings
from skerry.config.optim import Decay

Settings = dict[str, JsonValue]
"""By their config keys, so that a difference can be named. A `diloco` key that was left unset is absent."""

STRUCTURE = ("diloco.inner_steps", "diloco.fragments", "diloco.delay_rule", "diloco.outer")
"""A checkpoint that was written with other values for these starts its rounds afresh."""


def settings_of(
    config: Config, model: Mapping[str, JsonValue], tokenizer: str | None, frozen: str | None = None
) -> Settings:
    """`model` is the spec's description. `tokenizer` and `frozen`, of the unmerged weights, are fingerprints."""
    diloco = config.diloco.model_dump(exclude_none=True)
    return {
        "data.tokenizer": tokenizer or "none",
        **({"the frozen weights' hash": frozen} if frozen else {}),
        **model_settings(model),
        "run.steps": config.run.step_limit,
        "run.tokens": config.run.tokens,
        "run.epochs": config.run.epochs,
        **{f"diloco.{key}": value for key, value in diloco.items() if key.startswith(MERGING)},
    }


def recipe_of(config: Config, data: str) -> Settings:
    """What islands may differ in, and their owners should know of. Defaults are left out. `data` is a fingerprint."""
    optim = config.optim.model_dump(mode="json", include=set(config.optim.changed()) | {"name", "lr"})
    rows = {"data.seq_len": config.data.seq_len, "data.doc_mask": config.data.doc_mask, "run.seed": config.run.seed}
    return {"the data's fingerprint": data[:8], **rows, **{f"optim.{key}": value for key, value in optim.items()}}


@dataclass(frozen=True)
class MergeSettings:
    """Those of the agreed settings that planning reads. `config.diloco` says what each means."""

    steps: int | None
    inner_steps: int
    delay_rule: str
    outer: str
    outer_beta2: float
    outer_weight_decay: float
    outer_end_lr: float
    outer_warmup_rounds: int
    outer_decay_rounds: int
    outer_decay: Decay
    # None leaves these to `defaults`.
    codec: str | None
    coarseness: float | None
    fragments: int | None
    delay: int | None
    outer_lr: float | None
    outer_momentum: float | None
    outer_embedding_scale: float | None

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "MergeSettings":
        given = {field.name: settings.get(f"diloco.{field.name}") for field in fields(cls)}
        return cls(**given | {"steps": settings["run.steps"]})  # type: ignore[arg-type]
