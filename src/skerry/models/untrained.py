"""Finding the tokens that pretraining never met. A frozen head cannot tell those apart, so LoRA could not learn one."""

from collections.abc import Collection

import torch

from skerry.models.spec import ModelSpec

_NEAR = 0.1
"""As a share of a row's usual distance from the mean. The nearest row to SmolLM2's <|im_end|> is at 0.02 in the base
model and at 0.19 in the instruct one. The nearest to an ordinary token is at 0.5 or more."""
_ROWS_AT_A_TIME = 8192


def has_untrained(spec: ModelSpec, tokens: Collection[int]) -> bool:
    """Tokens that are never a target all get the same push, so each ends with a twin among the head's rows."""
    ids = torch.tensor(sorted(tokens))
    own = torch.cat([spec.files.first_rows(spec.head, token, 1) for token in ids.tolist()])
    nearest = torch.full([len(ids)], torch.inf)
    sums = torch.zeros(own.shape[1], dtype=torch.float64)
    squares = 0.0
    for first in range(0, spec.vocab_size, _ROWS_AT_A_TIME):
        rows = spec.files.first_rows(spec.head, first, min(_ROWS_AT_A_TIME, spec.vocab_size - first))
        is_itself = ids[:, None] == torch.arange(first, first + len(rows))
        nearest = nearest.minimum(torch.cdist(own, rows).masked_fill(is_itself, torch.inf).amin(1))
        sums += rows.sum(0)
        squares += rows.square().sum().item()
    variance = squares / spec.vocab_size - (sums / spec.vocab_size).square().sum()
    return bool(nearest.min() < _NEAR * variance.sqrt())
