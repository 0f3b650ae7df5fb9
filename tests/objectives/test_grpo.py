"""GRPO's gradients against a plain loop's in `transformers`, on the same samples."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from skerry.answers import Prompt
from skerry.data.sampling.batching import Batcher
from skerry.data.sampling.branches import fill_with, packed
from skerry.metrics.observer import Observer
from skerry.objectives.sampling import Answer
from skerry.parallel.world import World
from skerry.run.answering import Group, Scored
from skerry.run.rollouts import Rollouts
from tests.chats import chat_model, write_rows
from tests.ranks import assembled, assert_close, configure, joined, on_ranks

TEMPERATURE = 0.7


def made_up_groups():
    """One group teaches nothing, one has an answer with no reward, and the sampler's odds are not the model's."""
    chance = np.random.default_rng(0)
    rewards = [[1, 0, 0, 0, 0.5, 2], [1, 1, 1, 1], [0, None, 1, 0.25], [3, -1, 0, 0, 0]]
    groups = []
    for own, prompt_tokens in zip(rewards, (9, 5, 1, 20), strict=True):
        prompt = Prompt(chance.integers(4, 290, prompt_tokens).tolist(), "", {}, "")
        answers = []
        for number, reward in enumerate(own):
            length = 33 - prompt_tokens if number == 3 else chance.integers(1, 8)  # One fills its sequence.
            answer = Answer(chance.integers(4, 290, length).tolist(), chance.normal(-5.7, 1, length).tolist())
            answers.append(Scored(answer, "", reward, {}, {}))
        groups.append(Group(prompt, answers, {}))
    return groups


def in_a_plain_loop(model):
    groups = made_up_groups()
    tokens = sum(len(own.answer.ids) for group in groups for own in group.answers)
    ratios = []
    for prompt, answers, _ in groups:
        mean = np.mean([own.reward for own in answers if own.reward is not None])
        for answer, _, reward, _, _ in answers:
            logits = model.eval()(torch.tensor([prompt.ids + answer.ids]), use_cache=False).logits[0]
            log_probs = (logits[len(prompt.ids) - 1 : -1] / TEMPERATURE).log_softmax(1)
            log_probs = log_probs[range(len(answer.ids)), answer.ids]
            ratios.append((log_probs.detach() - torch.tensor(answer.log_probs)).exp())
            advantage = 0 if reward is None else reward - mean
            (-(ratios[-1].clamp(max=2) * advantage * log_probs).sum() / tokens).backward()
    assert 0.05 < (torch.cat(ratios) > 2).float().mean() < 0.9
    return {name: own.grad for name, own in model.named_parameters()}


def gradients(config, world=None):
    with assembled(config, world) as run:
        rollouts = Rollouts(run.config, run.data, run.model, run.world, None, Observer(run.config, run.world))
        grads = run.stepper.gradients(rollouts.batches_of(made_up_groups()))[1]
        return {name: run.model.trained[name].holding(grad) for name, grad in grads.items()}


def each_layout(world_for, cases):
    results = []
    for settings in cases:
        with world_for(config := configure(settings)) as world:
            results.append(gradients(config, world))
    return results


def settings_for(kind, tmp_path, tokenizer):
    model, settings = chat_model(kind, tmp_path / "model", tokenizer)
    return model, settings | {
        "data.train": write_rows(tmp_path / "prompts.jsonl", [{"prompt": "sea"}]),
        "data.seq_len": 32,
        "objective.name": "grpo",
        "objective.rewards": "json",
        "objective.temperature": TEMPERATURE,
    }


@pytest.mark.slow
def test_tokens_are_weighted_alike_on_every_layout_and_micro_batch(tmp_path, chat_tokenizer):
    model, settings = settings_for("llama", tmp_path, chat_tokenizer)
    alone = [{}, {"data.micro_batch_size": 1, "compute.loss": "plain"}, {"compute.attention": "sdpa"}]
    layouts = [
        {"data.micro_batch_size": 1, "parallel.reshard_after_forward": True, "compute.activation_checkpoint": "block"},
        {"parallel.tp": 2},
        {"parallel.cp": 2},
        {"parallel.tp": 2, "model.implementation": "transformers"},
    ]
    runs = [[gradients(configure(settings, case))] for case in alone]
    runs += zip(*on_ranks(2, each_layout, [settings | case for case in layouts]), strict=True)
    expected = in_a_plain_loop(model)
    for ranks in runs:
        assert_close(joined(ranks), expected, 2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gemma3_text", "lfm2", "bloom"])
def test_so_are_those_of_models_with_other_heads_and_other_ways_of_mixing_tokens(tmp_path, chat_tokenizer, kind):
    model, settings = settings_for(kind, tmp_path, chat_tokenizer)
    assert_close(joined([gradients(configure(settings))]), in_a_plain_loop(model), 1e-4)


@given(st.data(), st.integers(2, 24), st.sampled_from([1, 4]), st.integers(1, 3))
def test_every_answer_is_packed_once_after_its_own_prompt(data, seq_len, ways, micro_batch):
    prompts = data.draw(st.lists(st.lists(st.integers(1, 9), min_size=1, max_size=seq_len), min_size=1, max_size=4))
    groups = [
        data.draw(st.lists(st.lists(st.integers(10, 19), min_size=1, max_size=seq_len + 1 - len(own)), max_size=5))
        for own in prompts
    ]
    lengths = [(len(prompt), list(map(len, own))) for prompt, own in zip(prompts, groups, strict=True)]
    rows = [[(prompts[at], groups[at][own]) for at, own in row.branches] for row in packed(lengths, seq_len, ways)]
    batcher = Batcher(configure({"data.seq_len": seq_len}), World(), masks_documents=True, window=None)
    block = batcher.block_for(max(1, len(rows)))
    for number, row in enumerate(rows):
        fill_with(block, number, row)

    found = []
    for batch in batcher.cut_shared(block, len(rows), micro_batch, ways):
        inputs = batch.inputs.flatten()
        for answer in range(batch.shared.answers):
            is_own = ((batch.answers == answer) & (batch.targets >= 0)).flatten()
            last = batch.shared.places[is_own][-1]
            position = batch.positions.flatten()[is_own][-1]
            assert batch.shared.apart.positions.flatten()[last] == position
            seen = inputs[batch.shared.sources[last - position : last + 1]]
            found.append((seen.tolist(), batch.targets.flatten()[is_own].tolist()))
    expected = [(prompt + answer[:-1], answer) for prompt, own in zip(prompts, groups, strict=True) for answer in own]
    assert sorted(found) == sorted(expected)
