"""From a resolved run to the parts that the loop works with."""

import gc
from contextlib import ExitStack, closing
from dataclasses import dataclass

import numpy as np

from skerry.batch import StepBatches
from skerry.checkpoint.format.manifest import Manifest
from skerry.checkpoint.history.history import History
from skerry.checkpoint.save.saver import Saver
from skerry.checkpoint.save.state import TrainingState
from skerry.config.changes import sections_of
from skerry.launch.watch import Watch
from skerry.metrics.observer import Observer
from skerry.models.build import build_model
from skerry.objectives.rewards import fingerprint_of
from skerry.optim.schedule import Schedule
from skerry.parallel.world import World
from skerry.run.answering import Answerer, answer_room, limits_of, stops_of
from skerry.run.begin import begin, note_let_in, say_size
from skerry.run.guard import Guard
from skerry.run.judges import Judge, LossJudge, RewardJudge
from skerry.run.resolve import ResolvedRun
from skerry.run.rollouts import Rollouts
from skerry.run.step import Stepper
from skerry.run.sync import Solo, Sync
from skerry.run.validation import Validator


@dataclass(frozen=True)
class Parts:
    run: ResolvedRun
    rollouts: Rollouts | None
    """Under GRPO."""
    stepper: Stepper
    schedule: Schedule
    sync: Sync
    guard: Guard
    validator: Validator
    saver: Saver
    observer: Observer
    has_room_to_save: bool
    """Before the end."""

    def batches(self, rows: np.ndarray) -> StepBatches:
        """The next step's. Collective."""
        if self.rollouts:
            return self.rollouts.batches(rows)
        with self.observer.section("data"):
            return self.run.data.batches(rows, prefetch=self.sync.rows(ahead=1))

    def state(self) -> TrainingState:
        sync = self.sync.state()  # First, since waiting for a merge may replace the weights.
        run = self.run
        manifest = Manifest(
            model=run.spec.describe(),
            data=run.data.fingerprint,
            tokenizer=run.data.tokenizer.fingerprint if run.data.tokenizer else None,
            config=sections_of(run.config),
            provenance=run.provenance,
            sync=sync.record,
            shard_sizes=dict(run.data.shard_sizes),  # A copy, as the loader's threads add to it.
            mix=run.data.mix,
            schedule=self.schedule.state(),
            health=self.guard.state(),
            first_validation=self.validator.first_validation,
            best=self.validator.best,
        )
        return TrainingState(self.stepper.state(), sync, manifest, self.guard.sound_until)


def build(
    run: ResolvedRun, world: World, history: History, observer: Observer, watch: Watch, stack: ExitStack
) -> Parts:
    """They stay open until `stack` closes. Collective."""
    config = run.config
    data = run.data
    saved = run.saved
    saver = Saver(config, world, history, data.tokenizer, observer)
    stack.callback(saver.wait)
    has_room_to_save = begin(run, world, history, observer)

    with observer.phase("model"):
        data.micro_batch_size = run.fitted.config.data.micro_batch_size
        model = build_model(run.fitted.config, run.spec, world, run.compilation)
        stepper = stack.enter_context(closing(Stepper(config, model, world, observer)))
        stepper.begin(saved, not config.diloco.has_islands, run.first_weights, run.provenance.leaves_frozen_to_base)

    sync: Sync = Solo(config, data.rows_per_epoch, run.alone)
    rewards = fingerprint_of(run.rewards)
    answerer = None
    if run.rewards:
        limits = limits_of(
            run.fitted.config,
            data,
            stops_of(run.provenance),
            config.objective.max_tokens,
            answer_room(config, run.spec),
        )
        answerer = Answerer(config, model, world, data, run.rewards, limits, lambda: (int(sync.progress), sync.steps))
        stack.callback(answerer.close)
    rollouts = None
    judge: Judge
    if answerer and config.objective.name == "grpo":
        rollouts = Rollouts(config, data, model, world, answerer, observer)
        judge = RewardJudge(config, data, rewards, run.spec.vocab_size, saved)
    else:
        judge = LossJudge(config, data, stepper, observer, saved)
    guard = Guard(config, judge, observer, run.start.lineage.skipped())

    def weights_replaced() -> None:
        stepper.reset()
        guard.forget()

    if config.diloco.has_islands:
        # A plain run does without the whole package.
        from skerry.diloco.island import LoopHooks, island_of
        from skerry.diloco.sync import DilocoSync
        from skerry.run.probe import checks_of, checks_of_a_policy

        checks = None
        if config.optim.on_divergence != "warn" and answerer and rollouts:
            checks = checks_of_a_policy(data, run.alone.position, answerer, guard, run.spec.vocab_size)
        elif config.optim.on_divergence != "warn":
            checks = checks_of(data, run.alone.position, sync.steps, world, stepper, guard, run.spec.vocab_size)
        if model.compiled:  # Compiling after joining would hold up the other islands.
            with observer.phase("compile"):
                stepper.gradients(
                    rollouts.batches_of([]) if rollouts else data.batches(np.arange(config.data.batch_size))
                )
                if checks and not rollouts:
                    checks.loss()
        with observer.phase("join"):
            went_back_at = run.start.went_back_at
            island = island_of(
                config, model, world, data, observer, run.provenance, went_back_at, checks, run.is_reopened, rewards
            )
            hooks = LoopHooks(watch.should_stop, weights_replaced, data.follow, saver.await_written)
            sync = DilocoSync(island, model, world, saved, hooks)
    stack.callback(sync.close)
    note_let_in(run, world, history)

    if gc.isenabled():  # The stepper collects instead, at the same step on all ranks.
        gc.disable()
        gc.freeze()
        stack.callback(gc.enable)
        stack.callback(gc.unfreeze)
    if run.spec.is_fine_tuned(config) and not saved:
        say_size(config, data, sync.steps)
    observer.start(model, run.fitted.fields, data, int(sync.progress), sync.steps, watch.failed_at)
    schedule = Schedule(config.optim, sync.steps, saved.manifest.schedule if saved else None)
    validator = Validator(run, world, model, stepper, answerer, sync, observer)
    return Parts(run, rollouts, stepper, schedule, sync, guard, validator, saver, observer, has_room_to_save)
