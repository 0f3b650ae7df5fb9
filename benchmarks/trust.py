"""What a bad site costs the others, whether honest ones are suspected, and what the checks take."""

import sys
import tempfile
from pathlib import Path

from harness import LOSS_WORKLOAD, SKERRY, corpus_settings, events, finish, flags, run_parts, show, start

ISLAND = LOSS_WORKLOAD | {"data.batch_size": 8, "compute.compile": False, "diloco.inner_steps": 50}
# They share a few cores, so none is taken for late or lost.
PATIENT = {"diloco.pacing": False, "diloco.grace": 600, "diloco.stall_timeout": 600}
FAULTS = {
    "random data": {"data.train": "random"},
    "1,000 times the learning rate": {"optim.lr": 1000 * ISLAND["optim.lr"]},
    "the sign flipped": {"script": "flipped.py"},
}


def start_sites(folder, shared, sites):
    """Each of `sites` has its own settings, and perhaps a `script` to run in place of `skerry`."""
    shared = shared | {"diloco.store": folder / "store", "diloco.min_islands": len(sites), "diloco.join": True}
    processes = []
    for number, own in enumerate(sites):
        settings = shared | own | {"run.dir": folder / f"site-{number}", "diloco.island": f"site-{number}"}
        script = settings.pop("script", None)
        skerry = [sys.executable, Path(__file__).with_name(script)] if script else SKERRY
        processes.append(start([*skerry, "train", *flags(settings)], folder / f"site-{number}.log"))
    return processes


def left_out(folder):
    """The island and the round of each update that was."""
    rounds = events(folder / "site-0", "round")
    return [(name, event["round"]) for event in rounds for name, own in event["members"].items() if "left_out" in own]


def bad_sites(args):
    """One of four islands, and one of two, is at fault from the start."""
    rows = [["healthy islands", "the other has", "validation loss", "against none", "left out of", "its exit status"]]
    for healthy in (3, 1):
        alone = None
        for fault, own in ({"-": None} | FAULTS).items():
            with tempfile.TemporaryDirectory() as name:
                folder = Path(name)
                sites = [{}] * healthy + ([own] if own else [])
                processes = start_sites(folder, ISLAND | corpus_settings(args.corpus) | PATIENT, sites)
                finish(processes[:healthy], 3600)
                status = processes[-1].wait(60) if own else None
                loss = events(folder / "site-0", "eval")[-1]["val_loss"]
                alone = alone or loss
                rows.append([healthy, fault, loss, f"{loss / alone - 1:+.2%}", len(left_out(folder)), status])
    show(rows)


def honest(args):
    """500 rounds of four paced islands with unequal batches: two on the corpus, and two on Python's library."""
    small = {"model.dim": 64, "model.layers": 2, "model.ffn_dim": 192, "data.seq_len": 64}
    small |= {"run.steps": 25_000, "optim.warmup_steps": None, "optim.decay_steps": None, "optim.lr": None}
    code = {"data.train": "builtin", "data.val": "builtin"}
    sites = [own | {"data.batch_size": batch} for own in ({}, code) for batch in (4, 8)]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        finish(start_sites(folder, ISLAND | corpus_settings(args.corpus) | small, sites), 7200)
        rounds = events(folder / "site-0", "round")
        members = [own for event in rounds for own in event["members"].values()]
        clipped = sum("clip" in own for own in members)
        undone = len(events(folder / "site-0", "rollback"))
        rows = [["rounds", "updates", "left out", "clipped", "merges undone"]]
        show([*rows, [len(rounds), len(members), len(left_out(folder)), clipped, undone]])


def cost(args):
    """The time that two islands spend in the checks, on any thread, as a part of the time that they train."""
    rows = [["fragments", "seconds of training", "of checks", "part"]]
    for fragments in (1, 4):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            shared = ISLAND | corpus_settings(args.corpus) | {"diloco.fragments": fragments}
            finish(start_sites(folder, shared, [{"script": "timed_checks.py"}] * 2), 3600)
            checks = float((folder / "site-0.log").read_text().splitlines()[-1])
            training = events(folder / "site-0", "step")[-1]["time"] - events(folder / "site-0", "ready")[0]["time"]
            rows.append([fragments, training, checks, f"{checks / training:.1%}"])
    show(rows)


if __name__ == "__main__":
    run_parts(__doc__, [bad_sites, honest, cost], corpus=None)
