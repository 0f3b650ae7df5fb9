"""Batches by position: a rank's micro-batches for any rows of the order, read one step ahead."""

import functools
import logging
import queue
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from skerry.arithmetic import attended_keys, ceil_div, round_up
from skerry.batch import MASKED, Batch, Pairs, StepBatches
from skerry.config import Config
from skerry.data.sampling.corpus import Corpus
from skerry.data.sampling.mix import DataMix
from skerry.data.sampling.pairs import check_kind, chosen_as_text, set_apart
from skerry.data.sampling.rows import RowBuffer
from skerry.data.sampling.sizing import Sizing
from skerry.data.sources.inputs import Inputs
from skerry.errors import InputError
from skerry.parallel.matmul import ROWS_MULTIPLE
from skerry.parallel.world import World

log = logging.getLogger(__name__)


class _Prefetch(NamedTuple):
    """Rows for the prefetch thread to read."""

    positions: np.ndarray
    future: Future[StepBatches]


class Data:
    """The run's data, as one rank sees it. It has no cursor: a position says everything.

    The training thread calls every public method, and alone writes the fields. The prefetch thread takes requests
    from the queue and answers through their futures. Both read training rows, under `_reading`.
    """

    def __init__(self, world: World, inputs: Inputs, corpus: Corpus, window: int | None = None) -> None:
        config = self.config = corpus.config
        """With the settings that follow the data."""
        self._config = config.data
        self._world = world
        self._corpus = corpus
        self._window = window or config.data.seq_len
        self._masks_documents = config.data.doc_mask and config.data.pack and not corpus.synthetic

        self._has_pairs = config.objective.name == "dpo"
        self._picks_targets = config.compute.loss != "compiled"  # That would compile again for each count.
        self.micro_batch_size = config.data.micro_batch_size
        """None for a rank's whole share. It may be set until the first rows are read."""
        self.tokenizer = inputs.tokenizer
        self.commits = inputs.lookups.commits
        self.chat = inputs.chat if corpus.has_conversations else None
        """Set if the run trains on conversations."""
        self.fingerprint = corpus.fingerprint
        self.shard_sizes = corpus.stream.sizes
        self.rows_per_epoch = corpus.rows_per_epoch
        self.val_sets = list(corpus.val)
        self.has_val = bool(corpus.val)
        self.val_bytes = corpus.val_bytes
        self.val_rows = sum(own.rows for own in corpus.val.values())
        self.shareable = corpus.shareable
        self.census = corpus.census
        self.examples_held_out = corpus.examples_held_out

        meant_to_repeat = config.run.epochs is not None and len(corpus.names) == 1
        self._unwarned: set[str] = set()
        """The sources to warn of when their rows start to repeat."""
        if world.rank == 0 and not meant_to_repeat:
            self._unwarned.update(corpus.names)

        self._ahead: _Prefetch | None = None
        self._requests: queue.SimpleQueue[_Prefetch | None] = queue.SimpleQueue()
        """None ends the prefetch thread."""
        self._reading = threading.Lock()
        # A daemon, where an executor would hold up the exit for as long as a download lasts.
        self._thread = threading.Thread(target=self._prefetch, name="skerry-data", daemon=True)
        self._thread.start()

    @property
    def mix(self) -> DataMix:
        return self._corpus.mix

    def follow(self, mix: DataMix) -> None:
        """From now on each source is read from where `mix` says."""
        if mix != self.mix:
            self._ahead = None
            with self._reading:
                self._corpus.follow(mix)

    def token_ids(self, positions: np.ndarray) -> np.ndarray:
        """Those rows end to end, whole on every rank, and without their padding."""
        block = RowBuffer(len(positions), self._config.seq_len)
        with self._reading:
            self._corpus.fill(positions.tolist(), block)
        return block.ids[np.arange(block.ids.shape[1]) < block.lengths[:, None]]

    def fixed_batches(self, positions: np.ndarray) -> list[Batch]:
        """This rank's share of some rows that are looked at, and not trained on. Pairs come as plain text."""
        block, rows = self._filled(positions)
        own = self._cut(chosen_as_text(block) if self._has_pairs else block, rows, self.micro_batch_size)
        return [batch.to(self._world.device) for batch in own]

    def batches(self, positions: np.ndarray, prefetch: np.ndarray | None = None) -> StepBatches:
        """The island's rows at `positions`; this rank gets its slice. Collective.

        `prefetch` is the likely next call's positions. A wrong guess costs only time.
        """
        ahead = self._ahead
        self._ahead = None
        if ahead is not None and np.array_equal(ahead.positions, positions):
            own = ahead.future.result()
        else:
            own = self._read(np.asarray(positions))
        targets = self._island_targets(own, len(positions))
        if self._unwarned and len(positions):
            self._warn_of_repeats(int(np.max(positions)) + 1)
        batches = [batch.to(self._world.device) for batch in own.batches]
        if prefetch is not None:
            self._ahead = _Prefetch(np.array(prefetch), Future())
            self._requests.put(self._ahead)
        tokens = len(positions) * self._config.seq_len
        pairs = self._world.host.sum(own.pairs * self._world.speaks_for_its_rows) if self._has_pairs else 0
        return StepBatches(batches, targets, tokens, own.attended, pairs)

    def _island_targets(self, own: StepBatches, rows: int) -> int:
        if self._world.dp_size == 1:
            return own.targets
        if self._config.pack and not self._corpus.has_conversations:
            return rows * self._config.seq_len
        # An integer from each rank costs less than every rank reading every row.
        return self._world.host.sum(own.targets if self._world.speaks_for_its_rows else 0)

    def _prefetch(self) -> None:
        while request := self._requests.get():
            try:
                request.future.set_result(self._read(request.positions))
            except Exception as error:
                request.future.set_exception(error)

    def _share(self, rows: int) -> slice:
        """This rank's slice of some rows."""
        rank = self._world.dp_rank
        ranks = self._world.dp_size
        return slice(rows * rank // ranks, rows * (rank + 1) // ranks)

    def _block_for(self, rows: int) -> RowBuffer:
        """Room for the largest share of some rows. Every rank pads to it, so that all run the same micro-batches."""
        return RowBuffer(ceil_div(rows, self._world.dp_size), self._config.seq_len)

    def _filled(self, positions: np.ndarray) -> tuple[RowBuffer, int]:
        """This rank's share, and how many rows that is."""
        own = positions[self._share(len(positions))].tolist()
        block = self._block_for(len(positions))
        with self._reading:
            self._corpus.fill(own, block)
        return block, len(own)

    def _read(self, positions: np.ndarray) -> StepBatches:
        """This rank's share, on the host and with its own counts. Either thread calls it."""
        return self._batches_of(*self._filled(positions))

    def _batches_of(self, block: RowBuffer, real_rows: int) -> StepBatches:
        check_kind(block, self._has_pairs)
        if self._has_pairs:
            return self._cut_pairs(block, real_rows)
        return self._cut(block, real_rows, self.micro_batch_size)

    def _on_host(self, values: np.ndarray) -> torch.Tensor:
        tensor = torch.from_numpy(np.ascontiguousarray(values))
        return tensor if self._world.device.type == "cpu" else tensor.pin_memory()

    def _cut_pairs(self, block: RowBuffer, real_rows: int) -> StepBatches:
        length = self._config.seq_len
        size = self.micro_batch_size or len(block.ids)
        apart = set_apart(block)
        shared = self._cut(block, real_rows, size)
        unshared = self._cut(apart.block, 2 * real_rows, 2 * size)
        batches = []
        for number, (batch, own_apart) in enumerate(zip(shared, unshared, strict=True)):
            first = number * size
            stop = first + len(batch.inputs)
            row_starts = length * np.arange(stop - first)[:, None]
            # A full row's last token is no input. Where it has become one, nothing depends on it.
            sources = apart.sources[2 * first : 2 * stop, :-1].clip(max=length - 1) + row_starts.repeat(2, axis=0)
            places = apart.places[first:stop, :-1] + 2 * row_starts
            answers = (apart.answers[2 * first : 2 * stop, :-1] - 2 * apart.firsts[first]).clip(min=0)
            batch.positions.numpy()[:] = own_apart.positions.numpy().take(places)
            pairs = Pairs(
                count=int(apart.firsts[stop] - apart.firsts[first]),
                apart=replace(own_apart, answers=self._on_host(answers)),
                sources=self._on_host(sources.flatten()),
                places=self._on_host(places.flatten()),
            )
            batches.append(replace(batch, answers=self._on_host(answers.take(places)), pairs=pairs))
        return StepBatches(batches, shared.targets, shared.tokens, unshared.attended, int(apart.firsts[-1]))

    def _segment_bounds(self, block: RowBuffer) -> np.ndarray:
        """0, then the end of each segment of the rows laid end to end. No token attends outside its segment."""
        length = self._config.seq_len
        if not self._masks_documents:
            return np.arange(len(block.ids) + 1) * length
        block.ends[:, length - 1] = True  # A row's last input ends a segment, wherever its document does.
        return np.concatenate([[0], np.flatnonzero(block.ends[:, :-1]) + 1])

    def _cut(self, block: RowBuffer, real_rows: int, micro_batch_size: int | None) -> StepBatches:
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
        return self._on_host(np.argsort(is_masked, kind="stable")[:count])

    def val_batches(self, name: str | None = None) -> Iterator[Batch]:
        """This rank's share of one of `val_sets`, or of all. Every rank gets the same number of batches."""
        ranks = self._world.dp_size
        rank_rows = ceil_div(self._config.batch_size, ranks)
        micro_batch_rows = min(self.micro_batch_size or rank_rows, rank_rows)
        stride = micro_batch_rows * ranks
        for set_name in self.val_sets if name is None else [name]:
            validation = self._corpus.val[set_name]
            for first in range(0, validation.rows, stride):
                indices = range(first, min(first + stride, validation.rows))
                own = indices[self._share(len(indices))]
                block = self._block_for(len(indices))
                validation.fill(own, block, range(len(own)))
                for batch in self._batches_of(block, len(own)):
                    yield batch.to(self._world.device)

    def epochs(self, position: int) -> dict[str, float]:
        """The passes that the first `position` rows make over each source."""
        return self._corpus.epochs(position)

    def _warn_of_repeats(self, position: int) -> None:
        for name, epochs in self.epochs(position).items():
            if epochs > 1 and name in self._unwarned:
                self._unwarned.remove(name)
                log.warning("%s has been seen whole: it repeats from here, in a new order.", name)

    def close(self) -> None:
        self._corpus.close()
        self._requests.put(None)
        self._thread.join(timeout=2)


def open_data(
    config: Config,
    world: World,
    inputs: Inputs,
    vocab_size: int,
    shard_sizes: dict[str, list[int]],
    window: int | None = None,
    sizing: Sizing | None = None,
) -> Data:
    """Tokenise what is not in the cache yet, and open it. Collective; one rank's error is raised on all.

    One rank on each machine goes first, since machines may not share the cache. The model's `window` serves
    only to count the keys that are attended.
    """

    @functools.cache
    def corpus() -> Corpus:
        return Corpus(config, inputs, vocab_size, shard_sizes, quiet=world.rank != 0, sizing=sizing)

    world.host.on_all_ranks(lambda: corpus().fingerprint if world.local_rank == 0 else None)
    fingerprints = world.host.on_all_ranks(lambda: corpus().fingerprint)
    for rank, fingerprint in enumerate(fingerprints):
        if fingerprint != fingerprints[0]:
            raise InputError(f"data.train differs between ranks 0 and {rank}. Give every machine the same files.")
    return Data(world, inputs, corpus(), window)
