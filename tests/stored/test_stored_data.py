"""What each format version wrote must open for good. The folders beside this file are never rewritten."""

import shutil
from pathlib import Path

import pytest

from skerry.cli import main
from tests.command import events
from tests.diloco.fleet import Fleet

UNBROKEN = [5.55158, 5.54807, 5.52824, 5.5385, 5.5243, 5.52024, 5.48013, 5.47534]


@pytest.mark.slow
def test_a_format_1_run_with_results_in_flight_resumes_from_its_token_store(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "copy"))
    with Fleet(tmp_path) as fleet:
        assert main(["train", "run/config.toml", "--run.stop_after", "8", "--diloco.coordinator", fleet.address]) == 0
    assert [step["loss"] for step in events("run", "step")] == pytest.approx(UNBROKEN, abs=1e-3)
    assert main(["export", "run/checkpoints/step-5", "--out", "exported"]) == 0
