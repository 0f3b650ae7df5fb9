"""Direct preference optimisation: of a pair's answers, the chosen one is to gain more odds than the rejected one."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch.nn import functional as F

from skerry.batch import Batch, StepBatches
from skerry.config import Config
from skerry.models.build import Model
from skerry.objectives.log_probs import choose_log_probs
from skerry.objectives.objective import Loss
from skerry.parallel.parts import Part


class _Answers(NamedTuple):
    log_probs: torch.Tensor
    """[pairs, 2]: of each chosen answer and each rejected one, summed over its tokens."""
    auxiliary: list[torch.Tensor]


class Dpo:
    """The reference is the model with the first values of its trained tensors. So with LoRA only adapters are kept."""

    measures: tuple[str, ...] = ("accuracy", "margin", "chosen_log_prob", "rejected_log_prob")
    untrained = math.log(2)

    def __init__(self, config: Config, model: Model, device: torch.device) -> None:
        assert config.objective.beta
        self._beta = config.objective.beta
        self._model = model
        self._device = device
        self._readout = choose_log_probs(config, model.spec.vocab_size, device, model.compiled)
        self._reference = {
            name: part.holding(torch.empty_like(part.tensor, dtype=model.dtype)) for name, part in model.trained.items()
        }

    def begin(self) -> None:
        for name, part in self._reference.items():
            part.tensor.copy_(self._model.trained[name].tensor)

    def state(self) -> dict[str, Part]:
        return {f"reference/{name}": part for name, part in self._reference.items()}

    def terms(self, batches: StepBatches) -> int:
        return batches.pairs

    def terms_in(self, batch: Batch) -> torch.Tensor:
        assert batch.shared
        return torch.full((), batch.shared.answers // 2, device=self._device)

    @contextmanager
    def _as_the_reference(self) -> Iterator[None]:
        """Meanwhile the model's own weights wait in the memory that a step's gradients take."""
        model = self._model
        weights = [part.tensor for part in model.trained.values()]
        own = torch._foreach_mul(weights, 1)
        was_training = model.network.training
        model.reshard()
        try:
            torch._foreach_copy_(weights, [part.tensor for part in self._reference.values()])
            model.network.eval()
            model.begin_pass()
            with torch.no_grad():
                yield
        finally:  # A run that is out of memory saves its weights.
            torch._foreach_copy_(weights, own)
        model.network.train(was_training)
        model.reshard()
        model.begin_pass()

    def _answers(self, batch: Batch) -> _Answers:
        network = self._model.network
        shared = batch.shared
        assert shared
        sums = torch.zeros(max(shared.answers, 2), device=self._device)  # Padding counts as the first answer's.
        auxiliaries = []
        for own in network.passes([batch if network.shares_prompts else shared.apart]):
            assert own.answers is not None
            log_probs, auxiliary = network(own, self._readout)
            sums = sums.index_add(0, network.of_scored(own, own.answers), log_probs)
            auxiliaries += [] if auxiliary is None else [auxiliary]
        return _Answers(network.cp.sum(sums)[: shared.answers].view(-1, 2), auxiliaries)

    def _loss(self, batch: Batch, reference: torch.Tensor, terms_a_target: float) -> Loss:
        log_probs, auxiliaries = self._answers(batch)
        chosen, rejected = (self._beta * (log_probs - reference)).unbind(1)
        margins = chosen - rejected
        losses = -F.logsigmoid(margins)
        logged = torch.stack([losses, (margins > 0).float(), margins, *log_probs.unbind(1)]).detach()
        return Loss(losses.sum() + terms_a_target * sum(auxiliaries), logged.sum(1))

    def losses(self, batches: list[Batch], terms_a_target: float) -> list[Callable[[], Loss]]:
        with self._as_the_reference():
            references = [self._answers(batch).log_probs for batch in batches]
        return [partial(self._loss, *both, terms_a_target) for both in zip(batches, references, strict=True)]
