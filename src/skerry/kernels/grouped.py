"""Triton kernels over rows that are sorted by expert, outside autograd. Importing this module needs Triton.

`bounds` has 0 and then the end of each expert's rows. It stays on the device: a launch has programs for the most rows
that there could be, and those past the last bound do nothing. An argument named `_rows` says where each sorted row
lies in a matrix that is not sorted. Every matrix is contiguous, but a stack may be transposed.
"""

from typing import TypedDict

import torch
import triton
import triton.language as tl

# What one program takes at a time, in the kernels that have no matmul.
_ROWS = 4
_COLUMNS = 256
_SUMMED_COLUMNS = 1024


class _Tiling(TypedDict):
    """The keywords with which a matmul kernel is launched."""

    TILE: int
    """The side of the square of outputs that one program fills."""
    TERMS: int
    """How many terms of each output's sum it takes at a time."""
    PRECISION: str | None
    """`ieee` keeps fp32 from being rounded to TF32."""
    num_warps: int
    num_stages: int


def _tiling(dtype: torch.dtype) -> _Tiling:
    if dtype == torch.float32:  # For cards with 64 KiB of shared memory too.
        return _Tiling(TILE=64, TERMS=32, PRECISION="ieee", num_warps=4, num_stages=2)
    return _Tiling(TILE=128, TERMS=64, PRECISION=None, num_warps=8, num_stages=3)


@triton.jit
def _places(rows, is_row, where):  # type: ignore[no-untyped-def]  # Triton reads annotations as its own types.
    if where is not None:
        rows = tl.load(where + rows, is_row, 0)
    return rows.to(tl.int64)


@triton.jit
def _grouped_product(  # type: ignore[no-untyped-def]
    left,
    left_rows,
    stack,
    out,
    out_rows,
    bounds,
    expert_stride,
    term_stride,
    column_stride,
    EXPERTS: tl.constexpr,
    LANES: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    TERMS: tl.constexpr,
    PRECISION: tl.constexpr,
):
    # Each expert's rows begin a new tile. Programs go along a tile's columns first, while its rows are in the cache.
    tile = tl.program_id(0) // tl.cdiv(WIDTH, TILE)
    columns = tl.program_id(0) % tl.cdiv(WIDTH, TILE) * TILE + tl.arange(0, TILE)
    lanes = tl.arange(0, LANES)
    counts = tl.load(bounds + lanes + 1, lanes < EXPERTS, 0) - tl.load(bounds + lanes, lanes < EXPERTS, 0)
    tiles = tl.cdiv(counts, TILE)
    is_earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int64))
    if expert < EXPERTS:
        own_tile = tile - tl.sum(tl.where(is_earlier, tiles, 0))
        rows = tl.load(bounds + expert) + own_tile * TILE + tl.arange(0, TILE)
        is_row = rows < tl.load(bounds + expert + 1)
        is_column = columns < WIDTH
        terms = tl.arange(0, TERMS)
        lefts = left + _places(rows, is_row, left_rows)[:, None] * DEPTH + terms[None, :]
        rights = stack + expert * expert_stride + terms[:, None] * term_stride + columns[None, :] * column_stride
        total = tl.zeros((TILE, TILE), tl.float32)
        for first in range(0, DEPTH, TERMS):
            is_term = terms < DEPTH - first
            a = tl.load(lefts, is_row[:, None] & is_term[None, :], 0.0)
            b = tl.load(rights, is_term[:, None] & is_column[None, :], 0.0)
            total = tl.dot(a, b, total, input_precision=PRECISION)
            lefts += TERMS
            rights += TERMS * term_stride
        places = out + _places(rows, is_row, out_rows)[:, None] * WIDTH + columns[None, :]
        tl.store(places, total.to(out.dtype.element_ty), is_row[:, None] & is_column[None, :])


def product(
    left: torch.Tensor,
    stack: torch.Tensor,
    bounds: torch.Tensor,
    out: torch.Tensor,
    left_rows: torch.Tensor | None = None,
    out_rows: torch.Tensor | None = None,
) -> torch.Tensor:
    """Fills `out` with each row of `left` times its expert's matrix."""
    experts, depth, width = stack.shape
    tiling = _tiling(left.dtype)
    most_tiles = len(left if left_rows is None else left_rows) // tiling["TILE"] + experts
    _grouped_product[(most_tiles * triton.cdiv(width, tiling["TILE"]),)](
        left,
        left_rows,
        stack,
        out,
        out_rows,
        bounds,
        *stack.stride(),
        EXPERTS=experts,
        LANES=triton.next_power_of_2(experts),
        DEPTH=depth,
        WIDTH=width,
        **tiling,
    )
    return out


@triton.jit
def _grouped_outer_product(  # type: ignore[no-untyped-def]
    left,
    left_rows,
    right,
    right_rows,
    out,
    bounds,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    TERMS: tl.constexpr,
    PRECISION: tl.constexpr,
):
    columns = tl.program_id(0) * TILE + tl.arange(0, TILE)
    lines = tl.program_id(1) * TILE + tl.arange(0, TILE)
    expert = tl.program_id(2).to(tl.int64)
    is_column = columns < WIDTH
    is_line = lines < HEIGHT
    stop = tl.load(bounds + expert + 1)
    total = tl.zeros((TILE, TILE), tl.float32)
    for first in range(tl.load(bounds + expert), stop, TERMS):
        rows = first + tl.arange(0, TERMS)
        is_row = rows < stop
        lefts = left + _places(rows, is_row, left_rows)[None, :] * HEIGHT + lines[:, None]
        rights = right + _places(rows, is_row, right_rows)[:, None] * WIDTH + columns[None, :]
        a = tl.load(lefts, is_line[:, None] & is_row[None, :], 0.0)
        b = tl.load(rights, is_row[:, None] & is_column[None, :], 0.0)
        total = tl.dot(a, b, total, input_precision=PRECISION)
    places = out + (expert * HEIGHT + lines[:, None]) * WIDTH + columns[None, :]
    tl.store(places, total.to(out.dtype.element_ty), is_line[:, None] & is_column[None, :])


def outer_product(
    left: torch.Tensor,
    right: torch.Tensor,
    bounds: torch.Tensor,
    out: torch.Tensor,
    left_rows: torch.Tensor | None = None,
    right_rows: torch.Tensor | None = None,
) -> None:
    """Fills the stack `out` with left.T @ right over each expert's rows. An expert with none gets zeros."""
    experts, height, width = out.shape
    tiling = _tiling(left.dtype)
    grid = (triton.cdiv(width, tiling["TILE"]), triton.cdiv(height, tiling["TILE"]), experts)
    _grouped_outer_product[grid](left, left_rows, right, right_rows, out, bounds, height, width, **tiling)


@triton.jit
def _gate(  # type: ignore[no-untyped-def]
    hidden, gated, weights, order, end, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    first_row = tl.program_id(0).to(tl.int64) * ROWS
    if first_row < tl.load(end):
        rows = first_row + tl.arange(0, ROWS)[:, None]
        is_row = rows < tl.load(end)
        weight = tl.load(weights + tl.load(order + rows, is_row, 0))
        for first in range(0, WIDTH, COLUMNS):
            columns = first + tl.arange(0, COLUMNS)[None, :]
            inside = is_row & (columns < WIDTH)
            at = rows * 2 * WIDTH + columns
            gate = tl.load(hidden + at, inside, 0.0).to(tl.float32)
            up = tl.load(hidden + at + WIDTH, inside, 0.0).to(tl.float32)
            tl.store(gated + rows * WIDTH + columns, gate * tl.sigmoid(gate) * up * weight, inside)


def gate(hidden: torch.Tensor, weights: torch.Tensor, order: torch.Tensor, bounds: torch.Tensor) -> torch.Tensor:
    """silu(gate) * up * the row's weight, which lies at `order` in `weights`. `hidden` has the gate, then up."""
    gated = hidden.new_empty(len(hidden), hidden.shape[1] // 2)
    grid = (triton.cdiv(len(hidden), _ROWS),)
    _gate[grid](hidden, gated, weights, order, bounds[-1:], gated.shape[1], _ROWS, _COLUMNS)
    return gated


@triton.jit
def _gate_backward(  # type: ignore[no-untyped-def]
    hidden,
    gated,
    grad_hidden,
    weights,
    grad_weights,
    order,
    end,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    first_row = tl.program_id(0).to(tl.int64) * ROWS
    if first_row < tl.load(end):
        rows = first_row + tl.arange(0, ROWS)[:, None]
        is_row = rows < tl.load(end)
        choices = tl.load(order + rows, is_row, 0)
        weight = tl.load(weights + choices)
        grad_weight = tl.zeros((ROWS, COLUMNS), tl.float32)
        for first in range(0, WIDTH, COLUMNS):
            columns = first + tl.arange(0, COLUMNS)[None, :]
            inside = is_row & (columns < WIDTH)
            at = rows * 2 * WIDTH + columns
            gate = tl.load(hidden + at, inside, 0.0).to(tl.float32)
            up = tl.load(hidden + at + WIDTH, inside, 0.0).to(tl.float32)
            grad = tl.load(gated + rows * WIDTH + columns, inside, 0.0).to(tl.float32)
            sigmoid = tl.sigmoid(gate)
            opened = gate * sigmoid
            grad_weight += grad * opened * up
            grad *= weight
            tl.debug_barrier()  # The stores overwrite what other threads may not have read yet.
            tl.store(gated + rows * WIDTH + columns, opened * up * weight, inside)
            tl.store(grad_hidden + at, grad * up * (sigmoid + opened * (1 - sigmoid)), inside)
            tl.store(grad_hidden + at + WIDTH, grad * opened, inside)
        tl.store(grad_weights + choices, tl.sum(grad_weight, 1, keep_dims=True), is_row)


def gate_backward(
    hidden: torch.Tensor,
    gated: torch.Tensor,
    grad_hidden: torch.Tensor,
    weights: torch.Tensor,
    order: torch.Tensor,
    bounds: torch.Tensor,
) -> torch.Tensor:
    """Returns the weights' gradient, and fills `grad_hidden`, which may be `hidden` itself.

    `gated` comes with the gradient of `gate`'s result, and leaves with that result.
    """
    grad_weights = torch.zeros_like(weights)
    grid = (triton.cdiv(len(hidden), _ROWS),)
    _gate_backward[grid](
        hidden, gated, grad_hidden, weights, grad_weights, order, bounds[-1:], gated.shape[1], _ROWS, _COLUMNS
    )
    return grad_weights


@triton.jit
def _sum_choices(  # type: ignore[no-untyped-def]
    by_choice, is_here, out, PER_TOKEN: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for number in tl.static_range(PER_TOKEN):
        choice = token * PER_TOKEN + number
        filled = WIDTH * tl.load(is_here + choice).to(tl.int32)
        total += tl.load(by_choice + choice * WIDTH + columns, columns < filled, 0.0).to(tl.float32)
    tl.store(out + token * WIDTH + columns, total, columns < WIDTH)


def sum_choices(by_choice: torch.Tensor, is_here: torch.Tensor) -> torch.Tensor:
    """For each token, the sum of those of its rows that were filled. It sums in a fixed order."""
    tokens, per_token = is_here.shape
    width = by_choice.shape[1]
    out = by_choice.new_empty(tokens, width)
    grid = (tokens, triton.cdiv(width, _SUMMED_COLUMNS))
    _sum_choices[grid](by_choice, is_here, out, per_token, width, _SUMMED_COLUMNS)
    return out
