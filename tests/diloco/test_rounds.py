"""The round that a run chooses for itself, and what happens when it changes."""

import logging
import threading
import time
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from skerry.config.diloco import DilocoConfig
from skerry.diloco.log import defaults
from skerry.diloco.log.defaults import Company, ModelSize
from skerry.diloco.log.fragments import LaneSize, fragments_of
from skerry.diloco.log.records import Link, Speed
from skerry.diloco.merge.footprint import model_size
from skerry.diloco.transport.costs import totals
from skerry.run.step import Stepper
from skerry.text import size_of
from tests.command import events, wait_for
from tests.diloco.fleet import Fleet
from tests.diloco.threads import SPEC, Hub, Sites, drawn, train_on

UNSET = dict.fromkeys(["diloco.inner_steps", "diloco.outer_lr", "diloco.outer_momentum"])
SIZE = ModelSize([LaneSize(slot, 100) for slot in range(24)], {"entropy": 10**7, "int4": 3 * 10**7}, 1)
FAST = Speed(1, Link(1e10, 1e10, 0.0), step_seconds=1.0)


def chosen(steps, tokens=(1,) * 4, speed=FAST, use_muon=True, before=None, **diloco):
    company = Company([speed] * len(tokens), tokens, speed.step_seconds, use_muon, some_pace=False)
    return defaults.choose(DilocoConfig(**diloco), SIZE, steps, company, before)


def test_the_round_follows_the_runs_length_and_the_number_of_islands():
    assert [chosen(steps).inner_steps for steps in (30, 720, 2880, 10**6)] == [1, 5, 20, 50]
    assert [chosen(2880, (1,) * count).inner_steps for count in (1, 2, 8, 32)] == [28, 28, 14, 7]


@pytest.mark.parametrize(
    "speed",
    [
        replace(FAST, link=Link(1e5, 1e9, 0.0)),
        replace(FAST, link=Link(1e9, 3e5, 0.0)),
        replace(FAST, link=Link(1e10, 1e10, 10.0)),
        replace(FAST, merge_seconds=100.0),
    ],
    ids=["uplink", "downlink", "latency", "host"],
)
def test_the_round_grows_until_its_merges_fit_in_it(speed):
    own = chosen(100_000, speed=speed)
    assert 100 <= own.fragments * own.exchange_s <= own.inner_steps < 135
    assert own.exchange_s <= own.delay
    assert defaults.inner_steps_to_keep_up(own) is None

    # A short run rather waits, and so does one whose round is set.
    for waits, inner_steps in ((chosen(320, speed=speed), 20), (chosen(100_000, speed=speed, inner_steps=30), 30)):
        assert waits.inner_steps == inner_steps
        assert defaults.inner_steps_to_keep_up(waits) > 100


def test_the_first_round_is_short_unless_it_is_set():
    untimed = replace(FAST, step_seconds=None)
    assert [chosen(10**6, speed=untimed, inner_steps=own).inner_steps for own in (None, 30)] == [5, 30]


def test_the_round_does_not_follow_small_changes():
    before = chosen(780)
    assert [chosen(steps, before=before).inner_steps for steps in (700, 800, 900, 1440)] == [5, 5, 5, 10]


def test_on_a_slow_link_the_round_follows_a_lasting_change_of_speed_and_no_swing():
    def rounds(step_times):
        own, lengths = None, []
        for seconds in step_times:
            own = chosen(100_000, speed=replace(FAST, link=Link(1e5, 1e9, 0.0), step_seconds=seconds), before=own)
            lengths.append(own.inner_steps)
        return lengths

    assert len(set(rounds([1.0, *[0.7, 1.3] * 20]))) == 1
    assert rounds([1.0, *[0.5] * 20])[-1] == pytest.approx(rounds([0.5])[0], rel=0.12)


def test_a_delay_that_is_set_fits_in_the_round():
    assert [(own.inner_steps, own.delay) for own in (chosen(100, delay=7), chosen(7200, delay=7))] == [(7, 7), (50, 7)]
    assert chosen(7200, delay=7, delay_rule="zeroband").inner_steps == 7


def test_the_outer_step_goes_by_the_islands_that_count():
    def outer(tokens, **options):
        own = chosen(720, tokens, **options)
        return own.outer_lr, own.outer_momentum, own.outer_embedding_scale

    assert [outer((1,) * count) for count in (1, 4, 32)] == [(0.8, 0.45, 1), (1.1, 0.6, 2), (1.1, 0.7, 2.83)]
    assert outer((8, 1)) == (0.84, 0.47, 1.1)
    assert outer((1,) * 4, use_muon=False) == (1, 0, 2)


@given(st.lists(st.integers(0, 30), min_size=1, max_size=40), st.data())
def test_every_fragment_has_a_lane(slots, data):
    count = data.draw(st.integers(1, len(slots)))
    assert set(fragments_of(tuple(slots), count)) == set(range(count))


@pytest.fixture
def restless(monkeypatch):
    """Every record changes the round."""
    following = {None: 4, 4: 12, 12: 1, 1: 6, 6: 4}
    monkeypatch.setattr(defaults, "_inner_steps", lambda *words: following[words[-1] and words[-1].inner_steps])


@pytest.mark.parametrize(("fragments", "delay"), [(1, 0), (1, 5), (1, 12), (2, 12), (3, 2), (4, 9), (4, 12)])
def test_a_lone_island_with_a_plain_mean_trains_as_without_merges_however_its_rounds_change(
    tmp_path, restless, fragments, delay
):
    plain = {"diloco.outer": "sgd", "diloco.codec": "none", "run.steps": 50}
    with Sites(tmp_path, UNSET | plain | {"diloco.fragments": fragments, "diloco.delay": delay}) as sites:
        island = sites.train("a", {"data.batch_size": 1})
    assert island.steps == [[row] for row in range(50)]
    assert [event["round"] for event in island.rounds] == list(range(1, len(island.rounds) + 1))
    expected = drawn(0)
    for rows in island.steps:
        train_on(expected, rows)
    for name, values in expected.items():
        np.testing.assert_allclose(island.weights[name], values, atol=1e-5)


def test_the_outer_momentum_keeps_its_size_for_each_step_when_the_round_changes(restless):
    with Hub(UNSET | {"diloco.codec": "none", "run.steps": 35, "diloco.outer_embedding_scale": 1}) as hub:
        islands = hub.run("ab")
        merges = hub.merges()
    ends = [event["step"] for event in islands["a"].rounds]
    assert ends == [12, 13, 19, 23, 35]

    shared = drawn(0)
    momenta = dict.fromkeys(shared, 0.0)
    steps_before = 12
    for (start, end), merge in zip(pairwise([0, *ends]), merges, strict=True):
        local = {name: {key: values.copy() for key, values in shared.items()} for name in islands}
        for name, island in islands.items():
            for rows in island.steps[start:end]:
                train_on(local[name], rows)
        lr, momentum = merge.outer_step.lr, merge.outer_step.momentum
        for key in shared:
            mean = shared[key] - (local["a"][key] + 2 * local["b"][key]) / 3
            momenta[key] = momentum * min(3, (end - start) / steps_before) * momenta[key] + mean
            own_lr = lr if mean.ndim > 1 else lr * round((1 - momentum) / lr, 2)
            shared[key] = shared[key] - own_lr * (mean + momentum * momenta[key])
        steps_before = end - start
    assert momentum > 0.5
    for island in islands.values():
        for key, values in shared.items():
            np.testing.assert_allclose(island.weights[key], values, atol=1e-5)


@pytest.mark.parametrize("stop_at", [5, 14, 17])
def test_a_run_whose_rounds_change_resumes_to_the_same_bits(tmp_path, restless, stop_at):
    settings = UNSET | {"run.steps": 40, "diloco.fragments": 2, "diloco.delay": 3}
    with Hub(settings) as hub:
        whole = hub.run("ab")
    with Hub(settings) as hub:
        hub.run("ab", folder=tmp_path, stop_at=stop_at)
        resumed = hub.run("ab", folder=tmp_path)
    assert resumed["a"].rounds[-1]["digest"] == whole["a"].rounds[-1]["digest"]


def test_the_round_changes_as_islands_come_and_go(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(defaults, "_ROUNDS", 5)
    caplog.set_level(logging.INFO, "skerry")
    with Sites(tmp_path, UNSET | {"run.steps": 80, "diloco.pacing": False}) as sites:
        guests = []

        def invite(step):
            if step == 10:
                guests.extend(sites.start(name, stop_at=40) for name in "bcd")
                wait_for(lambda: len(sites.records()[-1].members) == 4, timeout=60)

        host = sites.train("a", after_step=invite)
        for guest in guests:
            guest.result(60)
        sites.merged_rows()
    in_force = {event["step"]: event["inner_steps"] for event in host.events if event["event"] == "settings"}
    assert (in_force[0], in_force[5], in_force[16]) == (5, 11, 8)
    assert in_force[max(in_force)] == 11
    assert [event["step"] for event in host.rounds][:4] == [5, 16, 24, 32]
    assert "In the rest of the run, each of 4 islands uploads about" in caplog.text


def test_a_run_sends_about_what_it_has_foreseen():
    with Hub(UNSET | {"run.steps": 60}) as hub:
        island = hub.run("ab")["a"]
        in_force = hub.records()[-1].after.in_force
    foreseen = totals(in_force, model_size(DilocoConfig(), SPEC).update_bytes, 60)
    assert foreseen.rounds == len(island.rounds) == 60
    assert sum(event["bytes_sent"] for event in island.rounds) == pytest.approx(foreseen.uploaded, rel=0.3)


def test_the_first_forecast_is_not_for_the_short_first_round(caplog):
    caplog.set_level(logging.INFO, "skerry")
    with Hub(UNSET | {"run.steps": 10_000, "diloco.min_islands": 1}) as hub:
        hub.train("a", stop_at=10)
        in_force = hub.records()[-1].after.in_force
    foreseen = totals(in_force, model_size(DilocoConfig(), SPEC).update_bytes, 10_000)
    assert foreseen.rounds == 200
    [told] = [line for line in caplog.messages if "In the rest of the run" in line]
    assert f"uploads about {size_of(foreseen.uploaded)}," in told


@pytest.mark.slow
@pytest.mark.parametrize("delay", [0, 3])
def test_with_pacing_some_island_takes_each_of_the_runs_steps_however_their_speeds_swing(tmp_path, delay):
    def swinging(slow_rounds):
        return lambda step: time.sleep(0.06 if step // 10 % 2 == slow_rounds else 0.02)

    settings = {"run.steps": 60, "diloco.inner_steps": 10, "diloco.delay": delay, "diloco.min_islands": 2}
    with Sites(tmp_path, settings | {"diloco.pacing": True, "diloco.fragments": 1}) as sites:
        started = [sites.start(name, after_step=swinging(turn)) for turn, name in enumerate("ab")]
        first, _ = [island.result(60) for island in started]
    steps = [
        sorted(own["tokens"] // (own["batch"] * own["seq_len"]) for own in event["members"].values())
        for event in first.rounds
    ]
    assert [most for _, most in steps] == [10] * 6
    assert min(fewest for fewest, _ in steps) < 10


@pytest.mark.slow
def test_an_island_is_not_taken_for_faster_because_the_others_leave_it_their_cores(tmp_path):
    training = set()

    def on_shared_cores(name):
        def after_step(step):
            training.add(name)
            slow_start = 4 if name != "a" and step <= 32 else 1
            for _ in range(4 * slow_start):
                time.sleep(0.002 * len(training))
            training.remove(name)

        return after_step

    settings = {"run.steps": 192, "diloco.inner_steps": 32, "diloco.delay": 0, "diloco.min_islands": 4}
    with Sites(tmp_path, settings | {"diloco.pacing": True, "diloco.fragments": 1}) as sites:
        started = [sites.start(name, after_step=on_shared_cores(name)) for name in "abcd"]
        first, *_ = [island.result(90) for island in started]
    fewest = [
        min(own["tokens"] // (own["batch"] * own["seq_len"]) for own in event["members"].values())
        for event in first.rounds
    ]
    assert min(fewest) < 16
    assert max(fewest[-2:]) > 24


@pytest.mark.slow
def test_a_paced_island_goes_on_when_the_fastest_hangs(tmp_path):
    has_ended = threading.Event()
    settings = {"run.steps": 40, "diloco.inner_steps": 10, "diloco.min_islands": 2, "diloco.grace": 1}
    with Sites(tmp_path, settings | {"diloco.pacing": True, "diloco.delay": 0}) as sites:
        quick = sites.start("quick", after_step=lambda step: has_ended.wait(60 if step == 25 else 0.01))
        slow = sites.start("slow", after_step=lambda step: time.sleep(0.05)).result(50)
        has_ended.set()
        quick.result(60)
    assert [event["islands"] for event in slow.rounds] == [["quick", "slow"]] * 2 + [["slow"]] * 2
    assert slow.rounds[2]["members"]["slow"]["tokens"] < slow.rounds[3]["members"]["slow"]["tokens"]


def slow_first_step():
    """As if it compiled."""
    step = Stepper.step
    pauses = iter([1.5])
    Stepper.step = lambda *arguments: (time.sleep(next(pauses, 0.02)), step(*arguments))[1]


@pytest.mark.slow
def test_islands_that_start_one_by_one_on_the_defaults_lose_no_merge(tmp_path):
    settings = UNSET | {"data.train": "builtin", "data.val_fraction": 0, "model.vocab_size": None, "run.steps": 150}
    with Fleet(tmp_path, settings, store=tmp_path / "store") as fleet:
        for count, name in enumerate("abc", 1):
            fleet.start(name, before=slow_first_step)
            fleet.await_round(*"abc"[:count])
        fleet.wait(*"abc")
        fleet.assert_one_history(*"abc")
    members = [own for event in fleet.rounds("a") for own in event["members"].values()]
    assert not [own for own in members if "left_out" in own]
    assert max(own.get("step_s") or 0 for own in members) < 1.5
    assert not any(events(tmp_path / name, "rollback") for name in "abc")
