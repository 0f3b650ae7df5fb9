"""Giving quantised tensors their first values, with one tensor's floats in memory at a time."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch

from skerry.arithmetic import ceil_div
from skerry.errors import InputError
from skerry.models.published import Published
from skerry.models.quantized import codes
from skerry.models.quantized.formats import Packing
from skerry.models.spec import ModelSpec
from skerry.parallel.mesh import Box, Shape
from skerry.parallel.parts import Part

Fill = Callable[[Mapping[str, Part]], None]
_VALUES_AT_A_TIME = 1 << 22


def _matrices(name: str, shape: Shape, wanted: range, fill: Fill, dtype: torch.dtype) -> torch.Tensor:
    """Some of a tensor's, as a stack."""
    box = Box.whole(shape).narrow(0, wanted.start, len(wanted)) if len(shape) == 3 else Box.whole(shape)
    part = Part(torch.empty(box.shape, dtype=dtype), box, shape)
    fill({name: part})
    return part.tensor.view(len(wanted), *shape[-2:])


def _rounded(stack: torch.Tensor, packing: Packing, device: torch.device) -> Iterator[torch.Tensor]:
    for matrix in stack:
        for blocks in codes.in_blocks(matrix, packing).split(ceil_div(_VALUES_AT_A_TIME, packing.block)):
            yield codes.rounded(blocks.to(device), packing.format)


def _repacked(name: str, all_codes: torch.Tensor, all_scales: torch.Tensor, packing: Packing) -> Iterator[torch.Tensor]:
    for matrix_codes, matrix_scales in zip(all_codes, all_scales, strict=True):
        scales = codes.in_blocks(matrix_scales, packing, filler=matrix_scales[-1, -1].item())
        if not (scales == scales[:, :1]).all():
            raise InputError(
                f"{name} is published in blocks of other than {packing.block} values. Use the model that is not "
                "quantised, with model.quantize."
            )
        yield codes.packed(codes.in_blocks(matrix_codes, packing), scales[:, :1], packing.format)


def _fill_packed(spec: ModelSpec, name: str, part: Part, fill: Fill, published: Published | None) -> None:
    packing = spec.packings[name]
    wanted = range(part.box.offset[0] // packing.blocks_a_matrix, ceil_div(part.box.stop[0], packing.blocks_a_matrix))
    read = partial(_matrices, name, spec.shapes()[name], wanted)
    if published and published.format_of(name) == packing.format:
        # Renaming, joining and stacking only move elements about, so codes and scales can each go the values' way.
        all_codes = read(partial(published.of_plane("codes").fill, required=[name]), torch.uint8)
        all_scales = read(partial(published.of_plane("scales").fill, required=[name]), torch.float32)
        pieces = _repacked(name, all_codes, all_scales, packing)
    else:
        device = torch.accelerator.current_accelerator() if part.tensor.is_pinned() else None
        pieces = _rounded(read(fill, torch.float32), packing, device or part.tensor.device)

    first = wanted.start * packing.blocks_a_matrix
    for piece in pieces:
        part.fill_from(piece, Box((first, 0), tuple(piece.shape)))
        first += len(piece)


def fill_rounded(spec: ModelSpec, parts: Mapping[str, Part], fill: Fill, published: Published | None = None) -> None:
    """As `fill` does, but rounds the tensors that the spec holds quantised. `fill` may read from `published`."""

    def fill_packed(own: Mapping[str, Part]) -> None:
        for name, part in own.items():
            if name in spec.packings and part.box.numel:
                _fill_packed(spec, name, part, fill, published)
        if plain := {name: part for name, part in own.items() if name not in spec.packings}:
            fill(plain)

    fill_decoded(spec, parts, fill_packed)


def fill_decoded(spec: ModelSpec, parts: Mapping[str, Part], fill: Fill) -> None:
    """As `fill` does, which gives a quantised tensor its bytes. A part of floats gets what those stand for."""
    of_floats = [name for name in spec.packings if name in parts and parts[name].tensor.is_floating_point()]
    fill({name: part for name, part in parts.items() if name not in of_floats})
    for name in of_floats:
        packing = spec.packings[name]
        blocks = torch.empty(packing.shape, dtype=torch.uint8)
        fill({name: Part.whole(blocks)})
        parts[name].fill_from(codes.as_canonical(blocks, packing, torch.float32), Box.whole(parts[name].shape))
