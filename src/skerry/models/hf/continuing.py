"""Passes of a `transformers` model that each go on from the last, with the model's own cache."""

import logging
from typing import Any

import torch

from skerry.errors import first_line
from skerry.parallel.device import is_out_of_memory

log = logging.getLogger(__name__)
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


class Continuation:
    def __init__(self, model: Any, is_padded: bool) -> None:
        self._model = model
        self._is_padded = is_padded
        self._inputs: torch.Tensor | None = None
        self._cache: dict[str, Any] = {}
        self._has_cache = True

    def keep_rows(self, rows: torch.Tensor) -> None:
        assert self._inputs is not None
        self._inputs = self._inputs[rows]
        for cache in self._cache.values():
            cache.reorder_cache(rows)

    def _pass(self, inputs: torch.Tensor, positions: torch.Tensor, **options: Any) -> Any:
        """`inputs` are the last of all so far, and `positions` end with the last one's."""
        assert self._inputs is not None
        if self._is_padded:
            behind = torch.arange(self._inputs.shape[1], device=inputs.device).flip(0)
            all_positions = positions[:, -1:] - behind
            options["attention_mask"] = (all_positions >= 0).long()
            options["position_ids"] = all_positions[:, -inputs.shape[1] :].clamp(min=0)
        return self._model(input_ids=inputs, return_dict=True, **options)

    def __call__(self, inputs: torch.Tensor, positions: torch.Tensor) -> Any:
        """The model's output, which ends with these tokens. A model whose cache does not serve takes them all again."""
        self._inputs = inputs if self._inputs is None else torch.cat([self._inputs, inputs], dim=1)
        if self._has_cache:
            try:
                output = self._pass(inputs, positions, use_cache=True, **self._cache)
                names = [name for name in _CACHE_NAMES if output.get(name) is not None]
                self._cache = {name: output[name] for name in names[:1]}
                self._has_cache = bool(self._cache)
                return output
            except Exception as error:  # Some expect more of what `generate` prepares for them.
                if is_out_of_memory(error):
                    raise
                log.info("Samples do without this model's cache, which fails: %s", first_line(error))
                self._cache = {}
                self._has_cache = False
        return self._pass(self._inputs, positions, use_cache=False)
