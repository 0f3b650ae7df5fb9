"""A checkpoint's model as a folder that `transformers` loads, or its adapters as one that PEFT does."""

import json
import logging
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path

import torch

from skerry.checkpoint import export_settings
from skerry.checkpoint.export_tensors import Entries, adapter_entries, main_dtype, model_entries
from skerry.checkpoint.files import write_tensors
from skerry.checkpoint.provenance import GENERATION
from skerry.checkpoint.trained import TrainedModel
from skerry.data import tokenizer_files
from skerry.data.tokenizer import Tokenizer, load_tokenizer
from skerry.errors import InputError, RunError
from skerry.models import peft
from skerry.models.hub import HfConfig, Source
from skerry.models.published import Published
from skerry.models.tuning import TunedSpec

log = logging.getLogger(__name__)


def _write_json(path: Path, value: HfConfig) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def _write_file(path: Path, entries: Entries) -> None:
    layout = {key: (entry.shape, entry.dtype) for key, entry in entries.items()}
    write_tensors(path, layout, (entry.read().to(entry.dtype) for entry in entries.values()), {})


def _write_weights(folder: Path, entries: Entries, shard_bytes: float) -> None:
    """A tensor of more than `shard_bytes` gets a file to itself."""
    shards: list[Entries] = []
    sizes = {key: math.prod(entry.shape) * entry.dtype.itemsize for key, entry in entries.items()}
    room = -1.0
    for key, size in sizes.items():
        if size > room:
            shards.append({})
            room = shard_bytes
        shards[-1][key] = entries[key]
        room -= size
    if len(shards) == 1:
        _write_file(folder / "model.safetensors", entries)
        return
    where: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        _write_file(folder / file, shard)
        where |= dict.fromkeys(shard, file)
    index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": where}
    _write_json(folder / "model.safetensors.index.json", index)


@contextmanager
def _new_folder(out: Path) -> Iterator[Path]:
    """It appears whole, or not at all."""
    partial = out.resolve().with_name(f".{out.resolve().name}.{os.getpid()}")
    try:
        partial.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}. Choose another --out.") from None
    try:
        yield partial
        partial.rename(out)
    except OSError as error:
        raise RunError(f"cannot write {out}: {error.strerror}.") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _tokenizer_of(base: Source) -> Tokenizer | None:
    try:
        return load_tokenizer(base.name, base.revision)
    except InputError:
        return None


def _from_base(model: TrainedModel) -> tuple[dict[str, Path], Published | None]:
    """Its other files, and its tensors. A checkpoint that has all the weights does without, if it must."""
    if model.record is None:
        return {}, None
    is_pretrained = model.saved.meta["config"]["model"].get("pretrained", True)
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
        _write_json(settings, tokenizer_files.with_templates(before, used.templates))
    if used and has_other_templates and used.templates.keys() == {"default"}:
        (folder / tokenizer_files.TEMPLATE).write_text(used.templates["default"], encoding="utf-8")


def _check_empty(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not empty. Choose a new folder for --out.")


def export_model(model: TrainedModel, out: Path, dtype: torch.dtype | None, shard_bytes: float) -> None:
    """Holds one tensor at a time, or those that the base stores apart and `transformers` joins."""
    _check_empty(out)
    files, published = _from_base(model)
    own = _tokenizer_of(model.base) if files else None
    entries = model_entries(model, published, dtype)
    settings, generation = export_settings.settings_of(model, own, is_whole=published is not None)
    if published is None or main_dtype(entries.values()) != main_dtype(published.files.stored.values()):
        settings = export_settings.with_dtype(settings, main_dtype(entries.values()))
    with _new_folder(out) as folder:
        _write_side_files(folder, files, own, model.tokenizer)
        _write_weights(folder, entries, shard_bytes)
        _write_json(folder / "config.json", settings)
        if generation is not None:
            _write_json(folder / GENERATION, generation)


def export_adapter(model: TrainedModel, out: Path, dtype: torch.dtype | None) -> None:
    _check_empty(out)
    spec = model.spec
    if not isinstance(spec, TunedSpec) or spec.lora is None:
        raise InputError(f"{model.saved.path} was trained without LoRA, so it has no adapter. Remove --adapter.")
    if model.needs_base:
        assert model.record
        base = Source(model.moved_base) if model.moved_base else Source(model.record["name"], model.record["revision"])
    else:
        base = Source("")
        log.warning("the run's frozen weights are no published model's, so the adapter names no base.")
    in_full = {name.rpartition(".")[0] for name in spec.untuned.shapes() if spec.trains(name)}
    is_transposed = any(linear.is_transposed for linear in spec.adapted.values())
    settings = peft.adapter_config(
        base, spec.lora.rank, spec.lora.alpha, spec.adapted_patterns(), in_full, is_transposed
    )
    entries = adapter_entries(model, in_full, dtype or torch.float32)
    if spec.head == spec.embedding and spec.trains(spec.head):
        settings |= {"modules_to_save": [*settings["modules_to_save"], "lm_head"], "ensure_weight_tying": True}
        entries[f"{peft.PREFIX}lm_head.weight"] = entries[peft.PREFIX + spec.head]
    with _new_folder(out) as folder:
        _write_file(folder / peft.WEIGHTS, entries)
        _write_json(folder / peft.CONFIG, settings)
        if model.tokenizer:
            model.tokenizer.save(folder)
        if generation := export_settings.settings_of(model, model.tokenizer, is_whole=True).generation:
            _write_json(folder / GENERATION, generation)
