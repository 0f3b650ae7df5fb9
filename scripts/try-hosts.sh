#!/usr/bin/env bash
# Spreads an island over hosts that are network namespaces, each with its own sshd and slurmd. It starts by ssh, under
# salloc and from srun's shell, and swaps in a spare. Needs root, and `skerry` on the PATH.
set -euo pipefail
if [ "${1:-}" != inside ]; then
  command -v slurmctld >/dev/null && command -v sshd >/dev/null ||
    apt-get install -y -qq --no-install-recommends slurmctld slurmd slurm-client munge iproute2 openssh-{server,client}
  exec unshare --net --uts --mount "$0" inside
fi
hosts=(n1 n2 n3)
work=$(mktemp -d)
chmod 755 "$work"
cd "$work"
finish() {
  for host in "${hosts[@]}"; do ip netns pids "$host" | xargs -r kill; done
  kill $(jobs -p) 2>/dev/null || true
  wait
  rm -rf "$work"
}
trap finish EXIT
await() {
  for _ in $(seq 600); do eval "$1" && return; sleep 0.2; done
  tail ./*.log >&2
  echo "gave up waiting for: $1" >&2
  exit 1
}

# These mounts are seen only by this script and its children.
mount -t tmpfs none /run
mkdir /run/sshd
printf '127.0.0.1 localhost\n10.0.0.10 login\n10.0.0.1 n1\n10.0.0.2 n2\n10.0.0.3 n3\n' > hosts
printf 'StrictHostKeyChecking no\nUserKnownHostsFile /dev/null\nLogLevel ERROR\nIdentityFile %s/key\n' "$work" > ssh_config
mount --bind hosts /etc/hosts
mount --bind ssh_config /etc/ssh/ssh_config
hostname login
ip link set lo up
ip link add switch type bridge
ip address add 10.0.0.10/24 dev switch
ip link set switch up

ssh-keygen -q -t ed25519 -N '' -f key
printf 'HostKey %s/key\nAuthorizedKeysFile %s/key.pub\nStrictModes no\nPidFile none\nUsePAM yes\n' "$work" "$work" > sshd_config
export SLURM_CONF=$work/slurm.conf
cat > "$SLURM_CONF" <<CONF
ClusterName=try
SlurmctldHost=login
SlurmUser=root
AuthInfo=socket=$work/munge.socket
StateSaveLocation=$work/state
SlurmdSpoolDir=$work/spool-%n
SlurmctldPidFile=$work/slurmctld.pid
SlurmdPidFile=$work/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
TaskPlugin=task/affinity
MpiDefault=none
NodeName=n[1-3] CPUs=$(nproc)
PartitionName=all Nodes=ALL Default=YES
CONF
(umask 077; head -c 128 /dev/urandom > munge.key)
munged --foreground --force --key-file "$work/munge.key" --socket "$work/munge.socket" \
  --pid-file "$work/munge.pid" --seed-file "$work/munge.seed" 2> munge.log &
await '[ -S munge.socket ]'
slurmctld -D 2> slurmctld.log &
for host in "${hosts[@]}"; do
  ip netns add "$host"
  ip link add "to-$host" type veth peer name eth0 netns "$host"
  ip link set "to-$host" master switch up
  ip -n "$host" address add "10.0.0.${host#n}/24" dev eth0
  ip -n "$host" link set eth0 up
  ip -n "$host" link set lo up
  nsenter --net="/run/netns/$host" unshare --uts bash -c \
    "hostname $host; /usr/sbin/sshd -D -e -f $work/sshd_config & exec slurmd -D" 2> "$host.log" &
done
await '[ "$(sinfo -h -t idle -o %D 2>/dev/null)" = 3 ]'

run=(--data.seq_len 32 --data.batch_size 2 --log.every 1 --checkpoint.every 5 --parallel.nproc 1 --backoff 0)

# Takes a run's name and the command that launches it. Kills the rank on n2 once there is a checkpoint.
survive() {
  local name=$1
  shift
  "$@" --spares 1 --run.dir "$name" --run.steps 60 "${run[@]}" > "$name.log" 2>&1 &
  local launcher=$!
  await "[ -d $name/checkpoints/step-5 ]"
  for pid in $(ip netns pids n2); do
    if grep -qs skerry.run.worker "/proc/$pid/cmdline"; then kill -9 "$pid"; fi
  done
  wait "$launcher" || { tail -n 30 "$name.log" >&2; exit 1; }
  grep "Swapping n2 for the spare n3" "$name.log"
  grep -q '"hosts":\["n1","n2"\]' "$name/metrics.jsonl"
  grep -q '"hosts":\["n1","n3"\]' "$name/metrics.jsonl"
  test -e "$name/checkpoints/step-60/rank-00001.safetensors"
}

printf '%s\n' "${hosts[@]}" > hostfile
survive by-ssh skerry launch --hostfile hostfile
# The login node has fewer cores than the job's hosts.
survive by-salloc salloc --nodes 3 --exclusive taskset -c 0 skerry launch
diff <(grep -A2 rank- by-ssh/checkpoints/step-60/checkpoint.json) <(grep -A2 rank- by-salloc/checkpoints/step-60/checkpoint.json)

# The first task stands for the user's shell, and holds all the cores of its host.
echo "[ \$SLURM_PROCID != 0 ] || skerry launch --run.dir in-a-shell --run.steps 2 ${run[*]}" > typed
# `script` gives srun the terminal that --pty needs.
shell="srun --nodes 2 --ntasks 2 --exclusive --pty bash typed"
timeout 120 script --quiet --return --command "$shell" in-a-shell.log > /dev/null ||
  { tail -n 30 in-a-shell.log >&2; exit 1; }
grep -q '"hosts":\["n1","n2"\]' in-a-shell/metrics.jsonl
echo "Two hosts: trained by ssh and under salloc, swapped in a spare, ended with the same bits, and ran from srun's shell."
