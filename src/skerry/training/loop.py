"""Builds the parts of a run, then runs the one loop. Every rank of an island runs this file."""

import gc
import logging
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np

from skerry.checkpoint import resume
from skerry.checkpoint.manifest import SyncRecord
from skerry.checkpoint.saver import Saver
from skerry.config import Config
from skerry.data.loader import Data, open_data
from skerry.data.sources import Inputs
from skerry.errors import EXIT_PREEMPTED
from skerry.launch.watch import Watch
from skerry.metrics.observer import Observer
from skerry.models.build import build_model
from skerry.models.registry import model_spec
from skerry.optim.schedule import inner_lr
from skerry.parallel.parts import Part
from skerry.parallel.world import World
from skerry.training.step import Stepper
from skerry.training.sync import Solo, Sync

log = logging.getLogger(__name__)


def run(config: Config, world: World, watch: Watch) -> int:
    """Trains until the run ends or is told to stop, and returns the exit status. Collective."""
    restarted = bool(watch.failed_at)
    with ExitStack() as stack:
        resume.claim_folder(config, world, stack, restarted)
        observer = stack.enter_context(Observer(config, world, _conclude))
        with observer.phase("resume"):
            saved = resume.find_resume(config, world, restarted)
        with observer.phase("data"):
            inputs = Inputs(config)
            spec = model_spec(config, inputs.vocab_size)
            if saved:
                resume.check_model(saved, config, spec, inputs.tokenizer.fingerprint if inputs.tokenizer else None)
            sizes = saved.meta["shard_sizes"] if saved else {}
            data = stack.enter_context(closing(open_data(config, world, inputs, spec.vocab_size, sizes)))
            if saved:
                resume.check_data(saved, config, data.fingerprint)
                log.info("Resuming from %s.", saved.path)
        saver = Saver(config, world, spec, data, observer, saved)
        stack.callback(saver.wait)
        with observer.phase("model"):
            model = build_model(config, spec, world, _expected_steps(config, data))
            stepper = stack.enter_context(closing(Stepper(config, model, world, observer)))
            stepper.begin(saved, global_weights=not config.diloco.coordinator)
        sync: Sync
        if config.diloco.coordinator:
            from skerry.diloco.sync import DilocoSync  # A plain run does without the whole package.

            if model.compiled:  # Compiling after joining would hold up the other islands.
                with observer.phase("compile"):
                    stepper.gradients(data.batches(np.arange(config.data.batch_size)))
            with observer.phase("join"):
                sync = DilocoSync(config, model, world, data, observer, saved, watch.should_stop, stepper.reset)
        else:
            sync = Solo(config, data.rows_per_epoch, saved.meta["sync"] if saved else None)
        stack.callback(sync.close)
        if gc.isenabled():  # The stepper collects instead, at the same step on all ranks.
            gc.disable()
            gc.freeze()
            stack.callback(gc.enable)
            stack.callback(gc.unfreeze)
        observer.start(model, data, int(sync.progress), sync.steps, watch.failed_at)
        return _train(config, world, watch, data, stepper, sync, saver, observer)


def _conclude(folder: Path) -> str:
    from skerry.report.page import conclude  # Only rank 0 needs it, and only at the end.

    return conclude(folder)


def _expected_steps(config: Config, data: Data) -> int:
    """As one island alone would take them, from the start."""
    return Solo(config, data.rows_per_epoch, None).steps


def _train(
    config: Config,
    world: World,
    watch: Watch,
    data: Data,
    stepper: Stepper,
    sync: Sync,
    saver: Saver,
    observer: Observer,
) -> int:
    def state() -> tuple[dict[str, Part], SyncRecord]:
        parts, record = sync.state()
        return stepper.state() | parts, record

    def validate() -> None:
        with sync.global_weights():
            observer.evaluated(step, stepper.evaluate(data.val_batches()))

    step = int(sync.progress)
    stop_after = config.run.stop_after or float("inf")
    eval_every = config.log.eval_every if data.has_val else 0
    (stopped,) = world.host.any(watch.should_stop())
    last = stopped or sync.done or step >= stop_after
    while not last:
        with observer.section("data"):
            batches = data.batches(sync.rows(), prefetch=sync.rows(ahead=1))
        lr = inner_lr(config.optim, sync.progress, sync.steps)
        result = stepper.step(batches, lr, step)
        with observer.section("merge"):
            sync.advance(batches.targets)
        before = step
        step = int(sync.progress)
        stopped, save = world.host.any(watch.should_stop(step) or bool(sync.failure), saver.due(before, step))
        last = stopped or sync.done or step >= stop_after
        observer.step(step, sync.steps, result.loss, result.grad_norm, lr, batches, sync.counters(), last)
        if eval_every and before // eval_every < step // eval_every and not last:
            validate()
        if save and not last and stepper.healthy():
            saver.save(state, last=False)

    stepper.raise_if_diverged()
    if step and (step, sync.done) != saver.newest:
        saver.save(state, last=True)
    if sync.failure:
        raise sync.failure
    if stopped and not sync.done:
        log.info("Stopped at step %d. The same command resumes.", step)
        return EXIT_PREEMPTED
    if data.has_val:
        validate()
    return 0
