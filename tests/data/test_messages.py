"""Conversations as other tools write them: each part reaches the targets, or is named."""

import csv
import itertools

import pytest

from skerry import InputError
from skerry.cli import main
from skerry.data.chat import template
from skerry.data.tokens.tokenizer import load_tokenizer
from tests.chats import TEMPLATE, save_tokenizer, turns, write_chats, write_rows
from tests.data.stores import examples_of

FULL = (
    "{% if tools %}<turn>tools\n{{ tools | tojson }}<end>{% endif %}"
    "{% for m in messages %}<turn>{{ m.role }}\n{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}"
    "{{ m.content }}{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
TIDE = {"name": "tide", "parameters": {"type": "object"}}
CALL = {"name": "tide", "arguments": {"port": "Wick"}}
ASKED, SAID = turns("Where?", "Berth 4.")


def reply(content, **more):
    return {"role": "assistant", "content": content, **more}


@pytest.fixture
def read(tmp_path):
    """The examples that some rows make, with their targets within brackets."""
    numbers = itertools.count()

    def read(rows, source=FULL, settings=None, **tokens):
        folder = save_tokenizer(tmp_path / str(next(numbers)), source, **tokens)
        path = write_rows(folder / "rows.jsonl", rows) if isinstance(rows, list) else rows
        decode = load_tokenizer(folder).backend.decode
        texts = []
        for ids, marks in examples_of({"data.train": path, "data.tokenizer": folder} | (settings or {})):
            runs = itertools.groupby(zip(ids, marks, strict=True), lambda pair: pair[1])
            spelt = [(is_target, decode([token for token, _ in run], False)) for is_target, run in runs]
            texts.append("".join(f"[{text}]" if is_target else text for is_target, text in spelt))
        return texts

    return read


@pytest.fixture
def warnings(tmp_path, capsys):
    """What `prepare --show` warns of. Storing the rows warns of the same."""

    def warnings(rows, source=TEMPLATE):
        path = write_rows(tmp_path / "rows.jsonl", rows)
        command = ["prepare", str(path), "--tokenizer", str(save_tokenizer(tmp_path / "tokenizer", source))]
        assert main([*command, "--show"]) == 0
        shown = capsys.readouterr().err
        assert main([*command, "--out", str(tmp_path / "store")]) == 0
        assert capsys.readouterr().err == shown
        return shown

    return warnings


CALLING = {
    "OpenAI's older": {
        "messages": [
            *(ASKED, reply(None, function_call={"name": "tide", "arguments": '{"port": "Wick"}'})),
            *({"role": "function", "name": "tide", "content": "high"}, SAID),
        ],
        "functions": [TIDE],
    },
    "ShareGPT": {
        "conversations": [
            {"from": "human", "value": "Where?"},
            {"from": "function_call", "value": '{"name": "tide", "arguments": {"port": "Wick"}}'},
            *({"from": "observation", "value": "high"}, {"from": "gpt", "value": "Berth 4."}),
        ],
        "tools": '[{"name": "tide", "parameters": {"type": "object"}}]',
    },
    "ms-swift": {
        "messages": [ASKED, {"role": "tool_call", "content": CALL}, {"role": "tool_response", "content": "high"}, SAID],
        "tools": [TIDE],
    },
    "Anthropic": {
        "messages": [
            *(ASKED, reply([{"type": "tool_use", "id": "1", "name": "tide", "input": {"port": "Wick"}}])),
            *({"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "high"}]}, SAID),
        ],
        "tools": [{"name": "tide", "input_schema": {"type": "object"}}],
    },
    "Llama": {
        "messages": [
            *(ASKED, reply("", tool_calls=[{"name": "tide", "parameters": {"port": "Wick"}}])),
            *({"role": "ipython", "content": [{"type": "text", "text": "high"}]}, SAID),
        ],
        "tools": [TIDE],
    },
}


@pytest.mark.parametrize("name", CALLING)
def test_each_spelling_of_a_call_gives_the_same_example(name, read):
    assert read([CALLING[name]]) == [
        '<turn>tools\n[{"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}]<end>'
        '<turn>user\nWhere?<end><turn>assistant\n[{"name": "tide", "arguments": {"port": "Wick"}}<end>]'
        "<turn>tool\nhigh<end><turn>assistant\n[Berth 4.<end>]"
    ]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [ASKED, reply("Berth 4.", thinking="Ebb.")]},
        {"messages": [ASKED, reply("<think>\nEbb.\n</think>\n\nBerth 4.")]},
        {"messages": [ASKED, reply([{"type": "reasoning", "text": "Ebb."}, {"type": "text", "value": "Berth 4."}])]},
        {"messages": [ASKED, reply([{"type": "thinking", "thinking": "Ebb."}, "Berth 4."])]},
        {"contents": [ASKED, {"role": "model", "parts": [{"text": "Ebb.", "thought": True}, {"text": "Berth 4."}]}]},
        {"Question": "Where?", "Reasoning": "Ebb.", "Answer": "Berth 4."},
    ],
    ids=str,
)
def test_each_spelling_of_a_thought_gives_the_same_example(row, read):
    assert read([row]) == ["<turn>user\nWhere?<end><turn>assistant\n[(Ebb.)Berth 4.<end>]"]


def test_a_list_as_pandas_writes_an_array_is_read(read, tmp_path):
    cell = (
        "[{'role': 'user', 'content': 'Where?', 'tool_calls': None}\n {'role': 'assistant', 'content': None, "
        "'tool_calls': array([{'name': 'tide', 'arguments': {}}],\n      dtype=object)}]"
    )
    with open(tmp_path / "table.csv", "w", newline="") as file:
        csv.writer(file).writerows([["", "messages"], [0, cell]])
    (example,) = read(tmp_path / "table.csv")
    assert example.endswith('Where?<end><turn>assistant\n[{"name": "tide", "arguments": {}}<end>]')


def test_where_only_the_last_thought_is_kept_each_reply_gets_an_example(read):
    keeps_last = FULL.replace("if m.reasoning_content", "if loop.last and m.reasoning_content")
    messages = [ASKED, reply("No.", reasoning="Ebb."), ASKED, reply("Yes.", reasoning="Flood.")]
    asked = "<turn>user\nWhere?<end><turn>assistant\n"
    assert read([{"messages": messages}], keeps_last) == [
        f"{asked}[(Ebb.)No.<end>]",
        f"{asked}No.<end>{asked}[(Flood.)Yes.<end>]",
    ]


def test_a_thought_that_the_template_cuts_is_learnt_as_it_was_written(read):
    cuts = TEMPLATE.replace("message.content", "message.content.split('</think>')[-1]")
    (example,) = read([{"messages": [ASKED, reply("<think>Ebb.</think> No.")]}], cuts)
    assert example.endswith("<turn>assistant\n[<think>Ebb.</think> No.<end>]")


def test_a_template_that_writes_one_call_gets_each_in_a_turn_before_its_result(read):
    calls = [{"id": port, "function": {"name": "t", "arguments": {"at": port}}} for port in "ab"]
    results = [{"role": "tool", "tool_call_id": port, "content": port.upper()} for port in "ba"]
    (example,) = read(
        [{"messages": [ASKED, reply("", tool_calls=calls), *results]}],
        FULL.replace("in m.tool_calls", "in (m.tool_calls or [])[:1]"),
    )
    turn = '<turn>assistant\n[{{"name": "t", "arguments": {{"at": "{}"}}}}<end>]<turn>tool\n{}<end>'
    assert example.endswith(turn.format("a", "A") + turn.format("b", "B"))


@pytest.mark.parametrize(
    ("specials", "expected"),
    [
        (["<user>", "<assistant>"], ["<user>a<assistant>[sea<user>]of<assistant>[gull<user>]"]),
        ([], ["<user>a<assistant>[sea</s>]", "<user>a<assistant>sea<user>of<assistant>[gull</s>]"]),
    ],
    ids=["the next turn's token", "no token at all"],
)
def test_where_a_turn_has_no_end_each_reply_still_stops(specials, expected, read):
    source = (
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}{{ '<assistant>' * add_generation_prompt }}"
    )
    assert read([{"messages": turns("a", "sea", "of", "gull")}], source, specials=specials) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "rows",
    [
        *(
            [{"messages": [ASKED, reply("Ram it.", **mark), ASKED, SAID]}]
            for mark in ({"loss": False}, {"weight": 0}, {"train": False}, {"masked": True}, {"loss_weight": 0.0})
        ),
        [{"prompt": "Where?", "completion": said, "label": said != "Ram it."} for said in ("Ram it.", "Berth 4.")],
        [{"messages": [ASKED, reply("Ram it.")], "label": "False"}, {"messages": [ASKED, SAID], "label": "True"}],
        [{"conversations": [ASKED], "chosen": SAID, "rejected": reply("Ram it.")}],
        [{"prompt": "Where?", "chosen": [ASKED, SAID], "rejected": [ASKED, reply("Ram it.")]}],
    ],
    ids=str,
)
def test_a_reply_that_is_marked_as_bad_is_no_target(rows, read):
    supervised = {"objective.name": "likelihood"}
    (example,) = read(rows, settings=supervised)
    assert example.count("[") == 1
    assert example.endswith("<turn>user\nWhere?<end><turn>assistant\n[Berth 4.<end>]")
    (example,) = read(rows, settings=supervised | {"data.loss_on": "all"})
    assert "Ram it." not in example or "]Ram it.<end>[" in example


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"question": "Where?\n\nWick", "answer": "Berth 4."}, None),
        ({"instruction": "Where?", "context": "Wick", "response": "Berth 4."}, None),
        ({"input": "Where?\n\nWick", "output": "Berth 4."}, None),
        ({"problem": "Where?\n\nWick", "solution": "Berth 4.", "answer": "4"}, None),
        (
            {"Frage": "Where?", "Ort": "Wick", "Antwort": "Berth 4.", "text": "?", "output": "?"},
            {"prompt": "frage", "input": "Ort", "completion": "Antwort"},
        ),
    ],
    ids=str,
)
def test_questions_and_answers_are_found_or_named(row, columns, read):
    expected = "<turn>user\nWhere?\n\nWick<end><turn>assistant\n[Berth 4.<end>]"
    assert read([row], settings={"data.columns": columns}) == [expected]


def test_columns_that_are_not_there_are_named(read):
    with pytest.raises(InputError, match=r"data\.columns.*It has: 'Frage', 'Antwort'"):
        read([{"Frage": "a", "Antwort": "b"}])
    with pytest.raises(InputError, match=r"completion = 'answer'.*It has: 'Frage', 'Antwort'"):
        read([{"Frage": "a", "Antwort": "b"}], settings={"data.columns": {"prompt": "Frage", "completion": "answer"}})


LISTS_TOOLS = "{{ tools | tojson }}" + TEMPLATE


@pytest.mark.slow
@pytest.mark.parametrize(
    ("row", "source", "words"),
    [
        ({"messages": [ASKED, reply("No.", reasoning_content="Ebb.")]}, TEMPLATE, "have reasoning that"),
        ({"messages": [ASKED, reply("tide", tool_calls=[CALL])], "tools": [TIDE]}, LISTS_TOOLS, "tool calls that"),
        ({"messages": turns("The tide?", "High."), "tools": [TIDE]}, TEMPLATE, "tool calls that"),
        ({"messages": turns("a sea", "of")}, TEMPLATE.replace("content", "content[:4]"), "have text that"),
        ({"messages": [ASKED | {"name": "Ann"}, SAID]}, TEMPLATE, "leaves out: name."),
        ({"question": None, "answer": "Berth 4."}, TEMPLATE, "an empty question or reply"),
        ({"messages": [ASKED, SAID | {"weight": 0.5}]}, TEMPLATE, "other than 0 or 1"),
        ({"messages": [ASKED, SAID], "passage": "a", "empty": ""}, TEMPLATE, "not trained on: passage."),
        ({"prompt": "a", "completion": "b", "rejected": "c"}, TEMPLATE, "not trained on: rejected."),
        ({"prompt": "a", "completion": "b", "label": 0}, TEMPLATE, "not trained on: label."),
    ],
    ids=str,
)
def test_what_is_left_out_is_counted_and_named(row, source, words, warnings):
    (line,) = warnings([{"messages": turns("a", "of")}, row, row], source).splitlines()
    assert line.startswith("warning: 2 documents of ")
    assert words in line


def test_a_role_that_is_left_out_is_an_error_though_its_words_stand_elsewhere(read):
    source = TEMPLATE.replace("in messages", "in messages if message.role != 'tool'")
    with pytest.raises(InputError, match="leaves out its message 3, whose role is 'tool'"):
        read([{"messages": [ASKED, SAID, {"role": "tool", "content": "Berth"}, SAID]}], source)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ("{{ 9 ** (9 ** 9) > 1 }}", "runs for seconds"),
        ("{% for a in range(99999) %}{{ 'x' * 1000 }}{% endfor %}", "writes over 1,0"),
        ("{{ 'x' | center(messages | length * 10 ** 10) }}", "takes gigabytes"),
    ],
)
def test_a_template_that_runs_away_is_refused_and_the_next_one_works(extra, words, read):
    with pytest.raises(InputError, match=f"the chat template {words}"):
        read([{"messages": [ASKED, SAID]}], extra + FULL, {"data.skip_broken": True})
    assert len(read([{"messages": [ASKED, SAID]}])) == 1


@pytest.mark.slow
@pytest.mark.parametrize("source", [FULL, FULL.replace("assistant\n{% endif", "assistant\n(){% endif")])
def test_a_long_conversation_is_rendered_a_bounded_number_of_times(source, tmp_path, monkeypatch):
    """The second template's prompts differ from its history, so that its first replies get an example each."""
    render = template.Template.render
    rendered = []
    monkeypatch.setattr(template.Template, "render", lambda *own: rendered.append(len(own[1])) or render(*own))
    counts = []
    for exchanges in (100, 1000):
        path = write_chats(tmp_path / f"{exchanges}.jsonl", [turns(*["a", "sea"] * exchanges)])
        examples = examples_of({"data.train": path, "data.tokenizer": save_tokenizer(tmp_path, source)})
        assert sum(token == 3 and mark for own in examples for token, mark in zip(*own, strict=True)) == exchanges
        counts.append(sum(rendered))
        rendered.clear()
    assert counts[1] - counts[0] <= 2 * 1800


def test_with_no_template_only_a_completion_follows_its_prompt_at_once(read):
    assert read([{"prompt": "a\n", "completion": "sea"}], None) == ["<s>a\n[sea</s>]"]
    with pytest.raises(InputError, match="need a chat template"):
        read([{"question": "a", "answer": "sea"}], None)
