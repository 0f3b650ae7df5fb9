"""Whole runs under the stream sanitizer: FSDP, Muon's waves, offload, saves and merges."""

from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
import torch

from skerry.checkpoint.save import saver
from skerry.diloco.merge import gather, state
from skerry.launch.watch import Watch
from skerry.optim import muon
from skerry.parallel import parts
from skerry.parallel.parts import AllToAll
from skerry.run import loop
from tests.command import events
from tests.null_cuda.device import ON_GPU, on_card
from tests.null_cuda.sanitizer import HOST, sanitized
from tests.ranks import configure

RUN = {"model.dim": 64, "data.micro_batch_size": 1, "run.steps": 4, "checkpoint.every": 1, "log.every": 100}
MERGING = {"diloco.inner_steps": 2, "diloco.delay": 1, "diloco.pacing": False}
# The host divides by what it reads from the card, which is zero, so its weights are not finite.
OFFLOAD = {"parallel.cpu_offload": True, "optim.on_divergence": "warn"}
STREAMED = {"model.quantize": "nf4", "lora.rank": 4, "model.layers": 4, "parallel.host_blocks": 3}
# Each takes one wait out.
PLANTED = {
    "a wave": lambda: mock.patch.object(parts, "AllToAll", lambda moves, pieces, work: AllToAll(moves, pieces)),
    "an offloaded update": lambda: mock.patch.object(muon, "synchronize"),
    "a save": lambda: mock.patch.object(saver, "synchronize"),
    "a streamed block": lambda: mock.patch.object(torch.cuda.Event, "wait"),
    "a merge": lambda: mock.patch.object(gather, "Fence"),
}


def races(world_for, settings, planted):
    muon._GPU_WAVE = 1 << 13
    encode = state.encode_update

    def encode_finite(codec, weights, sent, error):
        """Or no update would ever be merged."""
        return encode(codec, weights, np.nan_to_num(sent, copy=False, posinf=0, neginf=0), error)

    state.encode_update = encode_finite
    config = configure(ON_GPU, settings)
    with PLANTED.get(planted, nullcontext)(), world_for(config) as world, sanitized() as sanitizer:
        assert loop.run(config, world, Watch(None)) == 0
    return sorted(sanitizer.races), sanitizer.streams - {HOST}


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [(1, {}), (1, OFFLOAD), (2, {"parallel.reshard_after_forward": True}), (2, OFFLOAD | {"optim.name": "adamw"})],
    ids=str,
)
def test_a_run_that_saves_and_merges_has_no_race(corpus, tmp_path, ranks, settings):
    places = {"data.train": corpus, "run.dir": tmp_path / "run", "diloco.store": tmp_path / "store"}
    found, streams = on_card("h100", races, RUN | MERGING | places | settings, None, ranks=ranks)
    assert not found, "\n".join(found)
    assert len(streams) > (1 if settings else 0)
    assert len(events(tmp_path / "run", "round")) == 2
    assert len(events(tmp_path / "run", "save")) == 4


@pytest.mark.parametrize(
    ("planted", "ranks", "settings", "place"),
    [
        ("a wave", 2, {"checkpoint.enabled": False, "checkpoint.every": None}, "muon.py"),
        ("an offloaded update", 1, OFFLOAD, "muon.py"),
        ("a streamed block", 1, STREAMED, "streaming.py"),
        ("a save", 1, {}, "saver.py"),
        ("a merge", 1, MERGING | {"checkpoint.enabled": False, "checkpoint.every": None}, "gather.py"),
    ],
    ids=str,
)
def test_a_planted_race_is_seen(tmp_path, planted, ranks, settings, place):
    places = {"run.dir": tmp_path / "run", "diloco.store": tmp_path / "store" if planted == "a merge" else None}
    found, _ = on_card("h100", races, RUN | places | settings, planted, ranks=ranks)
    assert any(place in race for race in found)


def test_streamed_blocks_have_no_race(tmp_path):
    unsaved = {"run.dir": tmp_path, "checkpoint.enabled": False, "checkpoint.every": None}
    found, streams = on_card("3060", races, RUN | STREAMED | unsaved, None)
    assert not found, "\n".join(found)
    assert len(streams) == 2
