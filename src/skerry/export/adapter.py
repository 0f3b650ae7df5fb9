"""A checkpoint's adapters as a folder that PEFT loads, on the class that their base declares."""

import logging
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch

from skerry.checkpoint.provenance import GENERATION
from skerry.checkpoint.trained import TrainedModel
from skerry.errors import InputError
from skerry.export.card import write_card
from skerry.export.settings import settings_of, write_json
from skerry.export.tensors import Entries, Entry, write_entries
from skerry.models import peft
from skerry.models.hub import CARD, Source
from skerry.models.tuning import TunedSpec, shortest_patterns
from skerry.parallel.parts import Part

log = logging.getLogger(__name__)


def _module(name: str) -> str:
    return name.rpartition(".")[0]


def _held(model: TrainedModel, name: str) -> torch.Tensor:
    part = Part.whole(torch.empty(model.spec.shapes()[name]))
    model.fill({name: part})
    return part.tensor


def _rows(model: TrainedModel, name: str, tokens: list[int]) -> torch.Tensor:
    return model.tensor(name)[tokens]


def _base_of(model: TrainedModel) -> Source:
    if not model.needs_base:
        log.warning("the run's frozen weights are no published model's, so the adapter names no base.")
        return Source("")
    assert model.record
    return Source(model.moved_base) if model.moved_base else Source(model.record["name"], model.record["revision"])


def check_has_adapter(model: TrainedModel) -> None:
    if not isinstance(model.spec, TunedSpec) or model.spec.lora is None:
        raise InputError(f"{model.saved.path} was trained without LoRA, so it has no adapter. Remove --adapter.")


def export_adapter(model: TrainedModel, folder: Path, dtype: torch.dtype) -> None:
    spec = model.spec
    assert isinstance(spec, TunedSpec)
    assert spec.lora
    shapes = spec.shapes()
    declared = spec.declared_names()
    theirs = {own: name for name, own in declared.items() if own}
    tokens = spec.lora.train_tokens

    # PEFT wants all the tensors of a module that is trained in full, even one that is frozen.
    in_full = {_module(name) for name in spec.untuned.shapes() if spec.trains(name)}
    entries: Entries = {}
    with_rows = {}
    for name in spec.untuned.shapes():
        module = _module(name)
        key = peft.PREFIX + theirs.get(name, name)
        if module in in_full:
            entries[key] = Entry(shapes[name], dtype, partial(_held, model, name))
        if not name.endswith(".weight"):
            continue
        for ending in (peft.DOWN, peft.UP) if module in spec.adapted else ():
            entries[_module(key) + ending] = Entry(
                shapes[module + ending], dtype, partial(_held, model, module + ending)
            )
        if shape := shapes.get(module + peft.ROWS):
            entries[_module(key) + peft.STORED_ROWS] = Entry(shape, dtype, partial(_rows, model, name, tokens))
            with_rows[_module(theirs[name])] = tokens

    base = _base_of(model)
    adapted = [_module(theirs[f"{module}.weight"]) for module in spec.adapted]
    settings = peft.adapter_config(
        base,
        spec.lora.rank,
        spec.lora.alpha,
        model.saved.meta["config"].get("lora", {}).get("dropout", 0.0),
        # PEFT looks for its targets in the whole model, towers too, and not only in the blocks.
        targets=shortest_patterns(adapted, map(_module, declared)),
        in_full={_module(theirs.get(name, name)) for name in spec.untuned.shapes() if spec.trains(name)},
        is_transposed=any(linear.is_transposed for linear in spec.adapted.values()),
    )
    if with_rows:
        settings["trainable_token_indices"] = with_rows
    if spec.head == spec.embedding and spec.trains(spec.head):
        settings |= {"modules_to_save": [*settings["modules_to_save"], "lm_head"], "ensure_weight_tying": True}
        entries[f"{peft.PREFIX}lm_head.weight"] = entries[peft.PREFIX + theirs[spec.head]]

    write_entries(folder / peft.WEIGHTS, entries)
    write_json(folder / peft.CONFIG, settings)
    if model.tokenizer:
        model.tokenizer.save(folder)
    if generation := settings_of(model, model.tokenizer, is_whole=True).generation:
        write_json(folder / GENERATION, generation)
    base_card = None
    with suppress(InputError):  # An adapter needs nothing else of its base.
        base_card = base.file(CARD) if base.name else None
    write_card(folder, model, base_card, is_adapter=True)
