"""The built-in rewards, and users' own in their process."""

from contextlib import closing
from functools import partial

import pytest

from skerry import Config, InputError
from skerry.answers import Prompt
from skerry.cli import main
from skerry.objectives import built_in_rewards
from skerry.objectives.rewards import Answered, Scorer, fingerprint_of, rewards_of

GROUPS = [
    Answered(Prompt([1], "Tide?", {"depth": 4}, "line 1"), ["High.", "Low."], [[5, 6], [7]], [False, True]),
    Answered(
        Prompt([2], [{"role": "user", "content": "Wind?"}], {"port": "Wick"}, "line 7"), ["West."], [[8]], [False]
    ),
]


@pytest.mark.parametrize(
    ("name", "said", "answer", "expected"),
    [
        ("exact", " Wick\n", "Wick", True),
        ("exact", "<think>Leith?</think>Wick", "Wick", True),
        ("exact", "wick", "Wick", False),
        ("exact", "12", 12, True),
        ("exact", "Wick", None, None),
        ("number", "3 + 4 makes 7.", 7, True),
        ("number", "7, or maybe 8", "7", False),
        ("number", "It is $1,250.50.", "So 5 x 250.1 is\n#### 1250.5", True),
        ("number", "10-3", -3, False),
        ("number", "It is \N{MINUS SIGN}3", -3.0, True),
        ("number", "about .5", "0.50", True),
        ("number", "0.00001", 1e-5, True),
        ("number", "1,2,3", 3, True),
        ("number", "none", 0, False),
    ],
)
def test_a_built_in_reward_compares_with_the_rows_answer(name, said, answer, expected):
    as_messages = [{"role": "assistant", "content": said}]
    reward = partial(built_in_rewards.number, cut_off=[False] * 2) if name == "number" else built_in_rewards.exact
    assert reward([said, as_messages], [answer] * 2) == [expected] * 2


def test_an_answer_that_is_cut_off_has_no_last_number():
    group = Answered(Prompt([1], "Second of 8, 3, 5?", {"answer": 3}, "line 1"), ["8, 3"] * 2, [[5]] * 2, [True, False])
    with closing(Scorer(rewards_of(Config(objective={"rewards": "number"}).objective), 60)) as scorer:
        assert scorer.score([group], 0, 1)[0].scores == [0, 1]


def test_json_is_an_object_or_a_list_and_a_pattern_is_searched_for():
    texts = ['{"a": 1}', "```json\n[1]\n```", "7", '{"a": NaN}', "{'a': 1}", "[" * 100_000]
    assert built_in_rewards.json(texts) == [True, True, False, False, False, False]
    assert built_in_rewards.pattern("<think>.+</think>", ["a <think>\nb</think>", "b"]) == [True, False]


def test_the_flag_is_refused_if_it_comes_twice(capsys):
    assert main(["train", "--objective.rewards", "exact", "--objective.rewards=json"]) == 2
    assert "List the rewards with commas" in capsys.readouterr().err


def test_a_list_may_be_written_with_commas_and_a_pattern_keeps_its_own():
    rewards = Config(objective={"rewards": r"number, my/r.py:f,pattern:\d{1,3}"}).objective.rewards
    assert rewards == ["number", "my/r.py:f", r"pattern:\d{1,3}"]


@pytest.mark.parametrize(
    ("objective", "words"),
    [
        ({"rewards": "rewards.py"}, "a reward is FILE.py:FUNCTION"),
        ({"rewards": "pattern:("}, "regular expression is not valid"),
        ({"name": "grpo"}, "Set objective.rewards"),
        ({"rewards": "json", "group_size": 4}, "Set objective.name = 'grpo'"),
        ({"rewards": "json", "reward_weights": [1, 2]}, "one number for each of the 1"),
        ({"best_by": "reward"}, "needs objective.rewards"),
    ],
)
def test_keys_that_cannot_work_are_refused(objective, words):
    with pytest.raises(InputError, match=words):
        Config(objective=objective)


def rewards_in(path, source, **saving):
    path.write_text(source, **saving)
    return rewards_of(Config(objective={"rewards": f"{path}:score"}).objective)


def scored(tmp_path, source, timeout=60):
    with closing(Scorer(rewards_in(tmp_path / "mine.py", source), timeout)) as scorer:
        return scorer.score(GROUPS, step=3, steps=10)[0]


def test_a_file_has_one_fingerprint_wherever_and_however_it_is_saved(tmp_path):
    source = "def score(completions):\n    return [1]  # Café\n"
    plain = fingerprint_of(rewards_in(tmp_path / "a.py", source, encoding="utf-8"))
    assert fingerprint_of(rewards_in(tmp_path / "b.py", source + "\n", encoding="utf-8-sig", newline="\r\n")) == plain
    assert fingerprint_of(rewards_in(tmp_path / "c.py", source.replace("1", "2"), encoding="utf-8")) != plain
    with pytest.raises(InputError, match="is not in UTF-8"):
        rewards_in(tmp_path / "d.py", source, encoding="utf-16")


@pytest.mark.slow
def test_a_reward_is_called_as_trl_calls_it(tmp_path):
    (tmp_path / "beside.py").write_text("HALF = 0.5")
    source = """
import signal
from beside import HALF

async def score(prompts, completions, completion_ids, trainer_state, log_metric, log_extra, **columns):
    signal.signal(signal.SIGALRM, print)  # Only a main thread may.
    print("This does not get into the reply.")
    log_metric("step", trainer_state.global_step / trainer_state.max_steps)
    log_extra("seen", zip(prompts, completions, completion_ids, columns["depth"], columns["port"]))
    return [True, HALF, None]
"""
    verdicts = scored(tmp_path, source)
    assert (verdicts.scores, verdicts.metrics) == ([1, 0.5, None], {"step": 0.3})
    assert verdicts.notes["seen"] == [
        ["Tide?", "High.", [5, 6], 4, None],
        ["Tide?", "Low.", [7], 4, None],
        [[{"role": "user", "content": "Wind?"}], [{"role": "assistant", "content": "West."}], [8], None, "Wick"],
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("at_wick", "words"),
    [
        ("1 / 0", r"raised ZeroDivisionError at line 4 of \S+mine.py"),
        ("float('nan')", "returned nan, which is no finite number"),
        ("'1'", "returned '1'"),
        ("os._exit(3)", "ended its process"),
        ("re.match('(a+)+$', 'a' * 99 + 'b')", "did not return within objective.reward_timeout = 0.5 seconds"),
    ],
)
def test_one_that_fails_is_named_with_the_row(tmp_path, at_wick, words):
    source = f"import os, re\n\ndef score(port):\n    return [{at_wick} if own else 0 for own in port]"
    with pytest.raises(InputError, match=rf"the reward score {words}.* that of line 7 \('Wind\?'\)"):
        scored(tmp_path, source, timeout=0.5 if "match" in at_wick else 60)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("def score(completions): return 1", "not a list with a number for each of 2 completions"),
        ("def score(solution): return []", "takes `solution`, and the data has no such column.*depth, port"),
        ("def other(): pass", "is no function of .*, which has other"),
        ("import not_there", "raised ModuleNotFoundError at line 1"),
        ("def score(:", "raised SyntaxError"),
    ],
)
def test_one_that_cannot_be_called_says_why(tmp_path, source, words):
    with pytest.raises(InputError, match=words):
        scored(tmp_path, source)


@pytest.mark.slow
def test_one_that_fails_only_once_costs_nothing(tmp_path):
    source = "calls = []\ndef score(prompts):\n    calls.append(1)\n    return [1 / (len(calls) - 1)] * len(prompts)"
    assert scored(tmp_path, source).scores == [1, 1, 0.5]
