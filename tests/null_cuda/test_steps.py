"""A step on each kind of card: the kernels that it takes, and that it neither waits nor compiles again."""

from unittest import mock

import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode

from skerry import InputError
from tests.chats import chat_model, made_up_pairs, write_rows
from tests.models.tiny import NO_MODEL_KEYS, saved_model
from tests.null_cuda.device import ON_GPU, first_rank_of, on_card, recording, steady_step, take_step
from tests.ranks import assembled, configure

SMALL = {"model.dim": 256, "model.ffn_dim": 512, "model.vocab_size": 1024, "data.seq_len": 256, "data.batch_size": 8}
COMPILED = {"compute.compile": True}
ROWS_AND_DROPOUT = {"lora.train_tokens": [2, 3], "lora.dropout": 0.1}
SELECTIVE = {"compute.activation_checkpoint": "selective"}
UNMASKED = {"data.doc_mask": False}
FP32 = {"compute.precision": "fp32"}
# A word in the name of each attention kernel. The quadratic one is plain matmuls and a softmax.
KERNELS = {"flash": "flash_fwd", "efficient": "fmha_cutlassF", "flex": "triton_tem_", "quadratic": "softmax"}
READING = ["pageable copy", "cudaStreamSynchronize"]


def attention_kernels(record):
    return {kind for kind, word in KERNELS.items() if record.of("kernel", word)}


def stepped(_, ranks, settings):
    """The Record of a steady step. Validation comes before it, which must not unsettle it."""
    with first_rank_of(ranks, settings) as run:
        take_step(run, 0)
        run.stepper.evaluate(run.data.val_batches())
        return steady_step(run)


@pytest.fixture
def step_on(corpus):
    def step(card, settings, ranks=1):
        data = {"data.train": corpus, "data.val": corpus, "data.val_tokens": 2048}
        record = on_card(card, stepped, ranks, SMALL | data | settings)
        # In fp16 the host reads whether the gradients have overflowed, so that it can do the pass again.
        in_fp16 = card == "t4" and "compute.precision" not in settings
        assert [call.name for call in record.of("sync")] == (READING if in_fp16 else [])
        assert len(record.of("wait")) == 1  # For the step before, to learn whether it was finite.
        return record

    return step


@pytest.mark.parametrize(
    ("card", "settings", "kernel"),
    [
        ("h100", {}, "flash"),
        ("h100", UNMASKED, "flash"),
        ("h100", FP32, "efficient"),
        ("h100", FP32 | UNMASKED, "efficient"),
        ("h100", {"compute.attention": "sdpa"}, "efficient"),
        ("h100", {"compute.attention": "math"}, "quadratic"),
        ("h100", {"model.dim": 80}, "flash"),
        ("h100", {"model.dim": 400}, "flash"),
        ("h100", {"model.dim": 1280}, "efficient"),
        ("a100", SELECTIVE | {"optim.name": "adamw"}, "flash"),
        ("4090", {"compute.activation_checkpoint": "block", "optim.name": "sgd"}, "flash"),
        ("t4", {}, "efficient"),
        ("t4", FP32, "efficient"),
        ("t4", UNMASKED | {"model.dim": 72}, "efficient"),
        ("b200", {}, "flash"),
        ("a100", UNMASKED | {"model.window": 64}, "flash"),
        ("t4", UNMASKED | {"model.window": 64}, "efficient"),
    ],
    ids=str,
)
def test_an_eager_step_takes_the_best_attention_kernel(step_on, card, settings, kernel):
    assert attention_kernels(step_on(card, settings)) == {kernel}


@pytest.mark.parametrize(
    ("card", "settings", "kernel"),
    [
        ("h100", {}, "flex"),
        ("h100", {"compute.attention": "varlen"} | SELECTIVE, "flash"),
        ("a100", {"model.dim": 32, "model.window": 64}, "flex"),
        ("4090", {"model.dim": 400}, "flex"),
        ("3090", {"model.dim": 512}, "flex"),
        ("4090", {"model.dim": 1024}, "flash"),
        ("4090", {"model.dim": 800}, "efficient"),
        ("3090", {"model.dim": 1024, "compute.attention": "flex"}, "flex"),
        ("a100", {"model.dim": 768, "compute.attention": "flex"}, "flex"),
        ("t4", {}, "efficient"),
    ],
    ids=str,
)
def test_a_compiled_step_takes_the_best_attention_kernel(step_on, card, settings, kernel):
    record = step_on(card, COMPILED | settings)
    assert attention_kernels(record) == {kernel}
    assert record.of("kernel", "_exponentiate")
    assert bool(record.of("kernel", "_symmetric_product")) == (card != "t4")


@pytest.mark.parametrize(
    ("settings", "collectives"),
    [
        ({}, ["AllGather", "ReduceScatter"]),
        ({"parallel.replicate": 2, "data.micro_batch_size": 1, "optim.name": "adamw"}, ["AllGather", "AllReduce"]),
        (COMPILED | UNMASKED | SELECTIVE | {"parallel.tp": 2}, ["AllGather", "ReduceScatter"]),
    ],
    ids=str,
)
def test_a_step_on_four_ranks(step_on, settings, collectives):
    record = step_on("h100", settings, ranks=4)
    for name in collectives:
        assert len(record.of("collective", name)) >= 3  # Two blocks, and the rest of the model.


@pytest.mark.parametrize(
    ("card", "ranks", "settings"),
    [
        ("h100", 1, {}),
        ("t4", 1, FP32 | {"optim.name": "adamw"}),
        ("4090", 2, SELECTIVE | {"parallel.ep": 2, "lora.rank": 8}),
        ("a100", 4, COMPILED | SELECTIVE | {"parallel.ep": 4, "parallel.cp": 2, "parallel.tp": 2}),
        ("h100", 1, COMPILED | {"compute.compile_mode": "reduce-overhead", "compute.float8": True}),
    ],
    ids=str,
)
def test_a_mixtures_step_takes_the_grouped_kernels(step_on, card, ranks, settings):
    record = step_on(card, {"model.name": "qwen3-moe-debug"} | settings, ranks)
    if "compute.compile_mode" in settings:
        assert len(record.of("replay")) == 2 * 2
        assert not record.of("capture")
    else:
        assert len(record.of("kernel", "_grouped_product")) >= 2 * 4
        trained_stacks = 4 if "lora.rank" in settings else 2  # Each of the two has an A and a B.
        assert len(record.of("kernel", "_grouped_outer_product")) == 2 * trained_stacks


def experts_step(_):
    with first_rank_of(1, SMALL | {"model.name": "qwen3-moe-debug"}) as run:
        return run.model.dtype, steady_step(run)


def test_in_fp16_the_experts_take_cublas_since_triton_leaves_a_t4s_tensor_cores_idle():
    dtype, record = on_card("t4", experts_step)
    assert dtype == torch.float16
    assert not record.of("kernel", "_grouped_product")


class Factors(TorchDispatchMode):
    """Notes the length of the rows in which matmuls' factors lie in memory."""

    def __init__(self):
        super().__init__()
        self.lengths = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
            self.lengths |= {max(own.stride()) for own in (*args, result) if torch.is_tensor(own)}
        return result


def row_lengths(_, ranks, settings):
    with first_rank_of(ranks, SMALL | settings) as run, Factors() as factors:
        take_step(run, 0)
    return factors.lengths


@pytest.mark.parametrize(
    ("card", "ranks", "settings"), [("t4", 1, {}), ("a100", 2, {"parallel.tp": 2, "compute.loss": "plain"})], ids=str
)
def test_an_odd_vocabulary_gets_aligned_products(card, ranks, settings):
    lengths = on_card(card, row_lengths, ranks, settings | {"model.vocab_size": 50257})
    assert max(lengths) >= 50257 / ranks
    assert all(length % 8 == 0 for length in lengths)


def test_the_heads_gradient_is_summed_before_the_blocks_are(step_on):
    record = step_on("h100", {"model.vocab_size": 4096, "optim.name": "adamw"}, ranks=4)
    head, last_block, first_block, rest = (call.amount for call in record.of("collective", "ReduceScatter"))
    assert (head, rest) == (4096 * 256 / 4, 4097 * 256 / 4)
    assert last_block == first_block


@pytest.mark.parametrize(("card", "scaling"), [("h100", "tensorwise"), ("h100", "rowwise"), ("4090", "rowwise")])
def test_float8_takes_every_product_of_the_blocks(step_on, card, scaling):
    settings = {"compute.float8": True, "compute.float8_scaling": scaling, "compute.compile": None}
    record = step_on(card, settings | UNMASKED | {"optim.name": "adamw"})
    # torch has kernels of its own for rows, which it uses in cuBLAS's place on some cards and releases.
    in_float8 = record.of("matmul", "float8") + record.of("kernel", "float_e4m3")
    assert len(in_float8) == 2 * 7 * 3
    assert record.of("kernel", "triton_")


def refusal(_, settings):
    with pytest.raises(InputError) as caught, first_rank_of(1, SMALL | settings):
        pass
    return str(caught.value)


@pytest.mark.parametrize(
    ("card", "settings", "message"),
    [
        ("a100", {"compute.float8": True}, "needs a GPU with float8 units"),
        ("h100", {"compute.float8": True, "data.seq_len": 100}, "multiple of 16"),
        ("h100", {"compute.float8": True, "model.dim": 72}, "would change nothing"),
        ("t4", {"compute.attention": "varlen", "compute.precision": "bf16"}, "needs FlashAttention"),
    ],
)
def test_what_a_card_cannot_do_is_refused(card, settings, message):
    assert message in on_card(card, refusal, settings)


@pytest.mark.parametrize(
    ("ranks", "settings"), [(1, {}), (1, FP32 | UNMASKED | {"data.micro_batch_size": 4}), (2, UNMASKED)], ids=str
)
def test_cuda_graphs_are_recorded_once_and_replayed(step_on, ranks, settings):
    record = step_on("h100", COMPILED | {"compute.compile_mode": "reduce-overhead"} | settings, ranks)
    micro_batches = 8 // settings.get("data.micro_batch_size", 8)
    assert not record.of("capture")
    assert len(record.of("replay")) == 2 * 2 * micro_batches  # Each block, each way.


def offloaded(_, settings):
    with first_rank_of(1, SMALL | settings | {"parallel.cpu_offload": True}) as run:
        record = steady_step(run)
        return record, {part.tensor.device.type for part in run.stepper.state().values()}, run.spec.counts.parameters


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_offload_keeps_the_state_on_the_host_and_copies_from_pinned_memory(optimizer):
    record, devices, parameters = on_card("4090", offloaded, {"optim.name": optimizer})
    assert devices == {"cpu"}
    assert sum(call.amount for call in record.of("copy", "to host")) >= 4 * parameters
    # The host runs the optimizer, so it does wait; but only a few numbers go through pageable memory.
    assert sum(call.amount for call in record.of("sync", "pageable")) < 100


def overlapped(world_for, settings):
    with world_for(config := configure(ON_GPU, settings)) as world, assembled(config, world, False) as run:
        steady_step(run)
        with (
            profile(activities=[ProfilerActivity.CPU]) as profiler,
            recording() as record,
        ):
            take_step(run, 3)
    return record, [event.name for event in profiler.events()]


def test_asynchronous_tp_runs_on_symmetric_memory():
    settings = SMALL | COMPILED | {"parallel.tp": 2, "parallel.async_tp": True}
    record, operators = on_card("h100", overlapped, settings, ranks=2)
    assert not record.of("sync")
    assert operators.count("symm_mem::fused_all_gather_matmul") == 2 * 4
    assert operators.count("symm_mem::fused_matmul_reduce_scatter") >= 2 * 2


def trusting_trials():
    """A model from `transformers` is tried out at the start, and every comparison on a null card is false."""

    def allclose(*tensors, **tolerances):
        return True

    return mock.patch.object(torch, "allclose", allclose)


def stepped_through_transformers(_, ranks, settings):
    with trusting_trials():
        return stepped(_, ranks, settings)


@pytest.mark.parametrize(
    ("card", "kind", "ranks", "settings", "kernel"),
    [
        ("h100", "qwen3", 1, COMPILED, "flex"),
        ("h100", "gemma2 16", 1, COMPILED, "flex"),
        ("4090", "gemma2 256", 1, COMPILED, "flex"),
        ("4090", "gemma3_text 256", 1, COMPILED, "flash"),
        ("h100", "gemma2 16", 1, {"compute.compile": "auto"}, "flex"),
        ("a100", "gemma3_text", 1, {}, "flash"),
        ("h100", "olmoe", 1, COMPILED | SELECTIVE, "flex"),
        ("h100", "qwen3", 4, UNMASKED | {"parallel.tp": 2}, "flash"),
        ("a100", "gpt2", 2, SELECTIVE, "flash"),
        ("t4", "qwen3", 1, UNMASKED, "efficient"),
    ],
    ids=str,
)
def test_a_step_through_transformers(corpus, tokenizer_dir, tmp_path, card, kind, ranks, settings, kernel):
    kind, _, head_width = kind.partition(" ")
    saved_model(kind, tmp_path, **{"head_dim": int(head_width)} if head_width else {})
    data = {"data.train": corpus, "data.val": corpus, "data.val_tokens": 256, "data.tokenizer": tokenizer_dir}
    settings = NO_MODEL_KEYS | data | {"model.name": tmp_path, "data.seq_len": 64} | settings
    record = on_card(card, stepped_through_transformers, ranks, settings)
    assert [call.name for call in record.of("sync")] == (READING if card == "t4" else [])
    routers = {"quadratic"} if kind == "olmoe" else set()  # They have a softmax too.
    assert attention_kernels(record) - routers == {kernel}


@pytest.mark.parametrize(
    ("kind", "ranks", "settings"),
    [
        ("llama", 1, COMPILED),
        ("llama", 4, SELECTIVE | {"parallel.tp": 2}),
        ("qwen3", 2, {}),
        ("llama", 2, COMPILED | SELECTIVE | ROWS_AND_DROPOUT),
        ("qwen3", 1, ROWS_AND_DROPOUT),
    ],
    ids=str,
)
def test_a_lora_step_on_conversations(chats, chat_tokenizer, tmp_path, kind, ranks, settings):
    _, model = chat_model(kind, tmp_path, chat_tokenizer)
    settings = model | {"data.train": chats, "data.val": chats, "lora.rank": 8} | settings
    assert not on_card("h100", stepped_through_transformers, ranks, settings).of("sync")


@pytest.mark.parametrize(
    ("card", "kind", "ranks", "settings", "kernel"),
    [
        ("h100", "llama", 1, COMPILED | {"lora.rank": 8}, "flex"),
        ("a100", "gemma3_text", 2, SELECTIVE, "flash"),
        ("t4", "llama", 1, {}, "efficient"),
    ],
    ids=str,
)
def test_a_step_on_preference_pairs(chat_tokenizer, tmp_path, card, kind, ranks, settings, kernel):
    _, model = chat_model(kind, tmp_path, chat_tokenizer)
    pairs = write_rows(tmp_path / "pairs.jsonl", made_up_pairs(40))
    settings = model | {"data.train": pairs, "data.val": pairs, "data.seq_len": 128} | settings
    record = on_card(card, stepped_through_transformers, ranks, settings)
    assert [call.name for call in record.of("sync")] == (READING if card == "t4" else [])
    assert attention_kernels(record) == {kernel}
