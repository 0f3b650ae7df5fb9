"""Resolves a run, builds its parts, and runs the one loop. Every rank of an island runs this file."""

import gc
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NoReturn

from skerry import ranges
from skerry.checkpoint.history.history import History
from skerry.checkpoint.load import resume
from skerry.config import Config
from skerry.errors import EXIT_PREEMPTED, Diverged, StartOver, Unscored
from skerry.launch.watch import Watch
from skerry.metrics.observer import Observer
from skerry.parallel.world import World
from skerry.run.build import Parts, build
from skerry.run.fitter import Fitter
from skerry.run.guard import Rollbacks
from skerry.run.resolve import resolve
from skerry.run.step import Unchanged

log = logging.getLogger(__name__)


def run(config: Config, world: World, watch: Watch) -> int:
    """Trains until the run ends or is told to stop, and returns the exit status. Collective."""
    is_requeued = os.environ.get("SLURM_RESTART_COUNT", "0") != "0"
    restarted = world.host.broadcast(bool(watch.failed_at) or is_requeued)
    rollbacks = Rollbacks()
    fitter = Fitter(world)
    with ExitStack() as claim:
        resume.claim_folder(config, world, claim)
        while True:
            try:
                return _try(config, world, watch, restarted, rollbacks, fitter)
            except StartOver as reason:
                if reason.needs_new_ranks:
                    raise
            restarted = True
            gc.collect()  # The device has no room for a second model.


def _try(config: Config, world: World, watch: Watch, restarted: bool, rollbacks: Rollbacks, fitter: Fitter) -> int:
    with ExitStack() as stack:
        observer = stack.enter_context(Observer(config, world, _conclude))
        history = History(config)
        resolved = resolve(config, world, history, fitter, observer, restarted, stack)
        parts = build(resolved, world, history, observer, watch, stack)
        try:
            return _train(parts, world, watch)
        except Diverged as reason:
            _go_back(reason, resolved.config, parts, rollbacks)


def _conclude(folder: Path) -> str:
    from skerry.report.page import conclude  # Only rank 0 needs it, and only at the end.

    return conclude(folder)


def _train(parts: Parts, world: World, watch: Watch) -> int:
    config = parts.run.config
    sync = parts.sync
    guard = parts.guard
    validator = parts.validator
    saver = parts.saver
    observer = parts.observer

    @contextmanager
    def saved_if_it_fails() -> Iterator[None]:
        try:
            yield
        except (Unchanged, Unscored):
            if step != saved_step and guard.is_worth_saving():
                saver.save(parts.state, last=True)
            raise

    step = int(sync.progress)
    saved_step = step
    stop_after = config.run.stop_after or float("inf")
    (stopped,) = world.host.any(watch.should_stop() or sync.must_stop)
    last = stopped or sync.done or step >= stop_after or validator.is_out_of_patience
    is_stored = last and parts.run.start.is_stored_at(step, sync.done)
    if step == 0 and not last:
        validator.at_start()
    while not last:
        if not sync.await_rows():
            step = int(sync.progress)
            stopped = True
            break
        rows = sync.rows()
        with saved_if_it_fails():
            batches = parts.batches(rows)
            scheduled_lr = parts.schedule.lr(sync.progress, sync.steps)
            lr = scheduled_lr * sync.lr_scale
            parts.stepper.allow_for(sync.merging)
            result = parts.stepper.step(batches, lr, step, guard.allows(rows))
        guard.watch(step, result, rows, batches.outcome)
        with observer.section("merge"):
            sync.advance(batches.targets, scheduled_lr)
        before = step
        step = int(sync.progress)
        due = saver.due(before, step) or sync.must_save
        stopped, save = world.host.any(watch.should_stop(step) or sync.must_stop, due)
        last = stopped or sync.done or step >= stop_after
        observer.step(step, sync.steps, result.scalars, lr, batches, sync.counters(), last)
        with saved_if_it_fails():
            is_best = not (stopped or sync.done) and validator.if_due(before, step)  # Those two save first.
        last = last or validator.is_out_of_patience
        if (save or is_best) and not last and parts.has_room_to_save and guard.is_worth_saving():
            if config.checkpoint.keep == 1:  # The checkpoint before may go only if this one is known to be healthy.
                guard.judge.examine(step)
            saver.save(parts.state, last=False, only_for_best=not save)
            saved_step = step

    guard.conclude(step, sync.done or validator.is_out_of_patience)
    if sync.must_save or (step and not is_stored):
        saver.save(parts.state, last=True)
    sync.leave()
    if stopped and not sync.done:
        log.info("Stopped at step %d. The same command resumes.", step)
        return EXIT_PREEMPTED
    validator.at_end(step)
    if sync.lacking:
        log.info("%s", sync.lacking)
        return EXIT_PREEMPTED
    return 0


def _go_back(reason: Diverged, config: Config, parts: Parts, rollbacks: Rollbacks) -> NoReturn:
    """Abandons what was saved since the last healthy checkpoint."""
    suspects = parts.guard.suspects(rollbacks)
    step = parts.saver.go_back(parts.guard.sound_until, suspects)
    parts.observer.event("lineage", reason="skipped" if suspects else "diverged", step=step or 0, source=None)
    healthy = f"step {step}, the last healthy checkpoint" if step else "step 0, as no checkpoint is known to be healthy"
    if suspects:
        skipped = ranges.count(suspects)
        log.warning("the run has diverged: %s. It goes back to %s, to skip %d sequences.", reason, healthy, skipped)
        raise StartOver(f"back to step {step or 0}") from None
    if config.compute.precision == "fp16":
        reason = type(reason)(f"{reason}, perhaps because the model passes the range of compute.precision = 'fp16'")
    if config.diloco.store:
        raise type(reason)(
            f"the run has diverged: {reason}. Check this island's data and optim.lr, and if the other islands fail "
            "too, lower diloco.outer_lr. The same command then joins again at the run's last merge, and "
            "`skerry rollback` turns the run further back."
        ) from None
    raise type(reason)(
        f"the run has diverged: {reason}. The same command goes on from {healthy}. Lower optim.lr first, or among "
        "islands diloco.outer_lr. If some batch is to blame, optim.on_divergence = 'rollback' skips it."
    ) from None
