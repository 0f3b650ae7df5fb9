"""The inner optimizer: torch's fused Adam and SGD kernels, and Muon.

Clipping and skipping happen inside the update, on the device, so a step never waits for the host.
"""

from collections.abc import Mapping

import torch
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from skerry.config.optim import OptimConfig
from skerry.models.build import Model
from skerry.optim.muon import Muon
from skerry.parallel.parts import Part
from skerry.parallel.world import World


class Optimizer:
    def __init__(self, config: OptimConfig, model: Model, world: World) -> None:
        self._config, self._parts = config, model.parts
        self._muon = Muon(config, model, world) if config.name == "muon" else None
        self._rest = [name for name in model.parts if not (self._muon and name in self._muon.momenta)]
        kinds = ["momentum"] * bool(config.momentum) if config.name == "sgd" else ["exp_avg", "exp_avg_sq"]
        self._moments = {
            kind: {name: torch.zeros_like(model.parts[name].tensor) for name in self._rest} for kind in kinds
        }
        device = next(iter(model.parts.values())).tensor.device
        self._count = Part.whole(torch.zeros((), device=device), world.rank == 0)
        self._counts = torch.zeros(len(self._rest), device=device)

    def state(self) -> dict[str, Part]:
        """The live tensors, by the names that a checkpoint gives them."""
        moments = self._moments | ({"muon": self._muon.momenta} if self._muon else {})
        return {"optim/count": self._count} | {
            f"optim/{kind}/{name}": self._parts[name].holding(tensor)
            for kind, tensors in moments.items()
            for name, tensor in tensors.items()
        }

    def reset(self) -> None:
        for part in self.state().values():
            part.tensor.zero_()

    def step(self, grads: Mapping[str, torch.Tensor], lr: float, divisor: torch.Tensor, skip: torch.Tensor) -> None:
        """Updates with `grads / divisor`, unless `skip` is 1. It may overwrite `grads`. Collective."""
        config = self._config
        divisor, skip = divisor.to(self._counts.device), skip.to(self._counts.device)
        if self._muon:
            self._muon.step(grads, lr, divisor, skip)
        self._counts.copy_(self._count.tensor)
        self._count.tensor.add_(1 - skip)
        counts = dict(zip(self._rest, self._counts.unbind(), strict=True))
        groups: dict[float, list[str]] = {}
        for name in self._rest:
            part = self._parts[name]
            if part.tensor.numel():
                decays = len(part.shape) > 1 or config.decay_vectors
                groups.setdefault(config.weight_decay if decays else 0.0, []).append(name)
        for decay, names in groups.items():
            weights = [self._parts[name].tensor for name in names]
            own = [grads[name].contiguous() for name in names]
            moments = [[tensors[name] for name in names] for tensors in self._moments.values()]
            shared: dict = {"lr": lr, "weight_decay": decay, "maximize": False, "fused": True}
            shared |= {"grad_scale": divisor, "found_inf": skip}
            if config.name == "sgd":
                buffers: list = moments[0] if moments else [None] * len(names)
                momentum, nesterov = config.momentum or 0.0, bool(config.nesterov)
                sgd(weights, own, buffers, momentum=momentum, dampening=0.0, nesterov=nesterov, **shared)
            else:
                shared |= {"beta1": config.betas[0], "beta2": config.betas[1], "eps": config.eps}
                shared |= {"amsgrad": False, "decoupled_weight_decay": config.name != "adam"}
                adam(weights, own, moments[0], moments[1], [], [counts[name] for name in names], **shared)
