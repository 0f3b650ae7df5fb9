"""What an island takes of its host: cores, memory and the disk."""

import errno
import os
import threading
import time
import tracemalloc

import numpy as np
import pytest

import skerry
from skerry.checkpoint.load.checkpoint import open_checkpoint
from skerry.checkpoint.save import thread
from skerry.config.diloco import DilocoConfig
from skerry.diloco.log.header import Contribution
from skerry.diloco.log.records import OuterStep
from skerry.diloco.merge import fused
from skerry.diloco.merge.codecs.entropy import Entropy
from skerry.diloco.merge.codecs.interface import STRETCH
from skerry.diloco.merge.landing import Landing
from skerry.diloco.merge.lanes import lanes_of
from skerry.diloco.merge.outer import LaneState
from skerry.diloco.merge.scratch import Scratch
from skerry.diloco.merge.state import GlobalState
from skerry.diloco.merge.updates import Result, Summand, encode_update
from skerry.models.registry import model_spec
from tests.command import events
from tests.diloco.fleet import Fleet
from tests.diloco.test_reference import digests
from tests.diloco.threads import Hub
from tests.ranks import configure


@pytest.mark.slow
def test_no_bit_depends_on_the_count_of_cores(monkeypatch):
    threads = set()
    apply = LaneState.apply

    def noted(*arguments):
        threads.add(threading.current_thread())
        time.sleep(0.002)
        return apply(*arguments)

    monkeypatch.setattr(LaneState, "apply", noted)
    histories = []
    for cores in (1, 4):
        threads.clear()
        with Hub({"compute.threads": cores}) as hub:
            histories.append(digests(hub.run("abc")["a"]))
        assert len(threads) == 3 if cores == 1 else len(threads) > 6
    assert histories[0] == histories[1]


def test_a_merge_allocates_nothing_of_the_models_size():
    lanes = lanes_of(model_spec(configure({"model.dim": 512, "model.ffn_dim": 2048, "model.layers": 2}), None))
    state = GlobalState(lanes, DilocoConfig(), cores=1)
    sent = {lane.index: np.random.default_rng(0).standard_normal(lane.length, np.float32) for lane in lanes}
    step = OuterStep(kind="nesterov", lr=0.9, momentum=0.5, beta2=0, weight_decay=0)
    tracemalloc.start()
    updates = state.encode(state.codecs["entropy"], sent)
    results = {index: Result(step, [Summand(own.codec, 0.25, own.payload)] * 4) for index, own in updates.items()}
    state.commit(results, updates, Contribution("", 0, [], 1, 1, 0.25))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < sum(lane.length for lane in lanes)
    assert state.errors is None


@pytest.mark.parametrize("disk", ["free", "full", "absent"])
def test_fetched_lanes_wait_on_the_disk_if_it_has_room(tmp_path, monkeypatch, disk):
    def refuse(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    states = {index: LaneState(np.full((2, 64 * index), index, np.float32), index).seal() for index in (3, 1, 2)}
    scratch = Scratch(str(tmp_path / "absent" if disk == "absent" else tmp_path), states)
    if disk == "full":
        monkeypatch.setattr(os, "pwrite", refuse)
    for index, state in states.items():
        scratch.put(index, state)
    for index, state in states.items():
        assert np.array_equal(scratch.get(index).values, state.values)
        assert scratch.get(index).digest == state.digest
        assert np.shares_memory(scratch.get(index).values, state.values) == (disk != "free")
    assert not list(tmp_path.iterdir())


def test_a_joiner_warms_up_and_resumes_in_the_middle_of_that(tmp_path):
    with Hub({"run.steps": 24, "diloco.min_islands": 1}) as hub:
        hub.train("a", folder=tmp_path, stop_at=8)
        first = hub.run("ab", folder=tmp_path, stop_at=10)
        later = hub.run("ab", folder=tmp_path, stop_at=14)
    assert first["b"].rates + later["b"].rates == pytest.approx([0.2, 0.4, 0.6, 0.8, 1, 1])
    assert set(first["a"].rates + later["a"].rates) == {1}


def slow_disk():
    write = thread.write_parts
    thread.write_parts = lambda *arguments: (time.sleep(0.3), write(*arguments))[1]


@pytest.mark.slow
def test_a_slow_save_holds_the_state_of_its_step_though_it_copies_none_of_it(tmp_path):
    settings = {"run.steps": 12, "diloco.delay": 1, "checkpoint.every": 4}
    for folder, options in (("blocking", {"checkpoint.asynchronous": False}), ("background", {})):
        (tmp_path / folder).mkdir()
        with Fleet(tmp_path / folder, settings | options) as fleet:
            for name in "ab":
                fleet.start(name, before=slow_disk)
            fleet.wait("a", "b")
    for step in (4, 8):
        blocking, background = (
            open_checkpoint(tmp_path / folder / f"a/checkpoints/step-{step}") for folder in ("blocking", "background")
        )
        assert blocking.manifest.files == background.manifest.files
        assert {name.partition("/")[0] for name in background.names("diloco/")} == {"global", "moment", "change"}


@pytest.mark.slow
def test_too_little_memory_is_refused_with_the_settings_that_would_fit(tmp_path):
    large = {"run.dir": tmp_path, "model.dim": 2048, "model.ffn_dim": 8192, "model.layers": 16, "run.steps": 2}
    large |= {"diloco.coordinator": "127.0.0.1:1"}
    for gigabytes, advice in {
        30: "at 25.0 GB, with: --checkpoint.asynchronous false$",
        23: "with: --checkpoint.asynchronous false --diloco.fragments 4$",
        22: "--checkpoint.asynchronous false --diloco.fragments 4 --diloco.inner_steps 50 --diloco.delay 12$",
        10: "No setting would make it fit",
    }.items():
        with pytest.raises(skerry.InputError, match=f"needs at least 3.* GB .* has {gigabytes}.0 GB.*{advice}"):
            skerry.train(configure(large, {"compute.host_memory_gb": gigabytes}))
    with pytest.raises(skerry.InputError, match="GB free"):
        skerry.train(configure(large, {"model.dim": 1 << 17, "checkpoint.enabled": False}))
    assert not events(tmp_path, "start")


@pytest.mark.parametrize("length", [64, 192, 4096, STRETCH + 320])
@pytest.mark.parametrize("own", [None, 0, 2])
def test_the_kernels_decode_and_step_to_the_bits_of_numpy(monkeypatch, length, own):
    generator = np.random.default_rng(length)
    codec = Entropy(1.0)
    start = generator.standard_normal((2, length), np.float32)
    scales = np.repeat(10.0 ** generator.integers(-6, 1, length // 64), 64).astype(np.float32)
    islands = [start[0] - generator.standard_t(3, length).astype(np.float32) * scales for _ in range(3)]
    updates = [encode_update(codec, start[0], weights, None) for weights in islands]
    summands = [Summand(codec, share, it.payload) for share, it in zip((0.1, 0.3, 0.6), updates, strict=True)]
    result = Result(OuterStep(kind="nesterov", lr=0.9, momentum=0.45, beta2=0, weight_decay=0, rescale=0.7), summands)

    def merge():
        state = LaneState(start.copy())
        update = updates[own or 0]._replace(sent=islands[own or 0].copy())
        landing = Landing(update, Contribution("", 0, [], 1, 1, 0.3), None, False)
        return state.apply(result, None if own is None else landing), state.digest, update.sent.tobytes()

    with monkeypatch.context() as patch:
        patch.setattr(LaneState, "_apply_any", None)
        norm, *fast = merge()
    monkeypatch.setattr(fused, "kernels", lambda: None)
    plain_norm, *plain = merge()
    assert fast == plain
    assert norm == pytest.approx(plain_norm, rel=1e-4)

    # Encoding may round a block's step otherwise, but seldom does.
    by_numpy = encode_update(codec, start[0], islands[0], None)
    first, second = (codec.reader(it.payload, length)(0, length) for it in (by_numpy, updates[0]))
    assert np.mean(first == second) > 0.99
    assert by_numpy.squared_norm == pytest.approx(updates[0].squared_norm, rel=1e-4)
