"""A checkpoint's model as a folder that `transformers` loads."""

import json
import logging
import math
import shutil
from fnmatch import fnmatch
from pathlib import Path

import torch
from huggingface_hub import split_state_dict_into_shards_factory

from skerry.checkpoint.load.provenance import GENERATION
from skerry.checkpoint.load.trained import TrainedModel
from skerry.data.tokens import tokenizer_files
from skerry.data.tokens.tokenizer import Tokenizer, load_tokenizer
from skerry.errors import InputError
from skerry.exporting.card import write_card
from skerry.exporting.settings import settings_of, with_dtype, write_json
from skerry.exporting.tensors import Entries, main_dtype, model_entries, write_entries
from skerry.models.hub import CARD, ModelSource
from skerry.models.published import Published

log = logging.getLogger(__name__)


def _write_weights(folder: Path, entries: Entries, shard_bytes: float) -> None:
    """A tensor of more than `shard_bytes` gets a file to itself."""
    split = split_state_dict_into_shards_factory(
        entries,
        get_storage_size=lambda entry: math.prod(entry.shape) * entry.dtype.itemsize,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=int(shard_bytes),
    )
    for file, keys in split.filename_to_tensors.items():
        write_entries(folder / file, {key: entries[key] for key in keys})
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        write_json(folder / "model.safetensors.index.json", index)


def _tokenizer_of(base: ModelSource) -> Tokenizer | None:
    try:
        return load_tokenizer(base.name, base.revision)
    except InputError:
        return None


def _from_base(model: TrainedModel) -> tuple[dict[str, Path], Published | None]:
    """Its other files, and its tensors. A checkpoint that has all the weights does without, if it must."""
    if model.record is None:
        return {}, None
    is_pretrained = model.saved.manifest.settings.model.pretrained
    try:
        return model.base.side_files(), model.published if is_pretrained or model.needs_base else None
    except InputError as reason:
        if model.needs_base or model.moved_base:
            raise
        log.warning("%s Without it, the export lacks that model's other files and any tensors beside its own.", reason)
        return {}, None


def _write_side_files(folder: Path, files: dict[str, Path], own: Tokenizer | None, used: Tokenizer | None) -> None:
    """The base's `files`, of which those of its `own` tokenizer give way to one that the run `used` instead."""
    replaced: list[str] = []
    has_other_tokens = used is not None and (own is None or own.fingerprint != used.fingerprint)
    # A tokenizer that was saved with a token store may have lost its template on the way.
    has_other_templates = used is not None and bool(used.templates) and (own is None or own.templates != used.templates)
    if has_other_tokens:
        replaced += tokenizer_files.VOCABULARY_FILES
    if has_other_templates:
        replaced += tokenizer_files.TEMPLATE_FILES
    for name, path in files.items():
        if not any(fnmatch(name, pattern) for pattern in replaced):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, folder / name)

    settings = folder / "tokenizer_config.json"
    if used and has_other_tokens:
        used.with_templates(used.templates or (own.templates if own else {})).save(folder)
    elif used and has_other_templates:
        before = json.loads(settings.read_bytes()) if settings.exists() else {}
        write_json(settings, tokenizer_files.with_templates(before, used.templates))
    if used and has_other_templates and used.templates.keys() == {"default"}:
        (folder / tokenizer_files.TEMPLATE).write_text(used.templates["default"], encoding="utf-8")


def export_model(model: TrainedModel, folder: Path, dtype: torch.dtype | None, shard_bytes: float) -> None:
    """Holds one tensor at a time, or those that the base stores apart and `transformers` joins."""
    files, published = _from_base(model)
    own = _tokenizer_of(model.base) if files else None
    entries = model_entries(model, published, dtype)
    settings, generation = settings_of(model, own, is_whole=published is not None)
    if published is None or main_dtype(entries.values()) != main_dtype(published.files.stored.values()):
        settings = with_dtype(settings, main_dtype(entries.values()))
    write_card(folder, model, files.pop(CARD, None), is_adapter=False)
    _write_side_files(folder, files, own, model.tokenizer)
    _write_weights(folder, entries, shard_bytes)
    write_json(folder / "config.json", settings)
    if generation is not None:
        write_json(folder / GENERATION, generation)
