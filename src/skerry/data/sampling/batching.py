"""From rows to a rank's micro-batches."""

from dataclasses import replace

import numpy as np
import torch

from skerry.arithmetic import attended_keys, ceil_div, round_up
from skerry.batch import MASKED, Batch, Shared, StepBatches
from skerry.config import Config
from skerry.data.sampling.branches import set_apart
from skerry.data.sampling.rows import RowBuffer
from skerry.parallel.matmul import ROWS_MULTIPLE
from skerry.parallel.world import World


class Batcher:
    """It has no state, so any thread may call it."""

    def __init__(self, config: Config, world: World, masks_documents: bool, window: int | None) -> None:
        self._config = config.data
        self._world = world
        self._masks_documents = masks_documents
        self._window = window or config.data.seq_len
        self._picks_targets = config.compute.loss != "compiled"  # That would compile again for each count.

    def share(self, rows: int) -> slice:
        """This rank's slice of some rows."""
        rank = self._world.dp_rank
        ranks = self._world.dp_size
        return slice(rows * rank // ranks, rows * (rank + 1) // ranks)

    def block_for(self, rows: int) -> RowBuffer:
        """Room for the largest share of some rows. Every rank pads to it, so that all run the same micro-batches."""
        return RowBuffer(ceil_div(rows, self._world.dp_size), self._config.seq_len)

    def on_host(self, values: np.ndarray) -> torch.Tensor:
        tensor = torch.from_numpy(np.ascontiguousarray(values))
        return tensor if self._world.device.type == "cpu" else tensor.pin_memory()

    def cut_shared(self, block: RowBuffer, real_rows: int, micro_batch_size: int | None, ways: int) -> StepBatches:
        """As `cut`, for rows whose answers share their prompts."""
        length = self._config.seq_len
        size = micro_batch_size or len(block.ids)
        apart = set_apart(block, ways)
        together = self.cut(block, real_rows, size)
        unshared = self.cut(apart.block, ways * real_rows, ways * size)
        batches = []
        for number, (batch, own_apart) in enumerate(zip(together, unshared, strict=True)):
            first = number * size
            stop = first + len(batch.inputs)
            own_rows = slice(ways * first, ways * stop)
            row_starts = length * np.arange(stop - first)[:, None]
            # A full row's last token is no input. Where it has become one, nothing depends on it.
            sources = apart.sources[own_rows, :-1].clip(max=length - 1) + row_starts.repeat(ways, axis=0)
            places = apart.places[first:stop, :-1] + ways * row_starts
            answers = (apart.answers[own_rows, :-1] - apart.firsts[first]).clip(min=0)
            batch.positions.numpy()[:] = own_apart.positions.numpy().take(places)
            shared = Shared(
                answers=int(apart.firsts[stop] - apart.firsts[first]),
                apart=replace(own_apart, answers=self.on_host(answers)),
                sources=self.on_host(sources.flatten()),
                places=self.on_host(places.flatten()),
            )
            batches.append(replace(batch, answers=self.on_host(answers.take(places)), shared=shared))
        return StepBatches(batches, together.targets, together.tokens, unshared.attended)

    def _segment_bounds(self, block: RowBuffer) -> np.ndarray:
        """0, then the end of each segment of the rows laid end to end. No token attends outside its segment."""
        length = self._config.seq_len
        if not self._masks_documents:
            return np.arange(len(block.ids) + 1) * length
        block.ends[:, length - 1] = True  # A row's last input ends a segment, wherever its document does.
        return np.concatenate([[0], np.flatnonzero(block.ends[:, :-1]) + 1])

    def cut(self, block: RowBuffer, real_rows: int, micro_batch_size: int | None) -> StepBatches:
        """A block as micro-batches on the host, with the counts of its first `real_rows`. The rest are padding."""
        rows = len(block.ids)
        length = self._config.seq_len
        columns = np.arange(length)
        pinned = self._world.device.type != "cpu"
        host = torch.empty((3, rows, length), dtype=torch.int64, pin_memory=pinned)
        inputs, targets, positions = host.numpy()

        inputs[:] = block.ids[:, :-1]
        targets[:] = block.ids[:, 1:]
        if block.unscored.any():
            targets[block.unscored[:, 1:]] = MASKED
        if (block.lengths <= length).any():
            targets[columns >= block.lengths[:, None] - 1] = MASKED

        bounds = self._segment_bounds(block)
        sizes = np.diff(bounds)
        if len(sizes) == rows:
            positions[:] = columns
        else:
            segment_starts = np.repeat(bounds[:-1], sizes)
            np.subtract(np.arange(rows * length), segment_starts, out=positions.reshape(-1))

        real_tokens = real_rows * length
        real_targets = int(np.count_nonzero(targets != MASKED))
        real_sizes = sizes[: bounds.searchsorted(real_tokens)]
        attended = int(attended_keys(real_sizes, np.minimum(real_sizes, self._window)).sum())
        return StepBatches(
            self._micro_batches(host, bounds, micro_batch_size or max(rows, 1)), real_targets, real_tokens, attended
        )

    def _micro_batches(self, host: torch.Tensor, bounds: np.ndarray, size: int) -> list[Batch]:
        """Views of `host`, which is [3, rows, seq_len]: the inputs, the targets and the positions."""
        _, rows, length = host.shape
        batches = []
        for first in range(0, rows, size):
            stop = min(first + size, rows)
            low, high = bounds.searchsorted([first * length, stop * length])
            own_bounds = None
            if high - low > stop - first:  # Some row has several segments.
                from_zero = bounds[low : high + 1] - first * length
                own_bounds = torch.from_numpy(from_zero.astype(np.int32))
            inputs, targets, positions = host[:, first:stop]
            batches.append(Batch(inputs, targets, positions, own_bounds, self._scored(targets.numpy())))
        return batches

    def _scored(self, targets: np.ndarray) -> torch.Tensor | None:
        """Those of this rank's tokens with a target, and a few without. None if that would be all."""
        cp = self._world.cp
        is_masked = targets.reshape(cp.size, -1)[cp.rank] == MASKED
        count = round_up(max(1, int(np.count_nonzero(~is_masked))), ROWS_MULTIPLE)
        if count >= len(is_masked) or not self._picks_targets:
            return None
        return self.on_host(np.argsort(is_masked, kind="stable")[:count])
