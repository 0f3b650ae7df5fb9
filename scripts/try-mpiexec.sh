#!/usr/bin/env bash
# Trains on two ranks under Debian's MPICH and Open MPI: bare, then through `skerry launch`.
# Needs `skerry` on the PATH, and root if the packages have to be installed.
set -euo pipefail
command -v mpiexec.mpich mpiexec.openmpi | grep -c . | grep -q 2 ||
  apt-get install -y -qq --no-install-recommends mpich openmpi-bin
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
export OMPI_MCA_oob_tcp_if_include=lo OMPI_MCA_btl_tcp_if_include=lo HYDRA_IFACE=lo

for kind in mpich openmpi; do
  mkdir "$work/$kind"
  printf '#!/bin/sh\nexec mpiexec.%s "$@"\n' "$kind" > "$work/$kind/mpiexec"
  chmod +x "$work/$kind/mpiexec"
  run=(--run.dir "$work/$kind/run" --run.steps 4 --data.seq_len 64 --log.level warning)
  "mpiexec.$kind" -n 2 skerry train "${run[@]}" --run.stop_after 2
  PATH="$work/$kind:$PATH" skerry launch --launcher mpiexec --retries 0 --parallel.nproc 2 "${run[@]}"
  test -e "$work/$kind/run/checkpoints/step-4/rank-00001.safetensors"
  echo "$kind: trained on two ranks, and resumed."
done
