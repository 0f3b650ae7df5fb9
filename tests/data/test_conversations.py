"""Conversations in every format and file type, and the rows that they are packed into."""

import csv
import json
import os
from collections import Counter

import numpy as np
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from skerry import InputError
from skerry.cli import main
from skerry.data.sampling.packing import best_fit
from skerry.data.tokens.tokenizer import load_tokenizer
from tests.chats import made_up, turns, write_chats, write_rows
from tests.command import skerry
from tests.data.stores import corpus_of, examples_of, stream_of
from tests.ranks import assembled, configure

PAIRS = [("Where is\n\nthe sea?", 'Beyond the "rock", a gull'), ("Tide\n\nnow", "naïve")]
FORMATS = {
    "messages": lambda asked, said: {"messages": turns(asked, said)},
    "parts": lambda asked, said: {"messages": turns(*([{"type": "text", "text": text}] for text in (asked, said)))},
    "sharegpt": lambda asked, said: {
        "conversations": [{"from": "human", "value": asked}, {"from": "gpt", "value": said}]
    },
    "alpaca": lambda asked, said: dict(zip(("instruction", "input"), asked.split("\n\n"), strict=True), output=said),
    "texts": lambda asked, said: {"Prompt": asked, "Completion": said},
    "lists": lambda asked, said: {"prompt": turns(asked, said)[:1], "completion": turns(asked, said)[1:]},
}


def write_table(path, rows, cell):
    with open(path, "w", newline="", encoding="utf-8-sig") as file:
        writer = csv.DictWriter(file, rows[0], delimiter="\t" if path.suffix == ".tsv" else ";")
        writer.writeheader()
        for row in rows:
            writer.writerow({key: value if isinstance(value, str) else cell(value) for key, value in row.items()})


WRITERS = {
    "jsonl": write_rows,
    "json": lambda path, rows: path.write_text(json.dumps(rows, indent=2), encoding="utf-16"),
    "csv": lambda path, rows: write_table(path, rows, json.dumps),
    "tsv": lambda path, rows: write_table(path, rows, repr),  # As pandas writes a list.
    "parquet": lambda path, rows: pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path),
    "arrow": lambda path, rows: pyarrow.feather.write_feather(pyarrow.Table.from_pylist(rows), path),
}


def spelt(example, tokenizer):
    """Its whole text, and that of its targets."""
    ids, marks = example
    targets = [token for token, is_target in zip(ids, marks, strict=True) if is_target]
    return tuple(load_tokenizer(tokenizer).backend.decode(own, skip_special_tokens=False) for own in (ids, targets))


@pytest.mark.parametrize("file_type", WRITERS)
def test_every_format_gives_the_same_examples(file_type, chat_tokenizer, tmp_path):
    expected = [
        (f"<s><turn>user\n{asked}<end>\n<turn>assistant\n{said}<end>\n", f"{said}<end>") for asked, said in PAIRS
    ]
    for name, row in FORMATS.items():
        WRITERS[file_type](path := tmp_path / f"{name}.{file_type}", [row(*pair) for pair in PAIRS])
        examples = examples_of({"data.train": path, "data.tokenizer": chat_tokenizer})
        assert [spelt(example, chat_tokenizer) for example in examples] == expected, name


def test_a_prompts_replies_carry_no_loss_unless_all_does(chat_tokenizer, tmp_path):
    messages = turns("a", "sea", "of", "gull")
    path = write_rows(tmp_path / "rows.jsonl", [{"prompt": messages[:3], "completion": messages[3:]}])
    settings = {"data.train": path, "data.tokenizer": chat_tokenizer}
    whole, targets = spelt(*examples_of(settings), chat_tokenizer)
    assert targets == "gull<end>"
    assert spelt(*examples_of(settings | {"data.loss_on": "all"}), chat_tokenizer) == (whole, whole.removeprefix("<s>"))


@given(st.lists(st.integers(1, 20), max_size=200))
def test_best_fit_overfills_no_row_and_leaves_none_that_another_could_take(lengths):
    filled = np.bincount(best_fit(np.array(lengths, np.int64), 20), lengths)
    assert filled.sum() == sum(lengths)
    assert all(0 < row <= 20 for row in filled)
    assert len(filled) < 2 or np.sort(filled)[:2].sum() > 20


def epoch_of(settings, rows=None):
    """The examples in an epoch's batches: each one's inputs, and its targets."""
    with assembled(configure(settings)) as run:
        step = run.data.batches(np.arange(rows or run.data.rows_per_epoch))
    found = Counter()
    for batch in step:
        starts = (batch.positions.flatten() == 0).nonzero().flatten().tolist()[1:]
        pieces = [own.flatten().tensor_split(starts) for own in (batch.inputs, batch.targets)]
        for inputs, targets in zip(*pieces, strict=True):
            if places := (targets >= 0).nonzero().flatten().tolist():
                found[tuple(inputs[: places[-1] + 1].tolist()), tuple(targets[places].tolist())] += 1
    assert step.targets == sum(len(targets) * count for (_, targets), count in found.items())
    return found


def as_trained(examples):
    expected = Counter()
    for ids, marks in examples:
        places = [place for place in range(1, len(ids)) if marks[place]]
        expected[tuple(ids[: places[-1]]), tuple(ids[place] for place in places)] += 1
    return expected


@pytest.mark.parametrize("more", [{}, {"data.pack": False}, {"data.micro_batch_size": 3}, {"data.limit": 20}], ids=str)
def test_an_epoch_has_every_example_once_and_whole_among_plain_text(more, chat_tokenizer, tmp_path):
    rows = [{"text": "the sea"}, *({"messages": messages} for messages in made_up(40)), {"text": "a gull"}]
    data = {"data.train": write_rows(tmp_path / "mixed.jsonl", rows), "data.tokenizer": chat_tokenizer}
    limit = {key: value for key, value in more.items() if key == "data.limit"}
    assert epoch_of(data | {"data.seq_len": 64} | more) == as_trained(examples_of(data | limit))


def test_a_stream_has_the_same_examples(chat_tokenizer, tmp_path):
    for number in range(3):
        write_chats(tmp_path / f"{number}.jsonl", made_up(20, number))
    data = {"data.train": tmp_path, "data.tokenizer": chat_tokenizer, "data.seq_len": 64}
    rows = sum(corpus_of(data | {"data.train": path}).rows_per_epoch for path in tmp_path.iterdir())
    assert epoch_of(data | {"data.stream": True}, rows) == as_trained(examples_of(data))


@pytest.mark.parametrize(("rule", "words"), [("cut", "1 are cut, and 1 dropped"), ("drop", "0 are cut, and 2 dropped")])
def test_overlong_examples_go_by_the_rule_and_are_counted(rule, words, chat_tokenizer, tmp_path, caplog):
    long = "sea " * 80
    path = write_chats(tmp_path / "long.jsonl", [turns("a", "sea"), turns("a", long), turns(long, "a"), turns("a")])
    data = {"data.train": path, "data.tokenizer": chat_tokenizer}
    short, (ids, marks), _ = examples_of(data)
    kept = [short, (ids[:33], marks[:33])] if rule == "cut" else [short]
    with caplog.at_level("INFO", "skerry"):
        assert epoch_of(data | {"data.seq_len": 32, "data.overlong": rule}) == as_trained(kept)
    assert words in caplog.text
    assert "1 with no reply to learn" in caplog.text
    with pytest.raises(InputError, match="too short for all 3 conversations"):
        corpus_of(data | {"data.seq_len": 2})


def test_text_with_a_template_applied_needs_the_switch(chat_tokenizer, chats, tmp_path, caplog):
    examples = examples_of({"data.train": chats, "data.tokenizer": chat_tokenizer})
    rows = [{"text": spelt(example, chat_tokenizer)[0]} for example in examples]
    data = {"data.train": write_rows(tmp_path / "applied.jsonl", rows), "data.tokenizer": chat_tokenizer}
    assert stream_of(data | {"data.special_tokens": True}) == [token for ids, _ in examples for token in (*ids, 1)]
    assert 2 not in stream_of(data)
    for switch in (True, False, None):
        epoch_of(data | {"data.special_tokens": switch})
        assert ("60 documents" in caplog.text and "data.special_tokens = true" in caplog.text) == (switch is None)


@pytest.mark.slow
def test_an_example_is_shown_in_an_ascii_locale(chat_tokenizer, tmp_path):
    path = write_chats(tmp_path / "a.jsonl", [turns("a", "naïve")])
    done = skerry(
        "prepare", path, "--tokenizer", chat_tokenizer, "--show", env=os.environ | {"PYTHONIOENCODING": "ascii"}
    )
    assert "[[na\\xefve<end>]]" in done.stdout


def test_prepare_shows_targets_and_stores_them(chat_tokenizer, chats, tmp_path, capsys):
    assert main(["prepare", str(chats), "--tokenizer", str(chat_tokenizer), "--show", "--out", str(tmp_path)]) == 0
    shown = capsys.readouterr().out
    assert f"<turn>assistant\n[[{made_up(1)[0][1]['content']}<end>]]\n" in shown
    assert "60 documents (60 conversations)" in shown
    assert examples_of({"data.train": tmp_path}) == examples_of({"data.train": chats, "data.tokenizer": chat_tokenizer})
    with pytest.raises(InputError, match="another chat template"):
        corpus_of({"data.train": tmp_path, "data.chat_template": "{{ messages }}"})


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": "hello"}, "messages is text that is not valid JSON"),
        ({"messages": [{"content": "a"}]}, "no `role` or `from`"),
        ({"messages": [{"role": "user", "text": "a"}]}, "no `content` or `value`"),
        ({"messages": turns([{"type": "image"}], "a")}, "neither text nor a list of text parts"),
    ],
)
def test_a_broken_conversation_is_named_or_skipped(row, message, chat_tokenizer, tmp_path):
    path = write_rows(tmp_path / "broken.jsonl", [{"messages": turns("a", "sea")}, row])
    data = {"data.train": path, "data.tokenizer": chat_tokenizer}
    with pytest.raises(InputError, match=f"line 2: .*{message}"):
        examples_of(data)
    assert len(examples_of(data | {"data.skip_broken": True})) == 1


@pytest.mark.parametrize("setting", [{"data.loss_on": "all"}, {"data.overlong": "drop"}], ids=str)
def test_a_key_for_conversations_is_refused_without_any(setting, corpus):
    with pytest.raises(InputError, match="is for conversations"):
        corpus_of({"data.train": corpus} | setting)
