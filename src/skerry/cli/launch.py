"""Start an island over a Slurm or PBS allocation, a hostfile or this machine, and keep it running.

parallel.nproc is the ranks on each host. Exit status: 0 done, 1 failed, 2 bad input, 75 stopped early and
saved, 124 hung.
"""

import argparse
import math
import os
import shlex
import shutil
import subprocess
from pathlib import Path

from skerry.cli.arguments import Parser, amount, positive, whole
from skerry.config import Config
from skerry.errors import InputError, RunError
from skerry.launch import batch
from skerry.launch.commands import LAUNCHERS, commands_for, gpus_on
from skerry.launch.hosts import SCHEDULERS_LAUNCHER, allocation, read_hostfile
from skerry.launch.island import Commands, Ranks, local_commands
from skerry.launch.supervise import Policy, Supervisor, say
from skerry.redaction import redacted
from skerry.run.preflight import check, gpus, ranks_here
from skerry.storage.bucket import is_url

_JOB_OPTIONS = ("scheduler", "time", "account", "queue", "job_name", "gpus", "script", "directive")
_PASSED_TO_JOB = ("launcher", "spares", "retries", "patience", "backoff", "watchdog")


def _parser() -> Parser:
    parser = Parser("launch", __doc__, takes_config=True)
    add = parser.add_argument
    add("--launcher", choices=LAUNCHERS, help="unset: srun under Slurm, mpiexec under PBS, ssh for a hostfile")
    add("--hostfile", metavar="FILE", help="one host a line")
    add("--nodes", type=positive, metavar="N", help="hosts to train on; unset, all but the spares")
    add("--spares", type=whole, default=0, metavar="N", help="hosts held back to replace failed ones")
    add("--no-bind", action="store_true", help="do not give each rank its own cores")
    add("--retries", type=whole, metavar="N", help="most restarts; unset, no limit")
    add(
        "--patience",
        type=whole,
        default=2,
        metavar="N",
        help="give up after N tries without progress; 0 never does [2]",
    )
    add(
        "--backoff",
        type=amount,
        default=5.0,
        metavar="SECONDS",
        help="pause before a restart; it doubles [5]",
    )
    add(
        "--watchdog",
        type=amount,
        default=1800.0,
        metavar="SECONDS",
        help="restart after so long without a step; 0 is off [1800]",
    )
    add("--dry-run", action="store_true", help="print the command or the script, and start nothing")
    job = parser.add_argument_group("batch jobs").add_argument
    job("--script", metavar="FILE", help="write a batch script that runs this command")
    job("--submit", action="store_true", help="submit that script; unset, it is job.sh in the run folder")
    job("--scheduler", choices=list(batch.SUBMIT), help="unset, the one that is installed")
    job("--time", metavar="HH:MM:SS", help="the job's limit; the run saves and stops shortly before")
    job("--gpus", type=positive, metavar="N", help="GPUs to ask for on each node")
    job("--account")
    job("--queue", "--partition")
    job("--job-name")
    job("--directive", action="append", metavar="TEXT", help="any other, as in --directive='-l filesystems=home'")
    return parser


def _job_arguments(args: argparse.Namespace, flags: list[tuple[str, str]]) -> list[str]:
    """Those of the `skerry launch` that runs inside the job."""
    arguments = [f"--{key}={value}" for key, value in flags]
    if args.no_bind:
        arguments.append("--no-bind")
    for key in _PASSED_TO_JOB:
        value = getattr(args, key)
        if value is not None:
            arguments.append(f"--{key}={value}")
    if args.file:
        arguments.append(args.file if is_url(args.file) else os.path.abspath(args.file))
    return arguments


def _batch_job(args: argparse.Namespace, run_dir: str, flags: list[tuple[str, str]]) -> int:
    scheduler = args.scheduler or next((name for name, tool in batch.SUBMIT.items() if shutil.which(tool)), None)
    if not scheduler:
        raise InputError("neither sbatch nor qsub is on the PATH. Say which script to write with --scheduler.")
    if args.hostfile:
        raise InputError("a batch job gets its hosts from the scheduler. Remove --hostfile.")
    job = batch.Job(
        name=args.job_name or "skerry",
        nodes=(args.nodes or 1) + args.spares,
        gpus=args.gpus or 0,
        time=args.time,
        account=args.account,
        queue=args.queue,
        directives=args.directive or [],
    )
    text = batch.script(scheduler, job, _job_arguments(args, flags))
    if args.dry_run:
        print(text, end="")
        return 0
    path = Path(args.script or Path(run_dir) / "job.sh").resolve()
    if redacted(text) != text and path.is_relative_to(Path(run_dir).resolve()):
        raise InputError(
            "a flag has a password, and the run folder keeps none. Move it to the run file, or give --script."
        )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
        print(f"Wrote {path}.", flush=True)
        if args.submit and subprocess.run([batch.SUBMIT[scheduler], path]).returncode:
            raise RunError(f"{batch.SUBMIT[scheduler]} refused {path}. Its reason is above.")
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}.") from None
    return 0


def _launcher_and_hosts(args: argparse.Namespace) -> tuple[str, list[str]]:
    if args.hostfile:
        hosts = read_hostfile(args.hostfile)
        if args.launcher == "local":
            raise InputError("--launcher local starts ranks only here. Remove it, or --hostfile.")
        return args.launcher or "ssh", hosts
    scheduler, hosts = allocation(os.environ)
    launcher = args.launcher or (SCHEDULERS_LAUNCHER[scheduler] if scheduler else "local")
    if launcher == "local" or not hosts:
        hosts = ["localhost"]
    return launcher, hosts


def _gpus_a_host(config: Config, launcher: str, host: str) -> int:
    kind, _, named = config.compute.device.partition(":")
    if named or kind == "cpu":
        return len(named.split(",")) if named else 0
    is_elsewhere = launcher == "srun" and os.environ.get("SLURMD_NODENAME") is None
    return gpus_on(host) if is_elsewhere else len(gpus(config)[1])


def main(argv: list[str]) -> int:
    parser = _parser()
    args, config = parser.parse_with_config(argv)
    if args.script or args.submit or (args.dry_run and args.scheduler):
        _, flags = parser.parse_with_flags(argv)
        return _batch_job(args, config.run.dir, flags)
    if unused := [key for key in _JOB_OPTIONS if getattr(args, key)]:
        raise InputError(f"--{unused[0].replace('_', '-')} is for a batch job. Add --script FILE or --submit.")

    launcher, hosts = _launcher_and_hosts(args)
    nodes = args.nodes or max(1, len(hosts) - args.spares)
    if nodes + args.spares > len(hosts):
        raise InputError(
            f"{nodes} nodes and {args.spares} spares are more than the {len(hosts)} hosts here. Ask for fewer."
        )
    per_host = config.parallel.nproc
    if not per_host:
        per_host = max(1, ranks_here(config, nodes * _gpus_a_host(config, launcher, hosts[0])) // nodes)
    size = nodes * per_host
    direct = launcher == "local"
    bind = not args.no_bind

    def commands(hosts: list[str]) -> Commands:
        return local_commands(size) if direct else commands_for(launcher, hosts, per_host, bind)

    check(config, size, read_data=not args.dry_run)
    if args.dry_run:
        commands_in = commands(hosts[:nodes])
        for command in commands_in(Path(config.run.dir) / ".skerry-CONTROL"):
            print(shlex.join(command))
        return 0
    policy = Policy(
        retries=math.inf if args.retries is None else args.retries,
        patience=args.patience or math.inf,
        backoff=args.backoff,
        watchdog=args.watchdog or math.inf,
        minutes=config.run.time_limit,
        hosts=hosts[:nodes],
        spares=hosts[nodes : nodes + args.spares],
        per_host=per_host,
    )

    def start(hosts: list[str], failed_at: float | None) -> Ranks:
        return Ranks(config, commands(hosts), size, direct, failed_at=failed_at, bind=bind)

    outcome = Supervisor(start, policy, config.run.dir).run()
    if outcome.error:
        say(f"error: {outcome.error}")
    elif outcome.status:
        say("Stopped early, and saved.")
    else:
        say("The run is done.")
    return outcome.status
