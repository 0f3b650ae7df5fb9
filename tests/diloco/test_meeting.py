"""Islands as threads, with the real protocol, objects and folder."""

import json
import re
import threading
import time

import numpy as np
import pytest

from skerry import InputError
from skerry.cli import main
from skerry.diloco.transport import lane_files
from skerry.errors import Unavailable
from skerry.storage.bucket import Bucket
from tests.command import TINY, flags, wait_for
from tests.diloco import threads
from tests.diloco.test_reference import digests
from tests.diloco.threads import Hub, Sites, train_on

STEADY = {"diloco.pacing": False}


def assert_same_weights(first, second):
    for name, values in first.weights.items():
        assert np.array_equal(values, second.weights[name]), name


def trained(island):
    return [row for step in island.steps for row in step]


@pytest.mark.parametrize(
    ("names", "settings"),
    [
        ("abc", {"diloco.fragments": 2, "diloco.delay": 3}),
        ("ab", {"diloco.codec": "none", "diloco.delay": 1}),
        ("abcd", {"diloco.codec": "bf16", "diloco.fragments": 2}),
        ("ab", {"diloco.codec": "int8", "diloco.delay": 4}),
        ("ab", {"diloco.codec": "int4", "diloco.delay_rule": "zeroband", "diloco.delay": 4}),
        ("abc", {"diloco.codec": "topk", "diloco.outer": "adam", "diloco.fragments": 2}),
    ],
)
@pytest.mark.slow
def test_a_replay_gives_the_islands_bits(tmp_path, capsys, names, settings):
    with Sites(tmp_path, settings | STEADY) as sites:
        islands = sites.run(names)
        newcomer = sites.train("newcomer")
    for island in islands.values():
        assert digests(island) == digests(islands["a"])
        assert_same_weights(island, newcomer)
    assert main(["verify", str(sites.folder)]) == 0
    assert islands["a"].rounds[-1]["digest"] in capsys.readouterr().out


def test_a_lone_island_resumes_exactly(tmp_path):
    settings = {"diloco.fragments": 2, "diloco.delay": 3, "run.steps": 14}
    with Sites(tmp_path / "whole", settings) as sites:
        whole = sites.train("a")
    with Sites(tmp_path, settings) as sites:
        parts = [sites.train("a", folder=tmp_path, stop_at=stop) for stop in (1, 5, 10, None)]
    assert [row for part in parts for row in trained(part)] == trained(whole)
    assert_same_weights(parts[-1], whole)


@pytest.mark.parametrize("second", ["day", "night"])
def test_sites_that_never_overlap_lose_no_step(tmp_path, second):
    """The second has no checkpoint, even where it has the first one's name."""
    with Sites(tmp_path, {"diloco.delay": 2, "run.steps": 16}) as sites:
        night = sites.train("night", stop_at=5)
        day = sites.train(second)
    assert sorted(row for rows in sites.merged_rows().values() for row in rows) == sorted(trained(night) + trained(day))
    assert day.rounds[-1]["step"] == 16


@pytest.mark.slow
def test_a_slow_island_offers_the_steps_that_it_has_taken(tmp_path):
    settings = {"diloco.inner_steps": 10, "run.steps": 40, "diloco.min_islands": 2, "diloco.grace": 60}
    with Sites(tmp_path, settings | {"diloco.stall_timeout": 60}) as sites:
        fast = sites.start("fast", STEADY, after_step=lambda step: time.sleep(0.05))
        slow = sites.start("slow", after_step=lambda step: time.sleep(0.4))
        fast, slow = fast.result(60), slow.result(60)
    assert sites.merged_rows() == {"fast": trained(fast), "slow": trained(slow)}
    assert 4 <= len(slow.steps) < len(fast.steps) / 2
    assert_same_weights(fast, slow)


@pytest.mark.parametrize("names", ["ab", "abcd"], ids=["whole", "shares"])
def test_an_update_that_is_not_finite_is_left_out_and_its_island_stays(tmp_path, monkeypatch, caplog, names):
    faults = [np.nan]

    def spoil_once(weights, rows):
        train_on(weights, rows)
        if len(rows) == 2 and faults:
            weights["model.norm.weight"][0] = faults.pop()

    monkeypatch.setattr(threads, "train_on", spoil_once)
    with Sites(tmp_path, {"diloco.codec": "int8", "diloco.fragments": 1}) as sites:
        islands = sites.run(names)
    assert [list(merge.refused) for merge in sites.merges()] == [["b"], [], []]
    assert "b's update is left out, as it is not finite" in caplog.text
    assert "too late" not in caplog.text
    assert_same_weights(islands["a"], islands["b"])


@pytest.mark.slow
def test_without_pacing_a_joiner_is_waited_for_only_from_its_second_round():
    joiners = []

    def let_one_join(step):
        if step == 6:
            joiners.append(hub.start("late", after_step=lambda step: time.sleep(0.5)))
            wait_for(lambda: len(hub.records()[-1].members) == 2)

    with Hub({"diloco.min_islands": 1}) as hub:
        first = hub.train("first", after_step=let_one_join)
        assert_same_weights(first, joiners[0].result(60))
    joined, following = (event["members"]["late"]["tokens"] for event in first.rounds[1:])
    assert joined < following == first.rounds[2]["members"]["first"]["tokens"]


@pytest.mark.slow
def test_a_late_island_is_left_out_and_goes_on_from_the_global_weights(tmp_path, caplog):
    is_back = threading.Event()

    def hold_up(step):
        if step == 2:
            assert is_back.wait(60)

    def let_it_back(step):
        if step == 10:
            is_back.set()
            wait_for(lambda: len(sites.records()[-1].members) == 2)

    with Sites(tmp_path, {"run.steps": 20, "diloco.min_islands": 2}) as sites:
        prompt = sites.start("prompt", {"diloco.grace": 2}, after_step=let_it_back)
        late = sites.start("late", after_step=hold_up)
        prompt, late = prompt.result(60), late.result(60)
    assert [event["islands"] for event in prompt.rounds[:3]] == [["prompt"], ["prompt"], ["late", "prompt"]]
    assert set(late.steps[0]) <= {row for rows in sites.merged_rows().values() for row in rows}
    assert "too late" in caplog.text
    assert_same_weights(prompt, late)


@pytest.mark.slow
def test_lost_replies_and_throttling_change_nothing(tmp_path, monkeypatch):
    with Sites(tmp_path / "calm", STEADY) as sites:
        calm = sites.run("ab")
    failed = set()

    def failing_once(name, takes_effect):
        method = getattr(Bucket, name)

        def request(self, key, *arguments):
            if key.startswith("probes/") or (name, key) in failed:
                return method(self, key, *arguments)
            failed.add((name, key))
            if takes_effect:
                method(self, key, *arguments)
            raise Unavailable("503 Slow Down")

        monkeypatch.setattr(Bucket, name, request)

    for name, takes_effect in {"create": True, "put": False, "get": False, "get_range": False}.items():
        failing_once(name, takes_effect)
    with Sites(tmp_path, STEADY) as sites:
        assert digests(sites.run("ab")["b"]) == digests(calm["a"])
    assert {("create", "run"), ("create", f"{sites.path('').name}/log/2")} <= failed


def test_a_joiner_with_the_first_weights_downloads_none(tmp_path, monkeypatch):
    monkeypatch.setattr(lane_files, "read_lane", None)
    with Sites(tmp_path) as sites:
        first = sites.train("a")
        assert_same_weights(sites.train("b"), first)


def test_settings_are_refused_by_name_and_a_stale_site_cannot_undo_an_extension(tmp_path, caplog):
    with Sites(tmp_path) as sites:
        sites.train("a", folder=tmp_path)
        with pytest.raises(InputError, match=r"diloco.outer_lr is 0.5 here, but 0.7 in the run"):
            sites.train("b", {"diloco.outer_lr": 0.5})
        extended = sites.train("b", {"run.steps": 20, "optim.lr": 0.01}, stop_at=16)
        assert extended.rounds[-1]["step"] == 16
        assert "optim.lr is 0.01 here and 0.003 there" in caplog.text
        with pytest.raises(InputError, match=r"run.steps is 12 here, but 20"):
            sites.train("c")


@pytest.mark.slow
def test_a_second_island_of_one_name_is_refused(tmp_path):
    with Sites(tmp_path, {"diloco.stall_timeout": 2, "diloco.min_islands": 2}) as sites:
        first = sites.start("a")
        wait_for(sites.records)
        with pytest.raises(InputError, match="another island is called 'a'"):
            sites.train("a", {"run.dir": tmp_path})
        sites.train("b")
        assert first.result(60).rounds[-1]["step"] == 12


def test_a_checkpoint_of_another_run_is_refused(tmp_path):
    with Sites(tmp_path / "one") as sites:
        sites.train("a", folder=tmp_path, stop_at=4)
    with Sites(tmp_path / "two") as sites:
        sites.train("b", stop_at=4)
        with pytest.raises(InputError, match="checkpoint is of run"):
            sites.train("a", folder=tmp_path)


def test_a_coordinators_run_moves_into_a_store_with_the_work_that_it_had_not_merged(tmp_path):
    settings = {"diloco.delay": 1}
    with Hub(settings) as hub:
        whole = hub.run("ab")
    with Hub(settings) as hub:
        hub.run("ab", folder=tmp_path, stop_at=6)
    with Sites(tmp_path, settings | STEADY) as sites:
        moved = sites.run("ab", folder=tmp_path)
    assert digests(moved["a"]) == digests(whole["a"])[1:]


@pytest.mark.parametrize("names", ["abc", "abcde"])
def test_plan_foresees_a_rounds_requests_and_bytes(tmp_path, monkeypatch, capsys, names):
    made = {"put": [], "create": [], "get_range": []}
    for name, calls in made.items():
        method = getattr(Bucket, name)
        monkeypatch.setattr(Bucket, name, lambda *words, m=method, c=calls: (c.append(words[1:]), m(*words))[1])
    count = len(names)
    with Sites(tmp_path, STEADY | {"diloco.codec": "none"}) as sites:
        sites.run(names)
        assert main(["plan", "--json", "--islands", str(count), *flags(TINY | sites.settings)]) == 0
    planned = json.loads(capsys.readouterr().out)["round"]

    def of_a_round(name, pattern):
        return [words for words in made[name] if re.search(pattern, words[0])]

    writes = of_a_round("put", "(updates|offers)/1/") + of_a_round("create", f"due/1|means/1/|log/{count + 1}")
    listings = count if count > 3 else 0
    assert count * (planned["requests"]["writes"] - 1) < len(writes) + listings <= count * planned["requests"]["writes"]
    sent = sum(len(body) for _, body in of_a_round("put", "updates/1/") + of_a_round("create", "means/1/"))
    assert sent / count == pytest.approx(planned["bytes_sent"], rel=0.01)
    received = sum(stop - start for _, start, stop in of_a_round("get_range", "(updates|means)/1/"))
    assert received / count == pytest.approx(planned["bytes_received"], rel=0.01)


@pytest.mark.slow
def test_a_waiting_island_makes_about_one_request_a_second(tmp_path, monkeypatch):
    monkeypatch.setattr("skerry.diloco.transport.store._FREE_PAUSES", 1.0)  # As in a bucket.
    requests = []
    for name in ("get", "put", "create", "sizes"):
        method = getattr(Bucket, name)
        monkeypatch.setattr(Bucket, name, lambda *words, method=method: (requests.append(words[0]), method(*words))[1])
    go_on = threading.Event()
    with Sites(tmp_path, STEADY | {"diloco.min_islands": 3}) as sites:
        islands = [sites.start(name, after_step=lambda step: go_on.wait(60)) for name in "bc"]
        islands.append(sites.start("a"))
        wait_for(lambda: list(sites.folder.glob("*/offers/0/a")))
        time.sleep(4)
        requests.clear()
        time.sleep(10)
        busiest = max(map(requests.count, requests))  # Each island has a bucket of its own.
        go_on.set()
        for island in islands:
            island.result(60)
    assert busiest <= 14


@pytest.mark.slow
def test_over_500_rounds_the_updates_stay_level_and_snapshots_cost_a_quarter(tmp_path, monkeypatch, capsys):
    uploaded = {"snapshots": 0, "updates": 0}
    sizes = []
    put = Bucket.put

    def counted(self, key, body):
        kind = "snapshots" if key.startswith("origins") else key.split("/")[1]
        uploaded[kind] = uploaded.get(kind, 0) + len(body)
        put(self, key, body)

    def measure(step):
        if step % 10 == 0:
            stored = Bucket(str(sites.folder), 5).sizes()
            sizes.append(sum(size for key, size in stored.items() if not re.search("/(log|snapshots)/", key)))

    monkeypatch.setattr(Bucket, "put", counted)
    with Sites(tmp_path, STEADY | {"diloco.inner_steps": 1, "run.steps": 500, "diloco.min_islands": 2}) as sites:
        islands = [sites.start("a", after_step=measure), sites.start("b")]
        first, _ = (island.result(500) for island in islands)
        assert not sites.path("updates/0").exists()
        assert_same_weights(sites.train("newcomer"), first)
    assert max(sizes[35:]) < 1.1 * max(sizes[:30])
    assert uploaded["updates"] / 8 < uploaded["snapshots"] <= uploaded["updates"] / 4
    assert main(["verify", str(sites.folder)]) == 0
    assert first.rounds[-1]["digest"] in capsys.readouterr().out


def test_a_stopped_runs_outer_learning_rate_can_be_changed(tmp_path):
    with Sites(tmp_path, {"run.steps": 16}) as sites:
        sites.train("a", stop_at=4)
        sites.train("a", {"diloco.outer_lr": 0.6}, folder=tmp_path, stop_at=8)  # The founder, with no checkpoint.
        sites.train("a", {"diloco.outer_lr": 0.5}, folder=tmp_path, stop_at=12)
        with pytest.raises(InputError, match=r"outer_lr is 0\.7 here, but 0\.5"):
            sites.train("a")
        sites.train("b", {"diloco.outer_lr": 0.4, "diloco.join": True})
    assert [merge.outer_step.lr for merge in sites.merges()] == [0.7, 0.6, 0.5, 0.4]
