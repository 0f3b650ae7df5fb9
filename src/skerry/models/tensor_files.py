"""Reading tensors, or boxes of them, from safetensors files and torch's own."""

import zipfile
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from skerry.errors import InputError
from skerry.parallel.mesh import Box, Shape
from skerry.parallel.parts import Part


class Stored(NamedTuple):
    path: Path
    shape: Shape
    dtype: torch.dtype


class TensorFiles:
    """A file is open only while a tensor is read from it, as mapped pages count as the process's memory."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.stored: dict[str, Stored] = {}
        for path in paths:
            with _opened(path) as (keys, view):
                for key in keys:
                    self.stored[key] = _describe(path, view(key))

    def fill(self, key: str, part: Part) -> None:
        """Reads only the part's box."""
        stored = self.stored[key]
        with _opened(stored.path) as (_, view):
            part.fill_from(view(key), Box.whole(stored.shape))

    def tensor(self, key: str) -> torch.Tensor:
        stored = self.stored[key]
        whole = Part.whole(torch.empty(stored.shape, dtype=stored.dtype))
        self.fill(key, whole)
        return whole.tensor


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Collection[str], Callable[[str], Any]]]:
    """A file's keys, and a function from a key to something that slices as its tensor does."""
    if path.suffix == ".bin":
        tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))  # It runs no code.
        yield tensors.keys(), tensors.__getitem__
        return
    try:
        with safe_open(path, "pt") as file:
            # A scalar cannot be sliced.
            yield (
                file.keys(),
                lambda key: file.get_slice(key) if file.get_slice(key).get_shape() else file.get_tensor(key),
            )
    except SafetensorError as error:
        raise InputError(f"cannot read {path}: {error}. Download it again.") from None


def _describe(path: Path, view: Any) -> Stored:
    if isinstance(view, torch.Tensor):
        return Stored(path, tuple(view.shape), view.dtype)
    return Stored(path, tuple(view.get_shape()), view[:0].dtype)
