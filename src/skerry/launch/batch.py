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


def minutes_of(time: str) -> float:
    if not (match := re.fullmatch(r"(\d+):([0-5]\d):([0-5]\d)", time)):
        raise InputError(f"--time {time!r} is not HH:MM:SS. Write it as in 12:00:00.")
    return int(match[1]) * 60 + int(match[2]) + int(match[3]) / 60


def script(scheduler: str, job: Job, arguments: list[str]) -> str:
    """A job that runs `skerry launch` with these arguments, and that saves before its time is up."""
    # A scheduler reads its directives by rules of its own, so only words that need no quoting go there.
    for option, value in (("job-name", job.name), ("account", job.account), ("queue", job.queue)):
        if value is not None and not re.fullmatch(r"\w[\w.,@:+-]*", value, re.ASCII):
            raise InputError(f"--{option} {value!r} cannot go in a batch script. Use letters, digits, - _ and dots.")
    if job.time:
        minutes = minutes_of(job.time)
        arguments = ["--run.time_limit", f"{minutes - min(10.0, minutes / 10):g}", *arguments]
    if scheduler == "slurm":
        options = {"job-name": job.name, "nodes": job.nodes, "gpus-per-node": job.gpus, "time": job.time}
        options |= {
            "account": job.account,
            "partition": job.queue,
            "signal": "B:USR1@120",
            "open-mode": "append",
        }
        lines = [f"#SBATCH --{key}={value}" for key, value in options.items() if value]
        lines += ["#SBATCH --exclusive", "#SBATCH --requeue", "#SBATCH --no-kill"]
    else:
        pairs = [("-N", job.name), ("-l", f"select={job.nodes}" + f":ngpus={job.gpus}" * bool(job.gpus))]
        pairs += [("-l", job.time and f"walltime={job.time}"), ("-A", job.account), ("-q", job.queue)]  # type: ignore[list-item]
        lines = [f"#PBS {flag} {value}" for flag, value in [*pairs, ("-l", "place=scatter"), ("-j", "oe")] if value]
        lines.append("#PBS -V")
    command = shlex.join([sys.executable, "-m", "skerry", "launch", *arguments])
    return "\n".join(["#!/bin/bash", *lines, f"cd {shlex.quote(os.getcwd())} || exit 1", f"exec {command}", ""])
