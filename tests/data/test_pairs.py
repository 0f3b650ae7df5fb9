"""Preference pairs, from files as people have them to rows."""

import csv
import json
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from skerry import InputError
from skerry.data.sampling.loader import open_data
from skerry.data.sources.inputs import Inputs
from skerry.parallel.world import World
from tests.chats import made_up_pairs, turns, write_rows
from tests.ranks import configure

QUESTION, GOOD, BAD = turns("the tide?", "sea", "", "rock")[0], *turns("", "sea", "", "rock")[1::2]
CONTEXT = "<s><turn>user\nthe tide?<end>\n<turn>assistant\n"
EXPECTED = [(CONTEXT, "sea<end>"), (CONTEXT, "rock<end>")]


@pytest.fixture
def opened(chat_tokenizer):
    def data_of(path, more=None):
        own = {"data.train": path, "data.tokenizer": chat_tokenizer, "data.seq_len": 96}
        config = configure(own, more or {})
        return closing(open_data(config, World(), Inputs(config), 300, {}))

    return data_of


def texts_in(data):
    """The context and the targets of each answer, as a model that shares no prompt gets them."""
    decode = data.tokenizer.backend.decode
    found = []
    for batch in data.batches(np.arange(data.rows_per_epoch)):
        own = batch.shared.apart if batch.shared else batch
        for start, stop in zip(own.all_bounds[:-1], own.all_bounds[1:], strict=True):
            inputs, targets = (values.flatten()[start:stop] for values in (own.inputs, own.targets))
            if (targets >= 0).any():
                context = inputs[: (targets >= 0).int().argmax() + 1]
                found.append((decode(context.tolist(), False), decode(targets[targets >= 0].tolist(), False)))
    return found


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "the tide?", "chosen": "sea", "rejected": "rock"},
        {"Question": "the tide?", "Chosen": "sea", "Rejected": "rock", "response": "gull"},
        {"prompt": [QUESTION], "chosen": [GOOD], "rejected": [BAD]},
        {"chosen": [QUESTION, GOOD], "rejected": [QUESTION, BAD]},
        {"prompt": "the tide?", "chosen": [QUESTION, GOOD], "rejected": [QUESTION, BAD], "messages": [QUESTION, GOOD]},
        {"conversations": [{"from": "human", "value": "the tide?"}], "chosen": GOOD, "rejected": BAD},
        {"instruction": "the tide?", "chosen_response": "sea", "rejected_response": "rock"},
        {"input": {"messages": [QUESTION], "tools": []}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
    ],
)
def test_every_usual_form_of_a_pair_reads_the_same(opened, tmp_path, row):
    with opened(write_rows(tmp_path / "pairs.jsonl", [row])) as data:
        assert (data.config.objective.name, texts_in(data)) == ("dpo", EXPECTED)


def test_a_table_may_hold_messages_under_any_names(opened, tmp_path):
    with open(tmp_path / "pairs.csv", "w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([["good", "bad"], [json.dumps([QUESTION, GOOD]), repr([QUESTION, BAD])]])
    with opened(tmp_path / "pairs.csv", {"data.columns": '{chosen = "good", rejected = "bad"}'}) as data:
        assert texts_in(data) == EXPECTED


def test_replies_that_both_answers_have_are_context_and_whole_texts_get_no_template(opened, tmp_path):
    before = turns("a", "gull;", "the tide?")
    with opened(write_rows(tmp_path / "a.jsonl", [{"chosen": [*before, GOOD], "rejected": [*before, BAD]}])) as data:
        assert [targets for _, targets in texts_in(data)] == ["sea<end>", "rock<end>"]
    with opened(write_rows(tmp_path / "b.jsonl", [{"chosen": "A: the B: sea", "rejected": "A: the B: of"}])) as data:
        assert texts_in(data) == [("<s>A: the B:", " sea</s>"), ("<s>A: the B:", " of</s>")]


def test_with_likelihood_only_the_chosen_answer_is_read(opened, tmp_path):
    path = write_rows(tmp_path / "pairs.jsonl", [{"prompt": "the tide?", "chosen": "sea", "rejected": "rock"}])
    for settings_, expected in (({}, EXPECTED), ({"objective.name": "likelihood"}, EXPECTED[:1])):
        with opened(path, settings_) as data:
            assert texts_in(data) == expected


def test_pairs_that_teach_nothing_or_do_not_fit_are_left_out_and_counted(opened, tmp_path, caplog):
    rows = [{"prompt": "the tide?", "chosen": "sea", "rejected": own} for own in ("rock", "sea", None, "of " * 99)]
    with caplog.at_level("INFO", "skerry"), opened(write_rows(tmp_path / "pairs.jsonl", rows)) as data:
        assert texts_in(data) == EXPECTED
    assert "1 empty, 1 with equal answers" in caplog.text
    assert "0 are cut, and 1 dropped" in caplog.text


PAIR = {"prompt": "a", "chosen": "sea", "rejected": "rock"}
PLAIN = {"prompt": "a", "completion": "sea"}


@pytest.mark.parametrize(
    ("rows", "more", "words"),
    [
        ([PAIR, PLAIN], {}, "line 2: it has no rejected answer"),
        ([PLAIN, PAIR], {}, "line 1: it has no rejected answer"),
        ([PAIR], {"data.val": "random"}, "random has other documents"),
        ([{"ask": "a", "chosen": "sea", "rejected": "rock"}], {}, "Name the prompt's column"),
        ([PLAIN], {"objective.name": "dpo"}, "DPO needs preference pairs"),
        ([PAIR], {"data.loss_on": "all"}, "does not work with DPO"),
        ([PAIR], {"data.doc_mask": False}, "does not work with DPO"),
    ],
)
def test_what_dpo_cannot_take_is_refused(opened, tmp_path, rows, more, words):
    with pytest.raises(InputError, match=words):
        opened(write_rows(tmp_path / "pairs.jsonl", rows), more)


@settings(max_examples=10)
@given(seq_len=st.integers(30, 150), micro_batch=st.integers(1, 3), seed=st.integers(0, 2))
def test_a_row_with_shared_prompts_has_the_tokens_of_its_rows_apart(
    chat_tokenizer, tmp_path_factory, seq_len, micro_batch, seed
):
    path = write_rows(tmp_path_factory.mktemp("pairs") / "pairs.jsonl", made_up_pairs(12, seed))
    own = {"data.train": path, "data.tokenizer": chat_tokenizer, "data.micro_batch_size": micro_batch}
    config = configure(own, {"data.seq_len": seq_len})
    with closing(open_data(config, World(), Inputs(config), 300, {})) as data:
        for batch in data.batches(np.arange(5)):
            pairs, apart = batch.shared, batch.shared.apart
            is_target = batch.targets.flatten() >= 0
            assert is_target.sum() == (apart.targets >= 0).sum()
            for field in ("inputs", "targets", "positions", "answers"):
                found = getattr(apart, field).flatten()[pairs.places]
                assert found[is_target].equal(getattr(batch, field).flatten()[is_target])
            assert batch.answers.flatten()[is_target].unique().tolist() == list(range(pairs.answers))
            is_real = apart.is_real.flatten()
            assert batch.inputs.flatten()[pairs.sources][is_real].equal(apart.inputs.flatten()[is_real])
