"""What counts as the collapse of a policy, on made-up rewards."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from skerry.answers import Outcome
from skerry.run.collapse import WINDOW, PolicyHealth

VOCAB_SIZE = 50_000


def outcome(rewards, entropy, prompts):
    best, worst = ({"reward": float(own)} for own in (max(rewards), min(rewards)))
    return Outcome(prompts, len(rewards), float(np.mean(rewards)), {}, 5.0, 0.0, 0.0, entropy, best, worst)


def judged(chances, entropies=None, prompts=8, seed=0, scale=1.0, shift=0.0):
    """The health after each step. A prompt's answers all succeed or all fail, which is the noisiest case."""
    chance = np.random.default_rng(seed)
    health = PolicyHealth("exact", sound_until=0)
    for step, (odds, entropy) in enumerate(zip(chances, entropies or [1.0] * len(chances), strict=True)):
        rewards = scale * (chance.random(prompts) < odds) + shift
        health.judge(step, outcome(rewards, entropy, prompts), VOCAB_SIZE)
        yield health


@given(st.floats(0.02, 0.98), st.sampled_from([1, 4, 8, 64]), st.integers(0, 1000))
def test_noise_around_a_steady_reward_never_lasts_long_enough_to_stop_a_run(odds, prompts, seed):
    assert max(health.sick_steps for health in judged([odds] * 300, prompts=prompts, seed=seed)) < 20


@given(st.floats(1e-3, 1e3), st.floats(-100, 100))
def test_a_fall_is_seen_on_any_scale_and_no_later_weights_count_as_sound(scale, shift):
    *_, health = judged([0.9] * 40 + [0.0] * 30, scale=scale, shift=shift)
    assert "the mean reward has fallen" in health.symptom
    assert health.sick_steps >= 30 - WINDOW
    assert 30 <= health.sound_until < 40


@given(st.integers(0, 1000))
def test_noise_that_earns_as_much_as_the_model_did_at_first_is_still_noise(seed):
    *_, health = judged([0.1] * 60, [1.0] * 10 + [math.log(VOCAB_SIZE)] * 50, prompts=16, seed=seed)
    assert health.sick_steps >= 50 - WINDOW


@pytest.mark.parametrize(
    ("chances", "entropy", "words"),
    [
        ([0.2] * 10 + [0.0] * 20, math.log(VOCAB_SIZE), "the answers are noise"),
        ([0.2] * 10 + [0.0] * 20, 0.001, "tries nothing new"),
        ([0.2] * 10 + [1.0] * 20, 0.001, None),
        ([1.0] * 30, 0.001, None),
    ],
)
def test_entropy_is_a_symptom_only_without_a_gain_in_reward(chances, entropy, words):
    *_, health = judged(chances, [1.0] * 10 + [entropy] * 20)
    assert health.symptom is None if words is None else words in health.symptom
