"""Measurements that are made only on request. Each is the same on any layout, and leaves out frozen tensors."""

import logging
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from skerry.batch import StepBatches
from skerry.config.log import LogConfig
from skerry.models.build import Model
from skerry.models.head import Head
from skerry.models.network import seed_of
from skerry.parallel.parts import Part
from skerry.parallel.world import World

log = logging.getLogger(__name__)
# Fixed bins, so that ranks can add their counts: two an octave, from 2^-12 to 2^12 on each side of zero.
_POSITIVE = [2 ** (half / 2) for half in range(-24, 25)]
EDGES = [-edge for edge in reversed(_POSITIVE)] + _POSITIVE


def _hash(name: str, part: Part) -> int:
    """A sum over the elements of their bits times an odd number for their place, modulo 2^64."""
    total = part.tensor.contiguous().view(torch.int32).long()
    for dim in reversed(range(total.dim())):
        generator = torch.Generator().manual_seed(seed_of(name, dim))
        odd = torch.randint(1 << 62, (part.shape[dim],), generator=generator) * 2 + 1
        total = (total * odd.narrow(0, part.box.offset[dim], part.box.shape[dim]).to(total.device)).sum(-1)
    return int(total)


class _Measures(NamedTuple):
    squares: float
    """The sum of the squares of the finite values."""
    largest: float
    """The largest size among them."""
    nonfinite: float
    """The count of the others."""


def _measures(tensor: torch.Tensor) -> _Measures:
    finite = tensor.nan_to_num(0, 0, 0)
    return _Measures(
        squares=torch.linalg.vector_norm(finite).item() ** 2,
        largest=finite.abs().max().item() if tensor.numel() else 0.0,
        nonfinite=(~tensor.isfinite()).sum().item(),
    )


def _combined(pieces: Collection[_Measures]) -> _Measures:
    return _Measures(
        squares=sum(piece.squares for piece in pieces),
        largest=max(piece.largest for piece in pieces),
        nonfinite=sum(piece.nonfinite for piece in pieces),
    )


def _stats(tensors: Mapping[str, _Measures]) -> dict[str, float]:
    total = _combined(tensors.values())
    return {"norm": math.sqrt(total.squares), "max": total.largest, "nonfinite": total.nonfinite}


def _four_figures(value: float) -> float:
    return float(f"{value:.4g}")


class Diagnostics:
    """Every method is collective."""

    def __init__(self, config: LogConfig, model: Model, world: World, event: Callable[..., None]) -> None:
        self._wanted = set(config.diagnostics)
        self._every = config.diagnostics_every or config.every
        self._model = model
        self._world = world
        self._event = event
        self._edges = torch.tensor(EDGES, device=world.device)
        self._step = 0
        # Measurements fall due at the first step that is seen of each period of `_every` steps.
        self._period = -1
        self._due = False
        # What this step has shown so far: histograms and finiteness by place, and the fields of its event.
        self._counts: dict[str, torch.Tensor] = {}
        self._finite: dict[str, torch.Tensor] = {}
        self._fields: dict[str, object] = {}

    @property
    def _histograms_due(self) -> bool:
        return self._due and "histograms" in self._wanted

    @contextmanager
    def watching(self, step: int) -> Iterator[None]:
        period = step // self._every
        self._step = step
        self._due = period != self._period
        self._period = period
        self._counts = {}
        self._finite = {}
        self._fields = {}
        network = self._model.network
        with ExitStack() as hooks:
            if "nonfinite" in self._wanted or self._histograms_due:
                for number, block in enumerate(network.blocks()):
                    hooks.enter_context(block.register_forward_hook(partial(self._after_block, number)))
                hooks.enter_context(network.register_forward_pre_hook(self._before_network))
            yield

    def _after_block(self, number: int, block: Any, inputs: Any, output: Any) -> None:
        if number == 0 and inputs and "nonfinite" in self._wanted:
            self._look("the embedding", inputs[0], count=False)
        self._look(f"layer {number}", output[0] if isinstance(output, tuple) else output)

    def _before_network(self, network: Any, arguments: Any) -> Any:
        batch, loss = arguments

        def watched(hidden: torch.Tensor, head: Head, targets: torch.Tensor) -> Any:
            if self._histograms_due:
                with torch.no_grad():
                    for chunk in hidden.split(256):  # All the logits at once might not fit.
                        self._look("logits", head.logits(chunk))
            return loss(hidden, head, targets)

        return batch, watched

    def _look(self, name: str, values: torch.Tensor, count: bool = True) -> None:
        values = values.detach()
        if "nonfinite" in self._wanted:
            self._finite[name] = values.isfinite().all() & self._finite.get(name, True)
        if count and self._histograms_due:
            bins = torch.bucketize(values.flatten().float(), self._edges)
            self._counts[name] = bins.bincount(minlength=len(EDGES) + 1) + self._counts.get(name, 0)

    def _measure(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, _Measures]:
        """The measures of each whole tensor, given this rank's shards."""
        own = {name: _measures(tensors[name]) for name, part in self._model.trained.items() if part.primary}
        ranks = self._world.host.gather(own)
        return {name: _combined([_Measures(*rank[name]) for rank in ranks if name in rank]) for name in tensors}

    def gradients(self, grads: Mapping[str, torch.Tensor], finite: torch.Tensor) -> None:
        if "nonfinite" in self._wanted and not finite:
            self._name_fault(grads)
        if not self._due or not self._wanted & {"stats", "layers"}:
            return
        measured = self._measure(grads)
        if "stats" in self._wanted:
            weights = self._measure({name: part.tensor for name, part in self._model.trained.items()})
            self._fields["grad"] = _stats(measured)
            self._fields["param"] = _stats(weights)
        if "layers" in self._wanted:
            self._fields["layer_grad_norms"] = self._layer_norms(measured)

    def _layer_norms(self, measured: Mapping[str, _Measures]) -> dict[str, float]:
        """One norm for each block, and one for each tensor outside the blocks."""
        norms: dict[str, float] = {}
        for name, measures in measured.items():
            layer = self._model.spec.layer_of(name)
            key = name.removesuffix(".weight") if layer is None else f"layer {layer}"
            norms[key] = math.hypot(norms.get(key, 0), math.sqrt(measures.squares))
        return norms

    def _name_fault(self, grads: Mapping[str, torch.Tensor]) -> None:
        ranks = self._world.host.gather({name: bool(finite) for name, finite in self._finite.items()})
        bad_outputs = [name for name in ranks[0] if not all(rank[name] for rank in ranks)]
        bad_grads = [name for name, measures in self._measure(grads).items() if measures.nonfinite]
        if bad_outputs:
            where = f"the output of {bad_outputs[0]}"
        elif bad_grads:
            where = f"the gradient of {bad_grads[-1]}"  # Gradients are made from the last layer to the first.
        else:
            where = "the loss"
        self._event("nonfinite", step=self._step, where=where)
        if self._world.rank == 0:
            log.warning("step %d is skipped. The first value that is not finite is in %s.", self._step, where)

    def stepped(self, step: int, batches: StepBatches) -> None:
        if not self._due:
            return
        if "hash" in self._wanted:
            self._fields["weights_hash"] = self._weights_hash()
        if "batch" in self._wanted:
            self._fields |= self._batch_fields(batches)
        if "histograms" in self._wanted:
            edges = [_four_figures(edge) for edge in EDGES]
            self._event("histograms", step=step, edges=edges, shares=self._histogram_shares())
        if self._fields:
            self._event("diagnostics", step=step, **self._fields)

    def _weights_hash(self) -> str:
        own = sum(_hash(name, part) for name, part in self._model.trained.items() if part.primary)
        total = sum(self._world.host.gather(own))
        return f"{total % 2**64:016x}"

    def _batch_fields(self, batches: StepBatches) -> dict[str, int | None]:
        ids = torch.cat([batch.inputs[batch.targets >= 0] for batch in batches])
        own_ends = [int(ids.min()), int(ids.max())] if len(ids) else []
        ends = [end for rank in self._world.host.gather(own_ends) for end in rank]
        return {
            "min_id": min(ends, default=None),
            "max_id": max(ends, default=None),
            "targets": batches.targets,
        }

    def _histogram_shares(self) -> dict[str, list[float]]:
        """For each place that was watched, the share of its values in each bin."""
        ranks = self._world.host.gather({name: counts.tolist() for name, counts in self._counts.items()})
        shares = {}
        for name in ranks[0]:
            counts = [sum(by_rank) for by_rank in zip(*(rank[name] for rank in ranks), strict=True)]
            total = sum(counts)
            shares[name] = [_four_figures(count / total) for count in counts]
        return shares
