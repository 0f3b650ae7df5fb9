"""A share that is held out, and the defaults that follow a fine-tune's data."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from skerry import InputError
from skerry.config import Config
from skerry.data.sampling.corpus import Corpus
from skerry.data.sampling.holdout import held_out
from skerry.data.sampling.rows import RowBuffer
from skerry.data.sampling.sizing import sizing_of
from skerry.data.sources.inputs import Inputs
from skerry.data.tokens.prepared import Chunk, ShardWriter, StoredShard, Tally
from skerry.models.registry import model_spec
from tests.chats import turns, write_chats, write_rows
from tests.data.stores import corpus_of


def documents_in(shards):
    files = [shard.open(packed=False) for shard in shards]
    return [file.read(*file.document(number)).tolist() for file in files for number in range(len(file.ends))]


LENGTHS = st.lists(st.sampled_from([1, 2, 7, 2047, 2048, 5000]), min_size=1, max_size=6)


@pytest.mark.slow
@given(st.lists(LENGTHS, min_size=1, max_size=3), st.floats(0.01, 0.99), st.booleans())
def test_every_token_goes_one_way_and_short_documents_stay_whole(tmp_path_factory, by_shard, fraction, is_packed):
    folder = tmp_path_factory.mktemp("shards")
    shards = []
    total = 0
    for number, lengths in enumerate(by_shard):
        chunk = Chunk(np.arange(total, total + sum(lengths)), np.cumsum(lengths))
        counts = ShardWriter(folder / str(number), 32, None, resume=False).write([chunk], Tally())
        shards.append(StoredShard(folder / str(number), counts))
        total += sum(lengths)

    split = held_out(shards, fraction, is_packed)
    found = documents_in(split.train + split.val)
    assert sorted(token for document in found for token in document) == list(range(total))
    assert all(document in found for document in documents_in(shards) if len(document) < 2048 or not is_packed)
    assert split.train
    assert split.val or len(found) == 1
    for shard in split.train:  # A read may span several documents.
        assert shard.open(True).read(0, shard.size(True)).tolist() == sum(documents_in([shard]), [])  # noqa: RUF017


def numbers_in(fill, rows):
    """Each conversation's reply is its number."""
    fill(range(rows), block := RowBuffer(rows, 64))
    text = bytes(block.ids[~block.unscored & (block.ids > 0) & (block.ids < 256)].tolist()).decode()
    return sorted(map(int, text.split()))


def numbered(path, count):
    template = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    write_chats(path, [turns("?" * 20, f" {number}") for number in range(count)])
    return {"train": str(path), "tokenizer": "bytes", "chat_template": template}


def test_held_out_conversations_are_never_trained_on_and_are_the_same_for_any_seed_and_order(tmp_path):
    data = {f"data.{key}": value for key, value in numbered(tmp_path / "chats.jsonl", 100).items()}
    held = []
    for seed in (0, 1):
        lines = (tmp_path / "chats.jsonl").read_text().splitlines(keepends=True)
        (tmp_path / "chats.jsonl").write_text("".join(reversed(lines)))
        corpus = corpus_of(data | {"data.seq_len": 64, "data.val_fraction": 0.2, "run.seed": seed})
        (val,) = corpus.val.values()
        held.append(numbers_in(lambda rows, block, val=val: val.fill(rows, block, rows), val.rows))
        assert sorted(held[-1] + numbers_in(corpus.fill, corpus.rows_per_epoch)) == list(range(100))
    assert held[0] == held[1]
    assert len(held[0]) == 20


@pytest.mark.parametrize(("train", "words"), [("random", "random or streamed"), ("one.jsonl", "the only document")])
def test_a_share_that_cannot_be_held_out_is_refused(train, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "one.jsonl", [{"text": "the sea"}])
    with pytest.raises(InputError, match=words):
        corpus_of({"data.train": train, "data.val_fraction": 0.1})


def sized(data, ranks=1, context=None, **sections):
    config = Config(data=data, lora={"rank": 2}, **sections)
    spec = model_spec(config, 257)
    spec.context = context
    corpus = Corpus(config, Inputs(config), 257, {}, True, sizing_of(config, spec, None, ranks))
    chosen = corpus.config
    steps = chosen.run.epochs and chosen.run.epochs * corpus.rows_per_epoch / chosen.data.batch_size
    return chosen, steps, corpus


@pytest.mark.parametrize(
    ("count", "fewest_steps", "most_steps"), [(200, 100, 250), pytest.param(5000, 600, 1200, marks=pytest.mark.slow)]
)
def test_a_file_gets_three_epochs_of_enough_steps(count, fewest_steps, most_steps, tmp_path):
    config, steps, corpus = sized(numbered(tmp_path / "chats.jsonl", count))
    assert (config.run.epochs, corpus.examples_held_out) == (3, count / 20)
    assert fewest_steps <= steps <= most_steps


def test_rows_hold_the_longest_conversation_up_to_the_context(tmp_path):
    data = numbered(tmp_path / "chats.jsonl", 200)
    data["val"] = str(write_chats(tmp_path / "val.jsonl", [turns("a", "sea" * 1000)]))
    config, _, _ = sized(data)
    assert (config.data.seq_len, config.data.val_fraction) == (3008, None)
    assert config.run.epochs == 10  # There are few such rows.
    assert sized(data, context=2000)[0].data.seq_len == 2000


def test_every_rank_gets_a_row_and_the_rows_are_the_same(tmp_path):
    data = numbered(tmp_path / "chats.jsonl", 200)
    (_, _, alone), (config, _, shared) = sized(data), sized(data, ranks=16)
    assert config.data.batch_size == 16
    assert shared.fingerprint == alone.fingerprint


def test_what_is_set_stands(tmp_path):
    given = {"seq_len": 40, "batch_size": 5, "val_fraction": 0}
    config, _, corpus = sized(numbered(tmp_path / "chats.jsonl", 200) | given, run={"steps": 7})
    assert config.data.model_dump(include=set(given)) == given
    assert (config.run.steps, config.run.epochs, corpus.val) == (7, None, {})
