"""The usual objective: the cross-entropy of the targets. Every form of it works under TP."""

import math
from collections.abc import Callable
from functools import partial

import torch

from skerry.batch import Batch, StepBatches
from skerry.config import Config
from skerry.models.build import Model
from skerry.models.network import Readout
from skerry.objectives.fused import fused_loss
from skerry.objectives.objective import Loss
from skerry.objectives.plain import plain_loss
from skerry.parallel.budget import chunk_tokens
from skerry.parallel.parts import Part


def choose_loss(
    config: Config, vocab_size: int, device: torch.device, compiled: bool
) -> Readout[tuple[torch.Tensor, torch.Tensor]]:
    name = config.compute.loss
    z = config.optim.z_loss
    chunk = chunk_tokens(config, vocab_size, on_cpu=device.type == "cpu")
    if name in ("plain", "vocab-parallel"):
        return partial(plain_loss, z=z)
    if name == "compiled":
        return partial(torch.compile(plain_loss, dynamic=False), z=z)
    if name == "chunked":
        return partial(plain_loss, z=z, chunk=chunk)
    return partial(fused_loss, z=z, chunk=chunk, use_triton=compiled and device.type != "cpu")


class Likelihood:
    measures: tuple[str, ...] = ()

    def __init__(self, config: Config, model: Model, device: torch.device) -> None:
        self._network = model.network
        self._readout = choose_loss(config, model.spec.vocab_size, device, model.compiled)
        self.untrained = math.log(model.spec.vocab_size)

    def begin(self) -> None:
        pass

    def state(self) -> dict[str, Part]:
        return {}

    def terms(self, batches: StepBatches) -> int:
        return batches.targets

    def terms_in(self, batch: Batch) -> torch.Tensor:
        return (batch.targets >= 0).sum()

    def _loss(self, batch: Batch) -> Loss:
        (objective, total), auxiliary = self._network(batch, self._readout)
        return Loss(objective if auxiliary is None else objective + auxiliary, self._network.cp.sum(total)[None])

    def losses(self, batches: list[Batch], terms_a_target: float) -> list[Callable[[], Loss]]:
        return [partial(self._loss, batch) for batch in self._network.passes(batches)]
