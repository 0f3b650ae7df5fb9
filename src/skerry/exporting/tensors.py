"""The tensors of an export: under the base's keys and in its dtypes, and copied from it where they are untrained."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from skerry.checkpoint.format.tensors import write_tensors
from skerry.checkpoint.load.trained import TrainedModel
from skerry.models.published import Group, Published, Tensors
from skerry.models.tensor_files import Stored
from skerry.models.tuning import has_adapter
from skerry.parallel.mesh import Shape


class LazyTensor(NamedTuple):
    shape: Shape
    dtype: torch.dtype
    read: Callable[[], torch.Tensor]


Entries = dict[str, LazyTensor]


def main_dtype(tensors: Iterable[LazyTensor | Stored]) -> torch.dtype:
    values: Counter[torch.dtype] = Counter()
    for tensor in tensors:
        values[tensor.dtype] += math.prod(tensor.shape) if tensor.dtype.is_floating_point else 0
    return values.most_common(1)[0][0]


def _is_unchanged(model: TrainedModel, name: str, published: Published) -> bool:
    has_grown = name in model.spec.by_token and published.rows(name) != model.spec.vocab_size
    is_changed = name in model.held or name in model.spec.packings or has_adapter(model.spec, name)
    return not is_changed and not has_grown


def model_entries(model: TrainedModel, published: Published | None, dtype: torch.dtype | None) -> Entries:
    """`dtype` takes the place of the one that most of the base has. With no base, that is fp32."""
    spec = model.spec.untuned
    saved = model.saved
    buffers = sorted(model.held - model.spec.shapes().keys())
    shapes = spec.shapes() | {name: saved.shape(f"model/{name}") for name in buffers}
    stored_shapes = {} if published else spec.files.published_shapes(shapes)
    groups = published.groups if published else spec.files.groups(stored_shapes)

    @functools.lru_cache(maxsize=1)  # A group's keys are written one after another.
    def converted(number: int) -> Tensors:
        _, names, converter = groups[number]
        assert converter
        return converter.to_stored({name: model.tensor(name) for name in names})

    def read_converted(number: int, key: str) -> torch.Tensor:
        return converted(number)[key]

    def entry(number: int, group: Group, key: str) -> LazyTensor:
        if published:
            _, shape, own_dtype = published.files.stored[key]
            if all(_is_unchanged(model, name, published) for name in group.names):
                return LazyTensor(shape, own_dtype, partial(published.files.tensor, key))
        else:
            shape = stored_shapes[key]
            own_dtype = saved.dtype(f"model/{group.names[0]}") if group.names[0] in buffers else torch.float32
        if group.converter:
            return LazyTensor(shape, own_dtype, partial(read_converted, number, key))
        (name,) = group.names
        return LazyTensor(shapes[name], own_dtype, partial(model.tensor, name))

    entries = {key: entry(number, group, key) for number, group in enumerate(groups) for key in group.keys}
    if dtype is None:
        return entries
    usual = main_dtype(entries.values())
    for group in groups:
        stays_wide = dtype != torch.float32 and any(map(spec.files.stays_in_fp32, group.names))
        for key in group.keys:
            if entries[key].dtype == usual and not (stays_wide and usual == torch.float32):
                entries[key] = entries[key]._replace(dtype=dtype)
    return entries


def write_entries(path: Path, entries: Entries, metadata: dict[str, str] | None = None) -> None:
    layout = {key: (entry.shape, entry.dtype) for key, entry in entries.items()}
    write_tensors(path, layout, (entry.read().to(entry.dtype) for entry in entries.values()), metadata or {})
