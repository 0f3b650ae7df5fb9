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


class _Variables(NamedTuple):
    """Those in which a launcher may give each figure. The first that is set counts."""

    rank: list[str]
    size: list[str]
    local_size: list[str]
    """The ranks on this machine."""


class _Figure(NamedTuple):
    source: str
    """The variable that gave it, for messages."""
    value: int


# An inner launcher comes before those that may have started it.
_LAUNCHERS = {
    "torchrun": _Variables(rank=["RANK"], size=["WORLD_SIZE"], local_size=["LOCAL_WORLD_SIZE"]),
    "Open MPI": _Variables(
        rank=["OMPI_COMM_WORLD_RANK"],
        size=["OMPI_COMM_WORLD_SIZE"],
        local_size=["OMPI_COMM_WORLD_LOCAL_SIZE"],
    ),
    "PALS": _Variables(
        rank=["PALS_RANKID"],
        size=["PMI_SIZE", "PALS_WORLD_SIZE", "WORLD_SIZE"],
        local_size=["PALS_LOCAL_SIZE", "PMI_LOCAL_SIZE"],
    ),
    "MPICH": _Variables(rank=["PMI_RANK"], size=["PMI_SIZE"], local_size=["MPI_LOCALNRANKS", "PMI_LOCAL_SIZE"]),
    "srun": _Variables(rank=["SLURM_PROCID"], size=["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"], local_size=[]),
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


def _figure(env: Mapping[str, str], names: list[str]) -> _Figure | None:
    for name in names:
        if not env.get(name):
            continue
        if not env[name].isdecimal():
            raise InputError(f"{name} = {env[name]!r} is not a whole number. Unset it, or correct it.")
        return _Figure(name, int(env[name]))
    return None


def _in_slurm_step(env: Mapping[str, str]) -> bool:
    """A batch script has SLURM_PROCID and the job's SLURM_NTASKS too, yet is only one process."""
    if "SLURM_PTY_PORT" in env:  # And so is a shell that `srun --pty` has started.
        return False
    step = env.get("SLURM_STEP_ID")
    if step is None:
        return "SLURM_TASK_PID" not in env
    return step.isdecimal() and int(step) < _SPECIAL_STEPS


def find_placement(env: Mapping[str, str] = os.environ) -> Placement | None:
    """None if no launcher started this process as a rank."""
    for launcher, variables in _LAUNCHERS.items():
        rank = _figure(env, variables.rank)
        size = _figure(env, variables.size)
        local_size = _figure(env, variables.local_size)
        if rank is None or (launcher == "srun" and not _in_slurm_step(env)):
            continue
        if size is None and launcher == "PALS" and local_size is not None and "PBS_NODEFILE" in env:
            hosts = read_hostfile(env["PBS_NODEFILE"])
            size = _Figure("PALS_LOCAL_SIZE x the hosts in PBS_NODEFILE", local_size.value * len(hosts))
        if size is None:
            raise InputError(f"{rank.source} is set, but {variables.size[0]} is not. Set both, or unset {rank.source}.")
        if rank.value >= size.value:
            raise InputError(
                f"{rank.source} = {rank.value} does not fit {size.source} = {size.value}. Unset the stale one."
            )
        if launcher == "torchrun" and "TORCHELASTIC_RUN_ID" not in env:
            _check_not_stale(env, rank.value, size.value)
        one_machine = local_size.value == size.value if local_size else env.get("SLURM_STEP_NUM_NODES") == "1"
        job = re.sub(r"\W", "_", "-".join(env[name] for name in _JOB if name in env))
        return Placement(launcher, rank.value, size.value, one_machine, job[:100])
    return None


def _check_not_stale(env: Mapping[str, str], rank: int, size: int) -> None:
    """A RANK that torchrun did not set may be left over in a shell, and would give every process the same place."""
    outer = find_placement({name: value for name, value in env.items() if name != "RANK"})
    if outer is None or outer.size == 1 or outer.size < size:
        return
    if outer.rank != rank or outer.size != size:
        raise InputError(
            f"RANK and WORLD_SIZE say rank {rank} of {size}, but {outer.launcher}'s "
            f"{_LAUNCHERS[outer.launcher].rank[0]} says {outer.rank} of {outer.size}. Unset RANK and WORLD_SIZE."
        )


def without_placement(env: Mapping[str, str]) -> dict[str, str]:
    """An environment for processes that get their place from us."""
    stale = {"MASTER_PORT", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "RANK", "TORCHELASTIC_RUN_ID"}
    # A shell that srun has started has those of its own step, which a new step would take for requests.
    of_a_step = ("SLURM_CPU_BIND", "SLURM_PTY_", "SLURM_DISTRIBUTION", "SLURM_TRES_PER_TASK", "PMI_")
    return {name: value for name, value in env.items() if name not in stale and not name.startswith(of_a_step)}
