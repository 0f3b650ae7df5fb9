"""Running a function on a null card, and reading what it asked of that card."""

import ctypes
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

from skerry.metrics.observer import Observer
from skerry.parallel import device, world
from skerry.run.guard import Guard
from skerry.run.judges import LossJudge
from tests.ranks import assembled, configure, on_ranks

# What `configure` fixes for a CPU goes back to its default.
ON_GPU = {"compute.device": "cuda", "compute.precision": None, "compute.matmul": None}


class Call(NamedTuple):
    kind: str
    """kernel, matmul, collective, copy, sync, wait (for an event), capture or replay (of a graph)."""
    name: str
    amount: int
    """FLOPs of a matmul, elements of a collective, or bytes of a copy."""


class Record(list):
    def of(self, kind, word=""):
        return [call for call in self if call.kind == kind and word in call.name]

    @property
    def launches(self):
        return len(self.of("kernel")) + len(self.of("matmul")) + len(self.of("collective"))

    @property
    def flops(self):
        return sum(call.amount for call in self.of("matmul"))


@contextmanager
def recording():
    """Yields a Record, which is filled when the block ends."""
    null, record = ctypes.CDLL(os.environ["NULL_CUDA"]), Record()
    with tempfile.NamedTemporaryFile() as file:
        null.null_record(file.name.encode())
        try:
            yield record
        finally:
            null.null_record(None)
        for line in Path(file.name).read_text().splitlines():
            kind, name, amount = line.split("\t")
            record.append(Call(kind, name, int(amount)))


def _with_card(world_for, card, gpus, function, *arguments):
    os.environ |= {"NULL_CUDA_CARD": card, "NULL_CUDA_GPUS": str(gpus)}
    split = dist.new_subgroups_by_enumeration

    def split_with_size(groups, **options):
        os.environ["NULL_CUDA_SPLIT"] = str(len(groups[0]))
        return split(groups, **options)

    with mock.patch.object(dist, "new_subgroups_by_enumeration", split_with_size):
        return function(world_for, *arguments)


def on_card(card, function, *arguments, ranks=1):
    """As `on_ranks`, and returns the first rank's result. torch looks at its cards once, so each call is a process."""
    return on_ranks(ranks, _with_card, card, ranks, function, *arguments)[0]


@contextmanager
def first_ranks_world(ranks, config):
    """Rank 0, with no other rank behind it. NCCL does not notice, and the host has no one to ask."""
    open_channel = world.Channel.__init__
    with (
        mock.patch.dict(device.BACKENDS, cuda="cuda:nccl"),
        mock.patch.object(world.Channel, "__init__", lambda channel, size: open_channel(channel, 1)),
        world.open_world(config, size=ranks) as opened,
    ):
        yield opened


@contextmanager
def first_rank_of(ranks, settings):
    """A run's parts there."""
    config = configure(ON_GPU, settings)
    with first_ranks_world(ranks, config) as opened, assembled(config, opened, initialised=False) as run:
        yield run


def take_step(run, step):
    rows = run.config.data.batch_size
    return run.stepper.step(run.data.batches(np.arange(rows) + rows * step), 1e-3, step)


def steady_step(run):
    """The Record of a step after those that warm up. It fails if anything compiles again."""
    observer = Observer(run.config, run.world)
    guard = Guard(run.config, LossJudge(run.config, run.data, run.stepper, observer, None), observer, [])
    # The results are held, as the log holds them, so that small tensors do not come back to the same addresses.
    results = []

    def watched_step(step):
        results.append(take_step(run, step))
        guard.watch(step, results[-1], np.arange(run.config.data.batch_size))

    for step in range(2):
        watched_step(step)
    torch.cuda.reset_peak_memory_stats()
    with torch.compiler.set_stance("fail_on_recompile"), recording() as record:
        watched_step(2)
    return record
