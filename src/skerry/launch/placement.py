"""A process's place in a job, from the variables that torchrun, mpiexec or srun gave it."""

import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from skerry.errors import InputError
from skerry.launch.hosts import read_hostfile


class Placement(NamedTuple):
    launcher: str
    rank: int
    size: int
    one_machine: bool
    job: str
    """Tells this job from earlier ones in the same run folder, where the launcher allows."""


# For each launcher, the variables that may hold the rank, the size and the ranks on this machine. An inner
# launcher comes before those that may have started it.
_LAUNCHERS = {
    "torchrun": (["RANK"], ["WORLD_SIZE"], ["LOCAL_WORLD_SIZE"]),
    "Open MPI": (["OMPI_COMM_WORLD_RANK"], ["OMPI_COMM_WORLD_SIZE"], ["OMPI_COMM_WORLD_LOCAL_SIZE"]),
    "PALS": (
        ["PALS_RANKID"],
        ["PMI_SIZE", "PALS_WORLD_SIZE", "WORLD_SIZE"],
        ["PALS_LOCAL_SIZE", "PMI_LOCAL_SIZE"],
    ),
    "MPICH": (["PMI_RANK"], ["PMI_SIZE"], ["MPI_LOCALNRANKS", "PMI_LOCAL_SIZE"]),
    "srun": (["SLURM_PROCID"], ["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"], []),
}
_JOB = (
    "PMIX_NAMESPACE",
    "OMPI_MCA_ess_base_jobid",
    "PALS_APID",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
    "PBS_JOBID",
)
_SPECIAL_STEPS = 0xFFFFFFF0  # Slurm numbers its batch and interactive steps from here up.


def _number(env: Mapping[str, str], names: list[str]) -> tuple[str, int] | None:
    name = next((name for name in names if env.get(name)), None)
    if name and not env[name].isdecimal():
        raise InputError(f"{name} = {env[name]!r} is not a whole number. Unset it, or correct it.")
    return (name, int(env[name])) if name else None


def _in_slurm_step(env: Mapping[str, str]) -> bool:
    """A batch script has SLURM_PROCID and the job's SLURM_NTASKS too, yet is only one process."""
    step = env.get("SLURM_STEP_ID")
    if step is None:
        return "SLURM_TASK_PID" not in env
    return step.isdecimal() and int(step) < _SPECIAL_STEPS


def find_placement(env: Mapping[str, str] = os.environ) -> Placement | None:
    """None if no launcher started this process as a rank."""
    for launcher, (ranks, sizes, locals_) in _LAUNCHERS.items():
        rank, size, local = (_number(env, names) for names in (ranks, sizes, locals_))
        if rank is None or (launcher == "srun" and not _in_slurm_step(env)):
            continue
        if size is None and launcher == "PALS" and local and "PBS_NODEFILE" in env:
            size = (
                "PALS_LOCAL_SIZE x the hosts in PBS_NODEFILE",
                local[1] * len(read_hostfile(env["PBS_NODEFILE"])),
            )
        if size is None:
            raise InputError(f"{rank[0]} is set, but {sizes[0]} is not. Set both, or unset {rank[0]}.")
        if rank[1] >= size[1]:
            raise InputError(f"{rank[0]} = {rank[1]} does not fit {size[0]} = {size[1]}. Unset the stale one.")
        if launcher == "torchrun" and "TORCHELASTIC_RUN_ID" not in env:
            _check_not_stale(env, rank[1], size[1])
        one_machine = local[1] == size[1] if local else env.get("SLURM_STEP_NUM_NODES") == "1"
        job = re.sub(r"\W", "_", "-".join(env[name] for name in _JOB if name in env))
        return Placement(launcher, rank[1], size[1], one_machine, job[:100])
    return None


def _check_not_stale(env: Mapping[str, str], rank: int, size: int) -> None:
    outer = find_placement({name: value for name, value in env.items() if name != "RANK"})
    if outer and outer.size > 1 and (outer.rank, outer.size) != (rank, size) and outer.size >= size:
        raise InputError(
            f"RANK and WORLD_SIZE say rank {rank} of {size}, but {outer.launcher}'s "
            f"{_LAUNCHERS[outer.launcher][0][0]} says {outer.rank} of {outer.size}. Unset RANK and WORLD_SIZE."
        )


def without_placement(env: Mapping[str, str]) -> dict[str, str]:
    """An environment for processes that get their place from us."""
    stale = {"MASTER_PORT", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "RANK", "TORCHELASTIC_RUN_ID"}
    return {name: value for name, value in env.items() if name not in stale}
