"""Tokens and targets, against transformers and the templates that trl has marked."""

import datetime
import importlib.util
import itertools
import json
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from skerry import InputError
from tests.chats import TEMPLATE, save_tokenizer, turns, write_chats, write_rows
from tests.data.stores import examples_of

SHIPPED = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
FAMILIES = ["llama3", "llama3_1", "llama3_2", "qwen2_5", "qwen3", "gemma3", "gptoss", "smollm2"]
WITH_TOOLS = ["llama3_1", "llama3_2", "qwen2_5", "qwen3", "gptoss"]
SPECIAL = re.compile(r"<\|\w+\|>|<(?:start|end)_of_turn>")

SYSTEM = {"role": "system", "content": "Be brief."}
PLAIN = [
    turns("Where is the sea?", "Beyond the rock."),
    [SYSTEM, *turns("Say gull", "Say gull", "Again", "Say gull")],  # A reply that repeats the question.
    turns("Nothing, please", "", "And now?", "naïve tide"),
]
TIDE = {
    "name": "tide",
    "description": "The tide at a port.",
    "parameters": {"type": "object", "properties": {"port": {"type": "string", "description": "Its name."}}},
}
TOOLS = [{"type": "function", "function": TIDE}]


def calling(arguments):
    call = {"type": "function", "function": {"name": "tide", "arguments": arguments}}
    return [
        {"role": "user", "content": "The tide at Wick?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "tide", "content": "high"},
        {"role": "assistant", "content": "It is high."},
    ]


def tokenizer_for(template, folder):
    from transformers import AutoTokenizer

    save_tokenizer(folder, template, specials=sorted(set(SPECIAL.findall(template))))
    return AutoTokenizer.from_pretrained(folder)


def replies(tokenizer, ids, marks):
    """Each run of targets, as text."""
    runs = itertools.groupby(zip(ids, marks, strict=True), lambda pair: pair[1])
    return [tokenizer.decode([token for token, _ in run]) for is_target, run in runs if is_target]


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_tokens_are_the_models_own_and_targets_are_its_marked_twins(family, tmp_path):
    tokenizer = tokenizer_for((SHIPPED / f"{family}.jinja").read_text(), tmp_path)
    twin = (SHIPPED / f"{family}_training.jinja").read_text()
    # gpt-oss ends an earlier reply with a token that does not stop it, so each of its replies gets an example.
    rows = [{"messages": messages, "tools": None} for messages in (PLAIN[:1] if family == "gptoss" else PLAIN)]
    if family in WITH_TOOLS:
        rows.append({"messages": calling({"port": "Wick"}), "tools": TOOLS})
    data = {"data.train": write_rows(tmp_path / "chats.jsonl", rows), "data.tokenizer": tmp_path}
    examples = examples_of(data | {"data.chat_date": datetime.date.today()})

    compared = 0
    for row, (ids, marks) in zip(rows, examples, strict=True):
        assert ids == tokenizer.apply_chat_template(row["messages"], tools=row["tools"])["input_ids"]
        marked = tokenizer.apply_chat_template(
            row["messages"], tools=row["tools"], chat_template=twin, return_assistant_tokens_mask=True
        )
        found = replies(tokenizer, ids, marks)
        expected = [reply.rstrip() for reply in replies(tokenizer, marked["input_ids"], marked["assistant_masks"])]
        if marked["input_ids"] == ids:
            compared += 1
            assert found == expected
        else:  # Qwen3's twin gives every turn an empty thought, and the model's own template only the last.
            assert family == "qwen3"
            assert [reply.rpartition("</think>\n\n")[2] for reply in found] == [
                reply.rpartition("</think>\n\n")[2] for reply in expected
            ]
    assert compared


def only_example(folder, messages, settings=None, **beside):
    path = write_rows(folder / "one.jsonl", [{"messages": messages, **beside}])
    (example,) = examples_of({"data.train": path, "data.tokenizer": folder} | (settings or {}))
    return example


def test_a_date_in_the_template_is_fixed(tmp_path):
    save_tokenizer(tmp_path, "{{ strftime_now('%Y') }}" + TEMPLATE)
    usual = only_example(tmp_path, PLAIN[0])
    assert usual == only_example(tmp_path, PLAIN[0], {"data.chat_date": "2026-07-01"})
    assert usual != only_example(tmp_path, PLAIN[0], {"data.chat_date": "2031-07-01"})


@pytest.mark.parametrize("family", WITH_TOOLS)
def test_arguments_as_objects_and_as_text_give_the_same_tokens(family, tmp_path):
    template = (SHIPPED / f"{family}.jinja").read_text()
    save_tokenizer(tmp_path, template, specials=sorted(set(SPECIAL.findall(template))))
    as_object = only_example(tmp_path, calling({"port": "Wick"}), tools=TOOLS)
    assert as_object == only_example(tmp_path, calling('{"port":"Wick"}'), tools=json.dumps(TOOLS))


TEXT = st.lists(st.sampled_from(["sea", " ", "\n", "<end>", "<turn>assistant\n", "</s>", "<s>", "é", "\ufdd0"]))


@given(st.lists(TEXT.map("".join), min_size=4, max_size=4))
def test_a_message_stays_text_whatever_it_spells(chat_tokenizer, tmp_path_factory, texts):
    import tokenizers

    backend = tokenizers.Tokenizer.from_file(str(chat_tokenizer / "tokenizer.json"))
    path = write_chats(tmp_path_factory.mktemp("spelt") / "one.jsonl", [turns(*texts)])
    ((ids, marks),) = examples_of({"data.train": path, "data.tokenizer": chat_tokenizer})
    assert [token for token in ids if token < 4] == [0, *[2, 3] * 4]
    targets = [token for token, is_target in zip(ids, marks, strict=True) if is_target]
    assert targets.count(3) == 2
    assert "".join(backend.decode(targets).split()) == "".join((texts[1] + texts[3]).split())


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "need a chat template"),
        ("{% for message in messages %}", "not valid Jinja"),
        ("{{ raise_exception('no gulls') }}", r"line 1: the chat template refuses it \(no gulls\)"),
        ("{% for m in messages if m.role == 'assistant' %}{{ m.content }}{% endfor %}", "leaves out its message 1"),
        ("{{ messages[0].content }}{{ messages[1].content }}", "data.loss_on = 'all'"),
        ("{{ ''.__class__.__mro__ }}", "refuses it"),
    ],
)
def test_a_template_that_cannot_serve_is_refused(template, message, tmp_path):
    with pytest.raises(InputError, match=message):
        only_example(save_tokenizer(tmp_path, template), PLAIN[0])


def test_a_given_template_takes_the_place_of_the_models(chat_tokenizer, tmp_path):
    expected = only_example(save_tokenizer(tmp_path / "own"), PLAIN[0])
    other = save_tokenizer(tmp_path / "other", "{% for message in messages %}{{ message.content }}{% endfor %}")
    for given_as in (TEMPLATE, chat_tokenizer, chat_tokenizer / "chat_template.jinja"):
        assert only_example(other, PLAIN[0], {"data.chat_template": given_as}) == expected
