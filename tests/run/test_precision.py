"""bf16 and fp16 against fp32, on any CPU."""

import os

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import skerry
from skerry import inference
from skerry.checkpoint.load.checkpoint import open_checkpoint
from skerry.launch.watch import Watch
from skerry.parallel.device import CPU_PRECISION, DTYPES
from skerry.run import loop, loss_scale
from tests.chats import chat_model
from tests.command import TINY, events, hashes
from tests.diloco.fleet import Fleet
from tests.diloco.test_merging import global_weights
from tests.models.tiny import NO_MODEL_KEYS, saved_model
from tests.ranks import assembled, assert_close, configure, on_ranks

AUTO = {"compute.precision": None}
FP16 = {"compute.precision": "fp16"}
MIXTURE = {"model.name": "qwen3-moe-debug", "model.experts": 4}
aten = torch.ops.aten


def stepped(settings, scale=None):
    """A step's result, its update, which is minus the gradients, and the loss scale after it."""
    plain = {"optim.name": "sgd", "optim.clip": 0, "optim.weight_decay": 0, "data.micro_batch_size": 2}
    with assembled(config := configure(plain, settings)) as run:
        before = {name: part.tensor.clone() for name, part in run.model.parts.items()}
        if scale:
            run.stepper.state()[loss_scale.KEY].tensor.fill_(scale)
        result = run.stepper.step(run.data.batches(np.arange(config.data.batch_size)), 1.0, 0)
        updates = {name: part.tensor - before[name] for name, part in run.model.parts.items()}
        return result, updates, run.stepper.state().get(loss_scale.KEY)


def gradients(settings):
    return stepped(settings)[1]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("kind", [None, pytest.param("gpt2", marks=pytest.mark.slow)])
def test_gradients_differ_only_by_rounding_though_one_token_is_every_other(tmp_path, precision, kind):
    """Summed in 16 bits, that token's row of the embedding would be off by several times as much."""
    (tmp_path / "text.txt").write_text("a b c " * 2000)
    settings = {"data.train": tmp_path / "text.txt", "data.batch_size": 128, "data.micro_batch_size": 127}
    if kind:
        saved_model(kind, tmp_path / "model", tie_word_embeddings=False, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
        settings |= NO_MODEL_KEYS | {"model.name": tmp_path / "model", "data.tokenizer": "bytes"}
    found = gradients(settings | {"compute.precision": precision})
    expected = gradients(settings)
    embedding = next(iter(expected))
    assert "embed" in embedding or "wte" in embedding
    assert_close({0: found[embedding]}, {0: expected[embedding]}, 2 * torch.finfo(DTYPES[precision]).eps)


@pytest.mark.slow
def test_fp16_holds_a_vocabulary_that_is_larger_than_its_largest_number():
    settings = {"model.vocab_size": 151_936, "data.batch_size": 1, "optim.z_loss": 1e-3}
    assert_close(gradients(settings | FP16), gradients(settings), 4 * torch.finfo(torch.float16).eps)


def test_a_pass_that_overflows_is_done_again_and_no_step_is_lost():
    result, updates, scale = stepped(FP16, scale=2.0**30)
    expected, expected_updates, _ = stepped({})
    assert 1 <= scale.tensor < 2**16
    assert result.grad_norm.item() == pytest.approx(expected.grad_norm.item(), rel=1e-3)
    assert_close(updates, expected_updates, 4 * torch.finfo(torch.float16).eps)


@pytest.mark.slow
def test_the_scale_grows_and_a_resume_keeps_it_in_fp16_and_does_without_it_in_another(tmp_path, monkeypatch):
    monkeypatch.setattr(loss_scale, "_STEPS_TO_DOUBLE", 2)

    def train(folder, *layers):
        skerry.train(configure({"run.steps": 6, "run.dir": tmp_path / folder}, *layers))

    train("unbroken", FP16)
    train("resumed", FP16, {"run.stop_after": 3})
    train("resumed", FP16)
    assert hashes(tmp_path / "resumed") == hashes(tmp_path / "unbroken")
    scale = loss_scale.LossScale(primary=True)
    first = scale.value
    open_checkpoint(tmp_path / "resumed").fill({loss_scale.KEY: scale.part})
    assert scale.value == 8 * first

    for layers in ([FP16, {"run.stop_after": 2}], [{"run.stop_after": 4}], [FP16]):
        train("moved", *layers)
    found, expected = ([step["loss"] for step in events(tmp_path / name, "step")] for name in ("moved", "unbroken"))
    assert found == pytest.approx(expected, rel=1e-3)


@pytest.fixture
def overflowing(tmp_path, corpus):
    """A model whose residual stream passes 65,504, as Gemma 3's does."""
    model = saved_model("llama", tmp_path / "base")
    model.model.embed_tokens.weight.data *= 1e5
    model.model.layers[0].mlp.down_proj.weight.data *= 1e6
    model.save_pretrained(tmp_path / "base")
    data = {"data.train": corpus, "data.val": corpus, "data.val_tokens": 64, "data.tokenizer": "bytes"}
    return NO_MODEL_KEYS | data | {"model.name": tmp_path / "base", "run.steps": 3}


@pytest.mark.slow
def test_auto_leaves_fp16_for_a_model_that_passes_its_range(overflowing, tmp_path, monkeypatch):
    skerry.train(configure(overflowing, {"run.dir": tmp_path / "fp32"}))
    monkeypatch.setenv(CPU_PRECISION, "fp16")
    skerry.train(configure(overflowing, AUTO, {"run.dir": tmp_path / "auto"}))
    assert [ready["dtypes"]["compute"] for ready in events(tmp_path / "auto", "ready")] == ["fp16", "fp32"]
    assert hashes(tmp_path / "auto") == hashes(tmp_path / "fp32")
    losses = [event["val_loss"] for event in skerry.read_metrics(tmp_path / "auto", "eval")]
    assert losses == [event["val_loss"] for event in events(tmp_path / "fp32", "eval")]
    assert skerry.evaluate(tmp_path / "auto")["val_loss"] == pytest.approx(losses[-1], rel=1e-5)
    model, _ = skerry.load_model(tmp_path / "auto")
    assert not inference._overflows(model)
    assert inference._overflows(model.half())


@pytest.mark.slow
def test_fp16_that_was_asked_for_ends_with_the_fix(overflowing, tmp_path):
    with pytest.raises(skerry.RunError, match=r"compute\.precision"):
        skerry.train(configure(overflowing, FP16, {"run.dir": tmp_path / "run", "run.steps": 8}))
    assert not list(tmp_path.glob("run/checkpoints/step-*"))


class SixteenBitProducts(TorchDispatchMode):
    """Notes the calls for which oneDNN has only its reference kernel, and the shapes that it must make a plan for."""

    PRODUCTS = (aten.mm, aten.addmm, aten.addmm_, aten.bmm, aten.baddbmm, aten.baddbmm_)

    def __init__(self):
        super().__init__()
        self.slow = []
        self.shapes = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "skerry":  # So as to see inside it.
            with self:
                return function.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs or {})
        result = function(*args, **kwargs or {})
        if function.overloadpacket in self.PRODUCTS and result.dtype == torch.bfloat16:
            self.shapes.add(tuple(own.shape for own in args if torch.is_tensor(own)))
            if not result.is_contiguous():
                self.slow.append((function, result.shape, result.stride()))
        if "flash_attention_for_cpu_backward" in str(function) and args[0].dtype == torch.bfloat16:
            self.slow.append((function, args[0].shape))
        return result


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (None, {}),
        (None, MIXTURE),
        (None, {"model.dim": 512, "model.layers": 1}),
        ("llama", {"lora.rank": 4}),
        ("gpt2", {}),
    ],
    ids=str,
)
def test_in_bf16_no_product_takes_onednns_reference_kernel(
    kind, settings, corpus, chats, chat_tokenizer, tmp_path, monkeypatch
):
    monkeypatch.setenv(CPU_PRECISION, "bf16")
    data = {"data.train": corpus, "data.val": corpus}
    if kind:
        data = chat_model(kind, tmp_path / "base", chat_tokenizer)[1] | {"data.train": chats, "data.val": chats}
    looking = {"data.val_tokens": 32, "log.prompts": ["sea"], "log.sample_tokens": 2, "log.peak_tflops": 1}
    if "model.dim" in settings:  # Wide enough for Muon's strips, which are slow to emulate.
        looking["optim.muon_steps"] = 1
    with SixteenBitProducts() as products:
        skerry.train(configure(AUTO, data, looking, settings, {"run.steps": 1, "run.dir": tmp_path / "run"}))
        skerry.generate(tmp_path / "run", "sea", tokens=2)
    assert events(tmp_path / "run", "ready")[0]["dtypes"]["compute"] == "bf16"
    assert products.shapes
    assert not products.slow


def test_in_bf16_the_experts_need_few_plans_however_their_load_shifts():
    config = configure(MIXTURE, {"compute.precision": "bf16", "optim.name": "sgd", "data.seq_len": 64})
    with assembled(config) as run, SixteenBitProducts() as products:
        for step in range(3):
            run.stepper.step(run.data.batches(np.arange(4) + 4 * step), 0.01, step)
    sides = {side for shapes in products.shapes for shape in shapes for side in shape}
    assert all(side % 32 == 0 or side in (4, 300) for side in sides)


def trained_on_unlike_devices(world_for, folder):
    with world_for(config := configure(AUTO, {"run.dir": folder, "run.steps": 2})) as world:
        os.environ[CPU_PRECISION] = ("bf16", "fp16")[world.rank]
        return loop.run(config, world, Watch(None))


@pytest.mark.slow
def test_the_ranks_of_one_island_take_one_precision(tmp_path):
    assert on_ranks(2, trained_on_unlike_devices, tmp_path / "unlike") == [0, 0]
    skerry.train(configure({"run.dir": tmp_path / "fp32", "run.steps": 2}))
    assert events(tmp_path / "unlike", "ready")[0]["dtypes"]["compute"] == "fp16"
    found, expected = ([step["grad_norm"] for step in events(tmp_path / name, "step")] for name in ("unlike", "fp32"))
    assert found == pytest.approx(expected, rel=2e-3)


@pytest.mark.slow
def test_islands_of_unlike_precision_merge(tmp_path, corpus):
    settings = {"data.train": corpus, "run.steps": 8, "diloco.inner_steps": 4, "optim.name": "sgd", "optim.lr": 0.1}
    settings |= {"diloco.min_islands": 3, "diloco.pacing": False, "diloco.codec": "none", "lora.rank": 4}
    with Fleet(tmp_path, TINY | settings, store=tmp_path / "store") as fleet:
        for precision in DTYPES:
            fleet.start(precision, {"compute.precision": precision})
        fleet.wait(*DTYPES)
        fleet.assert_one_history(*DTYPES)
        assert [len(own["members"]) for own in fleet.rounds("fp16")] == [3, 3]
    weights = [global_weights(tmp_path / precision) for precision in DTYPES]
    trained = [name for name in weights[0] if "lora_B" in name]
    assert all(
        weights[0][name].any() and torch.equal(own[name], weights[0][name]) for own in weights for name in trained
    )
