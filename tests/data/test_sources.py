"""Folders, data sets, prepared stores and remote storage."""

import json
import os
import shutil
import subprocess
import time
from types import SimpleNamespace

import pytest

import skerry
from skerry.cache import cache_dir
from skerry.cli import main
from skerry.cli.arguments import Parser
from skerry.data.preparing.prepare import ProgressLine
from skerry.errors import Unavailable
from skerry.run.step import Stepper
from skerry.storage.bucket import Bucket
from tests.command import SKERRY, events, wait_for
from tests.data.stores import corpus_of, rows_of, stream_of, tokens_of
from tests.ranks import configure


def write(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def test_a_folder_gives_its_training_files_only(tmp_path, tokenizer_dir):
    for name in ("train-1", "train-0", "val"):
        write(tmp_path / f"{name}.jsonl", [name])
    (tmp_path / "README.md").write_text("Not data.")
    shutil.copytree(tokenizer_dir, tmp_path / "tokenizer")
    assert (
        stream_of({"data.train": tmp_path})
        == stream_of({"data.train": f"{tmp_path}/train*"})
        == tokens_of(["train-0", "train-1"])
    )
    assert corpus_of({"data.train": tmp_path, "data.val": tmp_path}).val[str(tmp_path)].targets == len("val")
    with pytest.raises(skerry.InputError, match=r"data\.delimiter is for csv files"):
        stream_of({"data.train": tmp_path, "data.delimiter": ";"})


BOOKS = ["A Test of Nerve.txt", "Harbour Tales.txt", "The Night Train.txt"]


@pytest.mark.parametrize(
    ("used", "left_out"),
    [
        (BOOKS, []),
        ([name.lower().replace(" ", "_") for name in BOOKS], ["map.pdf"]),
        ([f"train/{name}" for name in BOOKS], ["val/Train Smoke.txt"]),
        (["web_train_001.txt", "web_train_002.txt"], ["notes.txt", "web_val_000.txt"]),
        (["data/train-00000-of-00001-0123456789abcdef.txt"], ["data/test-00000-of-00001-fedcba9876543210.txt"]),
        (["part-0.txt", "part-1.txt"], ["val.txt"]),
    ],
    ids=str,
)
def test_only_a_tools_names_make_splits_and_what_is_left_out_is_said(used, left_out, tmp_path, capsys):
    for name in used + left_out:
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_text(name)
    assert main(["prepare", str(tmp_path / "in"), "--tokenizer", "bytes", "--out", str(tmp_path / "out")]) == 0
    assert stream_of({"data.train": tmp_path / "out"}) == tokens_of(used)
    said = capsys.readouterr().out.splitlines()[0]
    assert said.startswith(f"using {len(used)} of {len(used + left_out)} files")
    assert all(os.path.basename(name) in said.partition("left out")[2] for name in left_out)


@pytest.mark.slow
def test_a_saved_data_set_gives_its_split_without_what_map_has_cached(tmp_path):
    import datasets

    splits = {name: datasets.Dataset.from_dict({"text": [name]}) for name in ("train", "train_extra", "test")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    datasets.load_from_disk(tmp_path).map(lambda row: {"text": row["text"].upper()})
    assert list(tmp_path.glob("train/cache-*.arrow"))
    assert stream_of({"data.train": tmp_path}) == stream_of({"data.train": tmp_path / "train"}) == tokens_of(["train"])
    assert stream_of({"data.train": tmp_path, "data.split": "train_extra"}) == tokens_of(["train_extra"])


def test_a_glob_with_no_quotes_means_what_the_quoted_one_does(tmp_path):
    paths = [str(write(tmp_path / f"{name}.jsonl", [name])) for name in ("b", "C", "a")]
    (tmp_path / "run.toml").write_text("run.steps = 7")
    words = ["--data.train", *paths, str(tmp_path / "run.toml"), "--log.trackers", "wandb,csv"]
    _, config = Parser("train", "").parse_with_config(words)
    assert (config.run.steps, config.log.trackers) == (7, ["wandb", "csv"])
    assert stream_of({"data.train": config.data.train}) == stream_of({"data.train": f"{tmp_path}/*.jsonl"})


def test_a_warm_start_reads_no_file_unless_one_has_changed(tmp_path, monkeypatch):
    monkeypatch.setattr("skerry.cache.time", SimpleNamespace(time=lambda: time.time() + 60))
    paths = [write(tmp_path / f"{name}.jsonl", [name]) for name in "ab"]
    assert stream_of({"data.train": tmp_path}) == tokens_of("ab")
    with monkeypatch.context() as patch:
        patch.setattr("skerry.data.files.file_hash", None)
        assert stream_of({"data.train": tmp_path}) == tokens_of("ab")
    write(paths[1], ["sea"])
    assert stream_of({"data.train": tmp_path}) == tokens_of(["a", "sea"])


def locks_that_fail(*arguments):
    raise OSError(524, "Unknown error 524")


@pytest.mark.parametrize("flock", [lambda *arguments: None, locks_that_fail], ids=["local to a node", "failing"])
def test_two_writers_of_one_shard_need_no_lock(flock, tmp_path, documents, monkeypatch):
    monkeypatch.setattr("fcntl.flock", flock)
    monkeypatch.setattr("skerry.data.preparing.tokenize._BATCH_CHARS", 500)
    monkeypatch.setattr("skerry.data.tokens.prepared._NOTE_SECONDS", 0)
    command = [
        "prepare",
        str(write(tmp_path / "a.jsonl", documents)),
        "--tokenizer",
        "bytes",
        "--out",
        f"{tmp_path}/out",
    ]
    add = ProgressLine.add

    def let_another_in(progress, chunk):
        if list(tmp_path.glob("out/*.progress")):
            monkeypatch.setattr(ProgressLine, "add", add)
            assert main(command) == 0
        return chunk

    monkeypatch.setattr(ProgressLine, "add", let_another_in)
    assert main(command) == 0
    assert ProgressLine.add is add
    assert stream_of({"data.train": tmp_path / "out"}) == tokens_of(documents)
    assert sorted(path.suffix for path in tmp_path.glob("out/shard*")) == [".bin", ".idx", ".json"]


def test_without_locks_a_run_trains_and_gives_way_to_a_second_job(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("fcntl.flock", locks_that_fail)
    config = configure({"run.dir": tmp_path, "run.steps": 4, "checkpoint.patience": 0})
    step = Stepper.step

    def let_another_in(*arguments):
        monkeypatch.setattr(Stepper, "step", step)
        assert skerry.train(config.replace(run={"steps": 2}, checkpoint={"resume": "never"})) == 0
        return step(*arguments)

    monkeypatch.setattr(Stepper, "step", let_another_in)
    with pytest.raises(skerry.RunError, match="another job has taken over"):
        skerry.train(config)
    assert [path.name for path in tmp_path.glob("checkpoints/step-*")] == ["step-2"]


@pytest.mark.slow
def test_a_data_set_by_config_split_and_limit(tmp_path, documents):
    numbered = [f"{number} {text}" for number, text in enumerate(documents)]
    write(tmp_path / "x.jsonl", ["first"])
    write(tmp_path / "y.jsonl", numbered)
    card = "---\nconfigs:\n- config_name: one\n  data_files: x.jsonl\n- config_name: two\n  data_files:\n"
    (tmp_path / "README.md").write_text(card + "  - split: extra\n    path: y.jsonl\n---\n")
    assert stream_of({"data.train": tmp_path, "data.hf_config": "one"}) == tokens_of(["first"])
    settings = {"data.train": tmp_path, "data.hf_config": "two"}
    with pytest.raises(skerry.InputError, match="one of: extra"):
        stream_of(settings)
    settings |= {"data.split": "extra", "data.limit": 20}
    samples = [
        bytes(id % 256 for id in stream_of(settings | {"run.seed": seed})).decode().split("\0")[:-1]
        for seed in (0, 0, 1)
    ]
    assert samples[0] == samples[1] != samples[2]
    assert len(set(samples[0]) & set(numbered)) == 20


def test_a_changed_file_or_tokenizer_misses_the_cache(tmp_path, tokenizer_dir):
    path = write(tmp_path / "a.jsonl", ["one"])
    assert stream_of({"data.train": path}) == tokens_of(["one"])
    before = path.stat()
    os.utime(write(path, ["two"]), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (
        stream_of({"data.train": path})
        == tokens_of(["two"])
        != stream_of({"data.train": path, "data.tokenizer": tokenizer_dir})
    )


def test_a_resume_on_changed_data_has_to_be_asked_for(tmp_path, documents):
    settings = {"run.dir": tmp_path / "run", "run.steps": 2, "data.train": write(tmp_path / "a.jsonl", documents)}
    skerry.train(configure(settings, {"run.stop_after": 1}))
    write(tmp_path / "a.jsonl", documents[1:])
    with pytest.raises(skerry.InputError, match="its content changed"):
        skerry.train(configure(settings))
    assert skerry.train(configure(settings, {"data.allow_change": True})) == 0


def test_preparing_in_parts_gives_the_same_store(tmp_path, documents, monkeypatch):
    monkeypatch.setattr("skerry.data.preparing.prepare._UNIT_BYTES", 1)
    sources = [str(write(tmp_path / f"{n}.jsonl", documents[n::3])) for n in range(3)]
    command = ["prepare", *sources, "--tokenizer", "bytes", "--out", str(out := tmp_path / "out")]
    assert main([*command, "--shard", "1/2"]) == 0
    with pytest.raises(skerry.InputError, match="not prepared to the end"):
        stream_of({"data.train": out})
    assert main([*command, "--shard", "0/2"]) == 0
    assert stream_of({"data.train": out}) == stream_of({"data.train": sources})
    assert corpus_of({"data.train": out}).fingerprint == corpus_of({"data.train": sources}).fingerprint
    assert main([*command[:-1], str(tmp_path)]) == 2


@pytest.mark.slow
def test_prepare_carries_on_after_a_kill_and_two_do_not_collide(tmp_path, documents, tokenizer_dir):
    source, out = write(tmp_path / "a.jsonl", documents * 1500), tmp_path / "out"
    command = [*SKERRY, "prepare", source, "--tokenizer", tokenizer_dir, "--out", out]
    with subprocess.Popen(command, env=os.environ | {"RAYON_NUM_THREADS": "1"}) as killed:
        wait_for(lambda: list(out.glob("*.progress")))
        killed.kill()
    assert not (out / "store.json").exists()
    assert [process.wait() for process in [subprocess.Popen(command) for _ in range(2)]] == [0, 0]
    once = stream_of({"data.train": write(tmp_path / "b.jsonl", documents), "data.tokenizer": tokenizer_dir})
    assert stream_of({"data.train": out}) == once * 1500


@pytest.mark.slow
def test_a_remote_source_streams_through_a_small_cache_and_resumes_in_the_middle(
    bucket, tmp_path, documents, monkeypatch
):
    import fsspec

    storage = fsspec.filesystem("s3", skip_instance_cache=True)
    for number in range(20):
        storage.put_file(
            str(write(tmp_path / "local" / f"{number:02}.jsonl", documents[number::20])),
            f"{bucket}/data/{number:02}.jsonl",
        )
    fetched, failures, stream = [], [Unavailable("once")], Bucket.stream

    def flaky(self, key, start):
        if failures:
            raise failures.pop()
        fetched.append(key)
        return stream(self, key, start)

    monkeypatch.setattr(Bucket, "stream", flaky)
    monkeypatch.setenv("SKERRY_CACHE", str(tmp_path / "first"))
    windowed = {"data.train": f"{bucket}/data", "data.stream": True, "data.shuffle_window": 256, "data.cache_gb": 5e-6}
    settings = windowed | {"run.steps": 150, "run.dir": tmp_path / "whole"}
    skerry.train(configure(settings))
    assert sum(path.stat().st_size for path in cache_dir().glob("streamed/*.bin")) <= 8000
    skerry.train(configure(settings, {"run.dir": tmp_path / "parts", "run.stop_after": 145}))
    monkeypatch.setenv("SKERRY_CACHE", str(tmp_path / "second"))
    fetched.clear()
    skerry.train(configure(settings, {"run.dir": tmp_path / "parts"}))
    assert len(set(fetched)) <= 5
    assert [s["loss"] for s in events(tmp_path / "parts", "step")] == [
        s["loss"] for s in events(tmp_path / "whole", "step")
    ]

    assert stream_of({"data.train": f"{bucket}/data/*.jsonl"}) == stream_of({"data.train": tmp_path / "local"})
    assert main(["prepare", f"{bucket}/data", "--tokenizer", "bytes", "--out", str(tmp_path / "store")]) == 0
    storage.put(str(tmp_path / "store"), f"{bucket}/store", recursive=True)
    here, there = (
        {"data.train": store, "data.shuffle_window": 256} for store in (tmp_path / "store", f"{bucket}/store")
    )
    assert rows_of(corpus_of(here), range(50)) == rows_of(corpus_of(there), range(50))
