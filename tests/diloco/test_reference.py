"""The real code between islands, against a plain loop and against runs with no fault."""

import random
import threading
from functools import partial

import numpy as np
import pytest

from skerry.diloco.merge.codecs.interface import Codec
from skerry.diloco.merge.lanes import lanes_of
from skerry.diloco.merge.state import GlobalState
from tests.command import wait_for
from tests.diloco.threads import SPEC, Hub, checkpoint_of, drawn, train_on


def as_lane(weights, lane):
    values = np.concatenate([weights[name].ravel() for name, _ in lane.pieces])
    return np.pad(values, (0, lane.length - len(values)))


def add_to_lane(weights, lane, change):
    for name, box in lane.pieces:
        weights[name] += change[: box.numel].reshape(box.shape)
        change = change[box.numel :]


def int4(values):
    """Whole multiples of a seventh of each block's largest value, which is rounded up to 8 bits."""
    blocks = values.reshape(-1, 64)
    fraction, exponent = np.frexp(np.maximum(np.abs(blocks).max(1, keepdims=True) / 7, 1e-30))
    step = np.ldexp(np.ceil(fraction * 256) / 256, exponent)
    return (np.rint(blocks * (1 / step)) * step).ravel()


def entropy(values):
    """Whole multiples of twice each block's RMS, which is rounded to a quarter of a power of two."""
    blocks = np.pad(values, (0, -len(values) % 128)).reshape(-1, 128)
    wanted = np.minimum(2 * np.sqrt((blocks**2).mean(1, keepdims=True)), 1.5 * np.abs(blocks).max(1, keepdims=True))
    step = 2 ** (np.rint(4 * np.log2(np.maximum(wanted, 1e-12))) / 4)
    return (np.rint(blocks / step) * step).ravel()[: len(values)]


def plain_diloco(islands, quantise, fragments, delay, has_buffer=False):
    """The global weights by lane, after 12 steps in rounds of 4, on the rows that `islands` trained on."""
    lanes = lanes_of(SPEC)
    local = {name: drawn(0) for name in islands}
    shared = [as_lane(drawn(0), lane) for lane in lanes]
    momenta = [np.zeros_like(values) for values in shared]
    errors = {name: [np.zeros_like(values) for values in shared] for name in islands}
    batches = {name: len(island.steps[0]) for name, island in islands.items()}
    shares = {name: np.float32(batch / sum(batches.values())) for name, batch in batches.items()}
    landings = []

    def merge(lane, step):
        sent = {name: as_lane(local[name], lane) for name in islands}
        mean = 0
        residuals = {}
        for name in islands:
            update = shared[lane.index] - sent[name] + errors[name][lane.index]
            residuals[name] = update - quantise(update)
            mean = mean + quantise(update) * shares[name]
        if len(islands) >= {int4: 4, entropy: 7}.get(quantise, np.inf):  # With shares, the mean is rounded again.
            mean = int4(mean)
        for name, residual in residuals.items():
            if has_buffer:
                errors[name][lane.index] = residual
            else:
                sent[name] += residual
        momenta[lane.index] = np.float32(0.6) * momenta[lane.index] + mean
        shared[lane.index] = shared[lane.index] - np.float32(0.7) * (mean + np.float32(0.6) * momenta[lane.index])
        landings.append((min(step + delay, 12), lane, sent))

    def land(step):
        while landings and landings[0][0] <= step:
            _, lane, sent = landings.pop(0)
            for name in islands:
                add_to_lane(local[name], lane, shared[lane.index] - sent[name])

    for step in range(1, 13):
        for name, island in islands.items():
            train_on(local[name], island.steps[step - 1])
        land(step)
        for lane in lanes:
            due_within_round = (lane.slot % fragments + 1) * 4 // fragments
            if step % 4 == due_within_round % 4 or step == 12:  # At the end, every fragment is sent once more.
                merge(lane, step)
        land(step)
    return np.concatenate(shared)


def distance(island, expected):
    found = np.concatenate([as_lane(island.weights, lane) for lane in lanes_of(SPEC)])
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def exact(values):
    return values


def digests(island):
    return [event["digest"] for event in island.rounds]


@pytest.mark.parametrize(
    ("names", "fragments", "delay"),
    [("ab", 1, 0), ("abc", 1, 2), ("abc", 2, 1), ("abcd", 2, 3), pytest.param("abcdefg", 2, 1, marks=pytest.mark.slow)],
)
@pytest.mark.parametrize(("codec", "has_buffer"), [(None, False), ("int4", False), ("int4", True)])
@pytest.mark.slow
def test_a_lossy_codec_matches_a_plain_loop(names, fragments, delay, codec, has_buffer, monkeypatch):
    monkeypatch.setattr(Codec, "needs_buffer", lambda codec, resets: has_buffer)
    settings = {"diloco.fragments": fragments, "diloco.delay": delay}
    with Hub(settings | {"diloco.codec": codec}) as hub:
        islands = hub.run(names)
    quantise = int4 if codec else entropy
    expected = plain_diloco(islands, quantise, fragments, delay, has_buffer)
    for island in islands.values():
        assert distance(island, expected) < 1e-3
        assert digests(island) == digests(islands["a"])
    # The tolerance tells the codec from none, and one place for the residual from the other.
    assert distance(islands["a"], plain_diloco(islands, quantise, fragments, delay, not has_buffer)) > 5e-3
    assert distance(islands["a"], plain_diloco(islands, exact, fragments, delay)) > 1e-2


def merged_rows(rounds):
    spans = [span for event in rounds for own in event["members"].values() for span in own.get("rows", [])]
    return [row for span in spans for row in range(*span)]


def test_other_fragments_on_resume_start_the_rounds_afresh_from_the_global_weights(tmp_path):
    with Hub({"run.steps": 20}) as hub:
        before = hub.run("ab", folder=tmp_path, stop_at=8)
        at_eight = checkpoint_of(tmp_path, "a")
        shared = {name: at_eight.weights(name).numpy() for name in SPEC.shapes()}
        hub.run("ab", folder=tmp_path, stop_at=10)  # These two steps are never merged.
    with Hub({"run.steps": 20, "diloco.inner_steps": 6, "diloco.fragments": 2}) as hub:
        after = hub.run("ab", folder=tmp_path)
    for name, values in shared.items():
        assert np.array_equal(after["b"].joined_with[name], values)
    rounds = before["a"].rounds + after["a"].rounds
    assert [(event["round"], event["step"]) for event in rounds] == [(1, 4), (2, 8), (3, 14), (4, 20)]
    assert len(set(merged_rows(rounds))) == len(merged_rows(rounds)) == 20 * 3
    assert rounds[-1]["run_tokens"] == 20 * 3 * 16
    assert digests(after["a"]) == digests(after["b"])


@pytest.mark.slow  # An island that reads the log before the other is back in it waits out `stall_timeout`.
def test_other_inner_steps_on_resume_hold_from_the_next_merge_and_lose_no_step(tmp_path):
    with Hub({"run.steps": 20}) as hub:
        before = hub.run("ab", folder=tmp_path, stop_at=10)
        hub.settings["diloco.inner_steps"] = 6
        after = hub.run("ab", folder=tmp_path)
    rounds = before["a"].rounds + after["a"].rounds
    assert [(event["round"], event["step"]) for event in rounds] == [(1, 4), (2, 8), (3, 12), (4, 18), (5, 20)]
    assert len(before["a"].steps + after["a"].steps) == 20
    assert digests(after["a"]) == digests(after["b"])


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_islands_that_die_and_join_at_any_step_share_one_history(seed):
    chance = random.Random(seed)
    fragments, delay = chance.choice([(1, 0), (2, 1), (2, 4)])
    dies_at, joins_at = chance.randint(1, 20), chance.randint(1, 20)
    with Hub({"run.steps": 40, "diloco.fragments": fragments, "diloco.delay": delay}) as hub:
        joiners = []

        def start_joiner(step):
            if step >= joins_at and not joiners:
                joiners.append(hub.start("d", {"diloco.min_islands": 1}))
                wait_for(lambda: "d" in hub.records()[-1].after.members, timeout=60)

        three = {"diloco.min_islands": 3}
        start = partial(hub.start, settings=three, all_joined=threading.Barrier(3, timeout=60))
        started = [start("a", after_step=start_joiner), start("b")]
        start("c", stop_at=dies_at).result(60)
        islands = [island.result(60) for island in started]
        islands.append(joiners[0].result(60))
    history = {event["round"]: event["digest"] for event in islands[0].rounds}
    assert list(history) == list(range(1, 11))
    for island in islands:
        assert {event["round"]: event["digest"] for event in island.rounds}.items() <= history.items()
        assert all(np.array_equal(values, islands[0].weights[name]) for name, values in island.weights.items())
    assert any("d" in event["islands"] for event in islands[0].rounds)
    assert len(set(merged_rows(islands[0].rounds))) == len(merged_rows(islands[0].rounds))


@pytest.mark.parametrize(("momentum", "expected"), [(None, [1.0, 1.0, 0.25]), (0.6, [1.0, 1.0, 1.0])])
def test_the_default_outer_momentum_follows_the_inner_rate(monkeypatch, momentum, expected):
    steps = []
    commit = GlobalState.commit

    def noted(state, results, *own):
        steps.extend(result.step for index, result in results.items() if index == 0)
        return commit(state, results, *own)

    monkeypatch.setattr(GlobalState, "commit", noted)
    with Hub({"diloco.outer_momentum": momentum}) as hub:
        hub.rate = lambda step: 1.0 if step < 8 else 0.25
        hub.run("a")
    assert [step.rescale for step in steps] == expected
