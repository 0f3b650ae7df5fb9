"""An export's `config.json` and `generation_config.json`: the base's, but for the values that training made untrue."""

import copy
import json
from pathlib import Path
from typing import NamedTuple

import torch

from skerry.checkpoint.load.trained import TrainedModel
from skerry.data.tokens.tokenizer import Tokenizer
from skerry.models.hub import HfConfig
from skerry.models.quantized.published import without_quantization

# transformers 5 reads the first, and 4 the second.
_DTYPE_KEYS = ("dtype", "torch_dtype")
# Other kinds of RoPE work their frequencies out from `max_position_embeddings`.
_ROPES_OF_ANY_LENGTH = ("default", "linear", "llama3")


class ExportedConfigs(NamedTuple):
    config: HfConfig
    generation: HfConfig | None


def stop_ids(settings: HfConfig | None) -> list[int]:
    settings = settings or {}
    ids = settings.get("eos_token_id", (settings.get("text_config") or {}).get("eos_token_id"))
    return [ids] if isinstance(ids, int) else list(ids or [])


def _rope_types(text: HfConfig) -> set[str]:
    rope = text.get("rope_scaling") or text.get("rope_parameters") or {}
    by_layer_type = [own for own in rope.values() if isinstance(own, dict)]
    return {own.get("rope_type") or own.get("type") or "default" for own in by_layer_type or [rope]}


def _lengthen(text: HfConfig, seq_len: int) -> None:
    """Servers refuse a prompt beyond this length."""
    known = text.get("max_position_embeddings", 0 if text.get("model_type") == "llama" else seq_len)
    if isinstance(known, int) and known < seq_len and _rope_types(text) <= set(_ROPES_OF_ANY_LENGTH):
        text["max_position_embeddings"] = seq_len


def _has_other_ends(used: Tokenizer, own: Tokenizer | None, stops: list[int]) -> bool:
    if own and (own.bos_id, own.eos_id) == (used.bos_id, used.eos_id):
        return False
    return used.eos_id not in stops


def settings_of(model: TrainedModel, own: Tokenizer | None, is_whole: bool) -> ExportedConfigs:
    """`own` is the base's tokenizer. `is_whole` is as for `ModelSpec.export_config`."""
    record = model.record
    published = without_quantization(record.config) if record else None
    config = copy.deepcopy(model.spec.files.export_config(published, is_whole))
    generation = copy.deepcopy(record.generation) if record else None
    text = config.get("text_config") or config
    _lengthen(text, model.saved.manifest.settings.data.seq_len)

    used = model.tokenizer
    if used and _has_other_ends(used, own, stop_ids(generation) + stop_ids(config)):
        for settings in (config, text, generation or {}):
            settings |= {"bos_token_id": used.bos_id, "eos_token_id": used.eos_id}
    end_of_turn = model.provenance.end_of_turn
    if end_of_turn is not None and end_of_turn not in (stops := stop_ids(generation) or stop_ids(config)):
        generation = generation or {key: text[key] for key in ("bos_token_id", "pad_token_id") if key in text}
        generation["eos_token_id"] = [*stops, end_of_turn]
        config["eos_token_id"] = list(dict.fromkeys([*stop_ids(config), end_of_turn]))
        if not model.spec.files.accepts(config):  # Some take only one.
            config["eos_token_id"] = end_of_turn
    return ExportedConfigs(config, generation)


def with_dtype(settings: HfConfig, dtype: torch.dtype) -> HfConfig:
    name = str(dtype).removeprefix("torch.")
    changed = settings | dict.fromkeys(_DTYPE_KEYS, name)
    for key, inner in settings.items():
        if isinstance(inner, dict):
            changed[key] = inner | {own: name for own in _DTYPE_KEYS if inner.get(own)}
    return changed


def write_json(path: Path, value: HfConfig) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")
