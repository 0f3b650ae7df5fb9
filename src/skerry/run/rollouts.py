"""A step's batches under GRPO: answers to its prompts, scored, and packed into rows."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from skerry.arithmetic import ceil_div, round_up
from skerry.batch import Batch, Sampled, StepBatches
from skerry.config import Config
from skerry.config.objective import WAYS_APART
from skerry.data.sampling.branches import fill_with, packed
from skerry.data.sampling.loader import Data
from skerry.errors import RunError, Unscored
from skerry.metrics.observer import Observer
from skerry.models.build import Model
from skerry.models.network import seed_of
from skerry.objectives.choice import objective_of, summed_loss
from skerry.objectives.sampling import Answer, Request
from skerry.objectives.vllm import VllmServer
from skerry.parallel.world import World
from skerry.run.answering import Answerer, Group, outcome_of

log = logging.getLogger(__name__)
_MOST_MISMATCH = 0.15
"""In nats a token, on average. Other kernels and 16 bits give about a tenth of that."""


class _Lesson(NamedTuple):
    """An answer that teaches something."""

    prompt: list[int]
    answer: Answer
    advantage: float


def _lessons(group: Group) -> list[_Lesson]:
    both = zip(group.answers, group.advantages(), strict=True)
    return [_Lesson(group.prompt.ids, own.answer, advantage) for own, advantage in both if advantage]


class Rollouts:
    """Its methods are collective."""

    def __init__(
        self, config: Config, data: Data, model: Model, world: World, answerer: Answerer, observer: Observer
    ) -> None:
        self._config = config
        self._data = data
        self._model = model
        self._world = world
        self._answerer = answerer
        self._observer = observer
        self._server = VllmServer(config, model, world) if config.objective.server else None
        self._has_checked_server = False
        self._is_server_away = False

    def _sampled(self, requests: Sequence[Request]) -> list[list[Answer]]:
        """A server that has worked may be restarted, and the run does without it meanwhile."""
        temperature = self._config.objective.temperature
        if self._server:
            try:
                answers = self._server.answers_to(requests, self._answerer.limits, temperature)
                self._is_server_away = False
                return answers
            except RunError as reason:
                if not self._has_checked_server:
                    raise Unscored(f"{reason} Check objective.server.") from None
                if not self._is_server_away and self._world.rank == 0:
                    log.warning("%s Until it works again, the run samples by itself.", reason)
                self._is_server_away = True
        return self._answerer.sampled(requests, temperature)

    def _check_server(self, batches: StepBatches) -> None:
        model = self._model
        objective = objective_of(self._config, model, self._world.device)
        sums = summed_loss(model, objective, batches, self._world)
        mismatch = sums.measures["mismatch"] / max(sums.terms, 1)
        if not mismatch <= _MOST_MISMATCH:
            raise Unscored(
                f"the server's log-probabilities differ from this model's by {mismatch:.2g} a token. It has to serve "
                f"{self._config.model.name}, with --logprobs-mode processed_logprobs."
            )
        self._has_checked_server = sums.terms > 0

    def _sampled_in(self, lessons: list[_Lesson]) -> Sampled:
        """Padding counts as the first answer's, so there is always one."""
        lessons = lessons or [_Lesson([0], Answer([0], [0.0]), 0.0)]
        starts = np.cumsum([0, *(len(own.answer.ids) for own in lessons[:-1])])
        on_host = self._data.batcher.on_host
        return Sampled(
            advantages=on_host(np.array([own.advantage for own in lessons], np.float32)),
            log_probs=on_host(np.concatenate([own.answer.log_probs for own in lessons], dtype=np.float32)),
            offsets=on_host(starts - [len(own.prompt) - 1 for own in lessons]),
        )

    def batches_of(self, groups: Sequence[Group]) -> StepBatches:
        """Every rank packs all the answers, and takes its share of the rows."""
        world = self._world
        batcher = self._data.batcher
        seq_len = self._config.data.seq_len
        ways = WAYS_APART if self._model.network.shares_prompts else 1
        lessons = list(filter(None, map(_lessons, groups)))
        lengths = [(len(own[0].prompt), [len(lesson.answer.ids) for lesson in own]) for own in lessons]
        rows = [[lessons[prompt][answer] for prompt, answer in row.branches] for row in packed(lengths, seq_len, ways)]

        size = self._data.micro_batch_size or ceil_div(self._config.data.batch_size, world.dp_size)
        rows_a_rank = max(1, ceil_div(len(rows), world.dp_size))
        if self._model.compiled:  # Every pass then has one shape.
            rows_a_rank = round_up(rows_a_rank, size)
        block = batcher.block_for(rows_a_rank * world.dp_size)
        own_rows = rows[batcher.share(len(rows))]
        for number, row in enumerate(own_rows):
            fill_with(block, number, [(lesson.prompt, lesson.answer.ids) for lesson in row])
        own = batcher.cut_shared(block, len(own_rows), size, ways)

        in_order = (lesson for row in own_rows for lesson in row)
        batches: list[Batch] = []
        for batch in own:
            assert batch.shared
            sampled = self._sampled_in(list(islice(in_order, batch.shared.answers)))
            batches.append(replace(batch, sampled=sampled).to(world.device))
        targets = sum(len(scored.answer.ids) for group in groups for scored in group.answers)
        return StepBatches(batches, targets, len(rows) * seq_len, own.attended, outcome=outcome_of(groups))

    def groups(self, positions: np.ndarray) -> list[Group]:
        config = self._config
        with self._observer.section("data"):
            prompts = self._data.prompts(positions)
            fitting = self._answerer.that_fit(prompts)
        requests = [
            Request(
                prompts[number].ids,
                [seed_of(config.run.seed, int(positions[number]), own) for own in range(config.objective.group_size)],
            )
            for number in fitting
        ]
        with self._observer.section("sample"):
            answers = self._sampled(requests)
        with self._observer.section("reward"):
            return self._answerer.scored([prompts[number] for number in fitting], answers)

    def batches(self, positions: np.ndarray) -> StepBatches:
        """Raises Unscored."""
        groups = self.groups(positions)
        with self._observer.section("data"):
            batches = self.batches_of(groups)
        if self._server and not self._has_checked_server:
            self._check_server(batches)
        return batches
