"""LongRoPE and dynamic RoPE, for each document by its own length.

`transformers` chooses their frequencies by the longest position of all that it is given at once.
"""

from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import nn

from skerry.batch import Batch


def _usual_length(rotary: Any) -> int | None:
    """Up to which a rotary embedding has its usual frequencies. None if it always has."""
    rope_type = getattr(rotary, "rope_type", "default")
    by_layer_type = rope_type if isinstance(rope_type, dict) else {None: rope_type}
    lengths = []
    for layer_type, own in by_layer_type.items():
        if own == "longrope":
            parameters = rotary.config.rope_parameters
            lengths.append(parameters.get(layer_type, parameters)["original_max_position_embeddings"])
        elif "dynamic" in own:
            lengths.append(rotary.config.max_position_embeddings)
    return min(lengths, default=None)


def _lengths(batch: Batch) -> list[int]:
    """Of each document, less any padding."""
    length = batch.inputs.shape[1]
    bounds = batch.all_bounds.tolist()
    real = batch.is_real.sum(1).tolist()
    return [min(stop - start, real[start // length] - start % length) for start, stop in pairwise(bounds)]


class RopeByDocument:
    def __init__(self, model: nn.Module, seq_len: int) -> None:
        """Takes over those of the model's rotary embeddings that a row is long enough to change."""
        self.batch: Batch | None = None
        """The one that the next pass is on. With None, the model does as it would."""
        self.goes_by_length = False
        for module in model.modules():
            if hasattr(module, "rope_type") and (usual := _usual_length(module)) and usual < seq_len:
                self._take_over(module, usual)
                self.goes_by_length = True

    def _take_over(self, rotary: Any, usual: int) -> None:
        own_forward = rotary.forward

        @torch.compiler.disable
        def forward(x: torch.Tensor, position_ids: torch.Tensor, *rest: Any, **options: Any) -> Any:
            def table(length: int) -> Any:
                return own_forward(x, torch.arange(length, device=x.device)[None], *rest, **options)

            batch = self.batch
            if batch is None:
                return own_forward(x, position_ids, *rest, **options)
            lengths = [max(length, usual) for length in _lengths(batch)]
            table(1)  # Dynamic RoPE keeps the longest that it has met, until it meets a short one.
            distinct = sorted(set(lengths))
            tables = [table(length) for length in distinct]
            start_of = dict(zip(distinct, accumulate(distinct, initial=0), strict=False))
            spans = torch.tensor([(start_of[length], length) for length in lengths], device=x.device)
            document_of_token = (batch.positions.flatten() == 0).cumsum(0).view_as(batch.positions) - 1
            starts, sizes = spans[document_of_token].unbind(2)
            places = starts + batch.positions.minimum(sizes - 1)  # Padding may lie past its table's end.
            return tuple(torch.cat(own, dim=1)[0, places] for own in zip(*tables, strict=True))

        rotary.forward = forward
