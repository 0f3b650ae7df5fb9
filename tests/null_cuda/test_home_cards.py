"""Quantised bases, hybrids and streamed blocks: the models that fit a home card, and what their steps ask of it."""

import json
from unittest import mock

import pytest

from skerry.models.tuning import TunedSpec
from tests.chats import chat_model
from tests.command import events
from tests.models.tiny import NO_MODEL_KEYS
from tests.null_cuda.device import on_card
from tests.null_cuda.test_fitting import trained
from tests.null_cuda.test_steps import COMPILED, SMALL, stepped, stepped_through_transformers, trusting_trials

NF4 = {"model.quantize": "nf4", "lora.rank": 16}
QWEN3_5_27B = {
    "model_type": "qwen3_5_text",
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_hidden_layers": 64,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "linear_num_value_heads": 48,
    "vocab_size": 248320,
}


def untuned(_, function, *arguments):
    """Compiling every variant of flash-linear-attention's kernels takes minutes, and none is faster here."""
    from triton.runtime.autotuner import Autotuner

    prune = Autotuner.prune_configs
    with mock.patch.object(Autotuner, "prune_configs", lambda tuner, options: prune(tuner, options)[:1]):
        return function(_, *arguments)


def trained_without_values(_, settings):
    def initialise(spec, parts, seed):
        """A mock would keep the tensors that it is given."""

    with mock.patch.object(TunedSpec, "initialise", initialise), trusting_trials():
        return trained(_, 1, settings)


@pytest.mark.parametrize(
    ("card", "model", "most_on_host"),
    [
        ("4090", "qwen3-32b", 8),
        ("3090", "Qwen3.5-27B", 0),
        ("4060", "qwen3-8b", 0),
        ("3060", "qwen3-30b-a3b", 36),
    ],
)
def test_a_large_model_fits_a_home_card_at_the_first_try(corpus, tokenizer_dir, tmp_path, card, model, most_on_host):
    settings = {"model.name": model, "model.vocab_size": 151936}
    if model == "Qwen3.5-27B":
        (tmp_path / "config.json").write_text(json.dumps(QWEN3_5_27B))
        settings = {"model.name": tmp_path, "model.pretrained": False, "model.vocab_size": 248320}
    run_dir = tmp_path / "run"
    job = {"data.train": corpus, "data.tokenizer": tokenizer_dir, "run.dir": run_dir, "run.stop_after": 2}
    job |= {"run.steps": 1000, "data.batch_size": 2, "data.seq_len": 2048, "checkpoint.enabled": False}
    assert on_card(card, untuned, trained_without_values, settings | NF4 | job) == 0
    (ready,) = events(run_dir, "ready")
    assert (ready["compiled"], ready["fit"]["cpu_offload"]) == (True, False)
    assert ready["fit"]["host_blocks"] <= most_on_host
    assert ready["fit"]["planned_mib"] == pytest.approx(events(run_dir, "step")[-1]["peak_mib"], rel=0.15)


@pytest.mark.parametrize(
    ("card", "ranks", "settings"),
    [
        ("4090", 1, COMPILED | {"compute.activation_checkpoint": "selective"}),
        ("3060", 2, {"model.quantize": "int8", "parallel.reshard_after_forward": True}),
        ("4090", 2, {"model.name": "qwen3-moe-debug"}),
        ("h100", 1, COMPILED | {"compute.compile_mode": "reduce-overhead"}),
    ],
    ids=str,
)
def test_a_quantised_step_decodes_on_the_card_and_never_waits(corpus, card, ranks, settings):
    data = {"data.train": corpus, "data.val": corpus, "data.val_tokens": 2048}
    record = on_card(card, stepped, ranks, SMALL | data | NF4 | settings)
    assert not record.of("sync")
    assert record.of("replay") if "compute.compile_mode" in settings else record.of("kernel", "_decode")


def test_streamed_blocks_come_from_pinned_memory_once_each_way(corpus):
    data = {"data.train": corpus, "data.val": corpus, "data.val_tokens": 2048}
    on_host = {"model.layers": 4, "parallel.host_blocks": 4, "parallel.host_embedding": True}
    record = on_card("3060", stepped, 1, SMALL | data | NF4 | on_host | {"compute.activation_checkpoint": "block"})
    assert not record.of("sync")
    # The last two blocks are still there for the backward pass, and the first two for the next step.
    mlp_bytes = 256 * 512 * 36 // 64
    assert [call.amount for call in record.of("copy", "to device")].count(mlp_bytes) == 3 * 2 * 2


@pytest.mark.parametrize(
    ("kind", "ranks", "settings", "kernels"),
    [
        ("qwen3_5_moe_text", 1, COMPILED | NF4, ["chunk_gated_delta_rule", "_grouped_product", "_decode"]),
        ("qwen3_next", 2, {}, ["chunk_gated_delta_rule", "_grouped_outer_product"]),
        ("olmo_hybrid", 1, {}, ["chunk_gated_delta_rule"]),
        ("qwen4_moe_text", 1, {}, ["chunk_gated_delta_rule", "_grouped_product"]),
        ("gpt_oss", 1, {"lora.rank": 8}, ["_grouped_product", "_grouped_outer_product"]),
        ("glm4_moe", 1, {}, ["_grouped_product"]),
        ("gemma4_text", 1, {}, ["_grouped_product"]),
    ],
    ids=str,
)
def test_hybrids_and_mixtures_take_their_kernels_and_never_wait(
    chats, chat_tokenizer, tmp_path, kind, ranks, settings, kernels
):
    _, model = chat_model(kind, tmp_path, chat_tokenizer)
    data = {"data.train": chats, "data.val": chats}
    record = on_card("4090", untuned, stepped_through_transformers, ranks, NO_MODEL_KEYS | model | data | settings)
    assert not record.of("sync")
    assert all(record.of("kernel", word) for word in kernels)
