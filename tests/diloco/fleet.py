"""A real coordinator or store, and real islands, each a process that a test can signal."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack

import psutil

import skerry
from skerry.cli import main
from tests.command import SKERRY, TINY, events, flags, free_address, wait_for
from tests.ranks import CONTEXT


def _passed_on():
    return {key: value for key, value in os.environ.items() if key.startswith(("SKERRY_", "AWS_"))}


def _island(words, log, env, before):
    os.setsid()
    for key in _passed_on():  # The fork server has those of whichever test started it.
        del os.environ[key]
    os.environ.update(env)
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if before:
        before()
    sys.exit(main(words))


class Fleet(ExitStack):
    """Islands are forked with torch already imported, which saves seconds each, unless they need a `fresh` start."""

    def __init__(self, folder, settings=None, heartbeat=2, store=None, env=None):
        """`env` is the coordinator's."""
        super().__init__()
        self.env = env or {}
        self.folder, self.address, self.heartbeat = folder, free_address(), heartbeat
        meeting = {"diloco.store": store} if store else {"diloco.coordinator": self.address}
        self.settings = TINY | meeting | {"diloco.inner_steps": 4} | (settings or {})
        self.islands, self._ends = {}, {}
        if not store:
            self.start_coordinator()

    def start_coordinator(self):
        command = [*SKERRY, "coordinator", "--bind", self.address, "--heartbeat-timeout", str(self.heartbeat)]
        command += ["--dir", self.folder / "coordinator"]
        self.coordinator = self.enter_context(
            subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | self.env)
        )
        self.callback(self.coordinator.kill)

    def await_coordinator(self):
        assert b"listens" in self.coordinator.stdout.readline()

    def start(self, name, settings=None, env=None, before=None, fresh=False):
        own = {"run.dir": self.folder / name, "diloco.island": name}
        self._start(name, ["train", *flags(self.settings | own | (settings or {}))], env, before, fresh)

    def resume(self, name, run_dir, settings, before=None):
        self._start(name, ["train", str(run_dir), *flags(settings)], None, before, False)

    def join(self, name, settings=None, env=None, before=None, fresh=False):
        own = {key: value for key, value in self.settings.items() if key.startswith(("compute.", "log.every"))}
        own |= {"run.dir": self.folder / name, "diloco.island": name}
        self._start(
            name,
            ["join", str(self.settings.get("diloco.store", self.address)), *flags(own | (settings or {}))],
            env,
            before,
            fresh,
        )

    def _start(self, name, words, env, before, fresh):
        log = self.folder / f"{name}.log"
        if fresh:
            with open(log, "a") as file:
                process = subprocess.Popen([*SKERRY, *words], env=os.environ | (env or {}), stdout=file, stderr=file)
            self._ends[name] = process.poll
        else:
            passed = _passed_on() | (env or {})
            (process := CONTEXT.Process(target=_island, args=(words, log, passed, before))).start()
            self._ends[name] = lambda: process.exitcode
        self.islands[name] = psutil.Process(process.pid)
        self.callback(process.kill)

    def signal(self, name, number):
        """SIGSTOP and SIGCONT go to every rank, as when a machine is paused."""
        island = self.islands[name]
        for process in [island, *(island.children() if number in (signal.SIGSTOP, signal.SIGCONT) else [])]:
            process.send_signal(number)

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def status(self, name):
        """Waits for its exit."""
        wait_for(lambda: self._ends[name]() is not None)
        return self._ends[name]()

    def wait(self, *names, status=0):
        for name in names:
            assert self.status(name) == status, self.log(name)

    def rounds(self, name):
        return events(self.folder / name, "round")

    def await_round(self, *names):
        """Waits for a new round that exactly these islands contribute to, and that all of them log."""
        seen = {name: len(self.rounds(name)) for name in names}

        def merged():
            for name in names:
                assert self._ends[name]() is None, self.log(name)
            return all(any(r["islands"] == sorted(names) for r in self.rounds(n)[seen[n] :]) for n in names)

        wait_for(merged)

    def assert_one_history(self, *names):
        rounds = {}
        for event in (event for name in names for event in self.rounds(name)):
            assert rounds.setdefault(event["round"], event)["digest"] == event["digest"], event
        members = [own for event in rounds.values() for own in event["members"].values()]
        rows = [(own["data"], row) for own in members for span in own.get("rows", []) for row in range(*span)]
        assert len(rows) == len(set(rows)) > 0


def slow_steps(seconds=0.02):
    """For `before`: keeps an endless tiny run from taking a whole core."""
    import time

    step = skerry.run.step.Stepper.step
    skerry.run.step.Stepper.step = lambda *arguments: (time.sleep(seconds), step(*arguments))[1]
