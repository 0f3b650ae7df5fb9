"""What each format version wrote must open for good. The folders beside this file are never rewritten."""

import json
import shutil
from pathlib import Path

import pytest

from skerry.checkpoint.load.checkpoint import open_checkpoint
from skerry.cli import main
from skerry.diloco.log import defaults
from skerry.diloco.transport.sealing import Sealer
from skerry.diloco.transport.secret import Credentials
from tests.command import events, flags
from tests.diloco.fleet import Fleet

UNBROKEN = [5.55158, 5.54807, 5.52824, 5.5385, 5.5243, 5.52024, 5.48013, 5.47534]
PLAIN = [3.47654, 3.45857, 3.47771, 3.45789, 3.45722, 3.44019, 3.48118, 3.46647, 3.46916, 3.44622]
ROLLED_BACK = [3.44062, 3.47929, 3.46518, 3.47763, 3.44835]
IN_A_STORE = [3.47619, 3.45958, 3.47821, 3.45732, 3.45741, 3.44066, 3.48225, 3.46812]
WITH_LORA = [6.15104, 6.06296, 6.04883, 6.38383, 6.31954, 6.31872]
PREFERENCES = [0.69315, 0.53898, 0.42804, 0.38131, 0.33601, 0.27394]
# The losses of the last steps, as each release went on from its own sample.
LOCAL = {
    "format-1": [3.46524, 3.45245, 3.47038, 3.48384, 3.45811, 3.46236],
    "format-3": [3.46944, 3.46606, 3.45085, 3.46852, 3.48256, 3.45977, 3.46156],
}
TWO_SITES = [3.49345, 3.47268, 3.46938]
FOUR_SITES = [3.47962, 3.46745]
# What that release chose for its samples, and so what their losses follow from.
OUTER_STEP_OF_FORMAT_3 = {"diloco.outer_lr": 0.9, "diloco.outer_momentum": 0.45, "diloco.outer_embedding_scale": 1.41}
BOTH = ["ahead", "behind"]
SECRET = "the secret of a stored sample"
SITES_DIGEST = "5ad3dc8f8c8ec1875bfb50756d82948e"
STORE_DIGEST = "9b9702ebc0ebd286b51e07f0945b9e61"
SHARES_DIGEST = "beb37b2b8c9efd9778c5c13a5eca0337"


@pytest.fixture
def enter(tmp_path, monkeypatch):
    return lambda name: monkeypatch.chdir(shutil.copytree(Path(__file__).with_name(name), tmp_path / "copy"))


def outer_step_of_format_3():
    defaults._outer = lambda *words, **options: defaults.Outer(*OUTER_STEP_OF_FORMAT_3.values())


def losses(run_dir):
    return [step["loss"] for step in events(run_dir, "step")]


@pytest.mark.slow
def test_a_format_1_run_is_rolled_back(enter):
    enter("format-1")
    assert main(["train", "plain", "--checkpoint.resume", "step-4", "--run.stop_after", "6"]) == 0
    assert open_checkpoint("plain").step == 6
    assert main(["train", "plain"]) == 0
    assert losses("plain")[10:] == pytest.approx(PLAIN[4:], abs=1e-4)


def test_a_finished_format_1_run_is_extended_and_keeps_its_model(enter):
    enter("format-1")
    assert main(["train", "plain", "--run.steps", "60", "--checkpoint.keep", "1"]) == 0
    rates = [step["lr"] for step in events("plain", "step")]
    assert rates[9:13] == pytest.approx([0.75e-3, 1.5e-3, 2.25e-3, 3e-3])
    assert json.loads(Path("plain/checkpoints/step-10/checkpoint.json").read_text())["format"] == 1


def test_a_format_2_run_follows_its_lineage_past_a_dead_checkpoint(enter):
    enter("format-2")
    assert open_checkpoint("plain").step == 5
    assert main(["train", "plain"]) == 0
    assert losses("plain")[9:] == pytest.approx(ROLLED_BACK, abs=1e-4)


def test_a_format_2_island_with_a_change_in_flight_goes_on_in_its_format_1_store(enter):
    enter("format-2")
    assert main(["train", "island"]) == 0
    assert losses("island") == pytest.approx(IN_A_STORE, abs=1e-3)
    assert main(["verify", "store"]) == 0


def test_a_format_1_store_replays_to_its_digest_and_is_joined(enter, capsys):
    enter("format-2")
    assert main(["verify", "store"]) == 0
    assert STORE_DIGEST in capsys.readouterr().out
    for command in (["status"], ["report"], ["export", "--out", "model"], ["join", "--compute.compile", "false"]):
        assert main([*command, "store"]) == 0
    assert events("runs/joined-store", "round")[-1]["step"] == 8


def test_a_format_3_adapter_goes_on_with_its_base_and_its_format_2_token_store(enter):
    enter("format-3")
    assert main(["export", "lora", "--base", "base", "--out", "merged"]) == 0
    assert main(["train", "lora"]) == 0
    assert losses("lora") == pytest.approx(WITH_LORA, abs=1e-4)


def test_an_encrypted_object_of_format_1_opens():
    sealed = bytes.fromhex("736b6572727901014dd8d9a1215c7265de025000f5bebcba82abba8e097c7ae26a72a4488f48818e74a56277")
    assert Sealer(Credentials(SECRET)).open("log/0", memoryview(sealed)) == b"format 1"


@pytest.mark.slow
def test_a_format_1_run_with_results_in_flight_resumes_from_its_token_store(tmp_path, enter):
    enter("format-1")
    with Fleet(tmp_path) as fleet:
        assert main(["train", "run/config.toml", "--run.stop_after", "8", "--diloco.coordinator", fleet.address]) == 0
    assert losses("run") == pytest.approx(UNBROKEN, abs=1e-3)
    assert main(["export", "run/checkpoints/step-5", "--out", "exported"]) == 0


@pytest.mark.slow
@pytest.mark.parametrize("sample", list(LOCAL))
def test_a_folder_of_direct_islands_goes_on_in_the_middle_of_a_round(enter, sample):
    enter(sample)
    assert main(["train", "local", *flags(OUTER_STEP_OF_FORMAT_3 if sample == "format-3" else {})]) == 0
    assert losses("local/island-1")[-len(LOCAL[sample]) :] == pytest.approx(LOCAL[sample], abs=1e-3)
    first, second = (events(f"local/island-{number}", "round") for number in (0, 1))
    assert [(own["digest"], own["run_tokens"]) for own in first] == [
        (own["digest"], own["run_tokens"]) for own in second
    ]
    assert first[-1]["run_tokens"] == 12 * 2 * 16


@pytest.mark.slow
def test_direct_islands_go_on_from_the_one_that_is_further_at_a_new_coordinator(tmp_path, enter):
    enter("format-3")
    with Fleet(tmp_path) as fleet:
        for name in ("behind", "ahead"):
            fleet.resume(name, Path("direct", name).resolve(), {"diloco.coordinator": fleet.address})
        fleet.wait("behind", "ahead")
    rounds = events("direct/ahead", "round")
    assert [(own["round"], own["islands"]) for own in rounds[1:]] == [(2, ["ahead"]), (3, BOTH), (4, BOTH)]
    assert events("direct/behind", "round")[-1]["digest"] == rounds[-1]["digest"]


@pytest.mark.slow
def test_two_sites_go_on_in_their_encrypted_store_of_format_1(tmp_path, enter, monkeypatch, capsys):
    enter("format-3")
    monkeypatch.setenv("SKERRY_SECRET", SECRET)
    assert main(["verify", "sites/store"]) == 0
    assert SITES_DIGEST in capsys.readouterr().out
    with Fleet(tmp_path, store=Path("sites/store").resolve()) as fleet:
        for name in "ab":
            fleet.resume(
                name,
                Path("sites", name).resolve(),
                {"diloco.store": fleet.settings["diloco.store"]},
                outer_step_of_format_3,
            )
        fleet.wait("a", "b")
    assert losses("sites/b")[-3:] == pytest.approx(TWO_SITES, abs=1e-4)
    assert main(["verify", "sites/store"]) == 0
    assert events("sites/a", "round")[-1]["digest"] in capsys.readouterr().out


@pytest.mark.slow
def test_four_islands_of_format_4_go_on_with_the_shares_in_their_store_of_format_2(enter, monkeypatch, capsys):
    enter("format-4")
    monkeypatch.setenv("SKERRY_SECRET", SECRET)
    assert main(["verify", "store"]) == 0
    assert SHARES_DIGEST in capsys.readouterr().out
    assert main(["export", "store", "--out", "model"]) == 0
    assert main(["train", "sites"]) == 0
    assert losses("sites/island-1")[-2:] == pytest.approx(FOUR_SITES, abs=1e-4)


def test_a_dpo_run_goes_on_with_its_reference_and_its_pairs_of_format_3(enter):
    enter("objectives")
    assert main(["train", "dpo"]) == 0
    assert losses("dpo") == pytest.approx(PREFERENCES, abs=1e-4)


@pytest.mark.slow
def test_a_grpo_run_goes_on_with_the_columns_of_its_prompts_of_format_3(enter):
    enter("objectives")
    assert main(["train", "grpo", "--objective.rewards", "rewards.py:berth"]) == 0
    assert [step["reward"] for step in events("grpo", "step")] == [1] * 6
