"""The routers of a `transformers` mixture of experts, and what each chose in the last pass."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from skerry.batch import Batch
from skerry.models.balancing import members_of, tally


def _recorders(model: Any) -> Iterator[Any]:
    """What transformers would record as router logits: a class of modules, or an `OutputRecorder`."""
    for module in model.modules():
        recorded = (getattr(module, "_can_record_outputs", None) or {}).get("router_logits", [])
        yield from recorded if isinstance(recorded, list) else [recorded]


def routers_in(model: Any, blocks: str) -> dict[Any, int]:
    """Each with the index of the logits in its output."""
    recorders = [own for own in _recorders(model) if isinstance(getattr(own, "target_class", own), type)]
    routers = {}
    for name, module in model.get_submodule(blocks).named_modules():
        for recorder in recorders:
            place = getattr(recorder, "layer_name", None)
            is_in_place = place is None or f".{place.strip('.')}." in f".{name}."
            if is_in_place and isinstance(module, getattr(recorder, "target_class", recorder)):
                routers[module] = getattr(recorder, "index", 1)
    return routers


def _keep(index: int, router: Any, inputs: Any, output: Any) -> None:
    outputs = output if isinstance(output, tuple) else (output,)
    router.last_logits = outputs[index] if len(outputs) > 1 else outputs[0]
    router.last_ids = [own for own in outputs if torch.is_tensor(own) and own.dtype == torch.int64]


class Routers:
    def __init__(self, routers: dict[Any, int], per_token: int) -> None:
        self._per_token = per_token
        self._routers = routers
        for router, index in routers.items():
            router.register_forward_hook(partial(_keep, index))
        # Or a block that is both compiled and checkpointed would fall back to eager, for the hook's sake.
        torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True

    def take_tallies(self, batch: Batch) -> list[torch.Tensor]:
        members = members_of(batch)
        tallies = []
        for router in self._routers:
            odds = router.last_logits.flatten(0, -2).softmax(-1, dtype=torch.float32)
            # With a bias or groups, a router's choice is not simply its best logits.
            told = [ids for ids in router.last_ids if ids.shape == (len(odds), self._per_token)]
            tallies.append(tally(members, odds, told[0] if told else odds.topk(self._per_token).indices))
            router.last_logits = None
        return tallies
