"""Frozen weights that stay on the host, and come to the device a block at a time, while the one before computes."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from skerry.arithmetic import round_up
from skerry.parallel.device import host_buffers

SLOTS = 2
_ALIGNMENT = 256


class Streamer:
    """The blocks take turns at two slots of device memory, and their parameters are views of those for good.

    So autograd, checkpointing and the compiler see ordinary tensors at fixed addresses. All that is needed is to fill a
    block's slot before its forward pass, and again before its backward pass.
    """

    def __init__(self, root: nn.Module, blocks: Mapping[nn.Module, Sequence[str]], device: torch.device) -> None:
        """`blocks` has, in the order in which they run, the names of each one's streamed parameters within `root`."""
        self._accelerator: Any = torch.get_device_module(device)
        self._stream = self._accelerator.Stream()
        self._held: list[int | None] = [None] * SLOTS
        self._copied = [self._accelerator.Event() for _ in range(SLOTS)]

        empty = {name: root.get_parameter(name) for names in blocks.values() for name in names}
        buffers = host_buffers([(tuple(own.shape), own.dtype) for own in empty.values()], device)
        self.on_host = dict(zip(empty, buffers, strict=True))
        """The weights themselves. They are to be filled before the first pass."""

        spans = [[round_up(empty[name].nbytes, _ALIGNMENT) for name in names] for names in blocks.values()]
        slots = [torch.empty(max(map(sum, spans)), dtype=torch.uint8, device=device) for _ in spans[:SLOTS]]
        self._copies: list[list[tuple[torch.Tensor, torch.Tensor]]] = []
        for number, (block, names) in enumerate(blocks.items()):
            slot = slots[number % SLOTS]
            if not slot.is_cpu:
                slot.record_stream(self._stream)
            self._copies.append([])
            for name, start in zip(names, accumulate(spans[number], initial=0), strict=False):
                own = self.on_host[name]
                view = slot[start : start + own.nbytes].view(own.dtype).view(own.shape)
                module, _, key = name.rpartition(".")
                # `data` has a version count of its own, so autograd does not take a refill for a change.
                setattr(root.get_submodule(module), key, nn.Parameter(view.data, requires_grad=False))
                self._copies[-1].append((view, own))
            self._wrap(block, number)

    def _fetch(self, number: int) -> None:
        slot = number % SLOTS
        if not 0 <= number < len(self._copies) or self._held[slot] == number:
            return
        self._held[slot] = number
        self._stream.wait_stream(self._accelerator.current_stream())  # The slot's last block may still be computing.
        with self._accelerator.stream(self._stream):
            for view, own in self._copies[number]:
                view.copy_(own, non_blocking=True)
            self._copied[slot].record()

    def _use(self, number: int, following: int) -> None:
        self._fetch(number)
        self._copied[number % SLOTS].wait()
        self._fetch(following)

    def _wrap(self, block: Any, number: int) -> None:
        own_forward = block.forward

        def forward(*args: Any, **kwargs: Any) -> Any:
            self._use(number, number + 1)
            output = own_forward(*args, **kwargs)
            ends = [own for own in tree_leaves(output) if torch.is_tensor(own) and own.requires_grad]
            torch.autograd.graph.register_multi_grad_hook(ends, lambda _: self._use(number, number - 1), mode="any")
            return output

        block.forward = forward
