"""Runs a command on the null CUDA, as in `python -m tests.null_cuda --card t4 skerry train --run.steps 3`."""

import argparse
import os
import sys
from pathlib import Path

from tests.null_cuda.install import RELEASES, environment

parser = argparse.ArgumentParser(prog="python -m tests.null_cuda", description=__doc__)
parser.add_argument("--torch", choices=RELEASES, default="newest")
parser.add_argument("--card", default="h100", help="h100, a100, 4090, 3090, 3060, 4060, t4 or b200")
parser.add_argument("--gpus", type=int, default=1)
parser.add_argument("command", nargs=argparse.REMAINDER)
args = parser.parse_args()
if not args.command:
    parser.error("name a command to run")

own = {
    "NULL_CUDA_CARD": args.card,
    "NULL_CUDA_GPUS": str(args.gpus),
    "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
}
os.execvpe(args.command[0], args.command, environment(args.torch) | own)
