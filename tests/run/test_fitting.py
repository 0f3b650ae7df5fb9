"""Choosing settings by memory, and stepping down, with values to compare. `tests/null_cuda` has the real allocator."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import skerry
from skerry.checkpoint.load.checkpoint import open_checkpoint
from skerry.config import load_config
from skerry.fitting.choice import fastest_within, options_of
from skerry.fitting.memory import Device, Footprint
from skerry.fitting.remedies import advice
from skerry.models.registry import model_spec
from skerry.optim.inner import Optimizer
from skerry.parallel.mesh import mesh_of
from skerry.run.step import Stepper
from tests.command import events, flags
from tests.models.tiny import NO_MODEL_KEYS, saved_model
from tests.ranks import assert_close, configure
from tests.test_plan import planned

RUN = {"run.steps": 6, "data.seq_len": 64, "data.batch_size": 8, "optim.name": "sgd", "optim.lr": 0.1}
SPEC = model_spec(configure(NO_MODEL_KEYS, {"model.name": "qwen3-0.6b"}), None)


@given(
    gigabytes=st.floats(1, 100),
    rows=st.integers(2, 24),
    ranks=st.sampled_from([1, 2]),
    size=st.sampled_from([None, 1, 5]),
    kind=st.sampled_from([None, "none", "block"]),
    offload=st.sampled_from([None, False, True]),
)
def test_the_choice_keeps_what_was_set_fits_if_any_does_and_offloads_last(gigabytes, rows, ranks, size, kind, offload):
    keys = {"data.micro_batch_size": size, "compute.activation_checkpoint": kind, "parallel.cpu_offload": offload}
    config = configure(keys, {"data.batch_size": rows, "data.seq_len": 2048})
    device = Device(int(gigabytes * 1e9), gigabytes * 1e9, "bf16", is_cpu=False, may_offload=True)
    options = options_of(config, Footprint(config, SPEC, device, compiled=True), mesh_of(config, ranks))
    chosen = fastest_within(options, device.usable)

    share = -(-rows // ranks)
    assert chosen.fit.micro_batch_size == min(size, share) if size else share % chosen.fit.micro_batch_size == 0
    assert kind in (None, chosen.fit.activation_checkpoint)
    assert offload in (None, chosen.fit.on_host.cpu_offload)
    fitting = [option for option in options if option.peak <= device.usable]
    assert chosen in fitting if fitting else chosen.peak == min(option.peak for option in options)
    assert chosen.fit.on_host.cpu_offload <= all(option.fit.on_host.cpu_offload for option in fitting)
    assert fastest_within(options, 1e15).fit == (min(size or share, share), kind or "none", (bool(offload), 0, False))


@pytest.mark.slow
def test_pretrained_weights_that_do_not_fit_are_told_of_lora(tmp_path):
    saved_model("llama", tmp_path, hidden_size=256, intermediate_size=512)
    config = configure(NO_MODEL_KEYS, {"model.name": tmp_path, "data.seq_len": 4, "optim.name": "adamw"})
    spec = model_spec(config, None)
    device = Device(16 * spec.counts.parameters, 16 * spec.counts.parameters, "bf16", is_cpu=False)
    assert "with --lora.rank 16" in advice(config, Footprint(config, spec, device, compiled=True), ranks=1)


@pytest.mark.parametrize(
    ("memory", "quantize", "blocks", "is_suggested"),
    [("24GiB", None, range(1), False), ("12GiB", None, range(12, 20), True), ("8GiB", "nf4", range(1), False)],
)
def test_plan_streams_as_few_blocks_as_fit_and_only_suggests_quantising(memory, quantize, blocks, is_suggested, capsys):
    run = {"model.name": "qwen3-8b", "lora.rank": 16, "data.seq_len": 2048, "model.quantize": quantize}
    plan = planned(capsys, "--ranks", 1, "--memory", memory, *flags(run))
    assert plan["fits"]
    assert plan["fit"]["host_blocks"] in blocks
    assert plan.get("smaller_training", {}).get("settings") == ({"model.quantize": "nf4"} if is_suggested else None)


def trained(folder, *layers):
    skerry.train(configure(RUN, {"run.dir": folder}, *layers))
    saved = open_checkpoint(folder)
    return {name: saved.weights(name) for name in saved.names("model/")}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("unbroken"))


@pytest.mark.slow
def test_less_memory_changes_the_result_only_by_rounding_and_is_not_stored_as_a_setting(tmp_path, unbroken):
    trained(tmp_path, {"compute.device_memory_gb": 4e-4, "run.stop_after": 3})
    stored = load_config(tmp_path / "config.toml")
    assert (stored.data.micro_batch_size, stored.compute.activation_checkpoint) == (None, None)
    assert_close(trained(tmp_path), unbroken, 1e-6)
    small, large = (ready["fit"] for ready in events(tmp_path, "ready"))
    assert (small["micro_batch_size"], small["activation_checkpoint"]) == (1, "block")
    assert (large["micro_batch_size"], large["activation_checkpoint"]) == (8, "none")


def out_of_memory_after(method, call):
    calls = itertools.count(1)

    def failing(*arguments):
        result = method(*arguments)
        if next(calls) == call:
            raise torch.OutOfMemoryError
        return result

    return failing


@pytest.mark.slow
@pytest.mark.parametrize(("owner", "method", "goes_on_from"), [(Stepper, "gradients", 3), (Optimizer, "step", 2)])
def test_a_step_down_saves_first_unless_the_step_was_half_done(
    owner, method, goes_on_from, tmp_path, unbroken, monkeypatch
):
    monkeypatch.setattr(owner, method, out_of_memory_after(getattr(owner, method), call=4))
    assert_close(trained(tmp_path, {"checkpoint.every": 2}), unbroken, 1e-6)
    before, after = events(tmp_path, "ready")
    assert after["step"] == goes_on_from
    assert after["fit"]["planned_mib"] < before["fit"]["planned_mib"]

    # A later job keeps to the smaller settings, and a new run in the same folder does not.
    trained(tmp_path, {"run.steps": 7})
    assert events(tmp_path, "ready")[-1]["fit"] == after["fit"]
    trained(tmp_path, {"checkpoint.resume": "never"})
    assert events(tmp_path, "ready")[-1]["fit"] == before["fit"]
