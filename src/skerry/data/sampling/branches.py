"""Rows in which several answers follow one copy of their prompt: preference pairs, and GRPO's groups."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count, pairwise
from typing import NamedTuple

import numpy as np

from skerry.data.sampling.rows import RowBuffer
from skerry.errors import InputError

_PADDING_SEGMENT = 64
"""Attention's cost goes with the square of a segment's length, and much of these rows is padding."""


class RowsApart(NamedTuple):
    """Each row as several `ways`, to which its answers go in turn, each with a copy of its prompt."""

    block: RowBuffer
    sources: np.ndarray
    """[ways x rows, seq_len + 1]: the column that each token has in the row that it comes from."""
    places: np.ndarray
    """[rows, seq_len + 1]: where each token has gone, counting along the inputs of its own rows."""
    answers: np.ndarray
    """[ways x rows, seq_len + 1]: the number of a token's answer in the block."""
    firsts: np.ndarray
    """[rows + 1]: the answers before each row."""


def check_kind(block: RowBuffer, are_pairs: bool) -> None:
    """Of a stream, only one shard is looked at before the run starts."""
    if np.count_nonzero(block.branches) != (2 * np.count_nonzero(block.ends) if are_pairs else 0):
        raise InputError("the data has both preference pairs and other documents. Train on one kind at a time.")


def set_apart(shared: RowBuffer, ways: int) -> RowsApart:
    rows, width = shared.ids.shape
    block = RowBuffer(ways * rows, width - 1)
    sources = np.tile(np.arange(width), (ways * rows, 1))
    places = np.tile(np.arange(width), (rows, 1))
    answers = np.zeros((ways * rows, width), np.int64)
    firsts = np.concatenate([[0], shared.branches.sum(1).cumsum()])
    for row in range(rows):
        numbers = count()
        for start, stop in pairwise([0, *np.flatnonzero(shared.ends[row]) + 1]):
            branches = start + np.flatnonzero(shared.branches[row, start:stop])
            for first, end in pairwise([*branches, stop]):
                columns = np.r_[start : branches[0], first:end]
                number = next(numbers)
                way = number % ways
                own = ways * row + way
                taken = block.lengths[own] + np.arange(len(columns))
                block.ids[own, taken] = shared.ids[row, columns]
                block.unscored[own, taken] = shared.unscored[row, columns]
                block.ends[own, taken[-1]] = True
                block.lengths[own] += len(columns)
                sources[own, taken] = columns
                answers[own, taken] = firsts[row] + number
                # A full row's last token is no input, and nothing depends on it.
                places[row, columns] = way * (width - 1) + taken.clip(max=width - 2)
    columns = np.arange(width)
    block.ends |= (columns >= block.lengths[:, None]) & (columns % _PADDING_SEGMENT == _PADDING_SEGMENT - 1)
    return RowsApart(block, sources, places, answers, firsts)


def chosen_as_text(shared: RowBuffer) -> RowBuffer:
    """The prompts with their chosen answers, in which every token but a prompt's first is a target."""
    apart = set_apart(shared, ways=2).block
    rows, width = shared.ids.shape
    text = RowBuffer(rows, width - 1)
    text.ids[:] = apart.ids[::2]
    text.ends[:] = apart.ends[::2]
    text.lengths[:] = apart.lengths[::2]
    text.unscored[:, 1:] = text.ends[:, :-1]
    return text


class Branch(NamedTuple):
    """An answer, by its prompt's number and its own among that prompt's."""

    prompt: int
    answer: int


@dataclass
class GroupRow:
    ways: list[int]
    """The tokens that each would have, once the row is set apart."""
    tokens: int = 0
    branches: list[Branch] = field(default_factory=list)

    def take(self, branch: Branch, prompt: int, answer: int, room: int) -> bool:
        """Adds an answer of so many tokens, after a prompt of so many, if it fits."""
        has_prompt = bool(self.branches) and self.branches[-1].prompt == branch.prompt
        tokens = self.tokens + answer + (1 if has_prompt else prompt)
        way = len(self.branches) % len(self.ways)
        if max(tokens, self.ways[way] + prompt + answer) > room:
            return False
        self.tokens = tokens
        self.ways[way] += prompt + answer
        self.branches.append(branch)
        return True


def packed(groups: Iterable[tuple[int, Sequence[int]]], seq_len: int, ways: int) -> list[GroupRow]:
    """Each group is a prompt's length, and its answers'. Each answer goes into the first row that can take it."""
    rows: list[GroupRow] = []
    for number, (prompt, answers) in enumerate(groups):
        for answer in sorted(range(len(answers)), key=lambda own: -answers[own]):
            wanted = (Branch(number, answer), prompt, answers[answer], seq_len + 1)
            if not any(row.take(*wanted) for row in rows):
                rows.append(GroupRow([0] * ways))
                has_fitted = rows[-1].take(*wanted)
                assert has_fitted
    return rows


def fill_with(block: RowBuffer, row: int, branches: Iterable[tuple[list[int], list[int]]]) -> None:
    """From each answer's prompt and its own ids. Each has its own copy of the token that its first one follows."""
    filled = 0
    before = None
    for prompt, answer in branches:
        if prompt is not before:
            block.ends[row, filled - 1] = filled > 0
        context = prompt[-1:] if prompt is before else prompt
        first = filled + len(context)
        block.ids[row, filled : first + len(answer)] = context + answer
        block.unscored[row, filled:first] = True
        block.branches[row, first - 1] = True
        filled = first + len(answer)
        before = prompt
    block.ends[row, filled - 1] = True
    block.lengths[row] = filled
