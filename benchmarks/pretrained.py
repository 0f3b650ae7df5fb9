"""Loads Hub models, trains them further on two ranks, exports them, and compares logits with transformers'."""

import argparse
import tempfile
from pathlib import Path

import torch
from harness import SKERRY, config_of, events, finish, show, start, train
from transformers import AutoModelForCausalLM

from skerry.checkpoint.load.checkpoint import open_checkpoint
from skerry.data.sampling.loader import Batch
from skerry.models.build import build_model
from skerry.models.registry import model_spec
from skerry.parallel.world import World


@torch.no_grad()
def largest_difference(name, folder, run_dir=None):
    """Between the logits of Skerry's model, pretrained or from a run, and those of transformers' from `folder`."""
    config = config_of({"model.name": name, "compute.compile": False, "compute.precision": "fp32", "data.seq_len": 64})
    model = build_model(config, spec := model_spec(config, None), World())
    if run_dir:
        open_checkpoint(run_dir).fill({f"model/{key}": part for key, part in model.parts.items()})
    else:
        spec.initialise(model.parts, 0)
    ids = torch.randint(spec.vocab_size, (2, 64), generator=torch.Generator().manual_seed(0))
    hidden, _ = model.network.eval().features(Batch(ids, ids, torch.arange(64).repeat(2, 1), None))
    expected = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(ids).logits.flatten(0, 1)
    return ((model.network.head().logits(hidden) - expected).abs().max() / expected.abs().max()).item()


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("corpus", type=Path)
parser.add_argument("--models", nargs="+", default=["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
args, rows = parser.parse_args(), []
for name in args.models:
    with tempfile.TemporaryDirectory() as folder:
        run_dir, out = Path(folder) / "run", Path(folder) / "out"
        settings = {"model.name": name, "data.val": args.corpus, "data.val_tokens": 2048}
        settings |= {
            "data.train": args.corpus / "train-0.jsonl.gz",
            "data.seq_len": 128,
            "data.batch_size": 4,
            "run.steps": 6,
        }
        settings |= {
            "parallel.nproc": 2,
            "optim.name": "adamw",
            "optim.lr": 5e-5,
            "log.eval_every": 2,
            "compute.precision": "fp32",
        }
        train(run_dir, settings)
        finish([start([*SKERRY, "export", run_dir, "--out", out, "--dtype", "fp32"], f"{out}.log")], 600)
        losses = ", ".join(f"{event['val_loss']:.3f}" for event in events(run_dir, "eval"))
        rows.append([name, largest_difference(name, name), losses, largest_difference(name, out, run_dir)])
show([["model", "logits off by, loaded", "validation losses", "logits off by, exported"], *rows])
