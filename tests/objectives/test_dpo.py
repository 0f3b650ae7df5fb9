"""DPO's loss and gradients against TRL's, on every layout and through every kind of model."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from skerry.models.head import Head
from skerry.models.network import fill_normal
from skerry.objectives.log_probs import choose_log_probs
from skerry.parallel.tensor import TensorParallel
from tests.chats import TEMPLATE, chat_model, made_up_pairs, save_tokenizer, write_rows
from tests.objectives.test_losses import problem
from tests.ranks import assembled, assert_close, configure, joined, on_ranks

PAIRS = made_up_pairs(9)
PAIRS[::3] = [own | {"chosen": own["rejected"], "rejected": own["chosen"]} for own in PAIRS[::3]]
LORA = {"lora.rank": 4}


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("name", ["auto", "plain", "chunked"])
def test_each_tokens_log_probability_passes_on_its_own_gradient(name, is_frozen):
    def gradients(log_probs_of):
        tensors, targets = problem()
        hidden, weight, bias = tensors.values()
        head = Head(weight.requires_grad_(not is_frozen), 37, TensorParallel(), bias.requires_grad_(not is_frozen), 3.0)
        log_probs = log_probs_of(hidden, head, targets)
        (log_probs * torch.linspace(-1, 2, len(targets))).sum().backward()
        return {"log_probs": log_probs} | {key: own.grad for key, own in tensors.items() if own.requires_grad}

    config = configure({"compute.loss": name, "compute.loss_chunk": None if name == "plain" else 7})
    found = gradients(choose_log_probs(config, 37, torch.device("cpu"), compiled=False))
    expected = gradients(lambda x, head, targets: -F.cross_entropy(head.logits(x), targets, reduction="none"))
    assert_close(found, expected, 1e-5)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """TRL also scores what a template writes after a reply's last token, which no model is asked for."""
    return save_tokenizer(tmp_path_factory.mktemp("tokenizer"), TEMPLATE.replace("<end>\n", "<end>"))


def settings_for(kind, tmp_path, tokenizer):
    _, model = chat_model(kind, tmp_path / "model", tokenizer)
    pairs = write_rows(tmp_path / "pairs.jsonl", PAIRS)
    return model | {"data.train": pairs, "data.seq_len": 96, "objective.beta": 0.3, "optim.balance_loss": None}


def away_from_the_reference(config, world=None):
    """The weights, their gradients on all the pairs, and this rank's part of the logged means."""
    with assembled(config, world) as run:
        trained = run.model.trained
        for name, part in trained.items():
            if len(part.shape) > 1:
                change = part.holding(torch.empty_like(part.tensor))
                fill_normal(change, 0.02, 1, name)
                part.tensor.add_(change.tensor)
        weights = {name: part.holding(part.tensor.clone()) for name, part in trained.items()}
        batches = run.data.batches(np.arange(run.data.rows_per_epoch))
        assert batches.pairs == len(PAIRS)
        assert run.data.rows_per_epoch < len(PAIRS) or not config.data.pack
        grads = {name: trained[name].holding(grad) for name, grad in run.stepper.gradients(batches)[1].items()}
        logged = {key: value.item() for key, value in run.stepper.step(batches, 0, 0).scalars.items()}
        assert all(torch.equal(part.tensor, weights[name].tensor) for name, part in trained.items())
        return weights, grads, logged, run.model.network.shares_prompts


def in_trl(settings, weights, tmp_path):
    import datasets
    import peft
    import trl

    options = trl.DPOConfig(
        tmp_path / "trl", beta=0.3, use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[]
    )
    adapters = peft.LoraConfig(r=4, lora_alpha=32, target_modules="all-linear") if "lora.rank" in settings else None
    trainer = trl.DPOTrainer(
        str(settings["model.name"]), args=options, train_dataset=datasets.Dataset.from_list(PAIRS), peft_config=adapters
    )
    trained = {
        name.removeprefix("base_model.model.").replace(".default", ""): own
        for name, own in trainer.model.named_parameters()
        if own.requires_grad
    }
    for name, own in trained.items():
        own.data = weights[name]
    loss = trainer.compute_loss(trainer.model.train(), trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()
    names = {"accuracy": "rewards/accuracies", "margin": "rewards/margins"}
    names |= {"chosen_log_prob": "logps/chosen", "rejected_log_prob": "logps/rejected"}
    logged = {"loss": loss.item()} | {own: trainer._metrics["train"][theirs][0] for own, theirs in names.items()}
    return {name: own.grad for name, own in trained.items()}, logged


def each_layout(world_for, cases):
    results = []
    for settings in cases:
        with world_for(config := configure(settings)) as world:
            results.append(away_from_the_reference(config, world))
    return results


@pytest.mark.slow
@pytest.mark.parametrize("tuning", [{}, LORA], ids=["in full", "with LoRA"])
def test_loss_and_gradients_equal_trls_on_every_layout(tmp_path, tokenizer, tuning):
    settings = settings_for("llama", tmp_path, tokenizer) | tuning
    alone = [{}, {"data.pack": False}, {"compute.attention": "sdpa", "data.micro_batch_size": 2}]
    layouts = [
        {"data.micro_batch_size": 1, "parallel.reshard_after_forward": True, "compute.activation_checkpoint": "block"},
        {"parallel.tp": 2},
        {"parallel.cp": 2},
        {"parallel.tp": 2, "model.implementation": "transformers"},
    ]
    runs = [[away_from_the_reference(configure(settings, case))] for case in alone]
    runs += zip(*on_ranks(2, each_layout, [settings | case for case in layouts]), strict=True)
    expected_grads, expected = in_trl(settings, joined([runs[0][0][0]]), tmp_path)
    assert 0 < expected["accuracy"] < 1
    for ranks in runs:
        assert_close(joined([grads for _, grads, _, _ in ranks]), expected_grads, 2e-5)
        for _, _, logged, shares_prompts in ranks:
            assert shares_prompts
            assert {key: logged[key] for key in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "shares_prompts"), [("gemma3_text", True), ("qwen3_5_text", False), ("lfm2", False), ("bloom", False)]
)
def test_a_prompt_is_computed_once_only_where_tokens_meet_in_attention_alone(
    tmp_path, tokenizer, monkeypatch, kind, shares_prompts
):
    from transformers.models.qwen3_5 import modeling_qwen3_5 as module

    settings = settings_for(kind, tmp_path, tokenizer)
    weights, grads, logged, found = away_from_the_reference(configure(settings))
    # Its own rule in chunks loses up to 1e-3 of the decay's gradient to rounding.
    monkeypatch.setattr(module, "torch_chunk_gated_delta_rule", module.torch_recurrent_gated_delta_rule)
    expected_grads, expected = in_trl(settings, joined([weights]), tmp_path)
    assert found == shares_prompts
    assert logged["loss"] == pytest.approx(expected["loss"], rel=1e-4)
    assert_close(joined([grads]), expected_grads, 2e-4)
