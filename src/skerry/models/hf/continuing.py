"""Passes of a `transformers` model that each go on from the last, with the model's own cache."""

import logging
from typing import Any

import torch

from skerry.errors import first_line
from skerry.parallel.device import is_out_of_memory

log = logging.getLogger(__name__)
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


class Continuation:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._inputs: list[torch.Tensor] = []
        self._cache: dict[str, object] = {}
        self._has_cache = True

    def __call__(self, inputs: torch.Tensor) -> Any:
        """The model's output, which ends with these tokens. A model whose cache does not serve takes them all again."""
        self._inputs.append(inputs)
        if self._has_cache:
            try:
                output = self._model(input_ids=inputs, use_cache=True, return_dict=True, **self._cache)
                names = [name for name in _CACHE_NAMES if output.get(name) is not None]
                self._cache = {name: output[name] for name in names[:1]}
                self._has_cache = bool(self._cache)
                return output
            except Exception as error:  # Some expect more of what `generate` prepares for them.
                if is_out_of_memory(error):
                    raise
                log.info("Samples do without this model's cache, which fails: %s", first_line(error))
                self._has_cache = False
        return self._model(input_ids=torch.cat(self._inputs, dim=1), use_cache=False, return_dict=True)
