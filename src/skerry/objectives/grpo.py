"""The policy gradient of GRPO: an answer is to become likelier as far as its reward is above its group's mean."""

from collections.abc import Callable
from functools import partial

import torch

from skerry.batch import Batch, Sampled, StepBatches
from skerry.config import Config
from skerry.models.build import Model
from skerry.models.head import Head
from skerry.objectives.log_probs import choose_log_probs
from skerry.objectives.objective import Loss
from skerry.parallel.parts import Part

_MOST_RATIO = 2.0


class Grpo:
    """Each token's gradient is weighted by its probability here over the sampler's, up to a limit.

    That makes up for a sampler that rounds otherwise. docs/rewards.md says why it is this loss.
    """

    measures: tuple[str, ...] = ("mismatch",)
    untrained = 0.0

    def __init__(self, config: Config, model: Model, device: torch.device) -> None:
        self._network = model.network
        self._temperature = config.objective.temperature
        self._log_probs = choose_log_probs(config, model.spec.vocab_size, device, model.compiled)

    def begin(self) -> None:
        pass

    def state(self) -> dict[str, Part]:
        return {}

    def terms(self, batches: StepBatches) -> int:
        return batches.targets

    def terms_in(self, batch: Batch) -> torch.Tensor:
        return (batch.targets >= 0).sum()

    def _readout(self, hidden: torch.Tensor, head: Head, targets: torch.Tensor) -> torch.Tensor:
        return self._log_probs(*head.at_temperature(hidden, self._temperature), targets)

    def _loss(self, batch: Batch, sampled: Sampled) -> Loss:
        network = self._network
        assert batch.answers is not None
        log_probs, auxiliary = network(batch, self._readout)
        targets, answers, positions = (
            network.of_scored(batch, own) for own in (batch.targets, batch.answers, batch.positions)
        )
        is_real = targets >= 0
        samplers = sampled.log_probs[(sampled.offsets[answers] + positions) * is_real]
        log_ratios = (log_probs.detach() - samplers) * is_real
        weights = log_ratios.exp().clamp(max=_MOST_RATIO) * sampled.advantages[answers] * is_real
        objective = -(weights * log_probs).sum()
        logged = torch.stack([-weights.sum(), log_ratios.abs().sum()])
        return Loss(objective if auxiliary is None else objective + auxiliary, network.cp.sum(logged))

    def losses(self, batches: list[Batch], terms_a_target: float) -> list[Callable[[], Loss]]:
        losses: list[Callable[[], Loss]] = []
        for batch in batches:
            assert batch.shared
            assert batch.sampled
            passes = self._network.passes([batch if self._network.shares_prompts else batch.shared.apart])
            losses += [partial(self._loss, own, batch.sampled) for own in passes]
        return losses
