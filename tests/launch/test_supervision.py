"""Real launchers and real signals."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest

import skerry
from tests import command
from tests.command import SKERRY, TINY, events, flags, free_address, hashes, wait_for
from tests.ranks import configure

pytestmark = pytest.mark.slow


@contextmanager
def running(tmp_path, *words, settings=(), **options):
    words = [
        *SKERRY,
        *map(str, words),
        *flags(TINY | {"run.dir": tmp_path / "run", "run.steps": 10**6} | dict(settings)),
    ]
    with open(tmp_path / "log", "a") as log, psutil.Popen(words, stdout=log, stderr=log, **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                process.kill()


def more_steps(tmp_path, count=3):
    """Waits for steps after the next start."""
    run_dir, started = tmp_path / "run", len(events(tmp_path / "run", "ready"))
    wait_for(lambda: len(events(run_dir, "ready")) > started)
    done = len(events(run_dir, "step"))
    wait_for(lambda: len(events(run_dir, "step")) > done + count)


def gone(processes):
    return wait_for(lambda: all(not p.is_running() or p.status() == psutil.STATUS_ZOMBIE for p in processes), 30)


def test_each_kind_of_preemption_saves_and_no_step_is_done_twice(tmp_path):
    for number, ranks in ((signal.SIGTERM, 2), (signal.SIGUSR1, 1), (signal.SIGINT, 1)):
        with running(tmp_path, "train", settings={"parallel.nproc": ranks}) as process:
            more_steps(tmp_path)
            process.send_signal(number)
            assert process.wait(60) == 75
    assert skerry.train(configure({"run.dir": tmp_path / "run", "run.steps": 10**6, "run.time_limit": 0.01})) == 75
    steps = [event["step"] for event in events(tmp_path / "run", "step")]
    assert steps == list(range(1, len(steps) + 1))
    assert hashes(tmp_path / "run")[0] == f"step-{steps[-1]}"


def test_no_rank_outlives_a_second_ctrl_c_or_a_killed_launcher(tmp_path):
    for numbers, status in (([signal.SIGINT] * 2, 130), ([signal.SIGKILL], -9)):
        with running(tmp_path, "launch", settings={"parallel.nproc": 2}) as process:
            ranks = wait_for(lambda: len(process.children()) == 2 and process.children())
            ranks[0].suspend()
            for number in numbers:
                process.send_signal(number)
                wait_for(lambda: number == signal.SIGKILL or "second Ctrl-C" in (tmp_path / "log").read_text())  # noqa: B023
            assert process.wait(60) == status
            assert gone(ranks)


# The rank signals itself, once at each of these steps. From outside, a busy machine could miss so short a run.
ACCIDENTS = """
import os, pathlib, signal
from skerry.launch.watch import Watch
ask, signals = Watch.should_stop, {31: signal.SIGKILL, 62: signal.SIGKILL, 93: signal.SIGSTOP}
def should_stop(self, step=None):
    if step in signals and not (done := pathlib.Path(__file__).with_name(f"signalled-{step}")).exists():
        done.touch()
        os.kill(os.getpid(), signals[step])
    return ask(self, step)
Watch.should_stop = should_stop
"""


def test_a_supervised_run_that_is_killed_and_hangs_ends_with_the_same_bits(tmp_path):
    settings = {"run.steps": 150, "checkpoint.every": 2, "compute.threads": 1}
    skerry.train(configure(settings, {"run.dir": tmp_path / "whole"}))
    (tmp_path / "sitecustomize.py").write_text(ACCIDENTS)
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    with running(tmp_path, "launch", "--backoff", 0, "--watchdog", 25, settings=settings, env=env) as process:
        assert process.wait(300) == 0
    log = (tmp_path / "log").read_text()
    assert log.count("was killed by SIGKILL") == 2
    assert "no step for 25 s" in log
    assert hashes(tmp_path / "run") == hashes(tmp_path / "whole")
    assert all(event["restart_s"] > 0 for event in events(tmp_path / "run", "ready")[1:])


# A stand-in for PALS's mpiexec: it starts the ranks here, under the names of the hosts that it is given.
MPIEXEC = f"""#!{sys.executable}
import os, subprocess, sys
words = sys.argv[1:]
if words == ["--version"]:
    sys.exit(print("mpiexec version 1.2.12"))
hosts, command = words[words.index("--hosts") + 1].split(","), words[words.index("--envall") + 1 :]
place = lambda n, host: dict(PALS_RANKID=str(n), PMI_SIZE=str(len(hosts)), PALS_LOCAL_SIZE=str(len(hosts)), HOST=host)
ranks = [subprocess.Popen(command, env=os.environ | place(n, host)) for n, host in enumerate(hosts)]
sys.exit(max([abs(rank.wait()) for rank in ranks]))
"""
# Hosts called bad fail in their third step, or hang there.
SITE = """
import os, socket, time
if host := os.environ.get("HOST"):
    from skerry.launch.watch import Watch
    socket.gethostname, ask = lambda: host, Watch.should_stop
    def should_stop(self, step=None):
        if step == 3 and host.startswith("bad"):
            time.sleep(1e6) if "hung" in host else 1 / 0
        return ask(self, step)
    Watch.should_stop = should_stop
"""


def under_pbs(tmp_path, hosts, *words):
    (tmp_path / "mpiexec").write_text(MPIEXEC)
    (tmp_path / "mpiexec").chmod(0o755)
    (tmp_path / "sitecustomize.py").write_text(SITE)
    (tmp_path / "nodes").write_text("\n".join(hosts))
    env = {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "PBS_NODEFILE": str(tmp_path / "nodes"),
        "PYTHONPATH": str(tmp_path),
    }
    settings = {"run.steps": 5, "checkpoint.every": 2}
    with running(tmp_path, "launch", "--backoff", 0, *words, settings=settings, env=os.environ | env) as process:
        return process.wait(300), (tmp_path / "log").read_text()


def test_a_failed_host_is_named_and_swapped_for_a_spare(tmp_path):
    status, log = under_pbs(tmp_path, ["good", "bad", "spare"], "--spares", 1)
    assert status == 0, log
    assert "error: rank 1 on bad failed" in log
    assert log.count("Traceback") == log.count("ZeroDivisionError") == 1
    assert [event["hosts"] for event in events(tmp_path / "run", "ready")] == [["good", "bad"], ["good", "spare"]]


def test_the_watchdog_shows_every_ranks_stack(tmp_path):
    status, log = under_pbs(tmp_path, ["good", "bad-hung"], "--watchdog", 30, "--retries", 0)
    assert status == 124, log
    first, second = log.split("=== rank ")[1:]
    assert "in should_stop" in second
    assert "in any" in first


@pytest.mark.parametrize(
    ("outcomes", "spares", "words"),
    [
        ([(1, 5), (1, 5), (1, 4)], [], "2 tries in a row made no progress"),
        ([(1, 1), (1, 2)], ["b"], "spare hosts have run out"),
        ([(2, 0)], [], "it"),
    ],
)
def test_a_supervisor_says_why_it_gives_up(outcomes, spares, words, monkeypatch):
    from skerry.launch.island import Outcome
    from skerry.launch.supervise import Policy, Supervisor

    def attempt(self, hosts, failed_at):
        status, step = left.pop(0)
        return Outcome(status, "it failed", hosts[0], step)

    left = list(outcomes)
    monkeypatch.setattr(Supervisor, "_attempt", attempt)
    assert words in Supervisor(None, Policy(backoff=0, hosts=["a"], spares=spares), ".").run().error
    assert not left


def test_torchrun_and_a_real_mpiexec_need_no_wrapper(tmp_path):
    settings = TINY | {"run.dir": tmp_path, "run.steps": 4}
    meet = ["--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--master-port", free_address().partition(":")[2]]
    torchrun = [sys.executable, "-m", "torch.distributed.run", *meet, "-m", "skerry"]
    subprocess.run([*torchrun, "train", *flags(settings | {"run.stop_after": 2})], check=True, timeout=200)
    if not (mpiexec := shutil.which("mpiexec.mpich")):
        pytest.skip("MPICH is not installed")
    subprocess.run([mpiexec, "-n", "2", *SKERRY, "train", *flags(settings)], check=True, timeout=200)
    assert [(event["step"], event["mesh"]["shard"]) for event in events(tmp_path, "ready")] == [(0, 2), (2, 2)]


def test_doctor_gives_a_fix_for_each_failure(tmp_path):
    done = command.skerry("doctor", "--json", "--run.dir", tmp_path, "--diloco.coordinator", free_address(), status=1)
    checks = {check["check"]: check for check in json.loads(done.stdout)["checks"]}
    assert [name for name, check in checks.items() if check["status"] == "fail"] == ["store"]
    assert "skerry coordinator" in checks["store"]["fix"]
    assert checks["collective"]["status"] == "ok"
