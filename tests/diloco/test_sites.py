"""Real processes and commands, on a folder and on an S3 server."""

import json
import os
import re
import shutil
import signal
from functools import partial

import psutil
import pytest
import torch
from safetensors.torch import load_file

from skerry.cli import main
from skerry.cli.stores import open_store
from skerry.diloco.overview import Mirror
from skerry.errors import Unavailable
from skerry.parallel.device import CPU_PRECISION
from skerry.report.page import read_runs
from skerry.report.serve import ReportServer
from skerry.storage import bucket as storage
from skerry.storage.bucket import Bucket
from tests.command import TINY, events, flags, hashes, skerry, wait_for
from tests.diloco.fleet import Fleet, slow_steps
from tests.diloco.test_merging import OUTER, PLAIN, global_weights, plain_diloco
from tests.ranks import assert_close

pytestmark = pytest.mark.slow
ENDLESS = {"run.steps": 100_000, "diloco.stall_timeout": 3, "checkpoint.every": 0}


def output_of(capsys, *words, status=0):
    capsys.readouterr()
    assert main(list(map(str, words))) == status
    return "".join(capsys.readouterr())


def test_two_sites_train_through_s3_and_anyone_can_watch_and_export(
    tmp_path, bucket, corpus, tokenizer_dir, monkeypatch, capsys
):
    monkeypatch.setenv("SKERRY_SECRET", "a secret of the run, for tests")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    output_of(capsys, "prepare", corpus, "--tokenizer", tokenizer_dir, "--out", f"{bucket}/data")
    url = f"{bucket}/my-run"
    settings = PLAIN | OUTER | {"data.train": f"{bucket}/data", "data.val": f"{bucket}/data", "diloco.delay": 2}
    together = {"diloco.min_islands": 2, "diloco.pacing": False}
    with Fleet(tmp_path, settings | together | {"data.val_tokens": 64}, store=url) as fleet:
        fleet.join("b", together | {"data.batch_size": 6, "parallel.nproc": 2})
        fleet.start("a")
        wait_for(lambda: any("/log/" in key for key in Bucket(url, 30).sizes()))
        assert all(own.status != psutil.CONN_LISTEN for own in fleet.islands["a"].net_connections())
        fleet.wait("a", "b")
        fleet.assert_one_history("a", "b")
    expected = plain_diloco(f"{bucket}/data", tmp_path / "a", {"a": 4, "b": 6}, delay=2)
    assert_close(global_weights(tmp_path / "b"), expected, 1e-5)

    status = json.loads(output_of(capsys, "status", url, "--json"))
    assert (status["step"], status["done"], status["tokens"]) == (12, True, 12 * 10 * 16)
    for member in status["members"]:
        last = events(tmp_path / member["island"], "step")[-1]
        assert (member["state"], member["loss"]) == ("finished", round(last["loss"], 4))
    assert fleet.rounds("a")[-1]["digest"] in output_of(capsys, "verify", url)

    output_of(capsys, "export", url, "--out", tmp_path / "model")
    exported = load_file(tmp_path / "model/model.safetensors")
    assert all(torch.equal(exported[name], own) for name, own in global_weights(tmp_path / "a").items())
    assert (tmp_path / "model/tokenizer.json").exists()
    loss = events(tmp_path / "a", "eval")[-1]["val_loss"]
    monkeypatch.setenv(CPU_PRECISION, "bf16")  # The run's own fp32 goes before that.
    assert json.loads(output_of(capsys, "eval", url, "--json"))["val_loss"] == pytest.approx(loss, abs=1e-5)
    assert output_of(capsys, "report", url, "--out", tmp_path / "page.html").count(f"validation loss {loss:.4f}") == 2
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]
    assert "no such bucket" in output_of(capsys, "status", "s3://misspelt/my-run", status=2)


def test_data_and_checkpoints_in_a_bucket_need_no_other_library(
    bucket, corpus, tokenizer_dir, tmp_path, monkeypatch, capsys
):
    import fsspec

    for part in ("0/2", "1/2"):
        output_of(capsys, "prepare", corpus, "--tokenizer", tokenizer_dir, "--out", f"{bucket}/data", "--shard", part)
    output_of(capsys, "prepare", corpus, "--tokenizer", tokenizer_dir, "--out", tmp_path / "data")

    def url_to_fs(url):
        raise ImportError

    monkeypatch.setattr(fsspec.core, "url_to_fs", url_to_fs)
    for name, data in (("here", tmp_path / "data"), ("there", f"{bucket}/data")):
        output_of(
            capsys,
            "train",
            *flags(
                TINY
                | {
                    "data.train": data,
                    "run.steps": 2,
                    "run.dir": tmp_path / name,
                    "checkpoint.remote": f"{bucket}/{name}",
                }
            ),
        )
    assert hashes(tmp_path / "there") == hashes(tmp_path / "here")


def assert_the_report_is_live(store, folder):
    with ReportServer([folder], 0, Mirror(open_store(str(store)), folder).refresh) as server:
        first, second = server.runs()
        assert (first.label, second.label) == ("a", "b")
        assert [event["change"] for event in second.events["member"]][:3] == ["joined", "left", "joined"]
        wait_for(lambda: server.runs()[0].column("step")[-1] > first.column("step")[-1])


def test_the_run_outlives_freezes_kills_and_every_disk(tmp_path, capsys):
    store = tmp_path / "store"
    with Fleet(tmp_path, ENDLESS, store=store) as fleet:
        fleet.start("a", before=slow_steps)
        fleet.await_round("a")
        fleet.join("b", before=slow_steps)
        fleet.await_round("a", "b")
        fleet.signal("b", signal.SIGSTOP)
        fleet.await_round("a")
        wait_for(lambda: re.search(r"b +silent", output_of(capsys, "status", store)))
        assert " left" in output_of(capsys, "status", store).splitlines()[0]
        fleet.signal("b", signal.SIGCONT)
        fleet.await_round("a", "b")
        assert_the_report_is_live(store, tmp_path / "mirror")

        for name in "ab":
            fleet.signal(name, signal.SIGKILL)
        fleet.wait("a", "b", status=-signal.SIGKILL)
        fleet.assert_one_history("a", "b")
        reached = fleet.rounds("a")[-1]["step"]
        for name in "ab":
            shutil.rmtree(tmp_path / name)
        fleet.join("c", before=slow_steps)
        fleet.await_round("c")
        assert events(tmp_path / "c", "ready")[0]["step"] >= reached

        fleet.signal("c", signal.SIGTERM)
        fleet.wait("c", status=75)
        assert re.search(r"c +left", output_of(capsys, "status", store))
        # The folder's own settings are enough to go on.
        stop = events(tmp_path / "c", "step")[-1]["step"] + 4
        output_of(capsys, "train", tmp_path / "c", "--run.stop_after", stop)
        fleet.assert_one_history("c")
    output_of(capsys, "verify", store)


def test_a_run_is_rolled_back_by_founding_another_from_its_checkpoint(tmp_path, capsys):
    settings = TINY | {"run.steps": 12, "diloco.inner_steps": 4, "checkpoint.every": 5, "diloco.delay": 0}
    output_of(capsys, "train", *flags(settings | {"run.dir": tmp_path / "a", "diloco.store": tmp_path / "first"}))
    whole = events(tmp_path / "a", "round")[-1]["digest"]
    assert "new URL" in output_of(capsys, "train", tmp_path / "a", "--run.dir", tmp_path / "b", status=2)
    output_of(capsys, "train", tmp_path / "a", "--checkpoint.resume", "step-5", "--diloco.store", tmp_path / "second")
    assert f"from step 4 to step 12 agree. Digest: {whole}" in output_of(capsys, "verify", tmp_path / "second")


def test_launch_takes_a_store_in_place_of_a_run_file(tmp_path, capsys):
    settings = TINY | {"run.steps": 8, "diloco.inner_steps": 4, "run.stop_after": 4, "run.dir": tmp_path / "a"}
    output_of(capsys, "train", *flags(settings | {"diloco.store": tmp_path / "store"}))
    bad = ["--run.dir", tmp_path / "bad", "--optim.lr", 30, "--compute.compile", "false"]
    assert "Restarting" not in skerry("launch", tmp_path / "store", *bad, status=1).stderr
    assert len(events(tmp_path / "bad", "start")) == 1
    skerry("launch", tmp_path / "store", "--run.dir", tmp_path / "b", "--compute.compile", "false")
    assert [event["step"] for event in events(tmp_path / "b", "round")] == [8]


def test_local_goes_on_in_the_middle_of_a_round(corpus, tmp_path):
    run_dir = tmp_path / "run"
    settings = TINY | PLAIN | OUTER | {"data.train": corpus, "run.dir": run_dir, "diloco.delay": 0}
    skerry("local", 2, *flags(settings | {"run.stop_after": 6}))
    skerry("train", run_dir)
    expected = plain_diloco(corpus, run_dir / "island-0", {"island-0": 4, "island-1": 4})
    assert_close(global_weights(run_dir / "island-1"), expected, 1e-5)
    assert not (run_dir / ".store").exists()

    rounds = events(run_dir / "island-1", "round")
    skerry("train", run_dir, "--run.steps", rounds[-1]["step"] + 4)
    (added,) = events(run_dir / "island-1", "round")[len(rounds) :]
    assert (added["step"], added["islands"]) == (rounds[-1]["step"] + 4, ["island-0", "island-1"])


SECRET = "a secret of the run, for tests"


def test_the_url_and_the_secret_are_enough_with_shared_data(
    tmp_path, chats, corpus, chat_tokenizer, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    own = [shutil.copy(path, tmp_path) for path in (chats, corpus)]
    mix = f'[{{path="{own[0]}", weight=1}}, {{path="{own[1]}", weight=3, limit=200, text_column="text"}}]'
    settings = TINY | {"data.train": mix, "data.val": own[0], "data.tokenizer": chat_tokenizer, "data.share": True}
    settings |= {"model.vocab_size": None, "data.seq_len": 128, "run.epochs": 1, "diloco.inner_steps": 4}
    settings |= {"diloco.store": "store", "run.dir": "a", "run.stop_after": 4, "log.prompts": ["the sea"]}
    assert "unencrypted" in output_of(capsys, "train", *flags(settings), status=2)
    monkeypatch.setenv("SKERRY_SECRET", SECRET)
    output_of(capsys, "train", *flags(settings))
    assert all(path.read_bytes().startswith(b"skerry\2\1") for path in tmp_path.glob("store/*/data/*"))
    assert re.match(r"waiting .* epochs 0\.\d+ .*val_loss.*'the sea' ->", output_of(capsys, "status", "store"), re.S)

    for path in own:
        os.remove(path)
    monkeypatch.setenv("SKERRY_CACHE", str(tmp_path / "another cache"))
    planned = json.loads(output_of(capsys, "plan", "store", "--json"))
    assert planned["parameters"] == events(tmp_path / "a", "ready")[0]["parameters"]
    assert not (tmp_path / "runs").exists()
    output_of(capsys, "join", "store", "--run.dir", "b", "--compute.compile", "false", "--compute.precision", "fp32")
    founder, joiner = (events(tmp_path / name, "round")[0]["members"].popitem()[1] for name in "ab")
    assert founder["data"] == joiner["data"]
    assert events(tmp_path / "a", "eval")[-1]["targets"] == events(tmp_path / "b", "eval")[-1]["targets"]
    status = json.loads(output_of(capsys, "status", "store", "--json"))
    assert (status["state"], status["best_step"]) == ("done", status["step"])
    assert 1 <= status["epochs"] < 1.1


@pytest.mark.parametrize("store", [None, "store"])
def test_a_changed_mix_goes_on_from_where_each_source_was(tmp_path, corpus, documents, monkeypatch, capsys, store):
    """The learning rate is nearly 0, so a loss identifies its row."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.txt").write_text(" ".join(documents).upper())

    def mix(*weights):
        return "[" + ", ".join(f'{{path="{path}", weight={weight}}}' for path, weight in weights) + "]"

    settings = TINY | {"data.batch_size": 1, "optim.name": "sgd", "optim.lr": 1e-30, "run.steps": 36, "run.dir": "a"}
    settings |= {"diloco.store": store, "diloco.inner_steps": store and 4}
    output_of(
        capsys, "train", *flags(settings | {"data.train": mix((corpus, 3), ("other.txt", 1)), "run.stop_after": 12})
    )
    changed = {"data.train": mix(("other.txt", 3), (corpus, 1)), "data.allow_change": True, "run.stop_after": 22}
    output_of(capsys, "train", *flags(settings | changed))
    losses = [event["loss"] for event in events("a", "step")]
    if store:
        site = {key: value for key, value in TINY.items() if key.startswith(("compute.", "log."))}
        output_of(capsys, "join", store, *flags(site | {"run.dir": "b"}))
    else:
        output_of(capsys, "train", "a")
    later = events("b", "step") if store else events("a", "step")[22:]

    even = {"data.train": mix((corpus, 1), ("other.txt", 1)), "run.steps": 48, "run.dir": "even"}
    output_of(capsys, "train", *flags(settings | even | {"diloco.store": None, "diloco.inner_steps": None}))
    in_turns = [event["loss"] for event in events("even", "step")]
    assert sorted(losses + [event["loss"] for event in later]) == sorted(in_turns[0:30:2] + in_turns[1:42:2])


def test_a_stop_saves_every_island_and_the_report_shows_each_start(tmp_path, capsys):
    store = tmp_path / "store"
    with Fleet(tmp_path, ENDLESS, store=store) as fleet:
        for _ in range(2):
            fleet.start("a", before=slow_steps)
            fleet.join("b", before=slow_steps)
            fleet.await_round("a", "b")
            wait_for(lambda: output_of(capsys, "status", store).startswith("going"))
            output_of(capsys, "stop", store)
            fleet.wait("a", "b", status=75)
        fleet.assert_one_history("a", "b")
    assert hashes(tmp_path / "b")[0] == f"step-{events(tmp_path / 'b', 'step')[-1]['step']}"

    Mirror(open_store(str(store)), tmp_path / "mirror").refresh()
    (shown, _) = read_runs([tmp_path / "mirror"])
    assert shown.column("step")[0] == 1
    assert [own.ready for own in shown.stretches] == [event["time"] for event in events(tmp_path / "a", "ready")]
    assert [own.ending for own in shown.stretches] == ["ended"] * 2
    assert shown.stretches[0].end < shown.stretches[1].start
    assert "run waiting" in output_of(capsys, "report", store, "--out", tmp_path / "page.html")


def refuse_while_there(flag):
    request = storage._request

    def refusable(action):
        if flag.exists():
            raise Unavailable("403 Forbidden", denied=True)
        return request(action)

    storage._request = refusable
    slow_steps()


def test_an_island_that_is_refused_for_long_saves_says_so_and_goes_on(tmp_path):
    with Fleet(tmp_path, ENDLESS | {"diloco.stall_timeout": 0.3}, store=tmp_path / "store") as fleet:
        fleet.start("a", before=partial(refuse_while_there, tmp_path / "refuse"))
        fleet.await_round("a")
        (tmp_path / "refuse").touch()
        wait_for(lambda: "Renew the credentials, or the rights to it. This island has saved" in fleet.log("a"))
        saved, _ = hashes(tmp_path / "a")
        (tmp_path / "refuse").unlink()
        wait_for(lambda: len(events(tmp_path / "a", "ready")) == 2)
        fleet.await_round("a")
        fleet.assert_one_history("a")
    assert f"step-{events(tmp_path / 'a', 'ready')[-1]['step']}" == saved


def test_settings_that_the_store_refuses_do_not_stay_in_the_run_folder(tmp_path, capsys):
    run_dir = tmp_path / "a"
    settings = TINY | {"diloco.store": tmp_path / "store", "diloco.inner_steps": 4, "run.steps": 12, "run.dir": run_dir}
    output_of(capsys, "train", *flags(settings | {"run.stop_after": 4}))
    output_of(capsys, "train", run_dir, "--diloco.fragments", 2, status=2)
    output_of(capsys, "train", run_dir, "--optim.lr", 0.001, "--run.stop_after", 8)
    output_of(capsys, "train", run_dir)
    assert events(run_dir, "start")[-1]["config"]["optim"]["lr"] == 0.001
