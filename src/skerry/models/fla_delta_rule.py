"""The gated delta rule through flash-linear-attention, as an operator, so that a block around it is still compiled."""

import functools
import logging
from typing import Any, NamedTuple

import torch

from skerry.batch import Batch
from skerry.errors import first_line
from skerry.models.delta_rule import CHUNK, delta_rule
from skerry.parallel.device import is_ampere_or_later, is_nvidia, is_out_of_memory, sent_to
from skerry.parallel.toolchain import missing_tool

log = logging.getLogger(__name__)


class Chunks(NamedTuple):
    """Of a micro-batch. Left to work these out, the library would wait for the device."""

    bounds: torch.Tensor
    indices: torch.Tensor
    """[chunks, 2]: each one's document, and its number within that."""

    @classmethod
    def of(cls, batch: Batch) -> "Chunks":
        bounds = batch.all_bounds
        counts = (bounds.diff() + CHUNK - 1) // CHUNK
        documents = torch.repeat_interleave(counts)
        numbers = torch.arange(len(documents)) - (counts.cumsum(0) - counts)[documents]
        chunks = cls(
            *(sent_to(batch.inputs.device, own.int()) for own in (bounds, torch.stack([documents, numbers], 1)))
        )
        for tensor in chunks:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return chunks


def _forward(inputs: list[torch.Tensor], bounds: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    return chunk_gated_delta_rule(*inputs, use_qk_l2norm_in_kernel=True, cu_seqlens=bounds, chunk_indices=indices)[0]


def _backward(
    grad: torch.Tensor, inputs: list[torch.Tensor], bounds: torch.Tensor, indices: torch.Tensor
) -> list[torch.Tensor]:
    """The library has no public backward pass apart from its forward one, so that runs again."""
    leaves = [own.detach().requires_grad_() for own in inputs]
    with torch.enable_grad():
        return [own.contiguous() for own in torch.autograd.grad(_forward(leaves, bounds, indices), leaves, grad)]


_library = torch.library.Library("skerry", "FRAGMENT")
_library.define("delta_rule(Tensor[] inputs, Tensor bounds, Tensor indices) -> Tensor")
_library.define("delta_rule_backward(Tensor grad, Tensor[] inputs, Tensor bounds, Tensor indices) -> Tensor[]")
_library.impl("delta_rule", _forward, "CompositeExplicitAutograd")
_library.impl("delta_rule", lambda inputs, *_: inputs[2].new_empty(inputs[2].shape), "Meta")
_library.impl("delta_rule_backward", _backward, "CompositeExplicitAutograd")
_library.impl("delta_rule_backward", lambda grad, inputs, *_: [own.new_empty(own.shape) for own in inputs], "Meta")


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    tensors, bounds, indices = inputs
    ctx.save_for_backward(bounds, indices, *tensors)


def _gradient(ctx: Any, grad: torch.Tensor) -> tuple[list[torch.Tensor], None, None]:
    bounds, indices, *inputs = ctx.saved_tensors
    return torch.ops.skerry.delta_rule_backward(grad, inputs, bounds, indices), None, None


torch.library.register_autograd("skerry::delta_rule", _gradient, setup_context=_save, lib=_library)


def fla_delta_rule(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, g: torch.Tensor, beta: torch.Tensor, chunks: Chunks
) -> torch.Tensor:
    """As `delta_rule`."""
    in_one_row = [own.flatten(0, 1)[None].contiguous() for own in (q, k, v, g, beta)]
    return torch.ops.skerry.delta_rule(in_one_row, *chunks).view_as(v)


class Heads(NamedTuple):
    keys: int
    key_width: int
    values: int
    value_width: int


@torch.enable_grad()
def _try_out(heads: Heads, device: torch.device, dtype: torch.dtype) -> None:
    """Raises unless the library's output and gradients are those of plain torch, on a row of two documents."""
    positions = torch.cat([torch.arange(100), torch.arange(156)])[None].to(device)
    chunks = Chunks.of(Batch(positions, positions, positions, bounds=torch.tensor([0, 100, 256])))
    generator = torch.Generator().manual_seed(0)
    shapes = [heads[:2], heads[:2], heads[2:], heads[2:3], heads[2:3]]
    q, k, v, g, beta = (torch.randn(1, 256, *shape, generator=generator).to(device, dtype) for shape in shapes)
    g, beta = -0.1 * g.float().abs(), beta.sigmoid()
    inputs = [own.requires_grad_() for own in (q, k, v, g, beta)]
    outputs = (fla_delta_rule(q, k, v, g, beta, chunks), delta_rule(q, k, v, g, beta, positions))
    results = [[out.detach(), *torch.autograd.grad(out, inputs, v.detach())] for out in outputs]
    for found, exact in zip(*results, strict=True):
        error = ((found - exact).float().norm() / exact.float().norm()).item()
        if not error < 0.05:
            raise ArithmeticError(f"its result is off by {error:.0%}")


@functools.cache
def fla_works(heads: Heads, device: torch.device, dtype: torch.dtype) -> bool:
    """Its kernels are for tensor cores, which Triton leaves idle in fp32 and on cards before Ampere."""
    if device.type == "cpu" or dtype == torch.float32 or (is_nvidia(device) and not is_ampere_or_later(device)):
        return False
    try:
        if missing := missing_tool(device):
            raise ImportError(f"it needs {missing}")
        _try_out(heads, device, dtype)
    except Exception as error:  # Some of its kernels refuse some pairs of a card and a Triton.
        if is_out_of_memory(error):
            raise
        log.warning("the delta rule runs in plain torch, since flash-linear-attention fails: %s", first_line(error))
        return False
    return True
