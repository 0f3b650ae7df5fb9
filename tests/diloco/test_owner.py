"""The owner's commands, and the past that the store keeps for them. The islands are threads."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

from skerry import InputError, RunError
from skerry.checkpoint.format.lineage import Abandoned
from skerry.cli import main
from skerry.cli.stores import open_store
from skerry.diloco.log import retention
from skerry.diloco.log.reading import Reader
from skerry.diloco.log.records import BestState
from tests.command import wait_for
from tests.diloco.test_meeting import assert_same_weights
from tests.diloco.test_trust import flip
from tests.diloco.threads import Sites

LONG = {"run.steps": 40}


def command(sites, name, *words, status=0):
    assert main([name, str(sites.folder), *map(str, words)]) == status


def assert_exports(sites, weights, *words):
    out = sites.folder.parent / f"export-{len(list(sites.folder.parent.iterdir()))}"
    command(sites, "export", "--out", out, *words)
    exported = load_file(out / "model.safetensors")
    assert all(np.array_equal(exported[name], own) for name, own in weights.items())


@pytest.mark.parametrize("settings", [{}, {"diloco.fragments": 2, "diloco.delay": 1}])
def test_a_rollback_restores_the_weights_and_the_rows_and_can_be_undone(tmp_path, settings):
    with Sites(tmp_path, LONG | settings) as sites:
        early = sites.train("a", folder=tmp_path, stop_at=8)
        late = sites.train("a", folder=tmp_path, stop_at=20)
        assert_exports(sites, early.global_weights, "--step", 9)
        command(sites, "rollback", "--to", 9)
        assert_exports(sites, early.global_weights)
        command(sites, "rollback", "--to", 4)
        command(sites, "rollback", "--to", 20)
        assert_exports(sites, late.global_weights)
        command(sites, "rollback", "--to", 8)

        again = sites.train("a", folder=tmp_path)
        assert_same_weights(sites.train("newcomer"), again)
    assert all(np.array_equal(again.joined_with[name], own) for name, own in early.global_weights.items())
    assert again.steps[0] == late.steps[0]
    assert [event["round"] for event in again.rounds] == list(range(3, 11))
    assert again.state.abandoned == Abandoned(8, is_set_aside=True)
    command(sites, "verify")


def test_running_islands_follow_a_rollback(tmp_path):
    def roll_back(step):
        if step == 14 and not done:
            done.append(command(sites, "rollback", "--to", 4))

    done = []
    with Sites(tmp_path, LONG | {"diloco.min_islands": 2, "diloco.pacing": False}) as sites:
        other = sites.start("b")
        first = sites.train("a", after_step=roll_back)
        assert_same_weights(first, other.result(60))
    for island in (first, other.result()):
        assert [event["step"] for event in island.events if event["event"] == "rollback"] == [4]
    assert first.rounds[-1]["step"] == 40


def test_an_expelled_island_saves_and_stays_out_until_that_is_undone(tmp_path):
    with Sites(tmp_path, LONG) as sites:

        def expel(step):
            if step == 6:
                wait_for(sites.path("islands/a").exists)
                command(sites, "expel", "a")

        for after_step in (expel, lambda step: None):
            with pytest.raises(InputError, match="has expelled a"):
                sites.train("a", folder=tmp_path, after_step=after_step)
        assert (tmp_path / "a.json").exists()
        assert sites.merged_rows() == {"a": list(range(16))}
        command(sites, "expel", "nobody", status=2)
        command(sites, "expel", "a", "--undo")
        sites.train("a", folder=tmp_path)
    assert sites.merged_rows() == {"a": list(range(160))}


def test_a_stop_reaches_an_island_that_waits_and_holds_no_later_start_back(tmp_path):
    with Sites(tmp_path, {"diloco.min_islands": 2}) as sites:
        waiting = sites.start("a")
        wait_for(sites.records)
        command(sites, "stop")
        assert waiting.result(60).steps == []
        assert len(sites.train("a", {"diloco.min_islands": 1}).steps) == 12


def note_validation(sites, record, loss, rewards):
    store = open_store(str(sites.folder))
    header = sites.records()[record].after
    found = BestState(header.records, header.step, loss, 9, rewards)
    store.run_steps(retention.note_validation(Reader(), store.run(), header, found))


@pytest.mark.slow
def test_the_store_keeps_the_best_state_and_a_few_old_ones_and_names_what_it_lacks(tmp_path, capsys):
    with Sites(tmp_path, {"diloco.inner_steps": 1, "run.steps": 120, "diloco.codec": "none"}) as sites:
        sites.train("a", folder=tmp_path, stop_at=5)
        note_validation(sites, -1, -10.0, "rewards that the run then gives up")
        best = sites.train("a", folder=tmp_path, stop_at=21)
        for loss, record in ((2.0, 10), (1.0, -1), (3.0, -2)):
            note_validation(sites, record, loss, "its rewards")
        sites.train("a", folder=tmp_path)
    assert len(list(sites.path("snapshots").iterdir())) <= 6
    assert len(list(sites.path("updates").iterdir())) <= 3 * 8
    assert_exports(sites, best.global_weights, "--best")
    capsys.readouterr()
    command(sites, "status", "--json")
    assert json.loads(capsys.readouterr().out)["best_step"] == 21
    command(sites, "export", "--step", 5, "--out", tmp_path / "best before")

    command(sites, "rollback", "--to", 10, status=2)
    kept = capsys.readouterr().err.partition("It has those of steps ")[2].rstrip(".\n").split(", ")
    assert len(kept) >= 4
    for span in kept[:-1]:
        command(sites, "export", "--step", span.split()[-1], "--out", tmp_path / span)
    command(sites, "rollback", "--to", 21)
    assert_exports(sites, best.global_weights)


@given(st.integers(1, 300))
def test_older_snapshots_stay_few_and_spread_over_the_run(count):
    kept = []
    for step in range(1, count + 1):
        kept = retention.thinned([*kept, step], now=step + 2)
    assert len(kept) == min(3, count)
    assert count < 8 or (kept[0] < 0.8 * count < kept[-1] + 2)


@pytest.mark.slow
@pytest.mark.parametrize("damage", ["gap", "record", "snapshot"])
def test_every_reader_goes_round_damage_that_it_need_not_pass(tmp_path, capsys, damage):
    with Sites(tmp_path, {"diloco.inner_steps": 1, "run.steps": 30, "diloco.codec": "none"}) as sites:
        sites.train("old", folder=tmp_path, stop_at=2)
        first = sites.train("a")
        if damage == "snapshot":
            flip(next(max(sites.path("snapshots").iterdir(), key=lambda path: int(path.name)).glob("0-*")))
        else:
            flip(sites.path("log/4")) if damage == "record" else sites.path("log/4").unlink()
        assert_exports(sites, first.weights)
        assert_same_weights(sites.train("newcomer"), first)
        assert_same_weights(sites.train("old", folder=tmp_path), first)
    command(sites, "verify", status=1)


def test_a_gap_that_cannot_be_passed_is_named_and_a_rollback_gets_past_it(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("skerry.diloco.log.follower.LONGEST_PAUSE", 0.01)
    with Sites(tmp_path) as sites:
        sites.train("a")
        sites.path("log/2").unlink()
        for words, status in ((["verify"], 1), (["export", "--out", tmp_path / "model"], 1), (["status"], 0)):
            command(sites, *words, status=status)
            assert "log/2 is missing" in "".join(capsys.readouterr())
        with pytest.raises(RunError, match=r"log/2 is missing.*skerry rollback"):
            sites.train("b")
        assert not sites.path("log/2").exists()
        command(sites, "rollback", "--to", 4)
        assert len(sites.train("b").steps) == 8
    command(sites, "verify")
