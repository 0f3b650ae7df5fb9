"""Splits, rollbacks, restarts and the end of a run, between real islands in memory."""

import time
from dataclasses import replace

import numpy as np
import pytest

import skerry
from skerry import ranges
from skerry.diloco.direct.catch_up import Download
from skerry.diloco.direct.decision import decide
from skerry.diloco.direct.network import FetchError
from skerry.diloco.plan import eras
from skerry.diloco.plan.messages import Header, Offer
from skerry.diloco.plan.planner import plan_turn
from skerry.diloco.resume import as_plain
from skerry.run.sync import Solo
from tests.diloco.memory import Hub
from tests.diloco.simulation import SIZE, settings, status
from tests.diloco.test_in_memory import merged_rows
from tests.ranks import configure

ALONE = {"diloco.min_islands": 1, "diloco.stall_timeout": 0.05}
TRAINED = {"run": "run", "founded": True, "ready": True}


def healings(island):
    return [event for event in island.events if event.get("change") == "healed"]


@pytest.mark.slow
def test_the_loser_of_a_split_says_what_it_lost_and_disowns_those_checkpoints(tmp_path):
    with Hub({"run.steps": 40}) as hub:
        hub.run("ab", folder=tmp_path, stop_at=8)
        hub.train("a", ALONE | {"data.batch_size": 1}, tmp_path, stop_at=24)
        hub.train("b", ALONE | {"data.batch_size": 2}, tmp_path, stop_at=20)
        islands = hub.run("ab", folder=tmp_path, stop_at=28)
    (healed,) = healings(islands["a"])
    assert (healed["split"], healed["shared_step"], healed["lost_tokens"], healed["step"]) == (True, 8, 16 * 16, 20)
    assert islands["a"].record["abandons_after"] == 8
    assert not healings(islands["b"])
    assert "abandons_after" not in islands["b"].record


def test_an_island_that_is_only_behind_has_lost_nothing(tmp_path):
    with Hub({"run.steps": 40}) as hub:
        hub.run("ab", folder=tmp_path, stop_at=8)
        hub.train("b", ALONE | {"data.batch_size": 2}, tmp_path, stop_at=20)
        islands = hub.run("ab", folder=tmp_path, stop_at=28)
    assert [event["split"] for event in healings(islands["a"])] == [False]
    assert "abandons_after" not in islands["a"].record


def test_histories_that_have_forgotten_their_fork_do_not_claim_a_later_one():
    def grown(header, name, count):
        for number in range(count):
            header = replace(header, eras=eras.continued(header, f"{name}{number}", f"{name}{number}"))
            header = replace(header, tokens=header.tokens + 10, merged_at=[header.step + 1])
        return header

    shared = grown(Header([]), "shared", 3)
    assert eras.fork(grown(shared, "a", 2), grown(shared, "b", 5)) == eras.Fork(tokens=30, step=3)
    assert eras.fork(shared, grown(shared, "b", 2 * eras.KEPT)) is None


def test_a_rollback_beats_more_tokens_unless_the_others_have_trained_on():
    back = status("a", **TRAINED, tokens=100, digest="early", rolls_back_at=50.0)
    ahead = status("b", **TRAINED, tokens=900, digest="late", merged_time=40.0)
    assert decide([back, ahead]).winner.name == "a"
    assert decide([back, replace(ahead, merged_time=60.0)]).winner.name == "b"
    assert decide([back, replace(ahead, live=True)]).winner.name == "b"


def test_other_settings_give_another_digest_and_another_plan_id():
    def founding(lr):
        return plan_turn(Header(["0:"]), [status(name, settings=settings(outer_lr=lr)) for name in "ab"], SIZE)

    fast, slow = founding(0.9), founding(0.1)
    assert fast.id != slow.id
    assert fast.after.digest != slow.after.digest
    # The same quorum, whose members hold headers that differ.
    offering = [status(name, offer=Offer(name, 4, 8, 8, 4, 1.0)) for name in "ab"]
    assert plan_turn(fast.after, offering, SIZE).id != plan_turn(slow.after, offering, SIZE).id


def test_a_finished_island_hands_the_final_weights_to_one_that_missed_the_end(tmp_path):
    with Hub({"run.steps": 16}) as hub:
        hub.run("ab", folder=tmp_path, stop_at=8)
        finished = hub.train("a", ALONE | {"data.batch_size": 1}, tmp_path)
        late = hub.run("ab", folder=tmp_path)["b"]
    assert all(np.array_equal(late.weights[name], values) for name, values in finished.weights.items())


def test_an_island_that_waits_for_those_who_may_have_finished_gives_up(tmp_path):
    with Hub({"run.steps": 16}) as hub:
        hub.run("ab", folder=tmp_path, stop_at=8, after_step=lambda step: time.sleep(0.002))
        with pytest.raises(skerry.RunError, match="could have finished without it"):
            hub.train("b", {"data.batch_size": 2, "diloco.coordinator_timeout": 0.3}, tmp_path)


def test_a_download_reports_an_error_once_and_then_tries_again(monkeypatch):
    outcomes = [FetchError("a:1", "unavailable"), Header([], run="run")]

    def catch_up(self):
        if isinstance(outcome := outcomes.pop(0), FetchError):
            raise outcome
        return outcome

    monkeypatch.setattr(Download, "_catch_up", catch_up)
    monkeypatch.setattr("skerry.diloco.direct.catch_up.probe", lambda *arguments: None)
    download = Download(type("State", (), {"states": {}}), None, 0, 0, None)
    assert download.advance([status("a")], 10)
    assert download.take_error().address == "a:1"
    assert download.advance([status("a")], 10)
    assert (download.take_error(), download.reached.run) == (None, "run")


@pytest.mark.parametrize("stops", [(3, 7), (5, 10), (6, 13)])
def test_the_ledger_has_every_row_whenever_the_islands_stopped(tmp_path, stops):
    rounds = []
    with Hub({"run.steps": 20, "diloco.fragments": 2, "diloco.delay": 3}) as hub:
        for stop in (*stops, None):
            rounds += hub.run("ab", folder=tmp_path, stop_at=stop)["a"].rounds
    assert [event["round"] for event in rounds] == [1, 2, 3, 4, 5]
    assert (
        len(set(merged_rows(rounds))) * 16 == len(merged_rows(rounds)) * 16 == rounds[-1]["run_tokens"] == 20 * 3 * 16
    )


def test_a_plain_run_trains_on_the_rows_that_islands_had_only_leased(tmp_path):
    with Hub({"run.steps": 40}) as hub:
        island = hub.run("ab", folder=tmp_path, stop_at=10)["a"]
    alone = Solo(configure({"run.steps": 40}), None, as_plain(island.record))
    rows = merged_rows(island.rounds)
    while not alone.done:
        rows += alone.rows().tolist()
        alone.advance(0, 1.0)
    assert ranges.of_rows(sorted(rows)) == [(0, 8 * 3 + 30 * 4)]
