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

from skerry.answers import Prompt
from skerry.arithmetic import ceil_div
from skerry.batch import Batch, StepBatches
from skerry.config import Config
from skerry.data.sampling.batching import Batcher
from skerry.data.sampling.branches import check_kind, chosen_as_text
from skerry.data.sampling.corpus import Corpus
from skerry.data.sampling.mix import DataMix
from skerry.data.sampling.rows import RowBuffer
from skerry.data.sampling.sizing import Sizing
from skerry.data.sources.inputs import Inputs
from skerry.errors import InputError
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
        masks_documents = config.data.doc_mask and config.data.pack and not corpus.synthetic
        self.batcher = Batcher(config, world, masks_documents, window)

        self._has_pairs = config.objective.name == "dpo"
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
        self.val_prompts = corpus.val_prompts
        self.has_val = bool(corpus.val or corpus.val_prompts)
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
        own = self.batcher.cut(chosen_as_text(block) if self._has_pairs else block, rows, self.micro_batch_size)
        return [batch.to(self._world.device) for batch in own]

    def prompts(self, positions: np.ndarray, are_trained_on: bool = True) -> list[Prompt]:
        """Of a run of GRPO. Every rank gets all of them."""
        block = RowBuffer(len(positions), seq_len=0)
        with self._reading:
            self._corpus.fill(positions.tolist(), block)
        if are_trained_on:
            self._warn_of_repeats(positions)
        return [block.prompts[row] for row in range(len(positions))]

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
        self._warn_of_repeats(positions)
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

    def _filled(self, positions: np.ndarray) -> tuple[RowBuffer, int]:
        """This rank's share, and how many rows that is."""
        own = positions[self.batcher.share(len(positions))].tolist()
        block = self.batcher.block_for(len(positions))
        with self._reading:
            self._corpus.fill(own, block)
        return block, len(own)

    def _read(self, positions: np.ndarray) -> StepBatches:
        """This rank's share, on the host and with its own counts. Either thread calls it."""
        return self._batches_of(*self._filled(positions))

    def _batches_of(self, block: RowBuffer, real_rows: int) -> StepBatches:
        check_kind(block, self._has_pairs)
        if not self._has_pairs:
            return self.batcher.cut(block, real_rows, self.micro_batch_size)
        batches = self.batcher.cut_shared(block, real_rows, self.micro_batch_size, ways=2)
        return replace(batches, pairs=int(block.branches.sum()) // 2)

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
                own = indices[self.batcher.share(len(indices))]
                block = self.batcher.block_for(len(indices))
                validation.fill(own, block, range(len(own)))
                for batch in self._batches_of(block, len(own)):
                    yield batch.to(self._world.device)

    def epochs(self, position: int) -> dict[str, float]:
        """The passes that the first `position` rows make over each source."""
        return self._corpus.epochs(position)

    def _warn_of_repeats(self, positions: np.ndarray) -> None:
        if not self._unwarned or not len(positions):
            return
        for name, epochs in self.epochs(int(np.max(positions)) + 1).items():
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
