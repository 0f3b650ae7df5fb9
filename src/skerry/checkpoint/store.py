"""Reading a checkpoint into any layout. It is safetensors and JSON, so loading one runs no code."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from skerry.checkpoint import folder
from skerry.checkpoint.files import SHARDING
from skerry.errors import InputError
from skerry.parallel.mesh import Box, Shape
from skerry.parallel.parts import Part

log = logging.getLogger(__name__)


class Saved:
    """A checkpoint that has been verified. In a key, `@` and what follows only keep boxes of one tensor apart."""

    def __init__(self, path: Path, meta: dict[str, Any]) -> None:
        self.path, self.meta = path, meta
        self.step: int = meta["step"]
        self._boxes: dict[str, list[tuple[Path, str, Box]]] = {}
        for name in (name for name in meta["files"] if name.endswith(".safetensors")):
            with safe_open(path / name, "pt") as file:
                for key, place in json.loads(file.metadata()[SHARDING]).items():
                    box = Box(tuple(place["saved_offsets"]), tuple(file.get_slice(key).get_shape()))
                    self._boxes.setdefault(key.partition("@")[0], []).append((path / name, key, box))

    def names(self, prefix: str) -> list[str]:
        return [name.removeprefix(prefix) for name in self._boxes if name.startswith(prefix)]

    def shape(self, name: str) -> Shape:
        ends = ([a + n for a, n in zip(*box, strict=True)] for _, _, box in self._boxes[name])
        return tuple(map(max, zip(*ends, strict=True)))

    def fill(self, parts: Mapping[str, Part]) -> None:
        """Reads only what overlaps each part."""
        wanted: dict[Path, list[tuple[Part, str, Box]]] = {}
        for key, part in parts.items():
            stored = self._boxes.get(key.partition("@")[0], [])
            common = [(entry, part.box.overlap(entry[2])) for entry in stored]
            if sum(box.numel for _, box in common if box) != part.box.numel:
                raise InputError(f"{self.path} lacks {key}, or has it in another shape.")
            for (path, stored_key, box), overlap in common:
                if overlap:
                    wanted.setdefault(path, []).append((part, stored_key, box))
        for path, reads in wanted.items():
            with safe_open(path, "pt") as file:
                for part, key, box in reads:
                    part.fill_from(file.get_slice(key) if box.shape else file.get_tensor(key), box)

    def weights_key(self, name: str) -> str:
        """Where a tensor of the model is: among the global weights, for a DiLoCo run."""
        return f"diloco/global/{name}" if f"diloco/global/{name}" in self._boxes else f"model/{name}"

    def weights(self, name: str) -> torch.Tensor:
        key = self.weights_key(name)
        self.fill({key: (part := Part.whole(torch.empty(self.shape(key))))})
        return part.tensor


def open_checkpoint(where: str | Path) -> Saved:
    """A checkpoint's folder; or the newest whole one of a run's, or of a folder of islands."""
    where = Path(where).expanduser()
    paths = [where]
    if not (where / folder.MANIFEST).exists() and folder.step_of(where.name) is None:
        homes = [where, where / "checkpoints", *sorted(where.glob("*/checkpoints"))]
        found = [(step, home / f"step-{step}") for home in homes for step in folder.steps_in(home)]
        paths = [path for _, path in sorted(found, key=lambda entry: -entry[0])]
    for path in paths:
        try:
            folder.verify(path, manifest := folder.read_manifest(path))
            return Saved(path, manifest)
        except folder.Damaged as reason:
            if path is paths[-1]:
                raise InputError(f"cannot use {path}: {reason}.") from None
            log.warning("passing over %s: %s.", path, reason)
    raise InputError(f"there is no checkpoint in {where}. Name a run folder, or one of its checkpoints/step-N.")
