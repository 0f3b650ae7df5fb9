"""The command lines that start an island over several hosts: srun, each kind of mpiexec, and ssh."""

import os
import shlex
import subprocess
from pathlib import Path

from skerry.errors import InputError
from skerry.launch.island import Commands, rank_command

LAUNCHERS = ("local", "srun", "mpiexec", "ssh")
_PASSED_ON = ("SKERRY_", "HF_", "NCCL_", "GLOO_", "TORCH", "PYTHONPATH", "LD_LIBRARY_PATH", "PATH")


def cores_here() -> int:
    import psutil

    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def mpi_kind() -> str:
    try:
        done = subprocess.run(["mpiexec", "--version"], capture_output=True, text=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        if "PBS_NODEFILE" in os.environ:
            raise InputError(
                "mpiexec is not on the PATH. Load your site's MPI module, or use --launcher ssh."
            ) from None
        raise InputError("mpiexec is not on the PATH. Install MPI, or use --launcher ssh.") from None
    text = done.stdout + done.stderr
    return "openmpi" if "Open" in text else "hydra" if "HYDRA" in text or "Intel" in text else "pals"


def _srun(hosts: list[str], per_host: int, cores: int) -> list[str]:
    counts = [f"--nodes={len(hosts)}", f"--ntasks={len(hosts) * per_host}", f"--ntasks-per-node={per_host}"]
    binding = [f"--cpus-per-task={cores}", "--cpu-bind=cores"] if cores else ["--cpu-bind=none"]
    return ["srun", *counts, f"--nodelist={','.join(hosts)}", *binding, "--export=ALL"]


def _mpiexec(kind: str, hosts: list[str], per_host: int, cores: int) -> list[str]:
    start = ["mpiexec", "-n", str(len(hosts) * per_host)]
    if kind == "openmpi":
        mapping = f"ppr:{per_host}:node" + f":PE={cores}" * bool(cores)
        passed = [word for name in sorted(os.environ) if name.startswith(_PASSED_ON) for word in ("-x", name)]
        slots = ",".join(f"{host}:{per_host * max(1, cores)}" for host in hosts)
        return [
            *start,
            "--host",
            slots,
            "--map-by",
            mapping,
            "--bind-to",
            "core" if cores else "none",
            *passed,
        ]
    if kind == "hydra":
        return [
            *start,
            "-ppn",
            str(per_host),
            "-hosts",
            ",".join(hosts),
            "-bind-to",
            f"core:{cores}" if cores else "none",
        ]
    binding = ["--depth", str(cores), "--cpu-bind", "depth"] if cores else ["--cpu-bind", "none"]
    return [*start, "--ppn", str(per_host), "--hosts", ",".join(hosts), *binding, "--envall"]


def commands_for(launcher: str, hosts: list[str], per_host: int, bind: bool) -> Commands:
    size = len(hosts) * per_host
    cores = int(os.environ.get("SLURM_CPUS_ON_NODE") or cores_here()) // per_host if bind else 0

    def by_ssh(control: Path) -> list[list[str]]:
        places = [(hosts[rank // per_host], rank_command(control, rank, size, per_host)) for rank in range(size)]
        return [["ssh", "-o", "BatchMode=yes", "--", host, shlex.join(command)] for host, command in places]

    if launcher == "ssh":
        return by_ssh
    start = _srun(hosts, per_host, cores) if launcher == "srun" else _mpiexec(mpi_kind(), hosts, per_host, cores)
    return lambda control: [[*start, *rank_command(control)]]
