"""Which state a coordinator's run goes on from, after restarts, rollbacks and other runs."""

import shutil
import threading
import time

import numpy as np
import pytest

from skerry import InputError, RunError, ranges
from skerry.checkpoint.format.lineage import Abandoned
from skerry.diloco.resume import as_plain
from skerry.run.sync import Solo
from skerry.storage.bucket import Bucket
from tests.command import wait_for
from tests.diloco.test_meeting import assert_same_weights
from tests.diloco.test_reference import digests, merged_rows
from tests.diloco.threads import Hub, Sites, checkpoint_of
from tests.ranks import configure

LONG = {"run.steps": 40}
BATCHES = {"a": {"data.batch_size": 1}, "b": {"data.batch_size": 2}}
ALONE = {"diloco.min_islands": 1}


def healings(island):
    return [event for event in island.events if event.get("change") == "healed"]


def one_after_another(hub, names, folder, stop_at=None, went_back_at=None):
    """Each starts once the one before it is waiting in the log."""
    started = {}
    for name in names:
        before = hub.records()[-1:]
        options = {"folder": folder, "stop_at": stop_at, "went_back_at": (went_back_at or {}).get(name, 0)}
        started[name] = hub.start(name, BATCHES[name], **options)
        wait_for(lambda: started[name].done() or hub.records()[-1:] not in ([], before))  # noqa: B023
    return {name: island.result(60) for name, island in started.items()}


@pytest.mark.parametrize("second", [{}, {"diloco.inner_steps": 6, "diloco.codec": "int8"}])
def test_a_new_run_follows_a_finished_one(second):
    with Hub() as hub:
        first = hub.run("ab")
        hub.settings |= second
        again = hub.run("ab")
    assert len(again["a"].steps) == 12
    assert (digests(again["a"]) == digests(first["a"])) == (not second)


@pytest.mark.parametrize(
    ("settings", "went_back", "steps"), [({}, False, 4), ({"optim.lr": 0.5}, False, 12), ({}, True, 12)]
)
def test_only_the_same_command_goes_on_with_a_run_whose_disks_are_lost(settings, went_back, steps):
    with Hub(ALONE) as hub:
        hub.train("a", stop_at=8)
        assert len(hub.train("a", settings, went_back_at=went_back * time.time()).steps) == steps


@pytest.mark.parametrize("order", ["ab", "ba"])
@pytest.mark.parametrize("has_checkpoint", [True, False])
@pytest.mark.slow
def test_a_new_log_begins_at_the_most_advanced_checkpoint(tmp_path, order, has_checkpoint):
    with Hub(LONG) as hub:
        hub.run("ab", folder=tmp_path, stop_at=8)
        ahead = hub.train("b", ALONE | BATCHES["b"], tmp_path, stop_at=20)
    if not has_checkpoint:
        (tmp_path / "a.json").unlink()
    with Hub(LONG) as hub:
        islands = one_after_another(hub, order, tmp_path, stop_at=28)
    assert all(np.array_equal(islands["a"].joined_with[name], own) for name, own in ahead.global_weights.items())
    assert [event["split"] for event in healings(islands["a"])] == [False]
    assert [island.state.abandoned for island in islands.values()] == [None, None]


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_the_others_follow_a_rollback_and_set_their_later_checkpoints_aside(tmp_path, order):
    with Hub(LONG) as hub:
        hub.run("ab", folder=tmp_path, stop_at=8)
        early = {path: path.read_bytes() for path in tmp_path.glob("a.*")}
        hub.run("ab", folder=tmp_path, stop_at=20)
        for path, content in early.items():
            path.write_bytes(content)
        islands = one_after_another(hub, order, tmp_path, stop_at=12, went_back_at={"a": time.time()})
    (healed,) = healings(islands["b"])
    assert (healed["split"], healed["shared_step"], healed["lost_tokens"]) == (True, 8, 12 * 3 * 16)
    assert islands["b"].state.abandoned == Abandoned(8, is_set_aside=True)
    assert islands["b"].rounds[-1]["rolled_back_at"]
    assert digests(islands["a"]) == digests(islands["b"])


def test_a_rollback_is_overruled_by_islands_that_have_trained_on(tmp_path):
    with Hub(LONG) as hub:
        hub.run("ab", folder=tmp_path, stop_at=8)
        went_back_at = time.time()
        hub.train("b", ALONE | BATCHES["b"], tmp_path, stop_at=20)
        late = hub.train("a", ALONE | BATCHES["a"], tmp_path, stop_at=24, went_back_at=went_back_at)
    assert [event["step"] for event in late.rounds] == [24]


def test_a_run_that_is_under_way_turns_another_runs_checkpoint_away(tmp_path):
    with Hub(LONG | ALONE) as hub:
        hub.train("b", folder=tmp_path, stop_at=4)
    with Hub(LONG | ALONE | {"diloco.stall_timeout": 1}) as hub:
        refused = []

        def meet_the_stranger(step):
            if step == 6:
                refused.append(hub.start("b", folder=tmp_path).exception(60))

        hub.train("a", after_step=meet_the_stranger, stop_at=8)
        assert isinstance(refused[0], InputError)
        assert "checkpoint is of run" in str(refused[0])
        assert hub.train("b", folder=tmp_path, stop_at=8).rounds[0]["step"] == 8  # Now no one is there.


def test_a_finished_island_hands_the_final_weights_to_one_that_missed_the_end(tmp_path):
    with Hub({"run.steps": 16}) as hub:
        hub.run("ab", folder=tmp_path, stop_at=8)
        finished = hub.train("a", ALONE | BATCHES["a"], tmp_path)
    with Hub({"run.steps": 16}) as hub:
        assert_same_weights(one_after_another(hub, "ba", tmp_path)["b"], finished)


def test_islands_found_a_lost_log_again_and_lose_no_step():
    with Hub() as hub:
        unbroken = hub.run("ab")
    with Hub() as hub:
        barrier = threading.Barrier(2, action=lambda: shutil.rmtree(hub.folder, ignore_errors=True))
        islands = hub.run("ab", after_step=lambda step: step == 6 and barrier.wait(60))
    assert digests(islands["a"]) == digests(unbroken["a"])


def test_a_record_that_was_written_after_the_store_lost_its_files_is_not_applied(tmp_path, monkeypatch):
    """Another island may have applied the record that had its number before."""
    create = Bucket.create

    def lose_all_first(bucket, key, body):
        if key.endswith("log/2"):
            sites.folder.rename(tmp_path / "lost")  # All at once, as the heartbeat goes on writing.
        return create(bucket, key, body)

    monkeypatch.setattr(Bucket, "create", lose_all_first)
    with Sites(tmp_path) as sites, pytest.raises(RunError, match="has been deleted"):
        sites.train("a", folder=tmp_path)
    assert checkpoint_of(tmp_path, "a").manifest.sync.diloco["latest"]["records"] == 2


@pytest.mark.parametrize("is_replaced", [False, True])
def test_an_island_whose_store_is_emptied_saves_and_harms_no_later_run(tmp_path, is_replaced):
    with Sites(tmp_path) as sites:
        later = {}

        def empty_the_store(step):
            if step == 6:
                sites.folder.rename(tmp_path / "lost")
                if is_replaced:
                    sites.train("a")
                    later.update({path: path.read_bytes() for path in sites.path("").rglob("*") if path.is_file()})

        with pytest.raises(RunError, match="holds another run" if is_replaced else "has been deleted"):
            sites.train("a", folder=tmp_path, after_step=empty_the_store)
    assert (tmp_path / "a.json").exists()
    assert later == {path: path.read_bytes() for path in later}


@pytest.mark.parametrize("stops", [(3, 7), (5, 10), (6, 13)])
@pytest.mark.slow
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
    alone = Solo(configure({"run.steps": 40}), None, as_plain(island.state.record))
    rows = merged_rows(island.rounds)
    while not alone.done:
        rows += alone.rows().tolist()
        alone.advance(0, 1.0)
    assert ranges.of_rows(sorted(rows)) == [(0, 8 * 3 + 30 * 4)]
