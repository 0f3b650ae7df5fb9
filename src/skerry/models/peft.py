"""The files of a LoRA adapter, as PEFT writes and reads them."""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from skerry.errors import InputError
from skerry.models.hub import HUB_ID, HfConfig, ModelSource, Unreachable

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
PREFIX = "base_model.model."
"""Before a tensor's canonical name."""
DOWN = ".lora_A.weight"
UP = ".lora_B.weight"
BASE_FORMAT = "skerry.quantize"
"""In the metadata of its weights, since PEFT warns of any key in its config that it does not know."""
_STACKS = ("gate_up_proj", "up_proj", "down_proj")
"""In the order in which a module of experts has them."""

ROWS = ".token_rows.weight"
"""The changes of some rows of an embedding or a head."""
STORED_ROWS = ".token_adapter.trainable_tokens_delta"
"""PEFT stores the changed rows themselves."""

# Skerry follows these keys, or they have no bearing on what a saved adapter computes. Any other must be unset.
_UNDERSTOOD = (
    *("r", "lora_alpha", "lora_dropout", "use_rslora", "fan_in_fan_out", "trainable_token_indices"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"),
    *("base_model_name_or_path", "revision", "ensure_weight_tying", "task_type", "auto_mapping", "peft_version"),
    *("target_parameters", "rank_pattern", "alpha_pattern"),
    *("inference_mode", "megatron_core", "qalora_group_size", "eva_config", "runtime_config"),
)
# Other ways to begin take part of the base's weights into the adapter, or change what it computes.
_PLAIN: dict[str, list[object]] = {
    "peft_type": ["LORA"],
    "bias": ["none"],
    "init_lora_weights": [True, False, "gaussian", "eva", "orthogonal"],
}


def adapter_of(weight: str) -> tuple[str, str]:
    """The names of a tensor's A and B. For a linear layer's weight they are PEFT's."""
    module, _, name = weight.rpartition(".")
    return f"{module}.lora_A.{name}", f"{module}.lora_B.{name}"


def holder_of(stack: str, adapted: Collection[str]) -> str:
    """The module in which PEFT keeps a stack's A and B. It wraps the experts' module once for each adapted stack."""
    module, _, name = stack.rpartition(".")
    later = [own for own in _STACKS[_STACKS.index(name) + 1 :] if f"{module}.{own}" in adapted]
    return module + ".base_layer" * len(later)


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


class StackAdapter(NamedTuple):
    holder: str
    """The start of its keys."""
    rank: int
    scale: float


def _by_pattern(settings: HfConfig, key: str, name: str) -> Any:
    """A layer's entry in `rank_pattern` or `alpha_pattern`, if it has one."""
    patterns = settings.get(key) or {}
    return next((value for pattern, value in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", name)), None)


def _alpha_for(settings: HfConfig, alpha: float, rank: int) -> float:
    """Rank-stabilised LoRA divides by the root of the rank."""
    return alpha * (math.sqrt(rank) if settings.get("use_rslora") else 1)


def stack_adapters(source: ModelSource, keys: Collection[str]) -> dict[str, StackAdapter]:
    """By the name of the stack. `keys` are those of the adapter's file."""
    settings = _config(source)
    targets = settings.get("target_parameters") or []
    modules = {name_in(key).removesuffix(DOWN) for key in keys if key.endswith(DOWN)}
    candidates = [f"{module}.{name}" for module in sorted(modules) for name in _STACKS if module.endswith("experts")]
    stacks = [stack for stack in candidates if any(f".{stack}".endswith(f".{target}") for target in targets)]
    adapters = {}
    for stack in stacks:
        rank = _by_pattern(settings, "rank_pattern", stack) or settings["r"]
        alpha = _by_pattern(settings, "alpha_pattern", stack) or settings["lora_alpha"]
        adapters[stack] = StackAdapter(
            PREFIX + holder_of(stack, stacks), rank, _alpha_for(settings, alpha, rank) / rank
        )
    return adapters


def keys_beside(stacks: Mapping[str, StackAdapter], keys: Iterable[str]) -> list[str]:
    of_stacks = {own.holder + ending for own in stacks.values() for ending in (DOWN, UP)}
    return [key for key in keys if key not in of_stacks]


def _refuse(source: ModelSource, key: str) -> NoReturn:
    raise InputError(
        f"the adapter {source.name} has {key} = {_config(source).get(key)!r}, and Skerry trains plain LoRA only. "
        "Merge it into its base with PEFT, and train that."
    )


def _header(source: ModelSource) -> tuple[list[str], dict[str, str]]:
    """The keys and the metadata of its weights."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(weights_of(source), "np") as file:
            return list(file.keys()), file.metadata() or {}
    except SafetensorError as error:
        raise InputError(f"cannot read {weights_of(source)}: {error}. Download it again.") from None


def rounding_of(source: ModelSource) -> str | None:
    """The `model.quantize` that it was trained with. A base of any other format is published that way."""
    format = _header(source)[1].get(BASE_FORMAT)
    return format if format in ("nf4", "int8") else None


def lora_settings(source: ModelSource) -> dict[str, object]:
    """The `lora` section that an adapter has. Its tensors say what is trained, whatever patterns chose them."""
    settings = _config(source)
    if key := _unsupported(settings):
        _refuse(source, key)
    keys, _ = _header(source)
    stacks = stack_adapters(source, keys)
    names = [name_in(key) for key in keys_beside(stacks, keys)]
    linears = {name.partition(".lora_")[0] for name in names if ".lora_" in name}
    for key in ("rank_pattern", "alpha_pattern"):
        if any(_by_pattern(settings, key, linear) for linear in linears):
            _refuse(source, key)
    rows = [name for name in names if name.endswith(STORED_ROWS)]
    return {
        "rank": settings["r"],
        "alpha": _alpha_for(settings, settings["lora_alpha"], settings["r"]),
        "targets": sorted({*linears, *stacks}),
        "expert_rank": max((own.rank for own in stacks.values()), default=None),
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
