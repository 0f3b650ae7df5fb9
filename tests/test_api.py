"""What Python users call."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import skerry
from skerry.config import dump_config
from tests.command import events, hashes
from tests.ranks import configure

pytestmark = pytest.mark.slow


class Notebook:
    def __init__(self):
        self.losses = {}
        self.sampled = []
        self.is_closed = False

    def log(self, step, values):
        if "loss" in values:
            self.losses[step] = values["loss"]

    def log_samples(self, step, samples):
        self.sampled.append(step)

    def close(self):
        self.is_closed = True


@pytest.fixture
def run_file(corpus, tmp_path):
    settings = {"data.train": corpus, "data.val": corpus, "data.val_tokens": 256, "log.prompts": ["the"]}
    config = configure(settings, {"log.sample_tokens": 6, "run.steps": 4, "run.dir": tmp_path / "run"})
    (tmp_path / "run.toml").write_text(dump_config(config))
    return tmp_path / "run.toml"


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_run_from_a_thread_feeds_its_tracker_and_is_then_used(ranks, run_file, tmp_path):
    run_file.write_text(run_file.read_text().replace("[parallel]", f"[parallel]\nnproc = {ranks}"))
    tracker = Notebook()
    with ThreadPoolExecutor() as pool:
        assert pool.submit(skerry.train, run_file, trackers=[tracker]).result() == 0
    run_dir = tmp_path / "run"
    assert tracker.losses == {event["step"]: event["loss"] for event in events(run_dir, "step")}
    assert (tracker.sampled, tracker.is_closed) == ([0, 4], True)

    logged = skerry.read_metrics(run_dir, "eval")[-1]
    assert skerry.evaluate(run_dir, compute={"precision": "fp32"})["val_loss"] == pytest.approx(logged["val_loss"])
    (sample,) = skerry.read_metrics(run_dir, "sample")[-1]["samples"]
    assert skerry.generate(run_dir, "the", tokens=6, temperature=0) == "the" + sample["text"]
    model, tokenizer = skerry.load_model(run_dir)
    exported, _ = skerry.load_model(skerry.export(run_dir, tmp_path / "out"))
    ids = tokenizer("the sea", return_tensors="pt").input_ids
    assert torch.equal(model(ids).logits, exported(ids).logits)


def test_metrics_leave_out_what_a_rollback_has_abandoned(tmp_path):
    config = configure({"run.dir": tmp_path, "run.steps": 6, "checkpoint.every": 2})
    skerry.train(config.replace(run={"stop_after": 5}))
    skerry.train(config.replace(run={"stop_after": 3}, checkpoint={"resume": "step-2"}))
    assert [event["step"] for event in skerry.read_metrics(tmp_path, "step")] == [1, 2, 3]
    with pytest.raises(skerry.InputError, match="is no tracker"):
        skerry.train(config, trackers=[Notebook])


HOST = """
import gc, json, logging, os, signal, sys
import torch, skerry
from skerry.parallel import device

tuned = []
device._tune_allocator = lambda: tuned.append(True)

def state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    return [repr(handlers), gc.isenabled(), torch.get_num_threads(), torch.get_rng_state().tolist(), len(tuned)]

before = state()
skerry.train(sys.argv[1])
skerry.evaluate(sys.argv[2])
skerry.generate(sys.argv[2], tokens=2)
after = state()
skerry.train(sys.argv[1], tune_allocator=True)
print(json.dumps([before == after, len(tuned)]))
"""


def test_the_host_process_is_left_as_it_was_unless_it_asks(run_file, tmp_path):
    printed = subprocess.check_output([sys.executable, "-c", HOST, run_file, tmp_path / "run"], env=os.environ)
    assert json.loads(printed.splitlines()[-1]) == [True, 1]


def test_rows_in_memory_train_and_score_as_their_file_does(chats, chat_tokenizer, tmp_path):
    import datasets

    rows = [json.loads(line) for line in chats.read_text().splitlines()]
    reordered = datasets.Dataset.from_list([*rows[::-1], {"messages": []}]).select(range(len(rows) - 1, -1, -1))
    settings = configure({"data.tokenizer": chat_tokenizer, "data.seq_len": 64, "run.steps": 2})
    found = []
    for number, data in enumerate([chats, rows, reordered, reordered.to_pandas()]):
        run = tmp_path / str(number)
        assert (
            skerry.train(settings, {"data": {"train": data}, "run.dir": tmp_path / "first", "run.stop_after": 1}) == 0
        )
        assert skerry.train((tmp_path / "first").rename(run)) == 0
        found.append((hashes(run), skerry.evaluate(run, data)["val_loss"]))
    assert found[0] == found[1] == found[2] == found[3]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_tracker_can_stop_the_run(ranks, run_file, tmp_path):
    class Impatient(Notebook):
        def should_stop(self):
            return len(self.losses) >= 3

    assert skerry.train(run_file, {"run.steps": 10**6, "parallel.nproc": ranks}, trackers=[Impatient()]) == 75
    assert events(tmp_path / "run", "save")[-1]["step"] == events(tmp_path / "run", "step")[-1]["step"] >= 3


@pytest.mark.parametrize(
    ("use", "words"),
    [
        (lambda: skerry.Config(run={"steps": -1}), "run.steps = -1 is not valid"),
        (lambda: skerry.Config().replace(optim={"learning_rate": 1}), "Did you mean optim.lr"),
        (lambda: skerry.train({"model": {"load_in_4bit": True}}), "Did you mean model.quantize"),
        (lambda: skerry.train({"model": {"xyzzy": True}}), "there is no key model.xyzzy. Remove it"),
        (lambda: skerry.train({"optim": {"warmpu_steps": 1}}), "Did you mean optim.warmup_steps"),
        (lambda: skerry.train({"run": 3}), "run is a section"),
        (lambda: skerry.train(3), "config = 3 is not valid"),
        (lambda: skerry.train({}, steps=3), "unexpected keyword argument 'steps'"),
        (lambda: skerry.train({"data.train": [{"text": {1, 2}}]}), "row 0 of the data is not plain JSON"),
        (lambda: skerry.generate("nowhere", tokens="many"), "tokens = 'many' is not valid"),
        (lambda: skerry.export("nowhere", None), "out = None is not valid"),
    ],
)
def test_all_bad_input_raises_input_error(use, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(skerry.InputError, match=words):
        use()
