"""The files of a LoRA adapter, as PEFT writes and reads them."""

import logging
import math
from collections.abc import Collection
from pathlib import Path

from skerry.errors import InputError
from skerry.models.hub import HUB_ID, HfConfig, Source, Unreachable

log = logging.getLogger(__name__)

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
PREFIX = "base_model.model."
"""Before a tensor's canonical name."""
DOWN = ".lora_A.weight"
UP = ".lora_B.weight"

# Each of these, when set, makes an adapter compute something else than scale * B @ A.
_VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "alora_invocation_tokens", "arrow_config"),
    *("rank_pattern", "alpha_pattern", "layer_replication", "target_parameters", "trainable_token_indices"),
)
# These take part of the base's weights into the adapter, so that it fits only a base from which that is gone.
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


def is_adapter(source: Source) -> bool:
    try:
        if source.file("config.json"):
            return False
    except Unreachable:  # With no network the cache may still have the adapter. If not, this error will come again.
        try:
            return source.file(CONFIG) is not None
        except Unreachable:
            return False
    return source.file(CONFIG) is not None


def _config(source: Source) -> HfConfig:
    settings = source.json(CONFIG) if source.folder or HUB_ID.fullmatch(source.name) else None
    if settings is None:
        raise InputError(f"{source.name} has no {CONFIG}. Name a PEFT adapter; `skerry export --adapter` makes one.")
    return settings


def base_of(source: Source) -> Source:
    settings = _config(source)
    base = Source(settings.get("base_model_name_or_path") or "", settings.get("revision"))
    if not base.name or not (base.folder or HUB_ID.fullmatch(base.name)):
        raise InputError(
            f"the adapter {source.name} is for {base.name or 'a model that it does not name'}, which is not here. "
            f"Give that model as model.name, and set lora.adapter = {source.name!r}."
        )
    return base


def weights_of(source: Source) -> Path:
    path = source.file(WEIGHTS)
    if path is None:
        raise InputError(f"{source.name} has no {WEIGHTS}. Save the adapter again, with PEFT's defaults.")
    return path


def _unsupported(settings: HfConfig) -> str | None:
    if settings.get("peft_type") != "LORA":
        return "peft_type"
    if settings.get("bias", "none") != "none":
        return "bias"
    if str(settings.get("init_lora_weights")).startswith(_CHANGES_THE_BASE):
        return "init_lora_weights"
    return next((key for key in _VARIANTS if settings.get(key)), None)


def lora_settings(source: Source) -> dict[str, object]:
    """The `lora` section that an adapter has. Its tensors say what is trained, whatever patterns chose them."""
    from safetensors import SafetensorError, safe_open

    settings = _config(source)
    if key := _unsupported(settings):
        raise InputError(
            f"the adapter {source.name} has {key} = {settings.get(key)!r}, and Skerry trains plain LoRA only. "
            "Merge it into its base with PEFT, and train that."
        )
    if settings.get("lora_dropout"):
        log.info("The adapter was trained with dropout. It goes on without.")
    try:
        with safe_open(weights_of(source), "np") as file:
            names = [name_in(key) for key in file.keys()]  # noqa: SIM118
    except SafetensorError as error:
        raise InputError(f"cannot read {weights_of(source)}: {error}. Download it again.") from None
    rank = settings["r"]
    return {
        "rank": rank,
        # Rank-stabilised LoRA divides by the root of the rank.
        "alpha": settings["lora_alpha"] * (math.sqrt(rank) if settings.get("use_rslora") else 1),
        "targets": sorted({name.partition(".lora_")[0] for name in names if ".lora_" in name}),
        "also_train": [name for name in names if ".lora_" not in name],
    }


def name_in(key: str) -> str:
    return key.removeprefix(PREFIX).replace(".base_layer.", ".")


def adapter_config(
    base: Source, rank: int, alpha: float, targets: Collection[str], in_full: Collection[str], is_transposed: bool
) -> HfConfig:
    """`targets` are as PEFT matches them, and `in_full` names the modules that are trained without an adapter."""
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.name,
        "revision": base.revision,
        "r": rank,
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": sorted(targets),
        "modules_to_save": sorted(in_full) or None,
        "fan_in_fan_out": is_transposed,
        "inference_mode": True,
    }
