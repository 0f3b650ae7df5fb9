"""The machines of a Slurm or PBS allocation, or of a hostfile."""

import itertools
import re
from collections.abc import Mapping

from skerry.config.load import read_text
from skerry.errors import InputError

SCHEDULERS_LAUNCHER = {"slurm": "srun", "pbs": "mpiexec"}
_HOST = re.compile(r"\w[\w.-]*")
_NODELIST_ITEM = re.compile(r"(?:[^,\[]|\[[^\]]*\])+")
"""Up to the next comma that is not in brackets."""


def expand_nodelist(nodelist: str) -> list[str]:
    """Slurm's `gpu[01-03,07],login1` as names."""
    hosts: list[str] = []
    for item in _NODELIST_ITEM.findall(nodelist):
        choices = []
        for number, piece in enumerate(re.split(r"[\[\]]", item)):
            in_brackets = number % 2 == 1
            if in_brackets:
                choices.append([name for span in piece.split(",") for name in _span(span)])
            else:
                choices.append([piece])
        hosts += map("".join, itertools.product(*choices))
    return hosts


def _span(span: str) -> list[str]:
    """`08-10` as 08, 09 and 10."""
    first, _, last = span.partition("-")
    return [str(number).zfill(len(first)) for number in range(int(first), int(last or first) + 1)]


def read_hostfile(path: str) -> list[str]:
    """One host a line, each counted once. What follows a name (`slots=4`, `:4`, a comment) is not used."""
    hosts = []
    for number, line in enumerate(read_text(path, "hostfile").splitlines(), 1):
        words = line.partition("#")[0].split()
        if not words:
            continue
        host = words[0].partition(":")[0]
        if not _HOST.fullmatch(host):
            raise InputError(f"{path}, line {number}: {words[0]!r} is not a host's name.")
        hosts.append(host)
    if not hosts:
        raise InputError(f"{path} names no host. Put one on each line.")
    return list(dict.fromkeys(hosts))


def allocated_cores(env: Mapping[str, str]) -> int | None:
    """The fewest that a Slurm job has on any of its hosts. It writes them as `64(x2),32`."""
    listed = env.get("SLURM_JOB_CPUS_PER_NODE") or env.get("SLURM_CPUS_ON_NODE")
    return min(int(item.partition("(")[0]) for item in listed.split(",")) if listed else None


def allocation(env: Mapping[str, str]) -> tuple[str | None, list[str]]:
    """The scheduler that this process runs under, and its job's hosts."""
    if nodelist := env.get("SLURM_JOB_NODELIST") or env.get("SLURM_NODELIST"):
        return "slurm", expand_nodelist(nodelist)
    if nodefile := env.get("PBS_NODEFILE"):
        return "pbs", read_hostfile(nodefile)
    return None, []
