"""The inner optimizer: torch's fused Adam and SGD kernels, and Muon.

Clipping and skipping happen inside the update, on the device, so a step never waits for the host.
"""

from collections.abc import Mapping

import torch
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from skerry.config.optim import OptimConfig
from skerry.models.build import Model
from skerry.optim.merging import Merging
from skerry.optim.muon import Muon
from skerry.optim.size import moment_kinds
from skerry.parallel.parts import Part
from skerry.parallel.world import World


class Optimizer:
    """Updates a model's trained tensors. Muon, if it is chosen, takes the hidden matrices, and AdamW the rest."""

    def __init__(self, config: OptimConfig, model: Model, world: World) -> None:
        self._config = config
        self._parts = model.trained
        self._untied_embedding = None if model.spec.embedding == model.spec.head else model.spec.embedding
        self.merging = Merging()
        self._muon = Muon(config, model, world) if config.name == "muon" else None
        self._rest = [name for name in self._parts if not (self._muon and name in self._muon.momenta)]
        self._moments = {
            kind: {name: torch.zeros_like(self._parts[name].tensor) for name in self._rest}
            for kind in moment_kinds(config)
        }
        device = next(iter(model.trained.values())).tensor.device
        # The steps that were not skipped. Adam's kernel wants a copy for each tensor, which it advances itself.
        self._count = Part.whole(torch.zeros((), device=device), primary=world.rank == 0)
        self._counts = torch.zeros(len(self._rest), device=device)

    def state(self) -> dict[str, Part]:
        """The live tensors, by the names that a checkpoint gives them."""
        moments = dict(self._moments)
        if self._muon:
            moments["muon"] = self._muon.momenta
        state = {"optim/count": self._count}
        for kind, tensors in moments.items():
            for name, tensor in tensors.items():
                state[f"optim/{kind}/{name}"] = self._parts[name].holding(tensor)
        return state

    def reset(self) -> None:
        for part in self.state().values():
            part.tensor.zero_()

    def step(self, grads: Mapping[str, torch.Tensor], lr: float, divisor: torch.Tensor, skip: torch.Tensor) -> None:
        """Updates with `grads / divisor`, unless `skip` is 1. It may overwrite `grads`. Collective."""
        config = self._config
        divisor = divisor.to(self._counts.device)
        skip = skip.to(self._counts.device)
        if self._muon:
            self._muon.step(grads, lr, divisor, skip, self.merging)
        self._counts.copy_(self._count.tensor)
        self._count.tensor.add_(1 - skip)
        counts = dict(zip(self._rest, self._counts.unbind(), strict=True))
        for decay, names in self._by_weight_decay().items():
            weights = [self._parts[name].tensor for name in names]
            own_grads = [grads[name].contiguous() for name in names]
            moments = {kind: [tensors[name] for name in names] for kind, tensors in self._moments.items()}
            # `grad_scale` and `found_inf` are meant for loss scaling. Here they clip and skip.
            shared: dict = {
                "lr": lr,
                "weight_decay": decay,
                "maximize": False,
                "fused": True,
                "grad_scale": divisor,
                "found_inf": skip,
            }
            if config.name == "sgd":
                buffers: list = moments.get("momentum") or [None] * len(names)
                sgd(
                    weights,
                    own_grads,
                    buffers,
                    momentum=config.momentum or 0.0,
                    dampening=0.0,
                    nesterov=bool(config.nesterov),
                    **shared,
                )
            else:
                beta1, beta2 = config.betas
                adam(
                    weights,
                    own_grads,
                    exp_avgs=moments["exp_avg"],
                    exp_avg_sqs=moments["exp_avg_sq"],
                    max_exp_avg_sqs=[],
                    state_steps=[counts[name] for name in names],
                    beta1=beta1,
                    beta2=beta2,
                    eps=config.eps,
                    amsgrad=False,
                    decoupled_weight_decay=config.name != "adam",
                    **shared,
                )

    def _by_weight_decay(self) -> dict[float, list[str]]:
        """The tensors for each call of a kernel. Those of which this rank holds nothing are left out."""
        groups: dict[float, list[str]] = {}
        for name in self._rest:
            part = self._parts[name]
            if part.tensor.numel():
                groups.setdefault(self._weight_decay(name), []).append(name)
        return groups

    def _weight_decay(self, name: str) -> float:
        config = self._config
        if len(self._parts[name].shape) < 2:
            return config.weight_decay if config.decay_vectors else 0.0
        if config.name in ("adam", "sgd"):  # It is part of the gradient, and has to keep its proportion.
            return config.weight_decay
        is_embedding = name == self._untied_embedding
        return config.weight_decay / (self.merging.embedding_gain if is_embedding else self.merging.gain)
