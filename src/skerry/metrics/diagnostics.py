"""Measurements that are made only on request. Each is the same on any layout."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from skerry.config.log import LogConfig
from skerry.models.build import Model
from skerry.models.network import Head, seed_of
from skerry.parallel.parts import Part
from skerry.parallel.world import World

if TYPE_CHECKING:
    from skerry.batch import StepBatches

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


def _measures(tensor: torch.Tensor) -> list[float]:
    """The sum of squares and the largest size of the finite values, and the count of the others."""
    finite = tensor.nan_to_num(0, 0, 0)
    largest = finite.abs().max().item() if tensor.numel() else 0.0
    return [torch.linalg.vector_norm(finite).item() ** 2, largest, (~tensor.isfinite()).sum().item()]


class Diagnostics:
    """Every method is collective."""

    def __init__(self, config: LogConfig, model: Model, world: World, event: Callable[..., None]) -> None:
        self._wanted, self._every = set(config.diagnostics), config.diagnostics_every or config.every
        self._model, self._world, self._event = model, world, event
        self._edges = torch.tensor(EDGES, device=world.device)
        self._step, self._due, self._period = 0, False, -1
        self._counts: dict[str, torch.Tensor] = {}
        self._finite: dict[str, torch.Tensor] = {}
        self._fields: dict[str, Any] = {}

    @contextmanager
    def watching(self, step: int) -> Iterator[None]:
        self._step, self._due, self._period = step, step // self._every != self._period, step // self._every
        self._counts, self._finite, self._fields = {}, {}, {}
        network = self._model.network
        with ExitStack() as hooks:
            if "nonfinite" in self._wanted or (self._due and "histograms" in self._wanted):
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
            with torch.no_grad():
                for chunk in hidden.split(256) if self._due and "histograms" in self._wanted else ():
                    self._look("logits", head.logits(chunk))
            return loss(hidden, head, targets)

        return batch, watched

    def _look(self, name: str, values: torch.Tensor, count: bool = True) -> None:
        values = values.detach()
        if "nonfinite" in self._wanted:
            self._finite[name] = values.isfinite().all() & self._finite.get(name, True)
        if count and self._due and "histograms" in self._wanted:
            bins = torch.bucketize(values.flatten().float(), self._edges)
            self._counts[name] = bins.bincount(minlength=len(EDGES) + 1) + self._counts.get(name, 0)

    def _measure(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, list[float]]:
        own = {name: _measures(tensors[name]) for name, part in self._model.parts.items() if part.primary}
        ranks = self._world.host.gather(own)
        columns = {name: list(zip(*(rank[name] for rank in ranks if name in rank), strict=True)) for name in tensors}
        return {name: [sum(squares), max(largest), sum(bad)] for name, (squares, largest, bad) in columns.items()}

    def gradients(self, grads: Mapping[str, torch.Tensor], finite: torch.Tensor) -> None:
        if "nonfinite" in self._wanted and not finite:
            self._name_fault(grads)
        if not self._due or not self._wanted & {"stats", "layers"}:
            return
        measured = self._measure(grads)
        if "stats" in self._wanted:
            weights = self._measure({name: part.tensor for name, part in self._model.parts.items()})
            for kind, tensors in (("grad", measured), ("param", weights)):
                squares, largest, bad = zip(*tensors.values(), strict=True)
                self._fields[kind] = {
                    "norm": math.sqrt(sum(squares)),
                    "max": max(largest),
                    "nonfinite": sum(bad),
                }
        if "layers" in self._wanted:
            norms = self._fields["layer_grad_norms"] = {}
            for name, (squared, _, _) in measured.items():
                layer = self._model.spec.layer_of(name)
                key = name.removesuffix(".weight") if layer is None else f"layer {layer}"
                norms[key] = math.hypot(norms.get(key, 0), math.sqrt(squared))

    def _name_fault(self, grads: Mapping[str, torch.Tensor]) -> None:
        ranks = self._world.host.gather({name: bool(finite) for name, finite in self._finite.items()})
        forward = next((name for name in ranks[0] if not all(rank[name] for rank in ranks)), None)
        # Gradients are made from the last layer to the first.
        backward = [name for name, (_, _, bad) in self._measure(grads).items() if bad]
        where = f"the output of {forward}" if forward else f"the gradient of {backward[-1]}" if backward else "the loss"
        self._event("nonfinite", step=self._step, where=where)
        if self._world.rank == 0:
            log.warning("step %d is skipped. The first value that is not finite is in %s.", self._step, where)

    def stepped(self, step: int, batches: "StepBatches") -> None:
        if not self._due:
            return
        fields, gather = self._fields, self._world.host.gather
        if "hash" in self._wanted:
            own = sum(_hash(name, part) for name, part in self._model.parts.items() if part.primary)
            fields["weights_hash"] = f"{sum(gather(own)) % 2**64:016x}"
        if "batch" in self._wanted:
            ids = torch.cat([batch.inputs[batch.targets >= 0] for batch in batches])
            ends = [end for own in gather([int(ids.min()), int(ids.max())] if len(ids) else []) for end in own]
            fields |= {
                "min_id": min(ends, default=None),
                "max_id": max(ends, default=None),
                "targets": batches.targets,
            }
        if "histograms" in self._wanted:
            ranks = gather({name: counts.tolist() for name, counts in self._counts.items()})
            totals = {
                name: [sum(bin) for bin in zip(*(rank[name] for rank in ranks), strict=True)] for name in ranks[0]
            }
            shares = {name: [float(f"{n / sum(counts):.4g}") for n in counts] for name, counts in totals.items()}
            self._event("histograms", step=step, edges=[float(f"{edge:.4g}") for edge in EDGES], shares=shares)
        if fields:
            self._event("diagnostics", step=step, **fields)
