"""Whole runs of the `skerry` command, with nothing patched."""

import os
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from skerry.errors import Diverged, InputError
from skerry.launch.watch import Watch
from skerry.parallel.device import claim
from skerry.run import loop
from skerry.run.guard import Guard
from tests.chats import chat_model
from tests.command import TINY, events, flags, skerry
from tests.null_cuda.device import ON_GPU, on_card
from tests.ranks import configure

SMALL = TINY | ON_GPU | {"model.dim": 256, "model.ffn_dim": 512, "model.vocab_size": 1024, "data.seq_len": 256}


def with_gpus(count):
    return os.environ | {"NULL_CUDA_GPUS": str(count)}


def test_a_compiled_run_trains_validates_resumes_and_exports(corpus, tmp_path):
    data = {"data.train": corpus, "data.val": corpus, "data.val_tokens": 2048, "data.batch_size": 8}
    run = flags(SMALL | data | {"compute.compile": True, "run.steps": 6, "run.dir": tmp_path, "checkpoint.every": 2})
    skerry("train", *run, "--run.stop_after", 3)
    skerry("train", *run, "--log.diagnostics", '["hash", "stats", "layers"]', "--profile.snapshot_every", 5)
    skerry("export", tmp_path, "--out", tmp_path / "export")
    first, second = events(tmp_path, "ready")
    assert (first["device"], first["compiled"], first["dtypes"]["compute"]) == ("cuda", True, "bf16")
    assert (first["peak_tflops"], second["step"]) == (989, 3)
    assert [event["step"] for event in events(tmp_path, "eval")] == [0, 3, 6]
    assert load_file(tmp_path / "export/model.safetensors")["lm_head.weight"].shape == (1024, 256)


def test_a_lora_run_on_two_ranks_samples_and_exports(chats, chat_tokenizer, tmp_path):
    _, model = chat_model("llama", tmp_path / "base", chat_tokenizer)
    settings = {"data.train": chats, "data.val": chats, "lora.rank": 8, "log.prompts": ["sea"], "log.sample_tokens": 2}
    run_dir = tmp_path / "run"
    skerry("train", *flags(SMALL | model | settings | {"run.steps": 3, "run.dir": run_dir}), env=with_gpus(2))
    assert [event["step"] for event in events(run_dir, "sample")] == [0, 3]
    skerry("export", run_dir, "--out", tmp_path / "adapter", "--adapter")
    assert all(".lora_" in name for name in load_file(tmp_path / "adapter/adapter_model.safetensors"))


@pytest.mark.parametrize(
    ("card", "kind", "gpus", "settings"),
    [
        ("h100", "llama", 1, {"lora.rank": 8, "compute.compile": True}),
        ("a100", "gemma3_text", 2, {}),
        ("t4", "llama", 1, {"lora.rank": 8, "model.quantize": "nf4"}),
    ],
    ids=str,
)
def test_grpo_samples_scores_and_steps(chats, chat_tokenizer, tmp_path, card, kind, gpus, settings):
    _, model = chat_model(kind, tmp_path / "base", chat_tokenizer)
    # All answers are alike here, so only a reward that goes by their order leaves something to learn.
    (tmp_path / "order.py").write_text("def order(completions):\n    return list(range(len(completions)))\n")
    objective = {"name": "grpo", "rewards": f"{tmp_path}/order.py:order", "max_tokens": 3, "val_prompts": 4}
    settings = settings | {f"objective.{key}": value for key, value in objective.items()}
    run = {"data.train": chats, "data.val": chats, "run.steps": 3, "run.dir": tmp_path / "run", "log.every": 1}
    skerry("train", *flags(SMALL | model | settings | run), env=with_gpus(gpus) | {"NULL_CUDA_CARD": card})
    assert events(tmp_path / "run", "ready")[0]["device"] == "cuda"
    assert [step["flat_groups"] for step in events(tmp_path / "run", "step")] == [0] * 3
    assert [event["prompts"] for event in events(tmp_path / "run", "eval")] == [4] * 4


@pytest.mark.parametrize("in_store", [False, True])
def test_two_islands_of_two_ranks_merge(corpus, tmp_path, in_store):
    settings = {"data.train": corpus, "run.steps": 8, "run.dir": tmp_path, "checkpoint.every": 3}
    settings |= {"diloco.inner_steps": 4, "diloco.fragments": 2, "diloco.delay": 1}
    if in_store:
        settings |= {"diloco.store": tmp_path / "store", "diloco.pacing": False}
    skerry("local", 2, *flags(SMALL | settings), env=with_gpus(4))
    for island in ("island-0", "island-1"):
        (ready,) = events(tmp_path / island, "ready")
        assert (ready["device"], ready["mesh"]["shard"]) == ("cuda", 2)
        rounds = events(tmp_path / island, "round")
        assert len(rounds) == 2
        assert all(len(turn["members"]) == 2 for turn in rounds)


def nccls_device(world_for):
    os.environ["NULL_CUDA_GPUS"] = "4"
    with world_for(configure(ON_GPU, {"compute.device": "cuda:2,3"})) as world:
        return world.device, torch.distributed.group.WORLD.bound_device_id


def test_nccl_is_on_the_device_that_was_named():
    assert on_card("h100", nccls_device, ranks=2) == (torch.device("cuda:2"),) * 2


def device_when_shown_one(_, shown):
    store = torch.distributed.HashStore()
    devices = []
    for rank, own in enumerate(shown):
        with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=own):
            try:
                devices.append(claim(configure(ON_GPU).compute, rank, len(shown), store))
            except InputError as error:
                devices.append(str(error))
    return devices


def test_ranks_that_each_see_one_gpu_take_it_unless_it_is_the_same():
    first, second, third = on_card("h100", device_when_shown_one, ["0", "1", "1"])
    assert first == second == torch.device("cuda:0")
    assert "one rank for each device" in third


def segments(world_for, given):
    os.environ["PYTORCH_ALLOC_CONF"] = given
    with world_for(configure(ON_GPU)):
        held = torch.empty(1 << 24, device="cuda")
        return {segment["is_expandable"] for segment in torch.cuda.memory_snapshot()}, held.is_cuda


@pytest.mark.parametrize(("given", "expandable"), [("", True), ("expandable_segments:False", False)])
def test_segments_expand_unless_the_user_says_otherwise(given, expandable):
    assert on_card("h100", segments, given) == ({expandable}, True)


def memory_of_each_try(world_for, settings):
    held = []
    judge = Guard._judge

    def diverge_twice(guard, unread):
        judge(guard, unread)
        if unread.step == 3 + 2 * len(held):  # The steps before have been set down to be skipped.
            guard.judge._probe(unread.rows)
            held.append(torch.cuda.memory_allocated())
            if len(held) < 3:
                raise Diverged("the null CUDA has no values, so it is made to")

    with mock.patch.object(Guard, "_judge", diverge_twice), world_for(config := configure(settings)) as world:
        assert loop.run(config, world, Watch(None)) == 0
    return held


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_rollback_frees_the_model_before_it_builds_the_next(tmp_path, ranks):
    settings = SMALL | {"run.dir": tmp_path, "run.steps": 9, "checkpoint.every": 2, "optim.on_divergence": "rollback"}
    first, *later = on_card("h100", memory_of_each_try, settings, ranks=ranks)
    assert later == pytest.approx([first, first], rel=0.05)
