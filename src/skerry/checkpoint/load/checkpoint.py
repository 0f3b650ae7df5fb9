"""Reading a checkpoint into any layout. It is safetensors and JSON, so loading one runs no code."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open

from skerry.checkpoint.format.manifest import MANIFEST, Manifest
from skerry.checkpoint.format.tensors import DTYPES, SHARDING
from skerry.checkpoint.history import folder
from skerry.checkpoint.history.catalogue import step_of, survey
from skerry.errors import Damaged, InputError
from skerry.parallel.mesh import Box, Shape
from skerry.parallel.parts import Part

log = logging.getLogger(__name__)
_DTYPE_NAMED = {name: dtype for dtype, name in DTYPES.items()}


class _StoredBox(NamedTuple):
    """One box of a tensor, and where it is stored."""

    file: Path
    key: str
    box: Box
    dtype: torch.dtype


def _tensor_name(key: str) -> str:
    """In a key, `@` and what follows only keep boxes of one tensor apart."""
    return key.partition("@")[0]


def _pieces_in(path: Path) -> list[_StoredBox]:
    pieces = []
    with safe_open(path, "pt") as file:
        places = json.loads(file.metadata()[SHARDING])
        for key, place in places.items():
            offset = tuple(place["saved_offsets"])
            view = file.get_slice(key)
            pieces.append(_StoredBox(path, key, Box(offset, tuple(view.get_shape())), _DTYPE_NAMED[view.get_dtype()]))
    return pieces


class Checkpoint:
    """A checkpoint that has been verified."""

    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path = path
        self.manifest = manifest
        self.step = manifest.step
        self._pieces: dict[str, list[_StoredBox]] = {}
        for name in manifest.files:
            if name.endswith(".safetensors"):
                for piece in _pieces_in(path / name):
                    self._pieces.setdefault(_tensor_name(piece.key), []).append(piece)

    def names(self, prefix: str) -> list[str]:
        """The tensors under a prefix, without it."""
        return [name.removeprefix(prefix) for name in self._pieces if name.startswith(prefix)]

    def shape(self, name: str) -> Shape:
        """A whole tensor's shape: how far its pieces reach along each dimension."""
        corners = []
        for piece in self._pieces[name]:
            corners.append([start + length for start, length in zip(piece.box.offset, piece.box.shape, strict=True)])
        return tuple(max(ends) for ends in zip(*corners, strict=True))

    def dtype(self, name: str) -> torch.dtype:
        return self._pieces[name][0].dtype

    def fill(self, parts: Mapping[str, Part]) -> None:
        """Reads only what overlaps each part, and opens each file once."""
        reads_by_file: dict[Path, list[tuple[Part, _StoredBox]]] = {}
        for key, part in parts.items():
            for piece in self._covering(key, part.box):
                reads_by_file.setdefault(piece.file, []).append((part, piece))

        for path, reads in reads_by_file.items():
            with safe_open(path, "pt") as file:
                for part, piece in reads:
                    # A scalar cannot be sliced.
                    stored = file.get_slice(piece.key) if piece.box.shape else file.get_tensor(piece.key)
                    part.fill_from(stored, piece.box)

    def _covering(self, key: str, box: Box) -> list[_StoredBox]:
        """The pieces that together hold a box of a tensor."""
        pieces = []
        covered = 0
        for piece in self._pieces.get(_tensor_name(key), []):
            if overlap := box.overlap(piece.box):
                pieces.append(piece)
                covered += overlap.numel
        if covered != box.numel:
            raise InputError(f"{self.path} lacks {key}, or has it in another shape.")
        return pieces

    def weights_key(self, name: str) -> str:
        """Where a tensor of the model is: among the global weights, for a DiLoCo run."""
        global_key = f"diloco/global/{name}"
        return global_key if global_key in self._pieces else f"model/{name}"

    def weights(self, name: str) -> torch.Tensor:
        """A whole tensor of the model, on the CPU."""
        key = self.weights_key(name)
        part = Part.whole(torch.empty(self.shape(key), dtype=self.dtype(key)))
        self.fill({key: part})
        return part.tensor


class _Recency(NamedTuple):
    """How far on a checkpoint is, among those of several islands."""

    rolled_back_at: float
    run_tokens: float
    step: int


def _living_in(home: Path) -> dict[Path, _Recency]:
    """One whose manifest is damaged may be living, so it is among them."""
    shelf = folder.Folder(home)
    if not shelf.steps():
        return {}
    found = survey(shelf)
    living = found.living(found.lineage)
    standings = {}
    # One island may diverge alone, and that is no reason to prefer its checkpoint.
    rolled_back_at = max((own.time for own in found.lineage.living() if own.reason == "rolled back"), default=0.0)
    run_tokens = 0
    for step in sorted([*living, *found.damaged]):
        if step in living:
            rolled_back_at = max(rolled_back_at, living[step].sync.rolled_back_at)
            run_tokens = max(run_tokens, living[step].sync.run_tokens)
        standings[shelf.path(step)] = _Recency(rolled_back_at, run_tokens, step)
    return standings


def checkpoints_in(where: Path) -> list[Path]:
    """The checkpoints that a path may mean, newest first."""
    if (where / MANIFEST).exists() or step_of(where.name) is not None:
        return [where]
    # Islands in a plain run's folder have gone on from it.
    homes = sorted(where.glob(f"island-*/{folder.HOME}"))
    if not any(map(folder.steps_in, homes)):
        homes = [where, where / folder.HOME]
    if not any(map(folder.steps_in, homes)):
        homes = sorted(where.glob(f"*/{folder.HOME}"))
    standings = {path: standing for home in homes for path, standing in _living_in(home).items()}
    return sorted(standings, key=lambda path: standings[path], reverse=True)


def open_checkpoint(where: str | Path) -> Checkpoint:
    """A checkpoint's folder; or the newest whole one of a run's living history, or of a folder of islands."""
    where = Path(where).expanduser()
    paths = checkpoints_in(where)
    for path in paths:
        try:
            manifest = folder.read_manifest(path)
            folder.verify(path, manifest)
            return Checkpoint(path, manifest)
        except Damaged as reason:
            if path is paths[-1]:
                raise InputError(f"cannot use {path}: {reason}.") from None
            log.warning("passing over %s: %s.", path, reason)
    raise InputError(f"there is no checkpoint in {where}. Name a run folder, or one of its checkpoints/step-N.")
