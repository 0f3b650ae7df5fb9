"""The command lines that start an island over several hosts: srun, each kind of mpiexec, and ssh."""

import os
import shlex
import subprocess
from pathlib import Path

from skerry.errors import InputError
from skerry.launch.hosts import allocated_cores
from skerry.launch.island import Commands, rank_command
from skerry.launch.placement import without_placement

LAUNCHERS = ("local", "srun", "mpiexec", "ssh")
_PASSED_ON = ("SKERRY_", "HF_", "NCCL_", "GLOO_", "TORCH", "PYTHONPATH", "LD_LIBRARY_PATH", "PATH")
"""How the variables begin that ranks need. Open MPI passes on only those that it is told to."""


def cores_here() -> int:
    """The physical cores that this process may use."""
    import psutil

    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def gpus_on(host: str) -> int:
    """Those that this Slurm job has there. Inside `salloc` this machine may be a login node, which has none."""
    command = ["srun", "--overlap", "--nodes=1", "--ntasks=1", f"--nodelist={host}", "printenv", "SLURM_GPUS_ON_NODE"]
    try:
        done = subprocess.run(
            command, env=without_placement(os.environ), stdin=subprocess.DEVNULL, capture_output=True, timeout=120
        )
    except (OSError, subprocess.TimeoutExpired):
        raise InputError(
            f"srun cannot count the GPUs of {host}. Set parallel.nproc to the ranks on each host."
        ) from None
    return int(done.stdout.strip() or 0)


def _mpi_version() -> str:
    try:
        done = subprocess.run(["mpiexec", "--version"], capture_output=True, text=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        if "PBS_NODEFILE" in os.environ:
            raise InputError(
                "mpiexec is not on the PATH. Load your site's MPI module, or use --launcher ssh."
            ) from None
        raise InputError("mpiexec is not on the PATH. Install MPI, or use --launcher ssh.") from None
    return done.stdout + done.stderr


# In the functions below, `cores` is each rank's share of a host, and 0 leaves the ranks unbound.


def _srun(hosts: list[str], per_host: int, cores: int) -> list[str]:
    counts = [f"--nodes={len(hosts)}", f"--ntasks={len(hosts) * per_host}", f"--ntasks-per-node={per_host}"]
    binding = [f"--cpus-per-task={cores}", "--cpu-bind=cores"] if cores else ["--cpu-bind=none"]
    # Without --overlap it would wait for ever for the cores of a shell that srun has started.
    return ["srun", *counts, f"--nodelist={','.join(hosts)}", *binding, "--export=ALL", "--overlap"]


def _openmpi_options(hosts: list[str], per_host: int, cores: int) -> list[str]:
    slots = per_host * max(1, cores)
    mapping = f"ppr:{per_host}:node"
    if cores:
        mapping += f":PE={cores}"
    options = ["--host", ",".join(f"{host}:{slots}" for host in hosts)]
    options += ["--map-by", mapping]
    options += ["--bind-to", "core" if cores else "none"]
    for name in sorted(os.environ):
        if name.startswith(_PASSED_ON):
            options += ["-x", name]
    return options


def _mpiexec(hosts: list[str], per_host: int, cores: int) -> list[str]:
    version = _mpi_version()
    if "Open" in version:
        options = _openmpi_options(hosts, per_host, cores)
    elif "HYDRA" in version or "Intel" in version:
        options = ["-ppn", str(per_host), "-hosts", ",".join(hosts), "-bind-to", f"core:{cores}" if cores else "none"]
    else:  # PALS
        binding = ["--depth", str(cores), "--cpu-bind", "depth"] if cores else ["--cpu-bind", "none"]
        options = ["--ppn", str(per_host), "--hosts", ",".join(hosts), *binding, "--envall"]
    return ["mpiexec", "-n", str(len(hosts) * per_host), *options]


def _ssh(hosts: list[str], per_host: int, control: Path) -> list[list[str]]:
    """A command for each rank, since ssh tells a process nothing of its place."""
    size = len(hosts) * per_host
    commands = []
    for rank in range(size):
        host = hosts[rank // per_host]
        remote = shlex.join(rank_command(control, rank, size, per_host))
        commands.append(["ssh", "-o", "BatchMode=yes", "--", host, remote])
    return commands


def commands_for(launcher: str, hosts: list[str], per_host: int, bind: bool) -> Commands:
    cores = 0
    if bind:
        cores = (allocated_cores(os.environ) or cores_here()) // per_host
    if launcher == "ssh":
        return lambda control: _ssh(hosts, per_host, control)
    start = _srun(hosts, per_host, cores) if launcher == "srun" else _mpiexec(hosts, per_host, cores)
    return lambda control: [[*start, *rank_command(control)]]
