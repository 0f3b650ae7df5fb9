"""Batches by position: a rank's micro-batches for any rows of the order, read one step ahead."""

from __future__ import annotations

import logging
import queue
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from typing import TYPE_CHECKING

import numpy as np
import torch

from skerry.batch import Batch, StepBatches
from skerry.config import Config
from skerry.data.corpus import Corpus
from skerry.data.rows import Block
from skerry.data.sources import Inputs
from skerry.errors import InputError, RunError

if TYPE_CHECKING:
    from skerry.parallel.world import World

log = logging.getLogger(__name__)
MASKED = -100


class Data:
    """The run's data, as one rank sees it. It has no cursor: a position says everything."""

    def __init__(self, config: Config, world: World, inputs: Inputs, corpus: Corpus) -> None:
        self._config, self._world, self._corpus = config.data, world, corpus
        self.tokenizer, self.fingerprint = inputs.tokenizer, corpus.fingerprint
        self.shard_sizes = corpus.stream.sizes
        self.rows_per_epoch, self.val_bytes = corpus.rows_per_epoch, corpus.val_bytes
        self.has_val = corpus.val is not None
        self._masked = config.data.doc_mask and config.data.pack and not corpus.synthetic
        meant_to_repeat = config.run.epochs is not None and len(corpus.names) == 1
        self._unwarned = set() if meant_to_repeat or world.rank else set(corpus.names)
        self._ahead: tuple[np.ndarray, Future[StepBatches]] | None = None
        self._requests: queue.SimpleQueue[tuple[np.ndarray, Future[StepBatches]] | None] = queue.SimpleQueue()
        self._reading = threading.Lock()
        # A daemon, where an executor would hold up the exit for as long as a download lasts.
        self._thread = threading.Thread(target=self._prefetch, name="skerry-data", daemon=True)
        self._thread.start()

    def batches(self, positions: np.ndarray, prefetch: np.ndarray | None = None) -> StepBatches:
        """The island's rows at `positions`; this rank gets its slice. Collective.

        `prefetch` is the likely next call's positions. A wrong guess costs only time.
        """
        ahead, self._ahead = self._ahead, None
        guessed = ahead[1] if ahead and np.array_equal(ahead[0], positions) else None
        own = guessed.result() if guessed else self._read(np.asarray(positions))
        targets = self._island_targets(own, len(positions))
        if self._unwarned and len(positions):
            self._warn_of_repeats(int(np.max(positions)) + 1)
        batches = [batch.to(self._world.device) for batch in own.batches]
        if prefetch is not None:
            self._ahead = (np.array(prefetch), Future())
            self._requests.put(self._ahead)
        return StepBatches(batches, targets, len(positions) * self._config.seq_len, own.attended)

    def _island_targets(self, own: StepBatches, rows: int) -> int:
        if self._world.dp_size == 1:
            return own.targets
        if self._config.pack:
            return rows * self._config.seq_len
        # An integer from each rank costs less than every rank reading every row.
        return self._world.host.sum(own.targets if self._world.speaks_for_its_rows else 0)

    def _prefetch(self) -> None:
        while request := self._requests.get():
            positions, future = request
            try:
                future.set_result(self._read(positions))
            except Exception as error:
                future.set_exception(error)

    def _share(self, rows: int) -> tuple[slice, int]:
        """This rank's slice of some rows, and the length that every rank pads its slice to."""
        rank, size = self._world.dp_rank, self._world.dp_size
        return slice(rows * rank // size, rows * (rank + 1) // size), -(-rows // size)

    def _read(self, positions: np.ndarray) -> StepBatches:
        share, padded = self._share(len(positions))
        own = positions[share].tolist()
        block = Block(padded, self._config.seq_len)
        with self._reading:
            self._corpus.fill(own, block)
        return self._cut(block, len(own))

    def _cut(self, block: Block, real: int) -> StepBatches:
        """A block as micro-batches on the host, with the counts of its first `real` rows."""
        rows, length = len(block.ids), self._config.seq_len
        columns = np.arange(length)
        pinned = self._world.device.type != "cpu"
        host = torch.empty((3, rows, length), dtype=torch.int64, pin_memory=pinned)
        inputs, targets, positions = host.numpy()
        inputs[:], targets[:] = block.ids[:, :-1], block.ids[:, 1:]
        if (block.lengths <= length).any():
            targets[columns >= block.lengths[:, None] - 1] = MASKED
        bounds = np.arange(rows + 1) * length
        if self._masked:
            block.ends[:, length - 1] = True
            bounds = np.concatenate([[0], np.flatnonzero(block.ends[:, :-1]) + 1])
        sizes = np.diff(bounds)
        if len(sizes) == rows:
            positions[:] = columns
        else:
            np.subtract(np.arange(rows * length), np.repeat(bounds[:-1], sizes), out=positions.reshape(-1))

        batches = []
        for first in range(0, rows, size := self._config.micro_batch_size or max(rows, 1)):
            stop = min(first + size, rows)
            low, high = bounds.searchsorted([first * length, stop * length])
            own = torch.from_numpy((bounds[low : high + 1] - first * length).astype(np.int32))
            own_inputs, own_targets, own_positions = host[:, first:stop]
            batches.append(Batch(own_inputs, own_targets, own_positions, own if high - low > stop - first else None))
        sizes = sizes[: bounds.searchsorted(real * length)]
        real_targets = int(np.maximum(block.lengths - 1, 0).sum())
        return StepBatches(batches, real_targets, real * length, int((sizes * (sizes + 1) // 2).sum()))

    def val_batches(self) -> Iterator[Batch]:
        """This rank's share of the validation rows. Every rank gets the same number of batches."""
        if self._corpus.val is None:
            return
        ranks, total = self._world.dp_size, self._corpus.val_rows
        each = -(-self._config.batch_size // ranks)
        stride = min(self._config.micro_batch_size or each, each) * ranks
        for first in range(0, total, stride):
            indices = range(first, min(first + stride, total))
            share, padded = self._share(len(indices))
            block = Block(padded, self._config.seq_len)
            self._corpus.val.fill(indices[share], block, range(len(indices[share])))
            for batch in self._cut(block, len(indices[share])):
                yield batch.to(self._world.device)

    def epochs(self, position: int) -> dict[str, float]:
        """The passes that the first `position` rows make over each source."""
        return self._corpus.epochs(position)

    def _warn_of_repeats(self, position: int) -> None:
        for name, epochs in self.epochs(position).items():
            if epochs > 1 and name in self._unwarned:
                self._unwarned.remove(name)
                log.warning("%s has been seen whole: its rows repeat from here, in a new order.", name)

    def close(self) -> None:
        self._corpus.close()
        self._requests.put(None)
        self._thread.join(timeout=2)


def open_data(config: Config, world: World, inputs: Inputs, vocab_size: int, shard_sizes: dict[str, list[int]]) -> Data:
    """Tokenise what is not in the cache yet, and open it. Collective; one rank's error is raised on all.

    One rank on each machine goes first, since machines may not share the cache.
    """
    corpus = None
    for turn in (world.local_rank == 0, world.local_rank != 0):
        problem = None
        if turn:
            try:
                corpus = Corpus(config, inputs, vocab_size, shard_sizes, quiet=world.rank != 0)
            except (InputError, RunError) as error:
                problem = [isinstance(error, InputError), str(error)]
        reports = world.host.gather([problem, corpus and corpus.fingerprint])
        for problem, _ in reports:
            if problem:
                raise (InputError if problem[0] else RunError)(problem[1])
    assert corpus
    for rank, (_, fingerprint) in enumerate(reports):
        if fingerprint != reports[0][1]:
            raise InputError(f"data.train differs between ranks 0 and {rank}. Give every machine the same files.")
    return Data(config, world, inputs, corpus)
