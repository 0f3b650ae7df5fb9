"""Builds the parts of a run, then runs the one loop. Every rank of an island runs this file."""

from collections.abc import Callable
from contextlib import ExitStack, closing

from skerry.checkpoint import Checkpoints, State
from skerry.config import Config
from skerry.data import open_data
from skerry.diloco import open_sync
from skerry.errors import EXIT_PREEMPTED
from skerry.models import build_model, model_spec
from skerry.observe import Observer
from skerry.optim.schedule import inner_lr
from skerry.parallel import open_world
from skerry.step import Stepper


def run(config: Config, should_stop: Callable[[], bool], alive: Callable[[int], None]) -> int:
    """Train until the run ends or `should_stop()`, and return the exit status. Collective.

    `alive(step)` tells a supervisor that this rank is making progress.
    """
    with ExitStack() as stack:
        world = stack.enter_context(open_world(config))
        checkpoints = stack.enter_context(closing(Checkpoints(config, world)))
        observer = stack.enter_context(Observer(config, world))
        with observer.phase("data"):
            data = stack.enter_context(closing(open_data(config, world)))
        with observer.phase("model"):
            spec = model_spec(config, data.vocab_size)
            model = build_model(config, spec, world, steps=config.run.steps or 1000)
            stepper = Stepper(config, model, world, observer)
        with observer.phase("resume"):
            saved = checkpoints.open(spec, data, observer)
            if saved:
                stepper.load(saved)
        with observer.phase("join"):
            sync = stack.enter_context(
                closing(open_sync(config, model, world, data, observer, saved, should_stop))
            )
        observer.start(model, data, step=sync.step, steps=sync.steps)

        def save() -> None:
            inner, outer = stepper.state(), sync.state()
            checkpoints.save(sync.step, State(inner.tensors | outer.tensors, inner.meta | outer.meta))

        stopped = False
        while not sync.done and not stopped and sync.step < (config.run.stop_after or sync.steps):
            before = sync.step
            with observer.section("data"):
                batches = data.batches(sync.rows(), prefetch=sync.next_rows())
            lr = inner_lr(config.optim, sync.progress, sync.steps)
            result = stepper.step(batches, lr)
            with observer.section("merge"):
                sync.advance(batches.targets)
            stopped, save_due = world.any(should_stop(), checkpoints.due(before, sync.step))
            last = stopped or sync.done or sync.step >= (config.run.stop_after or sync.steps)
            observer.step(
                sync.step, sync.steps, result.loss, result.grad_norm, lr, batches, sync.counters(), last
            )
            every = config.log.eval_every
            if data.has_val and every and before // every < sync.step // every and not sync.done:
                with sync.global_weights():
                    observer.evaluated(sync.step, stepper.evaluate(data.val_batches()))
            if save_due and not last:
                save()
            alive(sync.step)

        if data.has_val and not stopped:
            with sync.global_weights():
                observer.evaluated(sync.step, stepper.evaluate(data.val_batches()))
        save()
        checkpoints.wait()
        return EXIT_PREEMPTED if stopped and not sync.done else 0
