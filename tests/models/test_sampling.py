"""Samples during training, against `transformers` with no cache."""

import pytest
import torch

from skerry.objectives.sampling import Limits, continuations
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


def sampled(config, world=None):
    """With the number of tokens that the first block has seen."""
    with assembled(config, world) as run:
        seen = []
        block = run.model.network.blocks()[0]
        block.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][..., 0].numel()))
        limits = Limits(most=8, longest=18, stops=STOPS, vocab_size=301, rows_multiple=config.parallel.tp)
        return continuations(run.model, run.world, PROMPTS, limits), sum(seen)


@pytest.mark.parametrize("kind", ["llama", "mixtral", "gpt2", "gemma3_text", "lfm2", "qwen3_5_text", "qwen4_moe_text"])
def test_samples_are_those_of_whole_passes_and_each_token_is_taken_once(kind, chats, chat_tokenizer, tmp_path):
    model, settings = chat_model(kind, tmp_path, chat_tokenizer)
    replies, tokens = sampled(configure(settings, {"data.train": chats}))
    assert replies == [one_by_one(model, prompt) for prompt in PROMPTS]
    assert tokens <= 2 * 13 + 18


def on_layouts(world_for, cases):
    found = []
    for case in cases:
        with world_for(config := configure(case)) as world:
            found.append(sampled(config, world)[0])
    return found


def test_every_layout_has_them(chats, chat_tokenizer, tmp_path):
    model, settings = chat_model("llama", tmp_path, chat_tokenizer)
    layouts = [{}, {"parallel.tp": 2}, {"parallel.cp": 2}, {"parallel.tp": 2, "model.implementation": "transformers"}]
    for found in on_ranks(2, on_layouts, [settings | {"data.train": chats} | own for own in layouts]):
        assert found == [[one_by_one(model, prompt) for prompt in PROMPTS]] * len(layouts)
