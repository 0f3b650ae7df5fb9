"""Train a small model on two islands here, one of them sharded over two ranks, and sample from it.

The text is the source of Python's standard library, so nothing is downloaded.
"""

from pathlib import Path

from skerry.cli import generate
from skerry.cli.arguments import Parser
from skerry.cli.local import run_local

DEMO = {
    "run": {"dir": "runs/demo", "steps": 300},
    "model": {"dim": 64, "layers": 3, "heads": 2, "kv_heads": 2, "ffn_dim": 192},
    "data": {"train": "builtin", "val": "builtin", "val_tokens": 32768, "seq_len": 128, "batch_size": 12},
    "optim": {"lr": 1e-2},
    "compute": {"device": "cpu", "precision": "fp32"},
    "log": {"every": 20},
}
_PROMPT = "    def __init__(self"


def main(argv: list[str]) -> int:
    _, config = Parser("demo", __doc__, takes_config=True).parse_with_config(argv, DEMO)
    laid_out = config.parallel.model_fields_set & {"nproc", "replicate", "shard", "tp"}
    ranks_per_island = None if laid_out else (1, 2)
    if status := run_local(config, 2, ranks_per_island):
        return status
    print(f"\nThe report is {Path(config.run.dir) / 'report.html'}.", flush=True)
    if config.checkpoint.enabled and config.data.train != "random":
        print("A sample from the model:\n")
        sampling = ["--prompt", _PROMPT, "--tokens", "100", "--temperature", "0.7"]
        generate.main([*sampling, "--device", config.compute.device, "--", config.run.dir])
    return 0
