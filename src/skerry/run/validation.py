"""Seeing a model learn: its validation losses and its samples, at the start, at intervals and at the end."""

import logging
import math
from dataclasses import asdict, replace

from skerry.arithmetic import ceil_div, round_up
from skerry.checkpoint.format.manifest import Best, Validation
from skerry.metrics.fields import Sample
from skerry.metrics.observer import Observer
from skerry.models.build import Model
from skerry.objectives.sampling import Request, answers_to
from skerry.parallel.world import World
from skerry.run.answering import Answerer, limits_of, sample_room, stops_of
from skerry.run.resolve import ResolvedRun
from skerry.run.step import Stepper
from skerry.run.sync import Sync

log = logging.getLogger(__name__)
_ROUNDING = 1e-4
"""Another layout or precision changes a loss by about this share."""
_VALIDATIONS = 10
_VALIDATED_ROWS_A_TRAINED_ONE = 3
"""They take about the same time."""


def _is_due(every: int, before: int, step: int) -> bool:
    return every > 0 and before // every < step // every


class Validator:
    """Its methods are collective, and look at the global weights."""

    def __init__(
        self,
        run: ResolvedRun,
        world: World,
        model: Model,
        stepper: Stepper,
        answerer: Answerer | None,
        sync: Sync,
        observer: Observer,
    ) -> None:
        saved = run.saved
        self._config = run.config
        self._world = world
        self._model = model
        self._stepper = stepper
        self._sync = sync
        self._data = run.data
        self._observer = observer
        self._prompts = run.prompts
        self._answerer = answerer
        self._limits = None
        if run.prompts:
            room = sample_room(run.config, run.spec)
            stops = stops_of(run.provenance)
            self._limits = limits_of(run.fitted.config, run.data, stops, run.config.log.sample_tokens, room)
        self.first_validation: Validation | None = saved.manifest.first_validation if saved else None
        self.best: Best | None = saved.manifest.best if saved else None
        self._validated: tuple[int, Validation] | None = None
        """The latest of this job, with its step."""
        self._sampled_at: int | None = None

    @property
    def _may_end_early(self) -> bool:
        return self._model.spec.is_fine_tuned(self._config) or bool(self._config.run.patience)

    @property
    def _eval_every(self) -> int:
        config = self._config
        if config.log.eval_every is not None:
            return config.log.eval_every
        if not self._may_end_early:
            return 0
        # Validation never takes longer than the training in between.
        least = ceil_div(self._data.val_rows, _VALIDATED_ROWS_A_TRAINED_ONE * config.data.batch_size)
        answers_a_step = config.data.batch_size * (
            config.objective.group_size if config.objective.name == "grpo" else 1
        )
        least += ceil_div(sum(map(len, self._data.val_prompts.values())), answers_a_step)
        every = max(least, ceil_div(self._sync.steps, _VALIDATIONS))
        return round_up(every, self._sync.inner_steps)

    @property
    def _keeps_best(self) -> bool:
        config = self._config
        if config.checkpoint.keep_best is not None:
            return config.checkpoint.keep_best
        repeats = self._sync.steps * config.data.batch_size > (self._data.rows_per_epoch or math.inf)
        return self._may_end_early or repeats

    @property
    def is_out_of_patience(self) -> bool:
        patience = self._config.run.patience
        return bool(patience and self.best and self.best.validations_since >= patience)

    def _validate(self, step: int) -> None:
        sums = {name: self._stepper.evaluate(self._data.val_batches(name)) for name in self._data.val_sets}
        with self._observer.section("eval"):
            rewards = self._answerer.validation(self._data.val_prompts) if self._answerer else None
        found = Validation.in_event(self._observer.evaluated(step, sums, rewards))
        assert found
        self._validated = (step, found)
        self._sync.validated(found)

        best = self.best
        version = self._sync.global_version
        if best and best.is_like(found) and not found.loss < best.loss:
            since = best.validations_since + (version != best.global_version)
            self.best = replace(best, validations_since=since, global_version=version)
        elif math.isfinite(found.loss):
            earlier = self._earlier_bests(found)
            self.best = Best(**asdict(found), step=step, validations_since=0, global_version=version, earlier=earlier)

    def _earlier_bests(self, successor: Validation) -> tuple[int, ...]:
        best = self.best
        if best is None:
            return ()
        if best.is_like(successor) or not best.step or not self._keeps_best:
            return best.earlier
        if self._world.rank == 0:
            log.info(
                "The validation data or the rewards have changed, so the search for the best checkpoint starts afresh. "
                "That of step %d, the best until now, is kept too.", best.step,
            )  # fmt: skip
        return (*best.earlier, best.step)

    def _sample(self, step: int) -> None:
        config = self._config
        tokenizer = self._data.tokenizer
        assert tokenizer
        assert self._limits
        requests = [Request(ids, seeds=[0]) for ids in self._prompts]
        with self._observer.section("eval"):
            answers = answers_to(self._model, self._world, requests, self._limits, temperature=0)
        samples = []
        for prompt, ids, (answer,) in zip(config.log.prompts, self._prompts, answers, strict=True):
            text = tokenizer.decode_after(ids, answer.ids[:-1] if answer.has_stopped else answer.ids)
            samples.append(Sample(prompt=prompt, text=text, stopped=answer.has_stopped))
        self._observer.sampled(step, samples)
        self._sampled_at = step

    def _look(self, step: int, validates: bool, samples: bool) -> None:
        validates &= self._data.has_val and not (self._validated and self._validated[0] == step)
        samples &= bool(self._prompts) and self._sampled_at != step
        if not validates and not samples:
            return
        with self._sync.global_weights():
            if validates:
                self._validate(step)
            if samples:
                self._sample(step)

    def at_start(self) -> None:
        self._look(0, validates=True, samples=True)
        self.first_validation = self._validated[1] if self._validated else None

    def if_due(self, before: int, step: int) -> bool:
        """Returns whether to save the weights of `step`, as the best so far."""
        eval_every = self._eval_every
        sample_every = eval_every if self._config.log.sample_every is None else self._config.log.sample_every
        validates = _is_due(eval_every, before, step)
        self._look(step, validates, _is_due(sample_every, before, step))
        return validates and self.best is not None and self.best.step == step and self._keeps_best

    def at_end(self, step: int) -> None:
        self._look(step, validates=True, samples=True)
        if self._validated and self._world.rank == 0:
            self._say_how_it_went(*self._validated)

    def _say_how_it_went(self, step: int, last: Validation) -> None:
        best = self.best
        first = self.first_validation
        if best and self.is_out_of_patience and not self._sync.done:
            log.info(
                "The run ends at step %d, after %d validations without a better one. Raise run.patience to go on.",
                step, best.validations_since,
            )  # fmt: skip
        if best and 0 < best.step < step and self._keeps_best and self._config.checkpoint.enabled:
            log.info(
                "Step %d had the best %s, %s. `skerry export %s --best` takes that checkpoint.",
                best.step, best.name, best.shown, self._config.run.dir,
            )  # fmt: skip
        if first is None or not first.is_like(last) or math.isnan(first.loss):
            return
        if last.loss > first.loss + _ROUNDING * abs(first.loss) or math.isnan(last.loss):
            log.warning(
                "the %s is %s, %s the %s of step 0, so training has made the model worse on that data. Lower "
                "optim.lr, or train for fewer passes.",
                last.name, last.shown, "below" if last.rewards else "above", first.shown,
            )  # fmt: skip
