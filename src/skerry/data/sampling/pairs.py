"""Rows of preference pairs. Each pair is stored as its prompt, its chosen answer and its rejected one."""

from typing import NamedTuple

import numpy as np

from skerry.data.sampling.rows import RowBuffer
from skerry.errors import InputError

_PADDING_SEGMENT = 64
"""Attention's cost goes with the square of a segment's length, and much of these rows is padding."""


class RowsApart(NamedTuple):
    """Each row as two: its prompts with their chosen answers, and then with their rejected ones."""

    block: RowBuffer
    sources: np.ndarray
    """[2 x rows, seq_len + 1]: the column that each token has in the row that it comes from."""
    places: np.ndarray
    """[rows, seq_len + 1]: where each token has gone, counting along the inputs of its two rows."""
    answers: np.ndarray
    """[2 x rows, seq_len + 1]: twice the number of a token's pair in the block, and one more in a rejected answer."""
    firsts: np.ndarray
    """[rows + 1]: the pairs before each row."""


def check_kind(block: RowBuffer, are_pairs: bool) -> None:
    """Of a stream, only one shard is looked at before the run starts."""
    if np.count_nonzero(block.branches) != (2 * np.count_nonzero(block.ends) if are_pairs else 0):
        raise InputError("the data has both preference pairs and other documents. Train on one kind at a time.")


def set_apart(shared: RowBuffer) -> RowsApart:
    rows, width = shared.ids.shape
    block = RowBuffer(2 * rows, width - 1)
    sources = np.tile(np.arange(width), (2 * rows, 1))
    places = np.tile(np.arange(width), (rows, 1))
    answers = np.zeros((2 * rows, width), np.int64)
    firsts = np.concatenate([[0], shared.ends.sum(1).cumsum()])
    for row in range(rows):
        start = 0
        branches = np.flatnonzero(shared.branches[row]).reshape(-1, 2)
        stops = np.flatnonzero(shared.ends[row]) + 1
        for pair, ((chosen, rejected), stop) in enumerate(zip(branches, stops, strict=True), firsts[row]):
            for side, columns in enumerate((np.r_[start:rejected], np.r_[start:chosen, rejected:stop])):
                own = 2 * row + side
                taken = block.lengths[own] + np.arange(len(columns))
                block.ids[own, taken] = shared.ids[row, columns]
                block.unscored[own, taken] = shared.unscored[row, columns]
                block.ends[own, taken[-1]] = True
                block.lengths[own] += len(columns)
                sources[own, taken] = columns
                answers[own, taken] = 2 * pair + side
                places[row, columns] = side * (width - 1) + taken
            start = int(stop)
    columns = np.arange(width)
    block.ends |= (columns >= block.lengths[:, None]) & (columns % _PADDING_SEGMENT == _PADDING_SEGMENT - 1)
    return RowsApart(block, sources, places, answers, firsts)


def chosen_as_text(shared: RowBuffer) -> RowBuffer:
    """The prompts with their chosen answers, in which every token but a prompt's first is a target."""
    apart = set_apart(shared).block
    rows, width = shared.ids.shape
    text = RowBuffer(rows, width - 1)
    text.ids[:] = apart.ids[::2]
    text.ends[:] = apart.ends[::2]
    text.lengths[:] = apart.lengths[::2]
    text.unscored[:, 1:] = text.ends[:, :-1]
    return text
