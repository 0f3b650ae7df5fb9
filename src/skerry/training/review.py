"""Seeing a model learn: its validation losses and its samples, at the start, at intervals and at the end."""

import logging
import math

from skerry.checkpoint.export_settings import stop_ids
from skerry.checkpoint.manifest import Provenance, Validation
from skerry.checkpoint.store import Saved
from skerry.config import Config
from skerry.data.loader import Data
from skerry.errors import InputError
from skerry.metrics.fields import Sample
from skerry.metrics.observer import Observer
from skerry.models.build import Model
from skerry.parallel.world import World
from skerry.training.sampling import continuations
from skerry.training.step import Stepper
from skerry.training.sync import Sync

log = logging.getLogger(__name__)
_ROUNDING = 1e-4
"""Another layout or precision changes a loss by about this share."""


def prompts_of(config: Config, data: Data) -> list[list[int]]:
    """The ids of `log.prompts`."""
    prompts = []
    for text in config.log.prompts:
        if data.tokenizer is None:
            raise InputError("log.prompts needs a tokenizer, and this run has none. Set data.tokenizer, or remove it.")
        if data.chat:
            prompts.append(data.chat.question(text))
        else:
            prompts.append(data.tokenizer.prompt(text))
        if len(prompts[-1]) > config.data.seq_len:
            raise InputError(
                f"a prompt in log.prompts has {len(prompts[-1])} tokens, and data.seq_len is {config.data.seq_len}. "
                "Shorten the one, or raise the other."
            )
    return prompts


def _is_due(every: int, before: int, step: int) -> bool:
    return every > 0 and before // every < step // every


class Review:
    """Its methods are collective, and look at the global weights."""

    def __init__(
        self,
        config: Config,
        world: World,
        model: Model,
        stepper: Stepper,
        sync: Sync,
        data: Data,
        observer: Observer,
        provenance: Provenance,
        saved: Saved | None,
    ) -> None:
        self._config = config
        self._world = world
        self._model = model
        self._stepper = stepper
        self._sync = sync
        self._data = data
        self._observer = observer
        self._prompts = prompts_of(config, data)
        self._stops = {provenance["end_of_turn"]} if "end_of_turn" in provenance else set()
        if base := provenance.get("base"):
            self._stops.update(stop_ids(base["generation"]))
        self.first_validation: Validation | None = saved.meta.get("first_validation") if saved else None

    def _validate(self, step: int) -> Validation:
        sums = {name: self._stepper.evaluate(self._data.val_batches(name)) for name in self._data.val_sets}
        line = self._observer.evaluated(step, sums)
        return Validation(loss=line["val_loss"], targets=line["targets"])

    def _sample(self, step: int) -> None:
        config = self._config
        tokenizer = self._data.tokenizer
        assert tokenizer
        stops = {tokenizer.eos_id, *self._stops}
        with self._observer.section("eval"):
            replies = continuations(
                self._model,
                self._world,
                self._prompts,
                config.log.sample_tokens,
                config.data.seq_len,
                stops,
                tokenizer.vocab_size,
            )
        samples = []
        for prompt, ids, reply in zip(config.log.prompts, self._prompts, replies, strict=True):
            stopped = reply[-1] in stops
            samples.append(
                Sample(
                    prompt=prompt, text=tokenizer.decode_after(ids, reply[:-1] if stopped else reply), stopped=stopped
                )
            )
        self._observer.sampled(step, samples)

    def _look(self, step: int, validates: bool, samples: bool) -> Validation | None:
        validates &= self._data.has_val
        samples &= bool(self._prompts)
        if not validates and not samples:
            return None
        with self._sync.global_weights():
            validation = self._validate(step) if validates else None
            if samples:
                self._sample(step)
        return validation

    def at_start(self) -> None:
        self.first_validation = self._look(0, validates=True, samples=True)

    def if_due(self, before: int, step: int) -> None:
        settings = self._config.log
        sample_every = settings.eval_every if settings.sample_every is None else settings.sample_every
        self._look(step, _is_due(settings.eval_every, before, step), _is_due(sample_every, before, step))

    def at_end(self, step: int) -> None:
        first = self.first_validation
        last = self._look(step, validates=True, samples=True)
        if first is None or last is None or first["targets"] != last["targets"] or self._world.rank:
            return
        if last["loss"] > first["loss"] * (1 + _ROUNDING) or math.isnan(last["loss"]):
            log.warning(
                "the validation loss is %.4f, above the %.4f of step 0, so training has made the model worse on that "
                "data. Lower optim.lr, or train for fewer passes.", last["loss"], first["loss"],
            )  # fmt: skip
