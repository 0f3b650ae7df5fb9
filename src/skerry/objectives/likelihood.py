"""The usual objective: the cross-entropy of the targets. Every form of it works under TP."""

from functools import partial
from typing import NamedTuple

import torch

from skerry.batch import Batch
from skerry.config import Config
from skerry.models.network import Network, Readout
from skerry.objectives.fused import fused_loss
from skerry.objectives.plain import plain_loss
from skerry.parallel.budget import chunk_tokens


class Loss(NamedTuple):
    """Both are sums over a micro-batch."""

    objective: torch.Tensor
    """This rank's part of what is minimised."""
    cross_entropy: torch.Tensor
    """Of its whole rows."""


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
    def __init__(self, config: Config, vocab_size: int, device: torch.device, compiled: bool) -> None:
        self._readout = choose_loss(config, vocab_size, device, compiled)

    def __call__(self, network: Network, batch: Batch) -> Loss:
        """Collective."""
        (objective, total), auxiliary = network(batch, self._readout)
        return Loss(objective if auxiliary is None else objective + auxiliary, network.cp.sum(total))
