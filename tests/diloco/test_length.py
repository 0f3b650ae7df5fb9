"""A run is as long as was asked, in merged rows, whoever is slow, late, gone or new."""

import time

import pytest

from skerry.cli import main
from tests.diloco.test_meeting import assert_same_weights, trained
from tests.diloco.threads import Sites

EPOCHS = {"run.steps": None, "run.epochs": 2, "diloco.grace": 60}
OVERLAPS = [
    {},
    {"diloco.delay": 3},
    {"diloco.delay": 3, "diloco.fragments": 2},
    {"diloco.delay": 4, "diloco.fragments": 2},
]


def assert_read(sites, budget, most_batch):
    rows = sorted(row for own in sites.merged_rows().values() for row in own)
    assert rows == list(range(len(rows)))
    assert 0 <= len(rows) - budget < most_batch


@pytest.mark.parametrize("overlap", OVERLAPS)
@pytest.mark.parametrize("rows", [4, 41])
def test_islands_that_start_together_share_the_epochs(tmp_path, overlap, rows):
    with Sites(tmp_path, EPOCHS | overlap | {"diloco.pacing": False}) as sites:
        islands = sites.run("abc", rows_per_epoch=rows)
    assert_read(sites, 2 * rows, 3)
    assert {name: trained(own) for name, own in islands.items() if own.steps} == {
        name: own for name, own in sites.merged_rows().items() if own
    }
    assert_same_weights(islands["a"], islands["c"])


@pytest.mark.slow
@pytest.mark.parametrize("overlap", OVERLAPS)
@pytest.mark.parametrize("length", [{}, {"run.epochs": None, "run.tokens": 300 * 16}], ids=["epochs", "tokens"])
def test_a_slow_island_a_late_one_and_one_that_leaves_change_no_length(tmp_path, overlap, length):
    started = {}

    def start_others(step):
        time.sleep(0.01)
        if step >= 6 and not started:
            started["slow"] = sites.start("slow", rows_per_epoch=150, after_step=lambda step: time.sleep(0.05))
            started["brief"] = sites.start("brief", {"data.batch_size": 3}, rows_per_epoch=150, stop_at=step + 12)

    with Sites(tmp_path, EPOCHS | overlap | length) as sites:
        first = sites.train("first", rows_per_epoch=150, after_step=start_others)
        assert_same_weights(first, started["slow"].result(60))
    assert_read(sites, 300, 4)


@pytest.mark.slow
def test_a_quick_island_with_an_eighth_of_the_batch_takes_no_steps_from_the_other(tmp_path):
    with Sites(tmp_path, {"run.steps": 24, "diloco.min_islands": 2}) as sites:
        small = sites.start("small", {"data.batch_size": 1})
        large = sites.train("large", {"data.batch_size": 8}, after_step=lambda step: time.sleep(0.05))
        assert_same_weights(large, small.result(60))
    assert len(sites.merged_rows()["large"]) == 24 * 8


def test_the_last_rows_reach_every_fragment(tmp_path):
    with Sites(tmp_path, EPOCHS | {"diloco.fragments": 2}) as sites:
        sites.train("a", rows_per_epoch=12)
    has_rows = [bool(merge.contributions["a"].rows) for merge in sites.merges()]
    last = max(number for number, own in enumerate(has_rows) if own)
    assert {merge.fragment for merge in sites.merges()[last:] if merge.updates} == {0, 1}


def private_rows(sites):
    merged = [item for merge in sites.merges() for item in merge.contributions.items()]
    return {name: [own.tokens // 16 for island, own in merged if island == name] for name in ("large", "small")}


def test_private_data_is_read_for_the_epochs_asked_and_throughout_the_run(tmp_path):
    with Sites(tmp_path, EPOCHS | {"diloco.min_islands": 2, "diloco.join": True, "diloco.pacing": False}) as sites:
        large = sites.start("large", data="large", rows_per_epoch=80)
        assert sites.train("small", data="small", rows_per_epoch=20).lacking is large.result(60).lacking is None
    assert private_rows(sites) == {"large": [16] * 10, "small": [4] * 10}


def test_a_run_waits_for_a_site_whose_own_data_is_unread(tmp_path):
    with Sites(tmp_path, EPOCHS | {"diloco.join": True}) as sites:
        sites.train("small", data="small", rows_per_epoch=20, stop_at=3)
        assert "waits for small" in sites.train("large", data="large", rows_per_epoch=80).lacking
        assert main(["expel", str(sites.folder), "small"]) == 0
        assert sites.train("large", data="large", rows_per_epoch=80).lacking is None
        assert main(["expel", str(sites.folder), "small", "--undo"]) == 0
        small = sites.train("small", data="small", rows_per_epoch=20)
        large = sites.train("large", data="large", rows_per_epoch=80)
    assert small.lacking is large.lacking is None
    assert_same_weights(small, large)
    assert {name: sum(rows) for name, rows in private_rows(sites).items()} == {"large": 160, "small": 40}


@pytest.mark.parametrize("names", ["aaaaa", "abcde"])
def test_short_jobs_on_fresh_disks_each_add_their_own_steps(tmp_path, names):
    with Sites(tmp_path, {"diloco.inner_steps": 10, "run.steps": 14}) as sites:
        jobs = [sites.train(name, stop_at=3 * number) for number, name in enumerate(names, 1)]
    assert [len(job.steps) for job in jobs] == [3, 3, 3, 3, 2]
    assert [row for job in jobs for row in trained(job)] == list(range(14 * 4))
    assert_read(sites, 14 * 4, 1)
