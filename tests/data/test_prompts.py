"""Rows as prompts, with the columns that rewards get."""

import csv
from contextlib import closing

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from skerry import InputError
from skerry.cli import main
from skerry.data.sampling.loader import open_data
from skerry.data.sources.inputs import Inputs
from skerry.parallel.world import World
from tests.chats import made_up, turns, write_rows
from tests.ranks import configure

GRPO = {"objective.name": "grpo", "objective.rewards": "exact"}
ASKED = "<s><turn>user\nsea<end>\n<turn>assistant\n"


def opened(path, tokenizer, settings):
    config = configure({"data.train": path, "data.tokenizer": tokenizer, "data.seq_len": 64}, settings)
    return closing(open_data(config, World(), Inputs(config), 300, {}))


def read(path, tokenizer, settings=None):
    """Each prompt's text, and what a reward gets of it, in the file's order."""
    with opened(path, tokenizer, GRPO | (settings or {})) as data:
        prompts = sorted(data.prompts(np.arange(data.rows_per_epoch)), key=lambda own: int(own.place.split()[1]))
        return [(data.tokenizer.backend.decode(own.ids, False), own.given, own.columns) for own in prompts]


@pytest.mark.parametrize(
    ("row", "settings", "given", "columns"),
    [
        (
            {"prompt": "sea", "input": "3 4", "label": False},
            {},
            "sea",
            {"input": "3 4", "label": False, "answer": False},
        ),
        ({"prompt": turns("sea"), "tests": [{"in": 1}]}, {}, turns("sea"), {"tests": [{"in": 1}]}),
        (
            {"problem": "sea", "solution": "So 4", "answer": 4},
            {},
            "sea",
            {"problem": "sea", "solution": "So 4", "answer": 4},
        ),
        ({"messages": turns("sea", "of")}, {}, turns("sea"), {"messages": turns("sea", "of"), "answer": "of"}),
        ({"text": "sea"}, {}, "sea", {"text": "sea"}),
        ("sea", {}, "sea", {}),
        (
            {"Frage": "sea", "Zahl": 4, "answer": "No."},
            {"data.columns": '{prompt = "Frage", completion = "Zahl"}'},
            "sea",
            {"Frage": "sea", "Zahl": 4, "answer": 4},
        ),
        ({"prompt": ASKED}, {"data.special_tokens": True}, ASKED, {}),
    ],
    ids=str,
)
def test_each_form_of_row_gives_one_prompt(tmp_path, chat_tokenizer, row, settings, given, columns):
    assert read(write_rows(tmp_path / "rows.jsonl", [row]), chat_tokenizer, settings) == [(ASKED, given, columns)]


def test_every_kind_of_file_keeps_all_its_columns_whatever_their_length(tmp_path, chat_tokenizer):
    rows = [
        {"prompt": "sea", "answer": "naïve", "notes": "x" * 5000},
        {"prompt": "of", "answer": "7", "notes": "<end>"},
    ]
    blank = {"prompt": " ", "answer": "a", "notes": "b"}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([*rows, blank]), tmp_path / "rows.parquet")
    with open(tmp_path / "rows.csv", "w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=";").writerows([list(blank), *(row.values() for row in [*rows, blank])])
    write_rows(tmp_path / "rows.jsonl", [*rows, blank])
    prepare = ["prepare", str(tmp_path / "rows.jsonl"), "--tokenizer", str(chat_tokenizer), "--prompts"]
    assert main([*prepare, "--out", str(tmp_path / "prepared")]) == 0

    expected = [(ASKED.replace("sea", row["prompt"]), row.pop("prompt"), row) for row in rows]
    for name in ("rows.jsonl", "rows.csv", "rows.parquet", "prepared"):
        assert read(tmp_path / name, chat_tokenizer) == expected
    assert read(tmp_path / "rows.jsonl", chat_tokenizer, {"data.limit": 5}) == expected
    with pytest.raises(InputError, match="prepared as prompts"), opened(tmp_path / "prepared", chat_tokenizer, {}):
        pass


@pytest.mark.parametrize(
    ("row", "settings", "words"),
    [
        ({"prompt": "sea"}, {}, "set objective.name = 'grpo'"),
        ({"Frage": "sea"}, GRPO, "no column of prompts.*It has: 'Frage'"),
        ({"prompt": turns("sea", "of")}, GRPO, "line 1: its prompt ends with the assistant's turn"),
        ({"prompt": "sea"}, GRPO | {"data.pack": False}, "data.pack = false does not work with GRPO"),
        ({"text": "sea " * 9}, {"objective.rewards": "json", "data.val_fraction": 0.5}, "has nothing to score in"),
    ],
    ids=str,
)
def test_what_cannot_be_answered_is_refused(tmp_path, chat_tokenizer, row, settings, words):
    path = write_rows(tmp_path / "rows.jsonl", [row, row])
    with pytest.raises(InputError, match=words), opened(path, chat_tokenizer, settings):
        pass


@pytest.mark.parametrize("limit", [None, 30])
def test_a_supervised_run_is_scored_on_the_very_rows_that_it_holds_out(tmp_path, chat_tokenizer, limit):
    rows = [
        {"messages": turns(f"{number} {own[0]['content']}", "of"), "id": number}
        for number, own in enumerate(made_up(40))
    ]
    rows[5:5] = [{"text": "A plain text."}, {"messages": turns("No reply.")}]
    settings = {"data.val_fraction": 0.25, "data.limit": limit}
    path = write_rows(tmp_path / "rows.jsonl", rows)
    with (
        opened(path, chat_tokenizer, settings) as plain,
        opened(path, chat_tokenizer, settings | {"objective.rewards": "exact"}) as data,
    ):
        assert data.fingerprint == plain.fingerprint
        held_out = "".join(data.tokenizer.decode(batch.inputs.flatten().tolist()) for batch in data.val_batches())
        (prompts,) = data.val_prompts.values()
    assert len(prompts) == held_out.count("user\n") > 5
    for prompt in prompts:
        assert f"user\n{prompt.columns['id']} " in held_out
        assert (prompt.text.split()[0], prompt.columns["answer"]) == (str(prompt.columns["id"]), "of")
