"""A checkpoint's adapters as a folder that PEFT loads, on the class that their base declares and on its text model."""

import logging
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch

from skerry.checkpoint.load.provenance import GENERATION
from skerry.checkpoint.load.trained import TrainedModel
from skerry.errors import InputError
from skerry.exporting.card import write_card
from skerry.exporting.settings import settings_of, write_json
from skerry.exporting.tensors import Entries, LazyTensor, write_entries
from skerry.models import peft
from skerry.models.hub import CARD, ModelSource
from skerry.models.patterns import shortest_patterns
from skerry.models.tuning import TunedSpec
from skerry.parallel.parts import Part

log = logging.getLogger(__name__)


def _module(name: str) -> str:
    return name.rpartition(".")[0]


def _held(model: TrainedModel, name: str) -> torch.Tensor:
    part = Part.whole(torch.empty(model.spec.shapes()[name]))
    model.fill({name: part})
    return part.tensor


def _stacked_down(model: TrainedModel, name: str) -> torch.Tensor:
    return _held(model, name).flatten(0, 1)


def _stacked_up(model: TrainedModel, name: str) -> torch.Tensor:
    return _held(model, name).permute(1, 2, 0).flatten(1)


def _rows(model: TrainedModel, name: str, tokens: list[int]) -> torch.Tensor:
    return model.tensor(name)[tokens]


def _base_of(model: TrainedModel) -> ModelSource:
    if not model.needs_base:
        log.warning("the run's frozen weights are no published model's, so the adapter names no base.")
        return ModelSource("")
    assert model.record
    return ModelSource(model.moved_base) if model.moved_base else ModelSource(model.record.name, model.record.revision)


def check_has_adapter(model: TrainedModel) -> None:
    if not isinstance(model.spec, TunedSpec) or model.spec.lora is None:
        raise InputError(f"{model.saved.path} was trained without LoRA, so it has no adapter. Remove --adapter.")


def _entries(model: TrainedModel, spec: TunedSpec, names: Mapping[str, str], dtype: torch.dtype) -> Entries:
    """`names` has each of the model's tensors as one of its classes names it."""
    assert spec.lora
    shapes = spec.shapes()
    # PEFT wants all the tensors of a module that is trained in full, even one that is frozen.
    in_full = {_module(name) for name in names if spec.trains(name)}
    entries: Entries = {}
    for name, theirs in names.items():
        module = _module(name)
        key = peft.PREFIX + theirs
        if module in in_full:
            entries[key] = LazyTensor(shapes[name], dtype, partial(_held, model, name))
        down, up = peft.adapter_of(name)
        linear = spec.adapted.get(name)
        if linear and linear.experts:  # PEFT has one wide matrix for all the experts.
            holder = peft.PREFIX + peft.holder_of(theirs, [names[own] for own in spec.adapted])
            ranks = linear.experts * spec.lora.expert_rank
            entries[holder + peft.DOWN] = LazyTensor((ranks, linear.inputs), dtype, partial(_stacked_down, model, down))
            entries[holder + peft.UP] = LazyTensor((linear.outputs, ranks), dtype, partial(_stacked_up, model, up))
        elif linear:
            entries[_module(key) + peft.DOWN] = LazyTensor(shapes[down], dtype, partial(_held, model, down))
            entries[_module(key) + peft.UP] = LazyTensor(shapes[up], dtype, partial(_held, model, up))
        if name != f"{module}.weight":
            continue
        if shape := shapes.get(module + peft.ROWS):
            rows = partial(_rows, model, name, spec.lora.train_tokens)
            entries[_module(key) + peft.STORED_ROWS] = LazyTensor(shape, dtype, rows)
    return entries


def _shared_ending(one: str, other: str) -> str:
    """Of two modules' names, in whole parts."""
    parts = one.split(".")
    endings = (".".join(parts[first:]) for first in range(len(parts)))
    return next((ending for ending in endings if f".{other}".endswith(f".{ending}")), other)


def export_adapter(model: TrainedModel, folder: Path, dtype: torch.dtype) -> None:
    """Where the two classes name a tensor differently it is there twice, since each would miss the other's name."""
    spec = model.spec
    assert isinstance(spec, TunedSpec)
    assert spec.lora
    declared = spec.files.declared_names()
    own_names = {name: name for name in spec.untuned.shapes()}
    their_names = own_names | {own: name for name, own in declared.items() if own}

    entries = _entries(model, spec, their_names, dtype)
    if misread := spec.files.misread_by_peft([peft.name_in(key) for key in entries if key.endswith(peft.DOWN)]):
        raise InputError(
            f"PEFT would rename {misread[0]} as it loads the adapter, and then leave it out. "
            "Remove --adapter, to export the merged model."
        )
    entries |= _entries(model, spec, own_names, dtype)

    def in_both(names: Iterable[str]) -> set[str]:
        return {_module(spelt) for name in names for spelt in (name, their_names[name])}

    base = _base_of(model)
    linears = {name: linear for name, linear in spec.adapted.items() if not linear.experts}
    stacks = sorted({spelt for name in spec.adapted.keys() - linears.keys() for spelt in (name, their_names[name])})
    settings = peft.adapter_config(
        base,
        spec.lora.rank,
        spec.lora.alpha,
        0.0 if stacks else model.saved.manifest.settings.lora.dropout or 0.0,  # PEFT refuses dropout with stacks.
        # PEFT looks for its targets in the whole model, towers and stacks too, and not only among the blocks' layers.
        targets=shortest_patterns(in_both(linears), [*map(_module, [*declared, *own_names]), *spec.stacks()]),
        in_full=in_both(filter(spec.trains, own_names)),
        is_transposed=any(linear.is_transposed for linear in linears.values()),
    )
    if stacks:
        endings = sorted({".".join(stack.split(".")[-2:]) for stack in stacks})
        settings |= {"target_parameters": stacks, "rank_pattern": dict.fromkeys(endings, spec.lora.expert_rank)}
    if with_rows := [name for name in own_names if name.endswith(".weight") and spec.trains(_module(name) + peft.ROWS)]:
        modules = [_shared_ending(_module(name), _module(their_names[name])) for name in with_rows]
        settings["trainable_token_indices"] = dict.fromkeys(modules, spec.lora.train_tokens)
    if spec.head == spec.embedding and spec.trains(spec.head):
        settings |= {"modules_to_save": [*settings["modules_to_save"], "lm_head"], "ensure_weight_tying": True}
        entries[f"{peft.PREFIX}lm_head.weight"] = entries[peft.PREFIX + spec.head]

    metadata = {peft.BASE_FORMAT: spec.quantization.format} if spec.quantization else {}
    write_entries(folder / peft.WEIGHTS, entries, metadata)
    write_json(folder / peft.CONFIG, settings)
    if model.tokenizer:
        model.tokenizer.save(folder)
    if generation := settings_of(model, model.tokenizer, is_whole=True).generation:
        write_json(folder / GENERATION, generation)
    base_card = None
    with suppress(InputError):  # An adapter needs nothing else of its base.
        base_card = base.file(CARD) if base.name else None
    write_card(folder, model, base_card, is_adapter=True)
