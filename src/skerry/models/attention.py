"""Causal attention that stays inside each document, with one class for each kernel.

q, k and v are [tokens, heads, width], with fewer heads in k and v. Whatever describes the documents is made
once a micro-batch, outside the compiled blocks, and never makes them compile again.
"""

import copy
import inspect
from functools import partial
from typing import Any

import torch
from torch.nn import functional as F

from skerry.arithmetic import round_up
from skerry.batch import Batch
from skerry.config import Config
from skerry.errors import InputError
from skerry.models.cpu_attention import AttendByDocument
from skerry.parallel import flash
from skerry.parallel.device import is_nvidia, sent_to

# Hopper and the large Blackwells have 227 KiB. An A100 has 163, and a 3090, 4090, 5090, L4 or A10 has 99.
_SHARED_BYTES_FOR_WIDE_HEADS = 200 << 10
_CACHE_GROWTH = 64


def kernel_width(width: int) -> int:
    """The head width that the GPU kernels get: they take multiples of 8, and Flex none under 16."""
    return max(16, width + -width % 8)


def flex_tiles(device: torch.device, width: int) -> dict[str, int] | None:
    """FlexAttention's options for heads this wide, where the tiles that it would choose overfill the shared memory."""
    if width <= 128 or not is_nvidia(device):
        return None
    properties: Any = torch.cuda.get_device_properties(device)
    if properties.shared_memory_per_block_optin >= _SHARED_BYTES_FOR_WIDE_HEADS:
        return None
    sides = ("BLOCK_M", "BLOCK_N", "BLOCK_M1", "BLOCK_N1", "BLOCK_M2", "BLOCK_N2")
    return dict.fromkeys(sides, 32 if width <= 256 else 16) | {"num_stages": 2, "num_warps": 4}


class Attention:
    def __init__(self, seq_len: int, masked: bool, window: int | None = None) -> None:
        """`masked` says whether a row may hold several documents. A query sees at most `window` keys."""
        self.seq_len = seq_len
        self.window = window if window and window < seq_len else None
        self.masked = masked or self.window is not None

    def _reach(self, batch: Batch) -> torch.Tensor:
        """How far back each query sees."""
        return batch.positions.clamp(max=self.window - 1) if self.window else batch.positions

    def documents(self, batch: Batch) -> Any:
        """What `__call__` needs to know of a micro-batch's documents. Here, which keys each query sees."""
        if not self.masked:
            return None
        columns = torch.arange(self.seq_len, device=batch.positions.device)
        behind = columns[:, None] - columns
        return ((behind >= 0) & (behind <= self._reach(batch)[:, :, None]))[:, None]

    def __call__(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, documents: Any) -> torch.Tensor:
        width = q.shape[-1]
        if padding := kernel_width(width) - width:  # Zeros change no score, and give outputs that are dropped.
            q, k, v = (F.pad(t, (0, padding)) for t in (q, k, v))
        attended = self.by_tokens(q, k, v, documents, width**-0.5)
        return attended[..., :width] if padding else attended

    def by_tokens(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, documents: Any, scale: float
    ) -> torch.Tensor:
        q, k, v = (t.unflatten(0, (-1, self.seq_len)).transpose(1, 2) for t in (q, k, v))
        return self.by_rows(q, k, v, documents, scale).transpose(1, 2).flatten(0, 1)

    def by_rows(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, documents: Any, scale: float) -> torch.Tensor:
        """On [rows, heads, seq_len, width]."""
        raise NotImplementedError


def _ungrouped(grouped: torch.Tensor, heads: int) -> torch.Tensor:
    """Keys or values with a copy for each query head."""
    return grouped if grouped.shape[1] == heads else grouped.repeat_interleave(heads // grouped.shape[1], dim=1)


class Sdpa(Attention):
    """torch's own choice of kernel. Documents need a dense mask, which the fastest kernels do not take."""

    def __init__(
        self, seq_len: int, masked: bool, dtype: torch.dtype, takes_groups: bool, window: int | None = None
    ) -> None:
        super().__init__(seq_len, masked, window)
        self._dtype, self._takes_groups = dtype, takes_groups

    def documents(self, batch: Batch) -> Any:
        visible = super().documents(batch)
        if visible is None:
            return None
        # Given booleans, every block would make this bias again, and keep it for the backward pass.
        return torch.full_like(visible, -torch.inf, dtype=self._dtype).masked_fill_(visible, 0)

    def by_rows(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, documents: Any, scale: float) -> torch.Tensor:
        heads = q.shape[1]
        if not self._takes_groups:
            k, v = _ungrouped(k, heads), _ungrouped(v, heads)
        return F.scaled_dot_product_attention(
            q, k, v, documents, is_causal=documents is None, scale=scale, enable_gqa=k.shape[1] != heads
        )


class Cached(Attention):
    """For one block, and passes that each go on from the last. Every row is one document, after any padding."""

    def __init__(self, window: int | None) -> None:
        super().__init__(seq_len=0, masked=False)
        self.window = window
        self._length = 0
        self._past: torch.Tensor | None = None
        """[2, rows, heads, room, width]: the keys and the values."""

    def documents(self, batch: Batch) -> Any:
        """For an instance that serves no block."""
        new = batch.inputs.shape[1]
        self._length += new
        columns = torch.arange(self._length, device=batch.positions.device)
        behind = columns[-new:, None] - columns
        return ((behind >= 0) & (behind <= self._reach(batch)[:, :, None]))[:, None]

    def keep_rows(self, rows: torch.Tensor) -> None:
        assert self._past is not None
        self._past = self._past.index_select(1, rows)

    def _with_past(self, k: torch.Tensor, v: torch.Tensor, length: int) -> torch.Tensor:
        first = length - k.shape[2]
        if self._past is None or self._past.shape[3] < length:
            grown = k.new_empty(2, *k.shape[:2], round_up(length, _CACHE_GROWTH), k.shape[3])
            if self._past is not None:
                grown[:, :, :, :first] = self._past[:, :, :, :first]
            self._past = grown
        self._past[:, :, :, first:length] = torch.stack([k, v])
        return self._past[:, :, :, :length]

    def by_tokens(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, documents: Any, scale: float
    ) -> torch.Tensor:
        rows, _, new, length = documents.shape
        q, k, v = (t.unflatten(0, (rows, new)).transpose(1, 2) for t in (q, k, v))
        k, v = self._with_past(k, v, length)
        if new == 1:  # A group's heads then pass for one head's tokens, and the cache is not copied for each.
            grouped = q.reshape(rows, k.shape[1], -1, q.shape[3])
            return F.scaled_dot_product_attention(grouped, k, v, documents, scale=scale).flatten(1, 2)
        k, v = _ungrouped(k, q.shape[1]), _ungrouped(v, q.shape[1])
        return F.scaled_dot_product_attention(q, k, v, documents, scale=scale).transpose(1, 2).flatten(0, 1)


class Math(Attention):
    """The formula, written out."""

    def __call__(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, documents: Any) -> torch.Tensor:
        return self.by_tokens(q, k, v, documents, q.shape[-1] ** -0.5)

    def by_rows(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, documents: Any, scale: float) -> torch.Tensor:
        k, v = _ungrouped(k, q.shape[1]), _ungrouped(v, q.shape[1])
        if documents is None:
            documents = torch.ones(self.seq_len, self.seq_len, dtype=torch.bool, device=q.device).tril()
        scores = (q @ k.mT).float() * scale
        return scores.masked_fill(~documents, -torch.inf).softmax(-1).to(v.dtype) @ v


class Flex(Attention):
    """FlexAttention, which skips the blocks that the mask rules out."""

    def __init__(
        self,
        seq_len: int,
        masked: bool,
        window: int | None = None,
        fixed_addresses: bool = False,
        tiles: dict[str, int] | None = None,
    ) -> None:
        """With `fixed_addresses` each mask overwrites the last. torch 2.11 records a CUDA graph again if it moves."""
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        super().__init__(seq_len, masked, window)
        self._create_mask = torch.compile(create_block_mask, dynamic=False)
        self._kernel, self._compiled = flex_attention, torch.compile(flex_attention, dynamic=False)
        self._fixed_addresses = fixed_addresses
        self._tiles = tiles
        self._first_by_rows: dict[int, tuple[torch.Tensor, Any]] = {}

    def documents(self, batch: Batch) -> Any:
        # The kernel asks about whole blocks of 128, past the row's end too.
        positions = F.pad(self._reach(batch), (0, -self.seq_len % 128))

        def visible(row: Any, head: Any, query: Any, key: Any) -> torch.Tensor:
            return (key <= query) & (query - key <= positions[row, query])

        mask = self._create_mask(visible, len(positions), None, self.seq_len, self.seq_len, device=positions.device)
        if not self._fixed_addresses:
            return mask
        first_positions, first_mask = self._first_by_rows.setdefault(len(positions), (positions, mask))
        for kept, new in zip((first_positions, *first_mask.as_tuple()), (positions, *mask.as_tuple()), strict=True):
            if isinstance(new, torch.Tensor):
                kept.copy_(new)
        return first_mask

    def by_rows(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, documents: Any, scale: float) -> torch.Tensor:
        kernel: Any = self._kernel if torch.compiler.is_compiling() else self._compiled
        grouped = q.shape[1] != k.shape[1]
        return kernel(q, k, v, block_mask=documents, scale=scale, enable_gqa=grouped, kernel_options=self._tiles)


class Varlen(Attention):
    """FlashAttention over documents laid end to end."""

    def __init__(self, seq_len: int, masked: bool, window: int | None = None) -> None:
        from torch.nn.attention.varlen import varlen_attn

        super().__init__(seq_len, masked, window)
        self._kernel: Any = varlen_attn
        # torch 2.11 takes grouped heads without being told, and has no word for it.
        self._options = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}

    def documents(self, batch: Batch) -> Any:
        bounds = sent_to(batch.inputs.device, batch.all_bounds.int())
        torch._dynamo.maybe_mark_dynamic(bounds, 0)
        return bounds

    def by_tokens(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, documents: Any, scale: float
    ) -> torch.Tensor:
        longest = self.seq_len
        behind = self.window - 1 if self.window else -1
        return self._kernel(
            q, k, v, documents, documents, longest, longest, scale=scale, window_size=(behind, 0), **self._options
        )


class Slices(Attention):
    """The CPU's causal kernel on each document's slice, which beats both a mask and whole rows."""

    def documents(self, batch: Batch) -> Any:
        return batch.positions.flatten()

    def __call__(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, documents: Any) -> torch.Tensor:
        return AttendByDocument.apply(q, k, v, documents, self.window or self.seq_len)


class SharedPrompts(Attention):
    """Any kernel on answers that share a prompt. Each gets a copy of the prompt's queries, keys and values."""

    def __init__(self, kernel: Attention) -> None:
        super().__init__(kernel.seq_len, kernel.masked, kernel.window)
        self._kernel = kernel

    def documents(self, batch: Batch) -> Any:
        if batch.shared is None:
            return self._kernel.documents(batch), None, None
        return self._kernel.documents(batch.shared.apart), batch.shared.sources, batch.shared.places

    def __call__(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, documents: Any) -> torch.Tensor:
        own, sources, places = documents
        if sources is None:
            return self._kernel(q, k, v, own)
        q, k, v = (t.index_select(0, sources) for t in (q, k, v))
        return self._kernel(q, k, v, own).index_select(0, places)


@torch.enable_grad()
def _try_out(kernel: Attention, width: int, device: torch.device) -> None:
    """Raises unless a kernel's output and gradients are those of the formula, on two short rows of grouped heads."""
    short = copy.copy(kernel)
    short.seq_len = length = 256
    positions = torch.arange(length, device=device).expand(2, -1)
    batch = Batch(positions, positions, positions, None)
    generator = torch.Generator().manual_seed(0)
    drawn = [torch.randn(2 * length, heads, width, generator=generator).bfloat16() for heads in (4, 2, 2)]
    results = []
    for own, dtype in ((short, torch.bfloat16), (Math(length, False, kernel.window), torch.float32)):
        q, k, v = (tensor.to(device, dtype).requires_grad_() for tensor in drawn)
        out = own(q, k, v, own.documents(batch))
        results.append([out.detach(), *torch.autograd.grad(out, (q, k, v), q.detach())])
    for found, exact in zip(*results, strict=True):
        error = ((found - exact).norm() / exact.norm()).item()
        if not error < 0.05:
            raise ArithmeticError(f"its result is off by {error:.0%}")


def choose_attention(
    config: Config, width: int, window: int | None, device: torch.device, dtype: torch.dtype, compiled: bool
) -> Attention:
    """For heads of this width."""
    kernel = _kernel_for(config, width, window, device, dtype, compiled)
    return SharedPrompts(kernel) if config.objective.shares_prompts else kernel


def _kernel_for(
    config: Config, width: int, window: int | None, device: torch.device, dtype: torch.dtype, compiled: bool
) -> Attention:
    """It turns FlashAttention 3 or 4 on, where that is installed and would be used."""
    name = config.compute.attention
    graphs = config.compute.records_graphs
    seq_len = config.data.seq_len
    formula = Math(seq_len, config.data.masks_documents, window)
    masked = formula.masked
    if name == "auto" and device.type == "cpu":
        return Slices(seq_len, masked, window)
    if name == "flex" and device.type == "cpu":
        raise InputError("compute.attention = 'flex' has no backward pass on a CPU. Use auto.")
    has_flash = flash.works(device, dtype, kernel_width(width))
    if name == "varlen" and not has_flash:
        raise InputError(
            "compute.attention = 'varlen' needs FlashAttention: 16 bits, a GPU from Ampere or the MI200 on, "
            "and heads no wider than 256. Use auto."
        )
    # On CUDA only FlashAttention takes grouped heads. Without it they would get the quadratic kernel.
    takes_groups = device.type != "cuda" or (has_flash and not masked)
    sdpa = Sdpa(seq_len, masked, dtype, takes_groups, window)
    tiles = flex_tiles(device, kernel_width(width))

    def with_newest_flash(kernel: Attention) -> bool:
        return has_flash and flash.use_newest(device, partial(_try_out, kernel, width, device))

    if name == "math":
        return formula
    if name == "flex":
        return Flex(seq_len, masked, window, graphs, tiles)
    if name == "varlen":
        varlen = Varlen(seq_len, masked, window)
        with_newest_flash(varlen)
        return varlen
    if not masked:
        with_newest_flash(sdpa)
    if name == "sdpa" or not masked:
        return sdpa

    # Flex needs the compiler, and has good kernels neither for fp32 nor for the cards that lack FlashAttention.
    has_flex = compiled and (has_flash or device.type == "xpu")
    if has_flash and not graphs:  # A graph would be recorded for every number of documents.
        varlen = Varlen(seq_len, masked, window)
        if with_newest_flash(varlen) or not has_flex or tiles:  # Flex is slow with small tiles.
            return varlen
    return Flex(seq_len, masked, window, graphs, tiles) if has_flex else sdpa
