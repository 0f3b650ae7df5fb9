"""What must hold of the targets, for every template that trl ships. transformers' own rendering gives the prompts."""

import datetime
import json
import re
from collections import Counter

import pytest

from skerry.data.chat.formats import conversation_of
from skerry.data.chat.marking import Chat
from skerry.data.chat.messages import Malformed
from skerry.data.tokens.tokenizer import load_tokenizer
from tests.chats import save_tokenizer
from tests.data.test_templates import SHIPPED, TOOLS

pytestmark = pytest.mark.slow
TAGS = re.compile(
    r"<\|[\w/]+\|>|<\|\w+>|<\w+\|>|<\uff5c[^\uff5c]+\uff5c>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|</?(?:assistant|user)>"
)
"""What these models' tokenizers have as special tokens."""


def user(text):
    return {"role": "user", "content": text}


def reply(text, **more):
    return {"role": "assistant", "content": text, **more}


def call(port, number):
    return {"id": f"{number:09}", "type": "function", "function": {"name": "tide", "arguments": {"port": port}}}


def result(text, number):
    return {"role": "tool", "name": "tide", "tool_call_id": f"{number:09}", "content": text}


SYSTEM = {"role": "system", "content": "Asked briefly."}
CASES = {
    "one turn": [user("Asked where?"), reply("Berth4.")],
    "three turns": [
        user("Asked a"),
        reply("Berth1."),
        user("Asked b"),
        reply("Berth2."),
        user("Asked c"),
        reply("Berth3."),
    ],
    "a system prompt": [SYSTEM, user("Asked a"), reply("Berth1."), user("Asked b"), reply("Berth2.")],
    "thoughts": [
        *(user("Asked a"), reply("Berth1.", reasoning_content="Ebbing.")),
        *(user("Asked b"), reply("Berth2.", reasoning_content="Flooding.")),
    ],
    "inline thoughts": [
        *(user("Asked a"), reply("<think>\nEbbing.\n</think>\n\nBerth1.")),
        *(user("Asked b"), reply("<think>\nFlooding.\n</think>\n\nBerth2.")),
    ],
    "a call": [user("Asked a"), reply("", tool_calls=[call("Wick1", 1)]), result("Asked high", 1), reply("Berth1.")],
    "two calls": [
        *(user("Asked a"), reply("", tool_calls=[call("Wick1", 1), call("Oban2", 2)])),
        *(result("Asked high", 1), result("Asked low", 2), reply("Berth1.")),
    ],
}
LEARNT = re.compile(r"Berth\d|Ebbing|Flooding|Wick1|Oban2")
DOUBT_OF = {"Ebbing": "reasoning", "Flooding": "reasoning", "Wick1": "tools", "Oban2": "tools"}


@pytest.fixture(scope="module", params=sorted(path.stem for path in SHIPPED.glob("*.jinja")))
def chat(request, tmp_path_factory):
    source = (SHIPPED / f"{request.param}.jinja").read_text()
    folder = save_tokenizer(tmp_path_factory.mktemp("template"), source, specials=sorted(set(TAGS.findall(source))))
    return Chat(load_tokenizer(folder), datetime.date.today())


def as_transformers_has_it(chat, messages, **variables):
    """None if the template refuses. Some take a content only as a list of parts."""
    from transformers.utils.chat_template_utils import render_jinja_template

    in_parts = [own | {"content": [{"type": "text", "text": own["content"]}]} for own in messages]
    for form in (messages, in_parts):
        source = chat.tokenizer.templates["default"]
        try:
            (text,), _ = render_jinja_template(
                [form], chat_template=source, bos_token="<s>", eos_token="</s>", **variables
            )
        except Exception:
            continue
        if "Asked" in text:
            return text
    return None


def check(chat, name, messages):
    tools = TOOLS if "call" in name else None
    doubts = Counter()
    try:
        examples = chat.marked(conversation_of({"messages": messages, "tools": tools}), False, False, doubts)
    except Malformed:
        # Only if the template has no place for the system prompt or for a tool's result.
        whole = as_transformers_has_it(chat, messages, tools=tools) or ""
        assert any(own["content"] not in whole for own in messages if own["role"] in ("system", "tool"))
        return
    replies = [(text[:start], text[start:stop]) for text, spans in examples for start, stop in spans]

    learnt = Counter(word for _, said in replies for word in LEARNT.findall(said))
    for word in LEARNT.findall(json.dumps(messages)):
        assert learnt[word] == 1 or (not learnt[word] and doubts[DOUBT_OF.get(word)]), word
    if name == "inline thoughts":
        assert all(said.count("</think>") <= 1 for _, said in replies)
        assert learnt["Ebbing"]
    assert not doubts["content"]
    if not tools and "thoughts" not in name:
        assert set(+doubts) <= {"split"}

    end_of_turn = chat.tokenizer.backend.id_to_token(chat.end_of_turn)
    for _, said in replies:
        assert "Asked" not in said
        assert "{'" not in said  # Python's own form of a dict.
        assert said.endswith(end_of_turn if "Berth" in said else tuple(chat.tokenizer.special_ids)), said

    # With no header in the targets, what comes before them is the prompt.
    numbers = [number for number, own in enumerate(messages) if own["role"] == "assistant"]
    is_as_given = len(numbers) == len(replies) and "thoughts" not in name
    if is_as_given:
        for number, (before, _) in zip(numbers, replies, strict=True):
            prompt = as_transformers_has_it(chat, messages[:number], tools=tools, add_generation_prompt=True)
            assert before == prompt or (tools and prompt is None)


def test_every_part_is_learnt_or_counted_and_each_reply_follows_its_prompt_and_stops(chat):
    failures = {}
    for name, messages in CASES.items():
        try:
            check(chat, name, messages)
        except AssertionError as failure:
            failures[name] = failure
    assert not failures
