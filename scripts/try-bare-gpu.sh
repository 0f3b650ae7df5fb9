#!/usr/bin/env bash
# Runs benchmarks/gpu.py on the null CUDA, as it would run on a borrowed machine: Python 3.12, torch 2.11 and
# transformers 5.17, with no Skerry installed and no network. Its arguments go to the benchmark.
#
# It needs root (for the network namespace), the .venv of `start.py test`, and a python3.12 on the PATH or in PYTHON.
# Before 3.12.3, the compiler's workers can hang for minutes when a run exits.
set -euo pipefail
cd "$(dirname "$0")/.."
home=$PWD/.venv/null-cuda/bare

if [ ! -e "$home/ready" ]; then
  .venv/bin/uv venv --quiet --clear --seed --python "${PYTHON:-python3.12}" "$home/venv"
  install=(.venv/bin/uv pip install --quiet --python "$home/venv/bin/python")
  "${install[@]}" --no-deps torch==2.11.0 triton==3.6.0
  # torch's other needs, and what a usual image has besides.
  "${install[@]}" jinja2 networkx sympy 'setuptools<82' transformers==5.17.0 aiohttp einops hypothesis \
    narwhals pandas pillow protobuf psutil pyarrow pytest pytest-timeout requests rich tensorboard xxhash
  touch "$home/ready"
fi
[ -d .whl ] || .venv/bin/python benchmarks/wheels.py

mapfile -t variables < <(.venv/bin/python - "$home" <<'PYTHON'
import sys
from pathlib import Path

from tests.null_cuda.install import build, variables

home = Path(sys.argv[1])
build(home / "venv/lib/python3.12/site-packages", home / "lib")
print(*(f"{name}={value}" for name, value in variables(home).items()), sep="\n")
PYTHON
)
exec unshare --net bash -c 'ip link set lo up && exec env "$@"' - \
  "${variables[@]}" "$home/venv/bin/python" benchmarks/gpu.py "$@"
