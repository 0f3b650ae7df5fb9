"""A run with no flag about memory fits itself to its card, by the real allocator's account."""

import ctypes
import json
import os
import shutil
from contextlib import nullcontext
from unittest import mock

import pytest
import torch

from benchmarks.harness import config_of
from skerry import inference
from skerry.errors import InputError, RunError
from skerry.launch.watch import Watch
from skerry.models.native.spec import DecoderSpec
from skerry.run import loop
from skerry.run.step import Stepper
from tests.chats import chat_model
from tests.command import events, flags, skerry
from tests.models.tiny import saved_model
from tests.null_cuda.device import first_ranks_world, on_card

LORA = {"lora.rank": 16}
# Its activations take 1 GB a row, and the rest of it next to nothing.
LONG_ROWS = {"model.dim": 64, "model.ffn_dim": 2048, "data.seq_len": 12288, "data.batch_size": 32}
LONG_ROWS |= {"data.train": "random", "model.vocab_size": 256, "run.steps": 5, "compute.device": "cuda"}
MISJUDGED = {"compute.device_memory_gb": 40}


def trained(_, ranks, settings):
    """Drawing billions of weights would take minutes, and a null card keeps no values."""
    config = config_of(settings)
    with mock.patch.object(DecoderSpec, "draw") as draw, first_ranks_world(ranks, config) as world:
        try:
            return loop.run(config, world, Watch(None))
        except (InputError, RunError) as error:
            return str(error), draw.called


def on_a_card(card, **more):
    return os.environ | {"NULL_CUDA_CARD": card} | more


@pytest.mark.parametrize(
    ("card", "ranks", "model", "precision"),
    [
        ("4090", 1, {"model.name": "qwen3-4b"} | LORA, "bf16"),
        ("4090", 1, {"model.name": "qwen3-8b"} | LORA, "bf16"),
        ("t4", 1, {"model.name": "qwen3-0.6b"}, "fp16"),
        ("h100", 8, {"model.name": "llama3-8b"}, "bf16"),
    ],
    ids=str,
)
def test_a_run_on_the_defaults_fits_at_the_first_try(corpus, tmp_path, card, ranks, model, precision):
    vocabulary = {"model.vocab_size": 128256 if "llama" in model["model.name"] else 151936}
    # Only this machine's own memory and disk are too small for the checkpoints.
    job = {"data.train": corpus, "run.dir": tmp_path, "run.stop_after": 2, "checkpoint.enabled": False}
    job |= {"run.steps": 1000, "data.batch_size": 8}  # A fine-tune would shrink these to suit the tiny corpus.
    assert on_card(card, trained, ranks, model | vocabulary | job) == 0
    (ready,) = events(tmp_path, "ready")
    assert (ready["compiled"], ready["dtypes"]["compute"], ready["fit"]["cpu_offload"]) == (True, precision, False)
    assert events(tmp_path, "step")[-1]["peak_mib"] == pytest.approx(ready["fit"]["planned_mib"], rel=0.15)


def test_it_offloads_only_what_fits_no_other_way_and_only_to_a_host_with_room(tmp_path):
    settings = {"model.name": "small", "data.train": "random", "run.steps": 1, "compute.device_memory_gb": 1.1}
    assert on_card("4090", trained, 1, settings | {"run.dir": tmp_path / "large"}) == 0
    assert events(tmp_path / "large", "ready")[0]["fit"]["cpu_offload"]
    assert events(tmp_path / "large", "step")[0]["peak_mib"] * 2**20 < 1.1e9

    message, _ = on_card("4090", trained, 1, settings | {"run.dir": tmp_path / "small", "compute.host_memory_gb": 2})
    assert "with the host memory for parallel.cpu_offload" in message


def test_a_run_that_cannot_fit_is_refused_before_its_weights_load_with_what_would(tmp_path):
    settings = {"model.name": "qwen3-8b", "data.train": "random", "run.dir": tmp_path, "compute.host_memory_gb": 64}
    message, has_drawn = on_card("4090", trained, 1, settings)
    assert not has_drawn
    assert "23.5 GiB is free" in message
    assert "It would fit on 8 devices" in message
    assert not (tmp_path / "config.toml").exists()


def test_a_run_that_was_misjudged_steps_down_until_it_fits(tmp_path):
    assert on_card("t4", trained, 1, LONG_ROWS | MISJUDGED | {"run.dir": tmp_path}) == 0
    planned = [ready["fit"]["planned_mib"] for ready in events(tmp_path, "ready")]
    assert planned[0] > 2 * 14913
    assert planned == sorted(set(planned), reverse=True)
    assert [step["step"] for step in events(tmp_path, "step")] == [1, 5]
    assert events(tmp_path, "step")[-1]["peak_mib"] == pytest.approx(planned[-1], rel=0.15)

    # The record holds for this card, in a plan too, and not for a larger one.
    def planned_on(card):
        return json.loads(skerry("plan", tmp_path, "--json", env=on_a_card(card)).stdout)["fit"]["planned_mib"]

    assert (planned_on("t4"), planned_on("h100")) == (planned[-1], planned[0])


def test_one_whose_own_settings_do_not_fit_ends_with_what_would(tmp_path):
    own = {"data.micro_batch_size": 32, "compute.activation_checkpoint": "none", "parallel.cpu_offload": False}
    message, _ = on_card("t4", trained, 1, LONG_ROWS | MISJUDGED | own | {"run.dir": tmp_path})
    assert "ran out of memory" in message
    assert "It would fit with data.micro_batch_size and compute.activation_checkpoint and" in message


def trained_beside_a_neighbour(_, settings, mib=12288):
    step = Stepper.step
    taken = ctypes.c_void_p()

    def crowded_step(stepper, batches, lr, done, update):
        if done == 3 and not taken:
            torch.cuda.empty_cache()
            assert ctypes.CDLL(os.environ["NULL_CUDA"]).cudaMalloc(ctypes.byref(taken), ctypes.c_size_t(mib << 20)) == 0
        return step(stepper, batches, lr, done, update)

    with mock.patch.object(Stepper, "step", crowded_step):
        return trained(_, 1, settings)


def test_when_another_program_takes_nearly_all_the_memory_the_run_saves_and_says_so(tmp_path):
    message, _ = on_card("t4", trained_beside_a_neighbour, LONG_ROWS | {"run.dir": tmp_path}, 14700)
    assert "Stop what else uses the device" in message
    assert (tmp_path / "checkpoints/step-3").is_dir()


@pytest.mark.parametrize("settings", [{}, {"parallel.reshard_after_forward": True}], ids=["alone", "under FSDP"])
def test_when_another_program_takes_the_memory_no_step_is_lost(tmp_path, settings):
    assert on_card("t4", trained_beside_a_neighbour, LONG_ROWS | settings | {"run.dir": tmp_path}) == 0
    before, after = events(tmp_path, "ready")
    assert (before["step"], after["step"]) == (0, 3)
    assert after["fit"]["planned_mib"] < after["fit"]["free_mib"] < 4096 < before["fit"]["planned_mib"]


@pytest.mark.parametrize(("command", "folder"), [(["train"], "."), (["local", 1], "island-0")], ids=str)
def test_several_ranks_that_run_out_of_memory_are_started_again(tmp_path, command, folder):
    settings = LONG_ROWS | {"run.dir": tmp_path, "data.batch_size": 40, "compute.device_memory_gb": 24}
    done = skerry(*command, *flags(settings), env=on_a_card("t4", NULL_CUDA_GPUS="2"))
    assert "the ranks start again with smaller settings" in done.stderr
    assert events(tmp_path / folder, "step")[-1]["step"] == 5


def test_islands_that_step_down_still_merge(tmp_path):
    settings = LONG_ROWS | MISJUDGED | {"run.dir": tmp_path, "diloco.inner_steps": 2, "diloco.pacing": False}
    skerry("local", 2, *flags(settings), env=on_a_card("t4", NULL_CUDA_GPUS="2"))
    for island in ("island-0", "island-1"):
        assert len(events(tmp_path / island, "ready")) > 1
        assert len(events(tmp_path / island, "round")[-1]["members"]) == 2


def test_islands_on_one_card_each_count_on_their_share(tmp_path):
    skerry("local", 2, *flags(LONG_ROWS | {"run.dir": tmp_path}), env=on_a_card("t4"))
    for island in ("island-0", "island-1"):
        (ready,) = events(tmp_path / island, "ready")
        assert ready["fit"]["free_mib"] == 14913 / 2


def test_islands_that_are_too_many_for_their_card_are_told_so(tmp_path):
    own = {"run.dir": tmp_path, "data.micro_batch_size": 12, "compute.activation_checkpoint": "none"}
    assert "2 islands share one" in skerry("local", 2, *flags(LONG_ROWS | own), status=2, env=on_a_card("t4")).stderr


def test_plan_and_doctor_know_their_card():
    run = flags({"model.name": "qwen3-4b", "compute.device": "cuda", "compute.host_memory_gb": 16} | LORA)
    plan = json.loads(skerry("plan", "--json", *run, env=on_a_card("t4", NULL_CUDA_GPUS="2")).stdout)
    assert (plan["device"], plan["precision"], plan["mesh"]["shard"], plan["fits"]) == ("Tesla T4", "fp16", 2, True)
    assert plan["device_bytes"] == 14913 << 20

    said = skerry("doctor", *run, "--run.dir", os.devnull, status=1, env=on_a_card("4090")).stdout
    assert "1 x NVIDIA GeForce RTX 4090, 24 GiB, bf16" in said
    assert "qwen3-4b gets micro-batches of 2, no checkpointing" in said


def dtype_for_sampling(_, folder, overflows):
    with mock.patch.object(inference, "_overflows", return_value=True) if overflows else nullcontext():
        model = inference.load(inference.ModelLocation(str(folder)), "cuda").model
    return model.device.type, model.dtype


@pytest.mark.parametrize(("overflows", "dtype"), [(False, torch.float16), (True, torch.float32)])
def test_a_t4_samples_in_fp16_unless_the_model_passes_its_range(tmp_path, chat_tokenizer, overflows, dtype):
    chat_model("llama", tmp_path, chat_tokenizer)
    assert on_card("t4", dtype_for_sampling, tmp_path, overflows) == ("cuda", dtype)


@pytest.fixture
def without_pythons_headers(tmp_path):
    """The environment of a machine whose compiler finds none, and that has never compiled anything."""
    compiler = tmp_path / "cc"
    keep_all_but_pythons = 'for word; do shift; case "$word" in -I*/python3*) ;; *) set -- "$@" "$word";; esac; done'
    compiler.write_text(f'#!/bin/sh\n{keep_all_but_pythons}\nexec {shutil.which("gcc")} "$@"\n')
    compiler.chmod(0o755)
    return on_a_card("4090", CC=str(compiler), TRITON_CACHE_DIR=str(tmp_path / "triton"))


@pytest.mark.parametrize("kind", ["qwen3-moe-debug", "gemma2"])
def test_without_pythons_headers_a_run_is_eager_and_says_what_to_install(tmp_path, kind, without_pythons_headers):
    if kind == "gemma2":
        saved_model(kind, tmp_path / kind, head_dim=16)
    run = {"model.name": kind, "data.train": "random", "data.seq_len": 64, "run.steps": 2, "compute.compile": True}
    done = skerry("train", *flags(run), "--compute.device", "cuda", env=without_pythons_headers, cwd=tmp_path)
    assert "this run is eager, and slower. For torch.compile, install Python's headers (python3." in done.stderr
    assert events(tmp_path / "runs/default", "step")[-1]["step"] == 2


def test_doctor_sees_that_pythons_headers_are_missing(tmp_path, without_pythons_headers):
    checks = json.loads(skerry("doctor", "--json", env=without_pythons_headers, cwd=tmp_path).stdout)["checks"]
    (compiler,) = (check for check in checks if check["check"] == "compiler")
    assert compiler["status"] == "warn"
    assert "Python's headers" in compiler["fix"]
