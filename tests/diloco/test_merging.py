"""Real islands against a plain DiLoCo loop, and against unbroken runs."""

import copy

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import skerry
from skerry.checkpoint.load.checkpoint import open_checkpoint
from tests import command
from tests.command import TINY, events, flags, hashes
from tests.diloco.fleet import Fleet
from tests.ranks import assembled, assert_close, configure

pytestmark = pytest.mark.slow
PLAIN = {"run.steps": 12, "data.doc_mask": False, "optim.name": "adamw", "optim.decay": "none", "optim.warmup_steps": 0}
PLAIN |= {"optim.decay_vectors": True, "optim.eps": 1e-4}
OUTER = {"diloco.inner_steps": 4, "diloco.outer_lr": 0.7, "diloco.outer_momentum": 0.6, "diloco.codec": "none"}


def plain_diloco(corpus, folder, batches, delay=0, zeroband=False):
    """The global weights after three rounds of four steps, on the rows that the ledger in `folder` names."""
    from transformers import LlamaConfig, LlamaForCausalLM

    with assembled(configure(PLAIN, {"data.train": corpus})) as run:
        shared = LlamaForCausalLM(LlamaConfig(**run.spec.files.hf_config()))
        shared.load_state_dict({name: part.tensor for name, part in run.model.parts.items()})
        ledger = events(folder, "round")
        rows = {n: [r for e in ledger for span in e["members"][n]["rows"] for r in range(*span)] for n in batches}
        data = {n: [run.data.batches(own).batches[0] for own in np.reshape(rows[n], (12, batches[n]))] for n in batches}
    models = {name: copy.deepcopy(shared) for name in batches}
    inner = {
        name: torch.optim.AdamW(model.parameters(), 3e-3, (0.9, 0.999), 1e-4, 0.1) for name, model in models.items()
    }
    outer = torch.optim.SGD(shared.parameters(), 0.7, 0.6, nesterov=True)

    def vector(model):
        return torch.nn.utils.parameters_to_vector(model.parameters()).detach()

    def merge(mean):
        for parameter, part in zip(
            shared.parameters(), mean.split([p.numel() for p in shared.parameters()]), strict=True
        ):
            parameter.grad = part.view_as(parameter)
        outer.step()

    sent = mean = None
    for step in range(1, 13):
        for name, model in models.items():
            batch = data[name][step - 1]
            inner[name].zero_grad()
            F.cross_entropy(model(batch.inputs).logits.flatten(0, 1), batch.targets.flatten()).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            inner[name].step()
        if step % 4 == 0:
            late, sent = mean, {name: vector(model) for name, model in models.items()}
            mean = sum((vector(shared) - sent[name]) * batches[name] for name in batches) / sum(batches.values())
            if zeroband and late is not None:
                merge(late)
        if sent and (step % 4 == delay or step == 12):
            if not zeroband or step == 12:
                merge(mean)
            for name, model in models.items():
                torch.nn.utils.vector_to_parameters(vector(shared) + (vector(model) - sent[name]), model.parameters())
    return shared.state_dict()


def global_weights(run_dir):
    saved = open_checkpoint(run_dir)
    return {name: saved.weights(name) for name in saved.names("model/")}


def test_skerry_local_matches_a_plain_diloco_loop(corpus, tmp_path):
    command.skerry(
        "local", 2, *flags(TINY | PLAIN | OUTER | {"data.train": corpus, "run.dir": tmp_path, "diloco.delay": 0})
    )
    expected = plain_diloco(corpus, tmp_path / "island-0", {"island-0": 4, "island-1": 4})
    assert_close(global_weights(tmp_path / "island-1"), expected, 1e-5)
    assert "island-1" in command.skerry("status", tmp_path).stdout
    assert (tmp_path / "report.html").exists()


@pytest.mark.parametrize(
    ("settings", "options", "tolerance"),
    [
        ({"diloco.delay": 2}, {"delay": 2}, 1e-5),
        ({"diloco.delay_rule": "zeroband"}, {"zeroband": True}, 1e-5),
        ({"diloco.delay": 0, "diloco.codec": "int8"}, {}, 5e-3),
    ],
    ids=["carried", "zeroband", "int8"],
)
def test_three_unequal_islands_match_it_too(corpus, tmp_path, settings, options, tolerance):
    batches = {"a": 2, "b": 3, "c": 5}
    with Fleet(
        tmp_path, PLAIN | OUTER | settings | {"data.train": corpus, "diloco.min_islands": 3}, heartbeat=20
    ) as fleet:
        for name, batch in batches.items():
            fleet.start(name, {"data.batch_size": batch})
        fleet.wait(*batches)
        fleet.assert_one_history(*batches)
    assert_close(global_weights(tmp_path / "b"), plain_diloco(corpus, tmp_path / "a", batches, **options), tolerance)


def test_one_island_with_a_plain_outer_step_is_plain_training(tmp_path):
    skerry.train(configure(PLAIN, {"run.dir": tmp_path / "plain"}))
    lone = {"diloco.min_islands": 1, "diloco.outer_lr": 1.0, "diloco.outer_momentum": 0.0, "diloco.fragments": 2}
    skerry.train(configure(PLAIN, {"run.dir": tmp_path / "a", "run.stop_after": 3}))
    with Fleet(tmp_path, PLAIN | OUTER | lone) as fleet:
        fleet.start("a", {"run.stop_after": 7, "diloco.delay": 0})
        fleet.wait("a")
        fleet.start("a", {"diloco.delay": 1})
        fleet.wait("a")
    assert_close(global_weights(tmp_path / "a"), global_weights(tmp_path / "plain"), 1e-5)


@pytest.mark.parametrize("codec", ["entropy", "int4", "topk"])
def test_a_resume_with_results_in_flight_is_bit_exact(tmp_path, codec):
    settings = {
        "run.steps": 14,
        "diloco.codec": codec,
        "diloco.fragments": 2,
        "diloco.delay": 3,
        "diloco.min_islands": 3,
    }
    settings |= {"data.val": "random", "log.eval_every": 3}
    for folder, stops in (("whole", [None]), ("parts", [5, 10, None])):
        (tmp_path / folder).mkdir()
        with Fleet(tmp_path / folder, settings) as fleet:
            for stop in stops:
                for name in "abc":
                    fleet.start(name, {"run.stop_after": stop})
                fleet.wait(*"abc")
            fleet.assert_one_history(*"abc")
    for name in "abc":
        whole, parts = (tmp_path / folder / name for folder in ("whole", "parts"))
        assert [e["digest"] for e in events(parts, "round")] == [e["digest"] for e in events(whole, "round")]
        assert len(events(whole, "round")) == 4
        assert hashes(parts) == hashes(whole)
    assert len({events(tmp_path / "parts" / name, "eval")[-1]["val_loss"] for name in "abc"}) == 1


def test_a_run_in_epochs_covers_its_data_once(corpus, tmp_path):
    with Fleet(tmp_path, {"data.train": corpus, "run.epochs": 1.0, "data.batch_size": 16}, heartbeat=20) as fleet:
        fleet.start("a")
        fleet.start("b", {"data.batch_size": 8})
        fleet.wait("a", "b")
        spans = [span for event in fleet.rounds("a") for own in event["members"].values() for span in own["rows"]]
    with assembled(configure({"data.train": corpus})) as run:
        rows = sorted(row for span in spans for row in range(*span))
        assert rows == list(range(len(rows)))
        assert 0 <= len(rows) - run.data.rows_per_epoch < 24
