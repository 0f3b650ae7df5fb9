"""Between values and packed blocks.

Rounding takes only operations that IEEE 754 defines exactly, so every device gets the same bytes.
"""

import functools

import torch
from torch.nn import functional as F

from skerry.models.quantized.formats import FORMATS, Packing
from skerry.parallel.matmul import in_slices
from skerry.parallel.toolchain import missing_tool


@functools.cache
def levels_of(format: str, device: torch.device) -> torch.Tensor:
    """By code, in fp32."""
    levels = FORMATS[format].levels
    if isinstance(levels, str):
        return torch.arange(256, dtype=torch.uint8).view(getattr(torch, levels)).float().to(device)
    return torch.tensor(levels, device=device)


@functools.cache
def _levels_by_byte(format: str, device: torch.device) -> torch.Tensor:
    """A byte's two levels count as one int64, since a lookup of single elements is several times faster."""
    levels = levels_of(format, device)
    return levels if len(levels) == 256 else torch.cartesian_prod(levels, levels).view(torch.int64).flatten()


def in_blocks(matrix: torch.Tensor, packing: Packing, filler: float = 0) -> torch.Tensor:
    """One of the canonical tensor's matrices, as [blocks, values]."""
    flat = (matrix.T if packing.is_transposed else matrix).flatten()
    if padding := -len(flat) % packing.block:
        flat = F.pad(flat, (0, padding), value=filler)
    return flat.view(-1, packing.block)


def packed(codes: torch.Tensor, scales: torch.Tensor, format: str) -> torch.Tensor:
    """`codes` are [blocks, values] in uint8, and `scales` [blocks, 1]. A byte has its first code in its high bits."""
    own = FORMATS[format]
    if own.bits == 4:
        codes = codes[:, ::2] << 4 | codes[:, 1::2]
    scale_bytes = scales.float().flatten().contiguous().view(torch.uint8).view(-1, 4)
    return torch.cat([codes, scale_bytes[:, -own.scale_bytes :]], dim=1)


def rounded(blocks: torch.Tensor, format: str) -> torch.Tensor:
    """Packs [blocks, values] of fp32, each block scaled so that its largest value has the largest level."""
    largest = blocks.abs().amax(1, keepdim=True)
    inverse = largest.clamp(min=1e-30).reciprocal()
    levels = FORMATS[format].levels
    if levels == "int8":
        top = 127.0
        codes = (blocks * (inverse * top)).round().to(torch.int8).view(torch.uint8)
    elif isinstance(levels, str):
        top = torch.finfo(getattr(torch, levels)).max
        codes = (blocks * (inverse * top)).to(getattr(torch, levels)).view(torch.uint8)
    else:
        top = max(levels)
        ascending, order = levels_of(format, blocks.device).sort(stable=True)
        midpoints = (ascending[:-1] + ascending[1:]) / 2
        codes = order.to(torch.uint8)[torch.bucketize(blocks * (inverse * top), midpoints)]
    return packed(codes, largest * (1 / top), format)


@functools.cache
def _has_kernel(device: torch.device) -> bool:
    return device.type != "cpu" and missing_tool(device) is None


def _decode_plainly(blocks: torch.Tensor, packing: Packing, out: torch.Tensor) -> None:
    by_byte = _levels_by_byte(packing.format, blocks.device)
    codes, scales = blocks.tensor_split([packing.code_bytes], dim=1)
    scales = torch.cat([scales.new_zeros(len(scales), 4 - scales.shape[1]), scales], dim=1).view(torch.float32)
    slices = in_slices(out)
    rows = len(slices[0])
    for own_codes, own_scales, own_out in zip(codes.split(rows), scales.split(rows), slices, strict=True):
        levels = by_byte.expand(len(own_codes), -1).gather(1, own_codes.long())
        own_out.copy_(levels.view(torch.float32).mul_(own_scales))


def decoded(blocks: torch.Tensor, packing: Packing, dtype: torch.dtype) -> torch.Tensor:
    """The blocks of whole matrices, as [matrices, outputs, inputs]. The products are formed in fp32."""
    out = blocks.new_empty(len(blocks), packing.block, dtype=dtype)
    if _has_kernel(blocks.device):
        from skerry.kernels import gpu

        gpu.decode(blocks, levels_of(packing.format, blocks.device), out)
    else:
        _decode_plainly(blocks, packing, out)
    padded = out.view(-1, packing.blocks_a_matrix * packing.block)
    return padded[:, : packing.outputs * packing.inputs].unflatten(1, (packing.outputs, packing.inputs))


def as_canonical(blocks: torch.Tensor, packing: Packing, dtype: torch.dtype) -> torch.Tensor:
    """A whole tensor, in the shape that the model gives it."""
    stack = decoded(blocks, packing, dtype)
    return (stack.mT if packing.is_transposed else stack).squeeze(0)
