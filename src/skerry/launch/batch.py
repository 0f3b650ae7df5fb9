"""Batch scripts for Slurm and PBS."""

import os
import re
import shlex
import sys
from typing import NamedTuple

from skerry.errors import InputError

SUBMIT = {"slurm": "sbatch", "pbs": "qsub"}


class Job(NamedTuple):
    name: str
    nodes: int
    gpus: int
    time: str | None
    account: str | None
    queue: str | None
    directives: list[str]
    """Further options for the scheduler, as it spells them."""


def minutes_of(time: str) -> float:
    if not (match := re.fullmatch(r"(\d+):([0-5]\d):([0-5]\d)", time)):
        raise InputError(f"--time {time!r} is not HH:MM:SS. Write it as in 12:00:00.")
    hours, minutes, seconds = map(int, match.groups())
    return hours * 60 + minutes + seconds / 60


def _slurm_directives(job: Job) -> list[str]:
    options = {
        "job-name": job.name,
        "nodes": job.nodes,
        "gpus-per-node": job.gpus,
        "time": job.time,
        "account": job.account,
        "partition": job.queue,
        "signal": "B:USR1@120",  # To the launcher, two minutes before the limit.
        "open-mode": "append",  # A requeued job keeps its log.
    }
    flags = [f"--{key}={value}" for key, value in options.items() if value]
    flags += ["--exclusive", "--requeue", "--no-kill", *job.directives]
    return [f"#SBATCH {flag}" for flag in flags]


def _pbs_directives(job: Job) -> list[str]:
    select = f"select={job.nodes}"
    if job.gpus:
        select += f":ngpus={job.gpus}"
    flags = [f"-N {job.name}", f"-l {select}"]
    if job.time:
        flags.append(f"-l walltime={job.time}")
    if job.account:
        flags.append(f"-A {job.account}")
    if job.queue:
        flags.append(f"-q {job.queue}")
    flags += ["-l place=scatter", "-j oe", "-V", *job.directives]
    return [f"#PBS {flag}" for flag in flags]


def script(scheduler: str, job: Job, arguments: list[str]) -> str:
    """A job that runs `skerry launch` with these arguments, and that saves before its time is up."""
    # A scheduler reads its directives by rules of its own, so only words that need no quoting go there.
    for option, value in (("job-name", job.name), ("account", job.account), ("queue", job.queue)):
        if value is not None and not re.fullmatch(r"\w[\w.,@:+-]*", value, re.ASCII):
            raise InputError(f"--{option} {value!r} cannot go in a batch script. Use letters, digits, - _ and dots.")
    for directive in job.directives:
        if not directive.startswith("-") or not directive.isprintable():
            raise InputError(
                f"--directive {directive!r} is not one line of options. Write it as in '-l filesystems=home'."
            )
    if job.time:
        minutes = minutes_of(job.time)
        minutes_to_save = min(10.0, minutes / 10)
        arguments = ["--run.time_limit", f"{minutes - minutes_to_save:g}", *arguments]
    directives = _slurm_directives(job) if scheduler == "slurm" else _pbs_directives(job)
    command = shlex.join([sys.executable, "-m", "skerry", "launch", *arguments])
    lines = [
        "#!/bin/bash",
        *directives,
        f"cd {shlex.quote(os.getcwd())} || exit 1",
        f"exec {command}",  # So that the scheduler's signals reach the launcher.
    ]
    return "\n".join(lines) + "\n"
