"""The files of a LoRA adapter, as PEFT writes and reads them."""

import math
from collections.abc import Collection
from pathlib import Path

from skerry.errors import InputError
from skerry.models.hub import HUB_ID, HfConfig, ModelSource, Unreachable

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
PREFIX = "base_model.model."
"""Before a tensor's canonical name."""
DOWN = ".lora_A.weight"
UP = ".lora_B.weight"

ROWS = ".token_rows.weight"
"""The changes of some rows of an embedding or a head."""
STORED_ROWS = ".token_adapter.trainable_tokens_delta"
"""PEFT stores the changed rows themselves."""

# Skerry follows these keys, or they have no bearing on what a saved adapter computes. Any other must be unset.
_UNDERSTOOD = (
    *("r", "lora_alpha", "lora_dropout", "use_rslora", "fan_in_fan_out", "trainable_token_indices"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"),
    *("base_model_name_or_path", "revision", "ensure_weight_tying", "task_type", "auto_mapping", "peft_version"),
    *("inference_mode", "megatron_core", "qalora_group_size", "eva_config", "runtime_config"),
)
# Other ways to begin take part of the base's weights into the adapter, or change what it computes.
_PLAIN: dict[str, list[object]] = {
    "peft_type": ["LORA"],
    "bias": ["none"],
    "init_lora_weights": [True, False, "gaussian", "eva", "orthogonal"],
}


def is_adapter(source: ModelSource) -> bool:
    try:
        if source.file("config.json"):
            return False
    except Unreachable:  # With no network the cache may still have the adapter. If not, this error will come again.
        try:
            return source.file(CONFIG) is not None
        except Unreachable:
            return False
    return source.file(CONFIG) is not None


def _config(source: ModelSource) -> HfConfig:
    settings = source.json(CONFIG) if source.folder or HUB_ID.fullmatch(source.name) else None
    if settings is None:
        raise InputError(f"{source.name} has no {CONFIG}. Name a PEFT adapter; `skerry export --adapter` makes one.")
    return settings


def base_of(source: ModelSource) -> ModelSource:
    settings = _config(source)
    base = ModelSource(settings.get("base_model_name_or_path") or "", settings.get("revision"))
    if not base.name or not (base.folder or HUB_ID.fullmatch(base.name)):
        raise InputError(
            f"the adapter {source.name} is for {base.name or 'a model that it does not name'}, which is not here. "
            f"Give that model as model.name, and set lora.adapter = {source.name!r}."
        )
    return base


def weights_of(source: ModelSource) -> Path:
    path = source.file(WEIGHTS)
    if path is None:
        raise InputError(f"{source.name} has no {WEIGHTS}. Save the adapter again, with PEFT's defaults.")
    return path


def _unsupported(settings: HfConfig) -> str | None:
    for key, value in ({"peft_type": None} | settings).items():
        is_plain = value in _PLAIN[key] if key in _PLAIN else key in _UNDERSTOOD or not value
        if not is_plain:
            return key
    return None


def tokens_of(source: ModelSource, module: str) -> list[int]:
    """Whose rows an adapter has, for the module of that name."""
    given = _config(source).get("trainable_token_indices") or []
    if isinstance(given, dict):
        return next((ids for name, ids in given.items() if module.endswith(name)), next(iter(given.values())))
    return given


def unties(source: ModelSource, modules: Collection[str]) -> bool:
    """Whether PEFT gives either of two tied modules a copy of its own."""
    settings = _config(source)
    copied = any(module.endswith(name) for name in settings.get("modules_to_save") or [] for module in modules)
    return copied and not settings.get("ensure_weight_tying")


def lora_settings(source: ModelSource) -> dict[str, object]:
    """The `lora` section that an adapter has. Its tensors say what is trained, whatever patterns chose them."""
    from safetensors import SafetensorError, safe_open

    settings = _config(source)
    if key := _unsupported(settings):
        raise InputError(
            f"the adapter {source.name} has {key} = {settings.get(key)!r}, and Skerry trains plain LoRA only. "
            "Merge it into its base with PEFT, and train that."
        )
    try:
        with safe_open(weights_of(source), "np") as file:
            names = [name_in(key) for key in file.keys()]  # noqa: SIM118
    except SafetensorError as error:
        raise InputError(f"cannot read {weights_of(source)}: {error}. Download it again.") from None
    rows = [name for name in names if name.endswith(STORED_ROWS)]
    rank = settings["r"]
    return {
        "rank": rank,
        # Rank-stabilised LoRA divides by the root of the rank.
        "alpha": settings["lora_alpha"] * (math.sqrt(rank) if settings.get("use_rslora") else 1),
        "targets": sorted({name.partition(".lora_")[0] for name in names if ".lora_" in name}),
        "also_train": [name for name in names if ".lora_" not in name and name not in rows],
        "train_tokens": sorted({token for name in rows for token in tokens_of(source, name.removesuffix(STORED_ROWS))}),
        "dropout": settings.get("lora_dropout") or None,
    }


def name_in(key: str) -> str:
    return key.removeprefix(PREFIX).replace(".base_layer.", ".")


def adapter_config(
    base: ModelSource,
    rank: int,
    alpha: float,
    dropout: float,
    targets: Collection[str],
    in_full: Collection[str],
    is_transposed: bool,
) -> HfConfig:
    """`targets` are as PEFT matches them, and `in_full` names the modules that are trained without an adapter."""
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.name,
        "revision": base.revision,
        "r": rank,
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "lora_dropout": dropout,
        "bias": "none",
        "target_modules": sorted(targets),
        "modules_to_save": sorted(in_full) or None,
        "fan_in_fan_out": is_transposed,
        "inference_mode": True,
    }
