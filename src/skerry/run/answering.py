"""The model's answers to prompts, with their rewards."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any, NamedTuple

from skerry.answers import Outcome, Prompt, ShownAnswer
from skerry.checkpoint.format.manifest import Provenance
from skerry.config import Config
from skerry.config.data import USUAL_SEQ_LEN
from skerry.data.sampling.loader import Data
from skerry.errors import InputError, Unscored
from skerry.exporting.settings import stop_ids
from skerry.metrics.fields import RewardScores
from skerry.models.build import Model
from skerry.models.spec import ModelSpec
from skerry.objectives.rewards import Answered, Reward, Scorer, Verdicts, fingerprint_of
from skerry.objectives.sampling import Answer, Limits, Request, answers_to
from skerry.parallel.world import World

log = logging.getLogger(__name__)
_FLOAT8_TOKENS = 16
"""Its matmuls take a multiple of this many."""
_USUAL_AT_ONCE = 32
_SHOWN_CHARACTERS = 2000
_PROMPTS_TO_APPLY_IN = 32


def sample_room(config: Config, spec: ModelSpec) -> int:
    """For a prompt and its sample. A fine-tune's rows may be far shorter than its model's context."""
    return max(config.data.seq_len, min(USUAL_SEQ_LEN, spec.context or 0))


def answer_room(config: Config, spec: ModelSpec) -> int:
    """For a prompt and an answer that is scored. One that GRPO trains on has to fit a sequence."""
    return config.data.seq_len if config.objective.name == "grpo" else sample_room(config, spec)


def stops_of(provenance: Provenance) -> list[int]:
    own = [] if provenance.end_of_turn is None else [provenance.end_of_turn]
    return [*own, *(stop_ids(provenance.base.generation) if provenance.base else [])]


def limits_of(config: Config, data: Data, stops: Collection[int], most: int, longest: int) -> Limits:
    tokenizer = data.tokenizer
    assert tokenizer
    return Limits(
        most=most,
        longest=longest,
        stops={tokenizer.eos_id, *stops},
        vocab_size=tokenizer.vocab_size,
        rows_multiple=config.parallel.tp * (_FLOAT8_TOKENS if config.compute.float8 else 1),
        at_once=config.objective.answers_at_once or _USUAL_AT_ONCE,
    )


class Scored(NamedTuple):
    answer: Answer
    text: str
    reward: float | None
    """The weighted sum. None if no reward applies."""
    by_label: dict[str, float]
    notes: dict[str, Any]


class Group(NamedTuple):
    prompt: Prompt
    answers: list[Scored]
    metrics: dict[str, float]
    """What rewards have logged in the call that it was part of."""

    @property
    def rewards(self) -> list[float]:
        return [own.reward for own in self.answers if own.reward is not None]

    def advantages(self) -> list[float]:
        rewards = self.rewards
        if len(set(rewards)) < 2:  # Their mean may differ from them by rounding.
            return [0.0] * len(self.answers)
        return [0.0 if own.reward is None else own.reward - fmean(rewards) for own in self.answers]


def _mean(values: Iterable[float]) -> float:
    own = list(values)
    return sum(own) / len(own) if own else math.nan


def outcome_of(groups: Sequence[Group]) -> Outcome:
    answers = [own.answer for group in groups for own in group.answers]
    by_label = defaultdict(list)
    for group in groups:
        for label, value in [*(item for own in group.answers for item in own.by_label.items()), *group.metrics.items()]:
            by_label[label].append(value)
    shown = [
        ShownAnswer(
            prompt=group.prompt.text[:_SHOWN_CHARACTERS],
            text=own.text[:_SHOWN_CHARACTERS],
            reward=own.reward,
            notes=own.notes,
        )
        for group in groups
        for own in group.answers
        if own.reward is not None
    ]
    return Outcome(
        prompts=len(groups),
        answers=len(answers),
        reward=_mean(own["reward"] for own in shown),
        rewards={label: _mean(values) for label, values in by_label.items()},
        answer_tokens=_mean(len(own.ids) for own in answers),
        cut_off=_mean(not own.has_stopped for own in answers),
        flat_groups=_mean(not any(group.advantages()) for group in groups),
        entropy=-_mean(log_prob for own in answers for log_prob in own.log_probs),
        best=max(shown, key=lambda own: own["reward"], default=None),
        worst=min(shown, key=lambda own: own["reward"], default=None),
    )


class Answerer:
    """Its methods are collective, and raise Unscored."""

    def __init__(
        self,
        config: Config,
        model: Model,
        world: World,
        data: Data,
        rewards: list[Reward],
        limits: Limits,
        progress: Callable[[], tuple[int, int]],
    ) -> None:
        """`progress` gives the steps done and the run's, for rewards that change as it goes."""
        assert data.tokenizer
        self.limits = limits
        self._progress = progress
        self._model = model
        self._world = world
        self._tokenizer = data.tokenizer
        self._rewards = rewards
        self._scorer = Scorer(rewards, config.objective.reward_timeout)
        self._has_warned_of_length = False
        self._has_warned_of_no_reward = False
        self._prompts_scored = 0
        self._idle_rewards = {reward.label for reward in rewards}
        """Those that have given None for every answer so far."""

    def that_fit(self, prompts: Sequence[Prompt]) -> list[int]:
        """The numbers of those that leave room for an answer."""
        longest = self.limits.longest
        numbers = [number for number, prompt in enumerate(prompts) if len(prompt.ids) <= longest]
        fix = "Raise data.seq_len, if the model's context allows."
        if not numbers:
            raise Unscored(f"all of {len(prompts)} prompts are longer than a sequence of {longest} tokens. {fix}")
        if len(numbers) < len(prompts) and not self._has_warned_of_length and self._world.rank == 0:
            self._has_warned_of_length = True
            place = next(prompt.place for prompt in prompts if len(prompt.ids) > longest)
            log.warning("prompts of over %d tokens are left out, such as that of %s. %s", longest, place, fix)
        return numbers

    def sampled(self, requests: Sequence[Request], temperature: float) -> list[list[Answer]]:
        return answers_to(self._model, self._world, requests, self.limits, temperature)

    def _answered(self, prompt: Prompt, answers: list[Answer]) -> Answered:
        texts = [self._tokenizer.decode(own.ids[:-1] if own.has_stopped else own.ids) for own in answers]
        return Answered(prompt, texts, [own.ids for own in answers], [not own.has_stopped for own in answers])

    def _groups(self, answered: list[Answered], answers: list[list[Answer]], by_reward: list[Verdicts]) -> list[Group]:
        """Of one rank's share."""
        metrics = {name: value for verdicts in by_reward for name, value in verdicts.metrics.items()}
        notes = {name: values for verdicts in by_reward for name, values in verdicts.notes.items()}
        groups = []
        number = 0
        for (prompt, texts, *_), own_answers in zip(answered, answers, strict=True):
            groups.append(Group(prompt, [], metrics))
            for answer, text in zip(own_answers, texts, strict=True):
                scores = [(reward, own.scores[number]) for reward, own in zip(self._rewards, by_reward, strict=True)]
                applied = [(reward, score) for reward, score in scores if score is not None]
                total = sum(reward.weight * score for reward, score in applied) if applied else None
                by_label = {reward.label: score for reward, score in applied}
                own_notes = {name: values[number] for name, values in notes.items() if number < len(values)}
                groups[-1].answers.append(Scored(answer, text, total, by_label, own_notes))
                number += 1
        return groups

    def scored(self, prompts: Sequence[Prompt], answers: list[list[Answer]]) -> list[Group]:
        """Each data-parallel rank scores its share of the prompts."""
        world = self._world
        answered = list(map(self._answered, prompts, answers))
        edges = [len(prompts) * rank // world.dp_size for rank in range(world.dp_size + 1)]
        shares = list(map(slice, edges, edges[1:]))

        def score() -> list[dict[str, Any]]:
            own = answered[shares[world.dp_rank]] if world.speaks_for_its_rows else []
            return list(map(asdict, self._scorer.score(own, *self._progress())))

        try:
            by_share = world.host.on_all_ranks(score)[:: world.size // world.dp_size]
        except InputError as error:
            raise Unscored(*error.args) from None
        groups = [
            group
            for share, by_reward in zip(shares, by_share, strict=True)
            for group in self._groups(answered[share], answers[share], [Verdicts(**own) for own in by_reward])
        ]
        if world.rank == 0:
            self._warn_of_what_is_unscored(groups)
        return groups

    def _warn_of_what_is_unscored(self, groups: Sequence[Group]) -> None:
        fix = "A built-in reward needs the row's answer, and your own has to return numbers."
        unscored = [group.prompt.place for group in groups if not group.rewards]
        if unscored and not self._has_warned_of_no_reward:
            self._has_warned_of_no_reward = True
            log.warning(
                "no reward applies to %d of %d prompts, such as that of %s. Such prompts teach nothing, and are left "
                "out of the means. %s", len(unscored), len(groups), unscored[0], fix,
            )  # fmt: skip
        self._prompts_scored += len(groups)
        self._idle_rewards -= {label for group in groups for own in group.answers for label in own.by_label}
        while self._idle_rewards and self._prompts_scored >= _PROMPTS_TO_APPLY_IN:
            label = self._idle_rewards.pop()
            log.warning("the reward %s has applied to none of %d prompts. %s", label, self._prompts_scored, fix)

    def one_each(self, prompts: Sequence[Prompt], temperature: float = 0.0) -> list[Group]:
        """The same weights give the same answers."""
        prompts = [prompts[number] for number in self.that_fit(prompts)]
        requests = [Request(prompt.ids, seeds=[number]) for number, prompt in enumerate(prompts)]
        return self.scored(prompts, self.sampled(requests, temperature))

    def validation(self, prompts: Mapping[str, Sequence[Prompt]]) -> RewardScores:
        """Of greedy answers to each source's prompts."""
        groups = {name: self.one_each(own) for name, own in prompts.items()}
        whole = outcome_of([group for own in groups.values() for group in own])
        return RewardScores(
            reward=whole.reward,
            rewards=whole.rewards,
            reward_sets={name: outcome_of(own).reward for name, own in groups.items()},
            prompts=whole.prompts,
            answer_tokens=whole.answer_tokens,
            cut_off=whole.cut_off,
            scored_by=fingerprint_of(self._rewards),
        )

    def close(self) -> None:
        self._scorer.close()
