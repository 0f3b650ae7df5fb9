"""Builds the parts of a run, then runs the one loop. Every rank of an island runs this file."""

import gc
import logging
import os
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import numpy as np

from skerry import ranges
from skerry.checkpoint.history.history import History
from skerry.checkpoint.load import checks, resume
from skerry.checkpoint.load.provenance import leaves_frozen_to_base
from skerry.checkpoint.save.saver import Saver, State
from skerry.config import Config
from skerry.data.sampling.loader import Data, open_data
from skerry.data.sampling.sizing import chosen_keys, sizing_of
from skerry.errors import EXIT_PREEMPTED, Diverged, StartOver
from skerry.launch.watch import Watch
from skerry.metrics.observer import Observer
from skerry.models.build import build_model, compilation_for
from skerry.models.registry import as_begun, model_spec
from skerry.models.tuning import tuned
from skerry.optim.schedule import Schedule
from skerry.parallel.compiler import Compilation
from skerry.parallel.mesh import check_rows
from skerry.parallel.world import World
from skerry.run import opening
from skerry.run.fitter import Fitter
from skerry.run.guard import Guard, Rollbacks
from skerry.run.looking_up import look_up
from skerry.run.preflight import check_validation
from skerry.run.step import Stepper, Unchanged
from skerry.run.sync import Sync
from skerry.run.validation import Validator, prompts_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Parts:
    data: Data
    stepper: Stepper
    schedule: Schedule
    sync: Sync
    guard: Guard
    validator: Validator
    saver: Saver
    observer: Observer
    has_room_to_save: bool
    """Before the end."""
    stored: tuple[int, bool] | None
    """The step of the checkpoint that the run folder had at the start, and whether that ended the run."""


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
        parts = _build(config, world, watch, restarted, fitter, stack)
        try:
            return _train(config, world, watch, parts)
        except Diverged as reason:
            _go_back(reason, config, parts, rollbacks)


def _build(config: Config, world: World, watch: Watch, restarted: bool, fitter: Fitter, stack: ExitStack) -> _Parts:
    observer = stack.enter_context(Observer(config, world, _conclude))
    with observer.phase("resume"):
        history = History(config)
        start = resume.choose_start(config, world, history, restarted)
        saved = start.saved
    with observer.phase("data"):
        config, pinned, inputs = look_up(config, world, saved.meta if saved else None)
        first_weights = opening.first_weights(config, world, saved)
        if first_weights:
            pinned = as_begun(pinned, first_weights.saved.meta["model"])
        spec = model_spec(pinned, inputs.vocab_size, began_as=saved.meta["model"] if saved else None)
        config = opening.with_its_defaults(config, spec, saved)
        tokenizer = inputs.tokenizer.fingerprint if inputs.tokenizer else None
        if saved:
            checks.check_model(saved, config, spec, tokenizer)
        sizes = saved.meta["shard_sizes"] if saved else {}
        sizing = sizing_of(config, spec, saved.meta["config"] if saved else None, world.dp_size)
        data = open_data(config, world, inputs, spec.vocab_size, sizes, spec.window, sizing)
        stack.callback(data.close)
        chosen = chosen_keys(config, data.config)
        config = data.config
        check_rows(config, world.mesh)
        check_validation(config, data.has_val)
        prompts_of(config, data, spec)  # A bad one is refused while nothing of the run has been changed.
        if saved:
            checks.check_data(saved, config, data.fingerprint)
        if first_weights:
            checks.check_first_weights(first_weights.saved, spec, tokenizer)
    with observer.phase("model"):
        if not saved and not first_weights:
            opening.check_weights(world, spec)
            if tokens := opening.tokens_to_train(config, world, spec, data):
                config = config.replace(lora={"train_tokens": tokens})
                spec = tuned(spec.untuned, config, began_as=None)
        compilation = compilation_for(config, spec, world, opening.solo(config, data, None).steps)
        compiled = compilation is not Compilation.EAGER
        fitted = stack.enter_context(fitter.fitting(config, spec, compiled, start.is_new_run))
        data.micro_batch_size = fitted.config.data.micro_batch_size
        provenance = opening.provenance(pinned, world, spec, data, saved, first_weights)
        provenance["chosen"] = chosen
    saver = Saver(config, world, history, spec, provenance, data, observer)
    stack.callback(saver.wait)
    has_room_to_save = opening.begin(start, history, config, world, spec, data, observer)

    with observer.phase("model"):
        model = build_model(fitted.config, spec, world, compilation)
        stepper = stack.enter_context(closing(Stepper(config, model, world, observer)))
        stepper.begin(saved, not config.diloco.has_islands, first_weights, leaves_frozen_to_base(provenance))
    guard = Guard(config, data, spec.vocab_size, stepper, observer, saved, start.lineage.skipped())

    def weights_replaced() -> None:
        stepper.reset()
        guard.forget()

    sync: Sync
    if config.diloco.has_islands:
        from skerry.diloco.sync import DilocoSync  # A plain run does without the whole package.

        if model.compiled:  # Compiling after joining would hold up the other islands.
            with observer.phase("compile"):
                stepper.gradients(data.batches(np.arange(config.data.batch_size)))
        with observer.phase("join"):
            rolled_back_at = start.lineage.rolled_back_at()
            sync = DilocoSync(
                config,
                model,
                world,
                data,
                observer,
                saved,
                watch.should_stop,
                weights_replaced,
                saver.await_written,
                rolled_back_at,
                provenance=provenance,
            )
    else:
        sync = opening.solo(config, data, saved)
    stack.callback(sync.close)

    if gc.isenabled():  # The stepper collects instead, at the same step on all ranks.
        gc.disable()
        gc.freeze()
        stack.callback(gc.enable)
        stack.callback(gc.unfreeze)
    if spec.is_fine_tuned(config) and not saved:
        opening.say_size(config, data, sync.steps)
    observer.start(model, fitted.fields, data, int(sync.progress), sync.steps, watch.failed_at)
    schedule = opening.schedule(config, data, saved, sync.steps)
    stored = (saved.step, saved.meta["sync"]["done"]) if saved and start.is_stored else None
    validator = Validator(config, world, model, stepper, sync, data, observer, provenance, saved)
    return _Parts(data, stepper, schedule, sync, guard, validator, saver, observer, has_room_to_save, stored)


def _conclude(folder: Path) -> str:
    from skerry.report.page import conclude  # Only rank 0 needs it, and only at the end.

    return conclude(folder)


def _train(config: Config, world: World, watch: Watch, parts: _Parts) -> int:
    data = parts.data
    sync = parts.sync
    guard = parts.guard
    validator = parts.validator
    saver = parts.saver
    observer = parts.observer

    def state() -> State:
        tensors, record = sync.state()
        return State(
            parts.stepper.state(),
            tensors,
            record,
            parts.schedule.state(),
            guard.state(),
            guard.sound_until,
            validator.first_validation,
            validator.best,
        )

    step = int(sync.progress)
    saved_step = step
    stop_after = config.run.stop_after or float("inf")
    (stopped,) = world.host.any(watch.should_stop())
    last = stopped or sync.done or step >= stop_after or validator.is_out_of_patience
    is_stored = last and (step, sync.done) == parts.stored
    if step == 0 and not last:
        validator.at_start()
    while not last:
        with observer.section("data"):
            rows = sync.rows()
            batches = data.batches(rows, prefetch=sync.rows(ahead=1))
        scheduled_lr = parts.schedule.rate(sync.progress, sync.steps)
        lr = scheduled_lr * sync.rate_scale
        try:
            result = parts.stepper.step(batches, lr, step, guard.allows(rows))
        except Unchanged:
            if step != saved_step and guard.is_worth_saving():
                saver.save(state, last=True)
            raise
        guard.watch(step, result, rows)
        with observer.section("merge"):
            sync.advance(batches.targets, scheduled_lr)
        before = step
        step = int(sync.progress)
        due = saver.due(before, step) or sync.must_save
        stopped, save = world.host.any(watch.should_stop(step) or bool(sync.failure), due)
        last = stopped or sync.done or step >= stop_after
        observer.step(step, sync.steps, result.loss, result.grad_norm, lr, batches, sync.counters(), last)
        guard.watch_merges(sync.barren_turns)
        is_best = not (stopped or sync.done) and validator.if_due(before, step)  # Those two save first.
        last = last or validator.is_out_of_patience
        if (save or is_best) and not last and parts.has_room_to_save and guard.is_worth_saving():
            if config.checkpoint.keep == 1:  # The checkpoint before may go only if this one is known to be healthy.
                guard.examine(step)
            saver.save(state, last=False, only_for_best=not save)
            saved_step = step

    guard.conclude(step, sync.done or validator.is_out_of_patience)
    if sync.must_save or (step and not is_stored):
        saver.save(state, last=True)
    if sync.failure:
        raise sync.failure
    sync.part()
    if stopped and not sync.done:
        log.info("Stopped at step %d. The same command resumes.", step)
        return EXIT_PREEMPTED
    validator.at_end(step)
    return 0


def _go_back(reason: Diverged, config: Config, parts: _Parts, rollbacks: Rollbacks) -> NoReturn:
    """Abandons what was saved since the last healthy checkpoint."""
    suspects = parts.guard.suspects(rollbacks)
    step = parts.saver.go_back(parts.guard.sound_until, suspects)
    parts.observer.event("lineage", reason="skipped" if suspects else "diverged", step=step or 0, source=None)
    healthy = f"step {step}, the last healthy checkpoint" if step else "step 0, as no checkpoint is known to be healthy"
    if suspects:
        log.warning(
            "the run has diverged: %s. It goes back to %s, to skip %d rows.", reason, healthy, ranges.count(suspects)
        )
        raise StartOver(f"back to step {step or 0}") from None
    if config.compute.precision == "fp16":
        reason = Diverged(f"{reason}, perhaps because the model passes the range of compute.precision = 'fp16'")
    if config.diloco.store:
        raise Diverged(
            f"the run has diverged: {reason}. If the other islands are well, the same command joins them again. If "
            f"not, lower optim.lr or diloco.outer_lr, and give diloco.store a new URL: it goes on there from {healthy}."
        ) from None
    raise Diverged(
        f"the run has diverged: {reason}. The same command goes on from {healthy}. Lower optim.lr first, or among "
        "islands diloco.outer_lr. If some batch is to blame, optim.on_divergence = 'rollback' skips it."
    ) from None
