"""The native decoder's linear layers, and the ways in which a block multiplies by them."""

from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from skerry.config import Config
from skerry.models.adapters import through
from skerry.models.quantized.layers import packing_of
from skerry.parallel.matmul import project, project_gated


class Linear(nn.Linear):
    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__(inputs, outputs, bias)

    def reset_parameters(self) -> None:
        """The spec draws the values. Drawing on the meta device would import torch's compiler."""


class Projector:
    """It calls the layers, which is what torchao and asynchronous TP look for."""

    def __call__(self, x: torch.Tensor, *layers: Any) -> list[torch.Tensor]:
        """The outputs of layers that share an input."""
        return [layer(x) for layer in layers]

    def swiglu(self, gate: torch.Tensor, up: torch.Tensor, layer: Any) -> torch.Tensor:
        return layer(F.silu(gate) * up)


class _CpuProjector(Projector):
    """It multiplies through the CPU's fastest library, with one product for all the layers if it `joins` them."""

    def __init__(self, joins: bool) -> None:
        self._joins = joins

    def __call__(self, x: torch.Tensor, *layers: Any) -> list[torch.Tensor]:
        if any(packing_of(layer) for layer in layers):
            return super().__call__(x, *layers)
        groups = [layers] if self._joins else [(layer,) for layer in layers]
        return [y for group in groups for y in through(partial(project, x), group)]

    def swiglu(self, gate: torch.Tensor, up: torch.Tensor, layer: Any) -> torch.Tensor:
        if packing_of(layer):
            return super().swiglu(gate, up, layer)
        return through(partial(project_gated, gate, up), [layer])[0]


def projector_for(config: Config, device: torch.device) -> Projector:
    if device.type != "cpu" or config.lora.dropout:
        return Projector()
    # Selective checkpointing has to be able to choose among the products.
    return _CpuProjector(joins=config.compute.activation_checkpoint != "selective")
