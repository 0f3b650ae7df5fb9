#!/usr/bin/env bash
# Starts a one-node Slurm from Debian's packages, in a network namespace that has only loopback. Trains under
# bare srun, then as a batch job that is preempted and submitted again. Needs root, and `skerry` on the PATH.
set -euo pipefail
if [ "${1:-}" != inside ]; then
  command -v slurmctld >/dev/null || apt-get install -y -qq --no-install-recommends slurmctld slurmd slurm-client munge iproute2
  exec unshare --net --uts "$0" inside
fi
hostname localhost
ip link set lo up
ip address add 10.0.0.1/32 dev lo  # Slurm's name lookups fail on a machine that has only 127.0.0.1.
work=$(mktemp -d)
chmod 755 "$work"
trap 'kill $(jobs -p); wait; rm -rf "$work"' EXIT
export SLURM_CONF=$work/slurm.conf
cat > "$SLURM_CONF" <<CONF
ClusterName=try
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket=$work/munge.socket
StateSaveLocation=$work/state
SlurmdSpoolDir=$work/spool
SlurmctldPidFile=$work/slurmctld.pid
SlurmdPidFile=$work/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
MpiDefault=none
NodeName=localhost CPUs=$(nproc)
PartitionName=all Nodes=ALL Default=YES
CONF
(umask 077; head -c 128 /dev/urandom > "$work/munge.key")
munged --foreground --force --key-file "$work/munge.key" --socket "$work/munge.socket" \
  --pid-file "$work/munge.pid" --seed-file "$work/munge.seed" 2> "$work/munge.log" &
until [ -S "$work/munge.socket" ]; do sleep 0.2; done
slurmctld -D 2> "$work/slurmctld.log" &
slurmd -D 2> "$work/slurmd.log" &

await() {
  for _ in $(seq 600); do eval "$1" && return; sleep 0.5; done
  tail "$work"/*.log "$work"/*.out >&2
  echo "gave up waiting for: $1" >&2
  exit 1
}
await 'sinfo -h -o %t 2>/dev/null | grep -q idle'
cd "$work"
run=(--run.dir run --run.steps 40 --data.seq_len 32 --data.batch_size 2 --log.every 1)
srun --ntasks 2 skerry train "${run[@]}" --run.stop_after 2 --log.level warning

skerry launch --submit --time 00:30:00 --parallel.nproc 2 "${run[@]}"
await 'grep -q "\"step\":5," run/metrics.jsonl'
scancel --batch --signal USR1 --name skerry
await '[ -z "$(squeue -h)" ]'
grep "Stopped early" slurm-*.out
sbatch --wait run/job.sh
test -e run/checkpoints/step-40/rank-00001.safetensors
[ "$(grep -c '"event":"step"' run/metrics.jsonl)" = 40 ]
echo "Slurm: trained on two ranks, was preempted, and resumed with no step done twice."
