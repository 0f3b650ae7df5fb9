"""Reading the files of a model that is published quantised, as if each tensor were stored whole under its usual key."""

import copy
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple, NotRequired, TypedDict

import torch

from skerry.arithmetic import ceil_div
from skerry.errors import InputError
from skerry.models.quantized import published
from skerry.models.quantized.codes import levels_of
from skerry.models.quantized.published import published_forms
from skerry.models.tensor_files import Stored, TensorFiles
from skerry.parallel.mesh import Box
from skerry.parallel.parts import Part

Plane = Literal["values", "codes", "scales"]
"""A quantised tensor has one of each for every element."""
_HOST = torch.device("cpu")


class _Planes(NamedTuple):
    codes: torch.Tensor
    scales: torch.Tensor


class _BnbState(TypedDict):
    """What bitsandbytes stores beside a tensor's codes, as JSON."""

    shape: list[int]
    dtype: str
    blocksize: int
    nested_blocksize: NotRequired[int]
    nested_offset: NotRequired[float]


def _nibbles(packed: torch.Tensor, is_low_first: bool) -> torch.Tensor:
    halves = [packed & 15, packed >> 4]
    return torch.stack(halves if is_low_first else halves[::-1], dim=-1).flatten(-2)


class DecodingFiles:
    """It has the methods of `TensorFiles`."""

    def __init__(self, paths: Sequence[Path], tile: list[int] | None) -> None:
        """`tile` is as `published.tile_in` gives it."""
        self._files = TensorFiles(paths)
        self._tile = tile
        self._plane: Plane = "values"
        self.forms = published_forms(self._files.stored)
        self.stored = {key: self._described(key) for key in self.forms}

    def of_plane(self, plane: Plane) -> "DecodingFiles":
        """These files, with that in the place of each quantised tensor's values."""
        other = copy.copy(self)
        other._plane = plane
        return other

    def _bnb_state(self, key: str) -> _BnbState:
        return json.loads(self._files.tensor(self.forms[key].keys[1]).numpy().tobytes())

    def _described(self, key: str) -> Stored:
        format, keys = self.forms[key]
        stored = self._files.stored[keys[0]]
        if format in ("nf4", "fp4"):
            state = self._bnb_state(key)
            return Stored(stored.path, tuple(state["shape"]), getattr(torch, state["dtype"]))
        if format == "mxfp4":  # The model has each expert's inputs first, and the file its outputs.
            *experts, outputs, blocks, block_bytes = stored.shape
            return Stored(stored.path, (*experts, blocks * block_bytes * 2, outputs), torch.bfloat16)
        return stored._replace(dtype=torch.bfloat16) if format and stored.dtype == torch.float8_e4m3fn else stored

    def _bnb(self, key: str) -> _Planes:
        read = self._files.tensor
        state = self._bnb_state(key)
        scales = read(f"{key}.absmax")
        if "nested_offset" in state:  # The scales are quantised in their turn.
            outer = read(f"{key}.nested_absmax").repeat_interleave(state["nested_blocksize"])[: len(scales)]
            scales = read(f"{key}.nested_quant_map")[scales.long()] * outer + state["nested_offset"]
        codes = _nibbles(read(key).flatten().view(torch.uint8), is_low_first=False)
        shape = state["shape"]
        planes = (codes, scales.repeat_interleave(state["blocksize"]))
        return _Planes(*(plane[: math.prod(shape)].view(shape) for plane in planes))

    def _fp8(self, key: str) -> _Planes:
        codes = self._files.tensor(key).view(torch.uint8)
        scales = torch.atleast_2d(self._files.tensor(key + published.FP8_SCALES))
        tile = self._tile or codes.shape[-2:]
        grid = (*codes.shape[:-2], *map(ceil_div, codes.shape[-2:], tile))
        if scales.shape != grid or not scales.is_floating_point():
            raise InputError(
                f"{key} has scales of {scales.dtype} and shape {tuple(scales.shape)}, where weight_block_size in its "
                f"config.json asks for floats of shape {grid}. Use the model that is not quantised."
            )
        rows, columns = (torch.arange(size) // side for size, side in zip(codes.shape[-2:], tile, strict=True))
        return _Planes(codes, scales.float()[..., columns][..., rows, :])

    def _mxfp4(self, key: str) -> _Planes:
        codes = _nibbles(self._files.tensor(key + published.MXFP4_CODES), is_low_first=True)
        exponents = self._files.tensor(key + published.MXFP4_SCALES)
        scales = exponents.view(torch.float8_e8m0fnu).bfloat16()[..., None].expand_as(codes)
        return _Planes(codes.flatten(-2).mT, scales.flatten(-2).mT)

    def tensor(self, key: str) -> torch.Tensor:
        """The values of a quantised one come in fp32."""
        format = self.forms[key].format
        if format is None:
            return self._files.tensor(key)
        planes = {"fp8": self._fp8, "mxfp4": self._mxfp4}.get(format, self._bnb)(key)
        if self._plane == "values":
            return levels_of(format, _HOST)[planes.codes.int()].mul_(planes.scales)
        return planes.codes if self._plane == "codes" else planes.scales

    def fill(self, key: str, part: Part) -> None:
        if self.forms[key].format is None:
            self._files.fill(key, part)
        else:
            part.fill_from(self.tensor(key), Box.whole(self.stored[key].shape))
