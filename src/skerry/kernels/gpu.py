"""Skerry's own Triton kernels for GPUs, on tensors and outside autograd. Importing this module needs Triton."""

import torch
import triton
import triton.language as tl

_TILE = 128
_TERMS = 64  # Of each sum, taken at a time.
_ROW_BLOCK = 4096
_DECODED_BYTES = 2048  # By one program.


@triton.jit
def _symmetric_product(  # type: ignore[no-untyped-def]  # Triton reads annotations as its own types.
    left,
    right,
    added,
    out,
    alpha,
    beta,
    size,
    left_matrix_stride,
    left_row_stride,
    left_column_stride,
    right_matrix_stride,
    right_row_stride,
    right_column_stride,
    DEPTH: tl.constexpr,
    TILE: tl.constexpr,
    TERMS: tl.constexpr,
):
    # Programs count through the tiles on and below the diagonal, row by row. Row r begins at r (r + 1) / 2, and
    # the half keeps the square root clear of whole numbers, where its rounding would matter.
    tile = tl.program_id(0)
    tile_row = ((tl.sqrt(8.0 * (tile + 0.5) + 1.0) - 1.0) / 2.0).to(tl.int32)
    tile_column = tile - tile_row * (tile_row + 1) // 2
    matrix = tl.program_id(1).to(tl.int64)
    rows = tile_row * TILE + tl.arange(0, TILE)
    columns = tile_column * TILE + tl.arange(0, TILE)
    terms = tl.arange(0, TERMS)

    # Past the matrix's edge a tile wraps around, and what it computes there is not stored.
    left += matrix * left_matrix_stride + (rows % size)[:, None] * left_row_stride
    left += terms[None, :] * left_column_stride
    right += matrix * right_matrix_stride + (columns % size)[None, :] * right_column_stride
    right += terms[:, None] * right_row_stride
    total = tl.zeros((TILE, TILE), tl.float32)
    for first in range(0, DEPTH, TERMS):
        inside = terms < DEPTH - first
        total = tl.dot(tl.load(left, inside[None, :], 0.0), tl.load(right, inside[:, None], 0.0), total)
        left += TERMS * left_column_stride
        right += TERMS * right_row_stride

    stored = (rows < size)[:, None] & (columns < size)[None, :]
    here = matrix * size * size + rows[:, None] * size + columns[None, :]
    total *= alpha
    if added is not None:
        total += beta * tl.load(added + here, stored).to(tl.float32)
    values = total.to(out.dtype.element_ty)
    tl.store(out + here, values, stored)
    if tile_row != tile_column:
        mirrored = matrix * size * size + columns[:, None] * size + rows[None, :]
        tl.store(out + mirrored, tl.trans(values), tl.trans(stored))


def symmetric_product(
    left: torch.Tensor, right: torch.Tensor, added: torch.Tensor | None = None, alpha: float = 1.0, beta: float = 1.0
) -> torch.Tensor:
    """alpha * left @ right + beta * added, for stacks of 16-bit matrices whose result is known to be symmetric.

    It computes the lower half and mirrors it. One matrix has fewer than 2**31 elements.
    """
    count, size, depth = left.shape
    out = left.new_empty(count, size, size)
    tiles = triton.cdiv(size, _TILE)
    _symmetric_product[tiles * (tiles + 1) // 2, count](
        left,
        right,
        None if added is None else added.contiguous(),
        out,
        float(alpha),
        float(beta),
        size,
        *left.stride(),
        *right.stride(),
        DEPTH=depth,
        TILE=_TILE,
        TERMS=_TERMS,
        num_warps=8,
        num_stages=3,  # 96 KiB of shared memory, which every card from Ampere on has.
    )
    return out


@triton.jit
def _exponentiate(logits, top, sums, WIDTH: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    row = tl.program_id(0).to(tl.int64)
    largest = tl.load(top + row)
    total = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, WIDTH, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        places, inside = logits + row * WIDTH + columns, columns < WIDTH
        values = tl.exp(tl.load(places, inside, -float("inf")).to(tl.float32) - largest)
        tl.store(places, values.to(logits.dtype.element_ty), inside)
        total += values
    tl.store(sums + row, tl.sum(total))


def exponentiate(logits: torch.Tensor, top: torch.Tensor) -> torch.Tensor:
    """logits = exp(logits - top), in place and through fp32. Returns the rows' sums."""
    if not logits.is_contiguous() or top.shape != logits.shape[:1]:
        raise ValueError("the logits must be contiguous, with one top a row")
    sums = logits.new_empty(len(logits), dtype=torch.float32)
    _exponentiate[(len(logits),)](logits, top.contiguous(), sums, logits.shape[1], BLOCK=_ROW_BLOCK, num_warps=8)
    return sums


@triton.jit
def _decode(  # type: ignore[no-untyped-def]
    blocks,
    levels,
    out,
    count,
    CODE_BYTES: tl.constexpr,
    SCALE_BYTES: tl.constexpr,
    PER_BYTE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    is_row = rows < count
    starts = blocks + rows * (CODE_BYTES + SCALE_BYTES)
    scale_bits = tl.zeros((ROWS, 1), tl.uint32)
    for number in tl.static_range(SCALE_BYTES):  # A shard of FSDP's may lie at any address, so no wider load is safe.
        byte = tl.load(starts + CODE_BYTES + number, is_row, 0).to(tl.uint32)
        scale_bits |= byte << (8 * (4 - SCALE_BYTES + number))

    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    codes = tl.load(starts + columns, is_row & (columns < CODE_BYTES), 0).to(tl.int32)
    if PER_BYTE == 2:
        codes = tl.interleave(codes >> 4, codes & 15)
    values = tl.load(levels + codes) * scale_bits.to(tl.float32, bitcast=True)
    places = tl.program_id(1) * COLUMNS * PER_BYTE + tl.arange(0, COLUMNS * PER_BYTE)[None, :]
    width = CODE_BYTES * PER_BYTE
    tl.store(out + rows * width + places, values.to(out.dtype.element_ty), is_row & (places < width))


def decode(blocks: torch.Tensor, levels: torch.Tensor, out: torch.Tensor) -> None:
    """Fills each row of `out` with its block's levels times its scale. Both are contiguous."""
    per_byte = 2 if len(levels) == 16 else 1
    code_bytes = out.shape[1] // per_byte
    columns = min(triton.next_power_of_2(code_bytes), _TILE)
    rows = _DECODED_BYTES // columns
    grid = (triton.cdiv(len(blocks), rows), triton.cdiv(code_bytes, columns))
    _decode[grid](blocks, levels, out, len(blocks), code_bytes, blocks.shape[1] - code_bytes, per_byte, rows, columns)
