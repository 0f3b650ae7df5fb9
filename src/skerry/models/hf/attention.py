"""The native attention kernels in a `transformers` model, in place of its dense masks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.nn import functional as F
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

from skerry.models.hf.architecture import Architecture

NAME = "skerry"
_HARMLESS = ("position_ids", "cache_position")


class Visible(NamedTuple):
    """What the blocks get in the place of a mask."""

    kernel: Callable[..., torch.Tensor]
    documents: Any


def _attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Visible,
    scaling: float | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """From [rows, heads, length, width] to [rows, length, heads, width]."""
    has_more_inputs = any(torch.is_tensor(own) for name, own in options.items() if name not in _HARMLESS)
    if has_more_inputs or options.get("softcap") or options.get("dropout") or not getattr(module, "is_causal", True):
        raise NotImplementedError("this is more than causal attention")
    rows, _, length, width = query.shape
    value_width = value.shape[3]
    q, k, v = (t.transpose(1, 2).flatten(0, 1) for t in (query, key, value))
    if scaling is not None and scaling != width**-0.5:
        q = q * (scaling * width**0.5)
    if value_width > width:
        raise NotImplementedError("the values are wider than the keys")
    if value_width < width:
        v = F.pad(v, (0, width - value_width))
    attended = attention_mask.kernel(q.to(v.dtype), k.to(v.dtype), v, attention_mask.documents)
    return attended[..., :value_width].unflatten(0, (rows, length)).contiguous(), None


def mask_with(visible: Callable[[int | None], Visible]) -> None:
    """Sets what the next pass gets for each window that it asks about."""

    def mask(config: Any, use_vmap: bool = False, local_size: int | None = None, **_: Any) -> Visible:
        # `use_vmap` marks a mask with rules of the model's own.
        if use_vmap or getattr(config, "attention_chunk_size", None) or not getattr(config, "is_causal", True):
            raise NotImplementedError("this is more than a causal mask")
        return visible(local_size)

    AttentionInterface.register(NAME, _attend)
    AttentionMaskInterface.register(NAME, mask)


@contextmanager
def documents_known(packed: bool) -> Iterator[None]:
    """Tells transformers whether rows hold several documents. To find that out, it would wait for the device."""

    def documents(position_ids: torch.Tensor) -> torch.Tensor | None:
        return (position_ids == 0).cumsum(-1) - 1 if packed else None

    own = masking_utils.find_packed_sequence_indices
    masking_utils.find_packed_sequence_indices = documents
    try:
        yield
    finally:
        masking_utils.find_packed_sequence_indices = own


def head_width(architecture: Architecture) -> int | None:
    """The widest head, if the kernels can do all of the model's attention. A pass on the meta device shows that."""
    if not architecture.model._supports_attention_backend:
        return None
    widths = []

    def note(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, documents: None) -> torch.Tensor:
        widths.append(q.shape[2])
        return q

    mask_with(lambda window: Visible(note, None))
    ids = torch.zeros(1, 8, dtype=torch.int64, device="meta")
    try:
        model = architecture.instantiate(attn_implementation=NAME).to("meta", torch.bfloat16).train()
        with documents_known(packed=False):
            model(input_ids=ids, use_cache=False)
    except Exception:  # A model that works on its mask may fail in any way when that is no tensor.
        return None
    return max(widths, default=None)
