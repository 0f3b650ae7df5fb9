"""Samples during training, against `transformers` with no cache."""

import numpy as np
import pytest
import torch

from skerry.objectives.sampling import Limits, Request, answers_to
from tests.chats import chat_model
from tests.ranks import assembled, configure, on_ranks

pytestmark = pytest.mark.slow
PROMPTS = [[5, 6, 7], list(range(10, 24)), [9, 8, 7, 6, 5, 4]]
STOPS = range(0, 301, 12)


def one_by_one(model, prompt):
    row = list(prompt)
    while len(row) < min(len(prompt) + 8, 19) and (row == prompt or row[-1] not in STOPS):
        row.append(model.eval()(torch.tensor([row]), use_cache=False).logits[0, -1].argmax().item())
    return row[len(prompt) :]


def sampled(config, world=None, at_once=16):
    """The likeliest replies, the tokens that the first block has seen for them, and three drawn ones to each prompt."""
    with assembled(config, world) as run:
        limits = Limits(8, longest=18, stops=STOPS, vocab_size=301, rows_multiple=config.parallel.tp, at_once=at_once)
        requests = [Request(prompt, [3 * number + own for own in range(3)]) for number, prompt in enumerate(PROMPTS)]
        drawn = answers_to(run.model, run.world, requests, limits, temperature=0.7)
        seen = []
        block = run.model.network.blocks()[0]
        block.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][..., 0].numel()))
        likeliest = answers_to(run.model, run.world, [Request(prompt, [0]) for prompt in PROMPTS], limits, 0)
        return [answer.ids for (answer,) in likeliest], sum(seen), drawn


def check_drawn(model, drawn):
    """Each token is where the probabilities add up to its seed's chance."""
    answers = [(prompt, answer) for prompt, own in zip(PROMPTS, drawn, strict=True) for answer in own]
    for seed, (prompt, answer) in enumerate(answers):
        logits = model.eval()(torch.tensor([prompt + answer.ids[:-1]]), use_cache=False).logits[0, len(prompt) - 1 :]
        log_probs = (logits / 0.7).log_softmax(1)
        places = (range(len(logits)), answer.ids)
        assert answer.log_probs == pytest.approx(log_probs[places].tolist(), abs=1e-4)
        upper = log_probs.exp().cumsum(1)[places]
        chances = torch.from_numpy(np.random.default_rng(seed).random(len(logits)))
        assert ((upper - log_probs[places].exp() - 1e-4 < chances) & (chances < upper + 1e-4)).all()
        assert answer.has_stopped == (answer.ids[-1] in STOPS)
        assert answer.has_stopped or len(answer.ids) == min(8, 19 - len(prompt))
        assert not set(answer.ids[:-1]) & set(STOPS)


@pytest.mark.parametrize(
    "kind", ["llama", "mixtral", "gpt2", "bloom", "gemma3_text", "lfm2", "qwen3_5_text", "qwen4_moe_text"]
)
def test_samples_are_those_of_whole_passes_and_each_token_is_taken_once(kind, chats, chat_tokenizer, tmp_path):
    model, settings = chat_model(kind, tmp_path, chat_tokenizer)
    replies, tokens, drawn = sampled(configure(settings, {"data.train": chats}))
    assert replies == [one_by_one(model, prompt) for prompt in PROMPTS]
    assert tokens <= 3 * 14 + sum(len(reply) - 1 for reply in replies)
    check_drawn(model, drawn)


def on_layouts(world_for, cases):
    found = []
    for case in cases:
        with world_for(config := configure(case)) as world:
            found.append(sampled(config, world, at_once=2))
    return found


def test_every_layout_has_them(chats, chat_tokenizer, tmp_path):
    model, settings = chat_model("llama", tmp_path, chat_tokenizer)
    layouts = [{}, {"parallel.tp": 2}, {"parallel.cp": 2}, {"parallel.tp": 2, "model.implementation": "transformers"}]
    for found in on_ranks(2, on_layouts, [settings | {"data.train": chats} | own for own in layouts]):
        for replies, _, drawn in found:
            assert replies == [one_by_one(model, prompt) for prompt in PROMPTS]
            check_drawn(model, drawn)


def on_experts(world_for, settings):
    with world_for(config := configure(settings)) as world:
        return sampled(config, world)[2]


def test_ranks_that_share_out_the_experts_sample_other_prompts_in_step(chats, chat_tokenizer, tmp_path):
    model, settings = chat_model("mixtral", tmp_path, chat_tokenizer)
    for drawn in on_ranks(2, on_experts, settings | {"data.train": chats, "parallel.ep": 2}):
        check_drawn(model, drawn)
