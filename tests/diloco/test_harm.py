"""One bad site costs only its own work. The islands are threads, and a loss is a function of their weights."""

from dataclasses import replace

import numpy as np
import pytest

from skerry.diloco.audit import Checks
from skerry.diloco.log import weighing
from skerry.diloco.log.header import Header
from skerry.diloco.log.records import Offer, Rollback, StoredOffer, StoredUpdate
from skerry.diloco.merge import state
from skerry.errors import Diverged
from skerry.run.probe import is_noise
from tests.diloco import threads
from tests.diloco.test_decisions import member
from tests.diloco.test_meeting import assert_same_weights
from tests.diloco.threads import Sites, train_on

STEADY = {"diloco.pacing": False, "diloco.fragments": 1, "run.steps": 24}
TENSOR = "model.norm.weight"


def checks(is_noise=False):
    """Ordinary training keeps this loss near 2."""

    def of(island):
        def loss():
            return 2 + float(np.abs(island.weights[TENSOR]).mean()) / 10

        return Checks(loss, 6.0, lambda: True, lambda: False, lambda: None, is_noise)

    return of


def together(sites, **options):
    """Futures by name. Each island has one more row a step than the one before, by which a test can tell them."""
    settings = {"diloco.min_islands": len(options)}
    return {
        name: sites.start(name, settings | {"data.batch_size": batch}, checks=own)
        for batch, (name, own) in enumerate(options.items(), 1)
    }


def ruin_training(monkeypatch, batch, steps=range(1000)):
    taken = iter(range(1000))

    def train(weights, rows):
        train_on(weights, rows)
        if len(rows) == batch and next(taken) in steps:
            weights[TENSOR] += 500

    monkeypatch.setattr(threads, "train_on", train)


def change_updates(monkeypatch, factor, lies):
    """Of the island with the batch of 2, which marks its weights by training."""
    encode_update = state.encode_update

    def train(weights, rows):
        train_on(weights, rows)
        for values in weights.values():
            values.flat[0] = len(rows)

    def encode(codec, weights, sent, error):
        honest = encode_update(codec, weights, sent, error)
        changed = encode_update(codec, weights, weights - np.float32(factor) * (weights - sent), error)
        return honest if sent[0] != 2 else changed._replace(squared_norm=honest.squared_norm) if lies else changed

    monkeypatch.setattr(threads, "train_on", train)
    monkeypatch.setattr(state, "encode_update", encode)


FAULTS = {
    "raised its own loss": lambda monkeypatch: ruin_training(monkeypatch, batch=2),
    "the opposite of what it has trained": lambda monkeypatch: change_updates(monkeypatch, -1, lies=False),
    "its data is noise": lambda monkeypatch: None,
}


@pytest.mark.parametrize("reason", FAULTS)
def test_an_island_at_fault_is_named_told_why_and_stops(tmp_path, monkeypatch, reason):
    FAULTS[reason](monkeypatch)
    with Sites(tmp_path, STEADY) as sites:
        islands = together(sites, good=checks(), bad=checks(is_noise="noise" in reason))
        good = islands["good"].result(60)
        with pytest.raises(Diverged, match=f"3 merges in a row.*{reason}"):
            islands["bad"].result(60)
    assert list(sites.merged_rows()) == ["good"]
    assert len(good.steps) == 24
    assert all(reason in event["members"]["bad"]["left_out"] for event in good.rounds[:3])


@pytest.mark.parametrize("codec", ["entropy", "int4"])
def test_a_reader_measures_an_update_and_does_not_take_its_islands_word(tmp_path, monkeypatch, codec):
    change_updates(monkeypatch, 100, lies=True)
    with Sites(tmp_path, STEADY | {"diloco.codec": codec, "run.steps": 4}) as sites:
        islands = together(sites, good=checks(), bad=checks())
        assert_same_weights(*(island.result(60) for island in islands.values()))
    (merge,) = sites.merges()
    assert list(merge.updates) == ["good"]
    assert "its norm is at least" in merge.refused["bad"]


def test_a_lone_islands_ruined_rounds_count_for_nothing(tmp_path, monkeypatch):
    ruin_training(monkeypatch, batch=4, steps={5})
    with Sites(tmp_path, STEADY) as sites:
        island = sites.train("a", checks=checks())
    assert len(island.steps) == 24 + 4
    assert sites.merged_rows() == {"a": list(range(24 * 4))}


@pytest.mark.parametrize("steps", [4, 12], ids=["the last merge", "an earlier one"])
@pytest.mark.parametrize("delay", [0, 2])
def test_a_merge_that_harms_the_model_is_undone(tmp_path, monkeypatch, steps, delay):
    """The island that does it checks nothing, so its update is merged."""
    ruin_training(monkeypatch, batch=2, steps={2})
    with Sites(tmp_path, STEADY | {"run.steps": steps, "diloco.delay": delay}) as sites:
        islands = together(sites, good=checks(), bad=None)
        good = islands["good"].result(60)
        islands["bad"].exception(60)
        newcomer = sites.train("newcomer")
    (undone,) = [record.change for record in sites.records() if isinstance(record.change, Rollback)]
    assert (undone.by_owner, undone.suspect) == (False, "bad")
    assert np.abs(good.weights[TENSOR]).max() < 10
    assert good.rounds[-1]["step"] == steps
    assert_same_weights(good, newcomer)


def test_merges_that_keep_harming_the_model_stop_the_run_at_a_sound_state(tmp_path):
    with Sites(tmp_path, STEADY | {"diloco.outer_lr": 500}) as sites, pytest.raises(Diverged, match="keep harming"):
        sites.train("a", checks=checks())
    assert sites.records()[-1].after.tokens == 0


def test_a_site_whose_data_the_run_turns_away_from_undoes_nothing(tmp_path):
    def ever_worse(island):
        return Checks(lambda: 2.0 + 2 * len(island.events), 6.0, lambda: True, lambda: False, lambda: None, False)

    with Sites(tmp_path, STEADY) as sites:
        islands = together(sites, large=checks(), small=ever_worse)
        assert_same_weights(*(island.result(60) for island in islands.values()))
    assert [sorted(merge.updates) for merge in sites.merges()] == [["large", "small"]] * 6


def weighed(norms, usual=None, gains=(0, 0, 0), lr_parts=(1, 1, 1), own_optimizer=""):
    """Each update's clip, or 0 if it is left out; and the usual norm from then on."""
    offers = {}
    for name, norm, gain, lr_part in zip("abc", norms, gains, lr_parts, strict=False):
        island = replace(member(name), has_own_optimizer=name in own_optimizer)
        offer = Offer(name, 4, 8, 8, 4, norm, gain=gain, lr_part=lr_part)
        offers[name] = StoredOffer(island, offer, StoredUpdate(name, "int4", []), [], [])
    found = weighing.weigh(Header([], merged_at=[0], usual_norms={0: usual} if usual else {}), offers)
    assert found.refused.keys() == offers.keys() - found.clips.keys()
    return [found.clips.get(name, 0) for name in offers], found.usual_norm


def test_an_update_is_too_large_only_beside_both_the_others_and_the_usual_one():
    assert weighed([1, 0.001], usual=1) == ([1, 1], 1)
    assert weighed([100, 100], usual=1) == ([1, 1], 100)
    assert weighed([100], usual=1) == ([1], 100)
    assert weighed([1, 1, 0.001]) == ([1, 1, 1], 1)
    assert weighed([1, 5], usual=1) == ([1, 0.8], 1)
    assert weighed([1, 5], usual=1, own_optimizer="b") == ([1, 0], 1)
    assert weighed([1, 100], usual=1) == ([1, 0], 1)
    assert weighed([1, 1, 100]) == ([1, 1, 0], 1)


def test_a_large_update_is_no_fault_after_a_warm_up_or_with_much_to_learn():
    assert weighed([1, 100], usual=1, lr_parts=[0.01, 1])[0] == [1, 1]
    assert weighed([1, 100], usual=1, gains=[0.1, 2])[0] == [1, 0.04]
    assert weighed([1, 100], usual=1, gains=[0.1, 2], own_optimizer="b")[0] == [1, 0]


def test_of_two_islands_in_their_first_merge_the_larger_update_is_not_simply_the_wrong_one():
    assert weighed([1, 100]) == ([1, 1], 0)
    assert weighed([1, 10], gains=[2, 2.2], own_optimizer="a") == ([1, 1], 0)
    assert weighed([1, 100], gains=[2, 2.2], own_optimizer="a") == ([1, 0], 1)
    assert weighed([1, 100], gains=[0.1, 2], own_optimizer="b") == ([1, 1], 100)
    assert weighed([1, 100], gains=[2, 2.2], own_optimizer="b") == ([1, 0], 1)
    assert weighed([1, 100], gains=[0.5, 0]) == ([1, 0], 1)
    assert weighed([1, 100], gains=[0.8, 2.2], lr_parts=[0.3, 1], own_optimizer="b") == ([1, 0], 1)
    assert weighed([1, 100], lr_parts=[0.01, 1]) == ([1, 1], 0)


def test_noise_is_told_from_text(documents):
    generator = np.random.default_rng(0)
    text = np.frombuffer(" ".join(documents).encode(), np.uint8)
    assert is_noise(text) is False
    assert is_noise(generator.permutation(np.tile(text, 4)))
    assert all(is_noise(generator.integers(0, vocabulary, 1 << 15)) for vocabulary in (300, 128_000))
