from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from skerry.data.sampling.loader import Data
from skerry.data.sampling.mix import DataMix, MixSource, Proportions
from skerry.data.sampling.order import permute
from skerry.data.sources.inputs import Inputs
from skerry.parallel.mesh import Mesh
from skerry.parallel.world import World
from tests.data.stores import config_of, corpus_of, rows_of, tokens_of
from tests.ranks import assembled, configure


@given(st.integers(1, 3000), st.integers(0, 2**64 - 1))
def test_a_shuffle_is_a_permutation(size, key):
    assert sorted(permute(np.arange(size), size, key)) == list(range(size))


def test_the_shuffle_never_changes():
    """Checkpoints hold only a position, so these values are part of their format."""
    assert permute(np.arange(5), 1000, 42).tolist() == [308, 732, 833, 55, 997]


@given(st.lists(st.integers(1, 90), min_size=1, max_size=5), st.integers(0, 10**12))
def test_a_mixture_is_exact_over_any_period(weights, periods):
    mixture, period = Proportions(weights), sum(weights)
    places = [mixture.place(periods * period + offset) for offset in range(period)]
    expected = [(source, periods * weight + n) for source, weight in enumerate(weights) for n in range(weight)]
    assert sorted(places) == expected


@pytest.mark.parametrize("window", [None, 64])
def test_each_epoch_has_every_row_once_in_a_new_order(tmp_path, window):
    for number in range(3):
        np.save(tmp_path / f"{number}.npy", np.arange(100) + 100 * number)
    corpus = corpus_of({"data.train": tmp_path, "data.doc_mask": False, "data.shuffle_window": window})
    count = corpus.rows_per_epoch
    epochs = [rows_of(corpus, range(epoch * count, (epoch + 1) * count)) for epoch in range(3)]
    for rows in epochs:
        targets = Counter(id for row in rows for id in row[1:])
        assert len(targets) == 300
        assert targets.total() == 304  # The last row is filled from the beginning.
    assert epochs[0] != epochs[1] != epochs[2]
    assert [rows_of(corpus, [position])[0] for position in reversed(range(3 * count))][::-1] == sum(epochs, [])  # noqa: RUF017


def test_weighted_sources_keep_their_proportion_and_count_their_epochs(tmp_path):
    np.save(tmp_path / "a.npy", np.full(8000, 1))
    np.save(tmp_path / "b.npy", np.full(40, 2))
    sources = [
        {"path": tmp_path / "a.npy", "weight": 90, "name": "a"},
        {"path": tmp_path / "b.npy", "weight": 10, "name": "b"},
    ]
    corpus = corpus_of({"data.train": sources, "data.doc_mask": False})
    assert Counter(row[0] for row in rows_of(corpus, range(100))) == {1: 90, 2: 10}
    assert corpus.epochs(100) == {"a": 0.09, "b": 2.0}


@pytest.mark.parametrize("ranks", [1, 3, 7])
def test_validation_counts_every_token_once_on_any_rank_count(corpus, documents, ranks):
    settings = {"data.train": corpus, "data.val": corpus, "data.seq_len": 8, "data.batch_size": 7}
    config, opened, shares = config_of(settings), corpus_of(settings), []
    for rank in range(ranks):
        data = Data(World(rank, mesh=Mesh(shard=ranks)), Inputs(config), opened)
        shares.append(list(data.val_batches()))
        data.close()
    targets = torch.cat([batch.targets.flatten() for step in zip(*shares, strict=True) for batch in step])
    assert targets[targets != -100].tolist() == tokens_of(documents)[1:]


def test_unpacked_rows_mask_only_the_padding(corpus, documents):
    with assembled(configure({"data.train": corpus, "data.pack": False})) as run:
        (batch,) = step = run.data.batches(np.arange(len(documents)))
    found = [[id for id in row if id != -100] for row in batch.targets.tolist()]
    assert sorted(found) == sorted(tokens_of([text])[1:17] for text in documents)
    assert step.targets == sum(map(len, found))


@given(st.lists(st.tuples(st.lists(st.sampled_from("abcd"), min_size=1, unique=True), st.integers(1, 30)), max_size=5))
def test_through_changes_of_the_mix_each_source_is_read_in_its_own_order(changes):
    mix = DataMix([MixSource(name, name, 1, number) for number, name in enumerate("abcd")])
    position = 0
    read = {name: [] for name in "abcd"}
    for names, rows in changes:
        sources = [MixSource(name, name, 1 + number * rows, number) for number, name in enumerate(names)]
        mix = mix.followed_by(DataMix(sources), position)
        for number, index in map(mix.place, range(position, position + rows)):
            read[names[number]].append((mix.sources[number].shuffle, index))
        position += rows
    for shuffle, own in enumerate(read.values()):
        assert own == [(shuffle, index) for index in range(len(own))]
