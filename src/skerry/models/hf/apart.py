"""Other passes than the micro-batches, for models that would look across documents in those."""

from collections.abc import Iterator

import torch

from skerry.batch import MASKED, Batch
from skerry.parallel.channel import Channel

_MOST_PADDING = 1 / 8
"""In one pass, as a share of the micro-batch's tokens. Less would take more passes."""
_IDLE_LENGTH = 4


def _alike(lengths: list[int]) -> Iterator[list[int]]:
    """Groups of documents, by number. Padded to its longest, a group has no more tokens than all of them together."""
    tokens = sum(lengths)
    group: list[int] = []
    padding = 0
    for number in sorted(range(len(lengths)), key=lambda number: -lengths[number]):
        longest = lengths[group[0] if group else number]
        padding += longest - lengths[number]
        if padding > _MOST_PADDING * tokens or (len(group) + 1) * longest > tokens:
            yield group
            group = []
            padding = 0
        group.append(number)
    yield group


def _rows(batch: Batch, starts: torch.Tensor, lengths: torch.Tensor) -> Batch:
    """Padding follows each document, where none of its tokens sees it."""
    device = batch.inputs.device
    columns = torch.arange(int(lengths.max()) or _IDLE_LENGTH, device=device)
    starts, lengths = (own.to(device, non_blocking=True)[:, None] for own in (starts, lengths))
    is_real = columns < lengths
    places = (starts + columns) * is_real
    targets = batch.targets.flatten()[places].where(is_real, MASKED)
    scored = None
    if batch.scored is not None:
        is_masked = targets.flatten() == MASKED
        scored = is_masked.argsort(stable=True)[: max(1, int((~is_masked).sum()))]
    answers = None if batch.answers is None else batch.answers.flatten()[places]
    inputs = batch.inputs.flatten()[places]
    return Batch(inputs, targets, columns.expand_as(places), bounds=None, scored=scored, answers=answers)


def in_own_rows(batches: list[Batch], host: Channel) -> list[Batch]:
    """No pass has more tokens than a micro-batch, padding included. Collective."""
    passes = []
    for batch in batches:
        if batch.bounds is None:
            passes.append(batch)
            continue
        lengths = batch.bounds.diff()
        passes += [_rows(batch, batch.bounds[group], lengths[group]) for group in _alike(lengths.tolist())]
    return _as_many_as_any(passes, host)


def each_row(batch: Batch) -> list[Batch]:
    if batch.bounds is None or len(batch.inputs) == 1:
        return [batch]
    rows, length = batch.inputs.shape
    passes = []
    for row in range(rows):
        bounds = batch.bounds - row * length
        inputs, targets, positions = (own[row : row + 1] for own in (batch.inputs, batch.targets, batch.positions))
        answers = None if batch.answers is None else batch.answers[row : row + 1]
        passes.append(Batch(inputs, targets, positions, bounds[(bounds >= 0) & (bounds <= length)], answers=answers))
    return passes


def row_by_row(batches: list[Batch], host: Channel) -> list[Batch]:
    """A packed row is a pass of its own. Collective."""
    return _as_many_as_any([row for batch in batches for row in each_row(batch)], host)


def _as_many_as_any(passes: list[Batch], host: Channel) -> list[Batch]:
    """FSDP needs every rank in every pass."""
    idle = max(host.gather(len(passes))) - len(passes)
    nothing = torch.zeros(1, dtype=torch.int32)
    return passes + [_rows(passes[0], nothing, nothing) for _ in range(idle)]
