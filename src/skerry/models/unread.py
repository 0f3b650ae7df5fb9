"""Checking that a pretrained model's files hold nothing that its tensors need beside them, such as scales."""

import logging
import re

import torch

from skerry.errors import InputError
from skerry.models.spec import ModelSpec

log = logging.getLogger(__name__)

_PLAIN_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_ONCE_STORED = (r"\.inv_freq$", r"\.position_ids$", r"\.(attn|attention)\.(bias|masked_bias|causal_mask)$")
"""Buffers that follow from the config. Older versions of transformers saved them."""
_BLOCK = re.compile(r".*?\.\d+\.")


def _home(key: str) -> str:
    """The block that a tensor is in, or else its module."""
    block = _BLOCK.match(key)
    return block[0] if block else key.rpartition(".")[0]


def check_all_is_read(spec: ModelSpec) -> None:
    """A tensor that the model has no use for must lie in a part of its own, such as a vision tower."""
    assert spec.weights
    name = spec.weights.name
    published = spec.files.published
    for group in published.groups:
        dtypes = {published.files.stored[key].dtype for key in group.keys} - set(_PLAIN_DTYPES)
        if dtypes and spec.shapes().keys() & group.names:
            raise InputError(
                f"the weights of {name} are quantised ({group.keys[0]} is {dtypes.pop()}), and not as bnb-4bit, block "
                "FP8 or MXFP4. Use the original, with model.quantize if memory is short."
            )

    homes = {_home(key) for group in published.groups if group.names for key in group.keys}
    unread = [key for group in published.groups if not group.names for key in group.keys]
    unread = [key for key in unread if not any(re.search(known, key) for known in _ONCE_STORED)]
    for key in unread:
        if _home(key) in homes and not spec.files.ignores(key):
            raise InputError(
                f"{name} has the tensor {key}, for which its config.json has no place. If the model is quantised, "
                "use the original. If not, check that the config is its own."
            )
    if unread:
        parts = ", ".join(sorted({".".join(_home(key).split(".")[:3]).rstrip(".") or key for key in unread})[:5])
        log.info("Text does not pass through %d of its tensors, in %s. An export copies them.", len(unread), parts)
