"""Whatever happens to a run folder and its remote, the state that resumes is the one that the user means.

The model of that is a list: the rate of each step of the living history. A plain loop over it gives the weights.
"""

import errno
import functools
import itertools
import os
import shutil
import signal
import sys
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import skerry
from skerry.checkpoint.format.lineage import Abandoned
from skerry.checkpoint.format.manifest import SyncRecord
from skerry.checkpoint.history import folder
from skerry.checkpoint.history.history import History
from skerry.checkpoint.load import resume
from skerry.checkpoint.load.checkpoint import open_checkpoint
from skerry.checkpoint.save import thread
from skerry.errors import Diverged
from skerry.parallel.world import World
from skerry.run import loop
from skerry.run.sync import Solo
from tests.ranks import CONTEXT, assembled, configure

BASE = {"optim.name": "sgd", "optim.decay": "none", "optim.warmup_steps": 0, "model.layers": 1, "run.steps": 1000}
BASE |= {"checkpoint.every": 2, "checkpoint.patience": 0}
FILE_CHANGES = ("os.rename", "os.remove", "os.mkdir", "os.rmdir", "shutil.copyfile")
some_steps = st.integers(1, 7)
kills = st.none() | st.integers(0, 45)


@functools.cache
def weights_after(rates):
    with assembled(configure(BASE)) as run:
        for step, rate in enumerate(rates):
            run.stepper.step(run.data.batches(np.arange(4 * step, 4 * step + 4)), rate, step)
        return {name: part.tensor.clone() for name, part in run.model.parts.items()}


def assert_holds(saved, rates):
    assert saved.step == len(rates), saved.path
    for name, expected in weights_after(tuple(rates)).items():
        assert torch.equal(saved.weights(name), expected), saved.path


class Healed(Solo):
    """Stands in for an island that has lost a split, and has just taken the winner's state."""

    def __init__(self, config, step, fork):
        tokens = step * 64
        record = SyncRecord(step=step, tokens=tokens, run_tokens=tokens, position=step * 4, done=False)
        super().__init__(config, None, record)
        self.fork = fork
        self.must_save = True

    def state(self):
        abandoned = Abandoned(self.fork, is_set_aside=self.fork % 2 == 0) if self.must_save else None
        self.must_save = False
        return replace(super().state(), abandoned=abandoned)


@dataclass
class Job:
    settings: dict
    room: int | None = None
    """The checkpoints that the disk holds."""
    fork: int | None = None
    winner: list = field(default_factory=list)
    """With `fork`, the history that the job heals to."""

    def run(self):
        with ExitStack() as stack:
            stack.enter_context(patch.object(loop, "_conclude", lambda run_dir: ""))  # Writing the page is slow.
            if self.room is not None:
                stack.enter_context(patch.object(thread, "write_parts", self._filling(thread.write_parts)))
            if self.fork is not None:
                stack.enter_context(patch.object(loop, "_train", self._healing(loop._train)))
            assert skerry.train(configure(self.settings)) == 0

    def _filling(self, write):
        def write_if_room(path, parts):
            if len(folder.steps_in(path.parents[1])) >= self.room:
                raise OSError(errno.ENOSPC, "No space left on device")
            return write(path, parts)

        return write_if_room

    def _healing(self, train):
        theirs = weights_after(tuple(self.winner))

        def heal_and_train(parts, world, watch):
            for name, part in parts.stepper._model.parts.items():
                part.tensor.copy_(theirs[name])
            return train(replace(parts, sync=Healed(parts.run.config, len(self.winner), self.fork)), world, watch)

        return heal_and_train

    def run_until_killed(self, changes):
        """SIGKILL comes just before that many files or folders of the run have been changed."""
        root = str(self.settings["run.dir"].parent)
        count = itertools.count()

        def watch(event, arguments):
            is_write = event == "open" and isinstance(arguments[1], str) and "w" in arguments[1]
            if (is_write or event in FILE_CHANGES) and root in str(arguments[0]) and next(count) == changes:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(watch)
        with suppress(Diverged):
            self.run()


class Life(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.rates = []
        self.finished = set()
        self._new_rates = (number / 1000 for number in itertools.count(10))
        self.rate = next(self._new_rates)

    def teardown(self):
        shutil.rmtree(self.root)

    @initialize(keep=st.integers(1, 3), has_remote=st.booleans(), steps=some_steps)
    def begin(self, keep, has_remote, steps):
        self.remote = self.root / "re[m]ote" if has_remote else None
        self.settings = BASE | {"run.dir": self.root / "run", "checkpoint.keep": keep, "checkpoint.remote": self.remote}
        self.go_on(steps, None)

    def resumed(self):
        config = configure(self.settings)
        with ExitStack() as stack:
            resume.claim_folder(config, World(), stack)
            return resume.choose_start(config, World(), History(config), restarted=False).saved

    def on_disk(self):
        return folder.steps_in(self.root / "run/checkpoints")

    def kill(self, job, changes, kept, meant):
        """Leaves either all that there was, or the first `kept` steps and some of what was `meant` to follow."""
        process = CONTEXT.Process(target=job.run_until_killed, args=(changes,))
        process.start()
        process.join(120)
        assert process.exitcode in (0, -signal.SIGKILL)
        saved = self.resumed()
        if saved is None:
            assert kept == 0
        elif saved.manifest.settings.optim.lr == job.settings["optim.lr"] != self.rates[-1]:
            assert saved.step >= kept
            assert_holds(saved, meant[: saved.step])
        elif job.settings["optim.lr"] == self.rates[-1]:
            assert_holds(saved, meant[: max(kept, saved.step)])
        else:
            assert saved.step in (kept, len(self.rates))
            assert_holds(saved, self.rates[: saved.step])

    def carry_out(self, kept, steps, kill, flags=None, **faults):
        """A command that keeps so many steps and adds others. After a kill the user runs it again."""
        meant = (faults.get("winner") or self.rates[:kept]) + [self.rate] * steps
        job = Job(self.settings | {"optim.lr": self.rate, "run.stop_after": len(meant)} | (flags or {}), **faults)
        if kill is not None:
            self.kill(job, kill, kept, meant)
        job.run()
        self.rates = meant
        self.finished = {step for step in self.finished if step <= kept}

    @rule(steps=some_steps, kill=kills)
    def go_on(self, steps, kill):
        self.carry_out(len(self.rates), steps, kill)

    @rule(steps=some_steps, kill=kills)
    def finish(self, steps, kill):
        """Whatever comes next extends it."""
        self.carry_out(len(self.rates), steps, kill, {"run.steps": len(self.rates) + steps, "run.stop_after": None})
        self.finished.add(len(self.rates))

    @rule(data=st.data(), steps=some_steps, kill=kills)
    def roll_back(self, data, steps, kill):
        step = data.draw(st.sampled_from(self.on_disk()))
        name = data.draw(st.sampled_from([f"step-{step}", self.root / f"run/checkpoints/step-{step}"]))
        self.rate = next(self._new_rates)
        self.carry_out(step, steps, kill, {"checkpoint.resume": name})

    @rule(steps=some_steps, kill=kills)
    def start_afresh(self, steps, kill):
        self.rate = next(self._new_rates)
        self.carry_out(0, steps, kill, {"checkpoint.resume": "never"})

    @rule(data=st.data(), theirs=some_steps, steps=some_steps, kill=kills)
    def heal(self, data, theirs, steps, kill):
        fork = data.draw(st.integers(0, len(self.rates) - 1))
        winner = self.rates[:fork] + [next(self._new_rates)] * theirs
        self.rate = next(self._new_rates)
        self.carry_out(fork, steps, kill, fork=fork, winner=winner)

    @rule(kill=kills)
    def diverge(self, kill):
        job = Job(self.settings | {"optim.lr": 1e5})
        if kill is not None:
            self.kill(job, kill, len(self.rates), self.rates + [1e5] * 30)
        with pytest.raises(Diverged, match=f"goes on from step {len(self.rates)},"):
            job.run()

    @rule(steps=some_steps)
    def fill_the_disk(self, steps):
        room = len(self.on_disk())
        try:
            self.carry_out(len(self.rates), steps, None, room=room)
        except skerry.RunError:
            # Only these may not go: the newest, the last healthy one, a rollback's, and the finished ones.
            assert room <= 3 + len(self.finished)
            self.rates += [self.rate] * (self.resumed().step - len(self.rates))

    @precondition(lambda self: self.remote)
    @rule()
    def lose_the_disk(self):
        shutil.rmtree(self.root / "run")

    @invariant()
    def the_living_history_resumes_and_exports(self):
        assert_holds(self.resumed(), self.rates)
        assert_holds(open_checkpoint(self.root / "run"), self.rates)
        if self.remote:
            assert_holds(open_checkpoint(self.remote), self.rates)

    @invariant()
    def finished_models_stay(self):
        for step in self.finished:
            home = self.remote or self.root / "run/checkpoints"
            assert_holds(open_checkpoint(home / f"step-{step}"), self.rates[:step])


Life.TestCase.settings = settings(
    max_examples=int(os.environ.get("LIVES", 5)), stateful_step_count=12, phases=[Phase.generate]
)
TestLife = pytest.mark.slow(Life.TestCase)
