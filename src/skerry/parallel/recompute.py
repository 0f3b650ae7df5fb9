"""Activation checkpointing: what a block computes again in the backward pass, and what it keeps."""

from collections.abc import Callable
from typing import Any

_PRODUCTS = (
    *("aten.mm.default", "aten.addmm.default", "aten._scaled_mm.default"),
    *("skerry.project.default", "skerry.decoded_product.default"),
)
# Attention, what ranks have summed, and the maximum that scales a float8 tensor: dear to redo, for their size.
_KEPT_WORDS = ("attention", "attend", "varlen_attn", "reduce_scatter", "aten.max.default")


def _selective_contexts() -> tuple[Any, Any]:
    """Keeps the first, third, ... product. A Llama block then redoes k, o and up: three eighths of its matmuls."""
    from torch._subclasses.fake_tensor import is_fake
    from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

    products = {"forward": 0, "again": 0}

    def policy(context: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        name = str(op)
        keep = any(word in name for word in _KEPT_WORDS)
        # Compiled code may round differently the second time, and choose other experts. Eager code does not, and
        # some routers change this result in place, which a kept tensor cannot bear.
        keep |= name == "aten.topk.default" and is_fake(args[0])
        if name in _PRODUCTS:
            run = "again" if context.is_recompute else "forward"
            products[run] += 1
            keep = products[run] % 2 == 1
        return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


def recomputed(forward: Callable[..., Any], selective: bool) -> Callable[..., Any]:
    from torch.utils.checkpoint import checkpoint

    options: dict[str, Any] = {"context_fn": _selective_contexts} if selective else {}

    def run(*args: Any, **kwargs: Any) -> Any:
        return checkpoint(forward, *args, use_reentrant=False, **options, **kwargs)

    return run
