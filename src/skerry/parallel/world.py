"""Joining an island's ranks into one `torch.distributed` world."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from skerry import kernels
from skerry.config import Config
from skerry.parallel import device as devices
from skerry.parallel.matmul import use_onednn
from skerry.parallel.mesh import Mesh, mesh_of
from skerry.parallel.tensor import TensorParallel

# Ranks wait here for tokenising, for storage and for other islands. A dead rank ends the wait at once by
# closing its sockets, and a hung one is the watchdog's job.
_PATIENT = timedelta(days=30)


class Channel:
    """Small JSON values between an island's hosts, never through a device. Every method is collective.

    Each thread that talks to the other ranks needs a channel of its own.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._group = dist.new_group(backend="gloo", timeout=_PATIENT) if size > 1 else None

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank."""
        if self._group is None:
            return [value]
        raw = bytearray(json.dumps(value).encode())
        longest = torch.tensor(len(raw))
        dist.all_reduce(longest, dist.ReduceOp.MAX, self._group)
        own = torch.frombuffer(raw.ljust(int(longest)), dtype=torch.uint8)
        everyone = [torch.empty_like(own) for _ in range(self._size)]
        dist.all_gather(everyone, own, self._group)
        return [json.loads(text.numpy().tobytes()) for text in everyone]

    def broadcast(self, value: Any) -> Any:
        """Rank 0's value."""
        if self._group is None:
            return value
        raw = bytearray(json.dumps(value).encode())
        length = torch.tensor(len(raw))
        dist.broadcast(length, 0, self._group)
        text = torch.frombuffer(raw.ljust(int(length))[: int(length)], dtype=torch.uint8)
        dist.broadcast(text, 0, self._group)
        return json.loads(text.numpy().tobytes())

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether any rank raised it."""
        if self._group is None:
            return list(flags)
        raised = torch.tensor(flags, dtype=torch.int32)
        dist.all_reduce(raised, dist.ReduceOp.MAX, self._group)
        return [bool(flag) for flag in raised.tolist()]


@dataclass
class World:
    """One rank's place in its island. The default is a lone process on the CPU."""

    rank: int = 0
    local_rank: int = 0
    mesh: Mesh = field(default_factory=Mesh)
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    tp: TensorParallel = field(default_factory=TensorParallel)
    host: Channel = field(default_factory=lambda: Channel(1))
    """The training thread's channel."""
    fsdp_mesh: Any = None
    """None when there is nothing for FSDP to do."""
    tp_group: Any = None

    @property
    def size(self) -> int:
        return self.mesh.size

    @property
    def dp_rank(self) -> int:
        return self.rank // self.mesh.tp

    @property
    def dp_size(self) -> int:
        return self.mesh.replicate * self.mesh.shard


def arrange(mesh: Mesh, device: torch.device, local_rank: int, host: Channel) -> World:
    """A World over the process group that is already up. Collective."""
    from torch.distributed.device_mesh import init_device_mesh

    sizes, names = (mesh.replicate, mesh.shard, mesh.tp), ("replicate", "shard", "tp")
    grid = init_device_mesh(device.type, sizes, mesh_dim_names=names)
    rank, group = dist.get_rank(), grid.get_group("tp")
    tp = TensorParallel(rank % mesh.tp, mesh.tp, str(group.group_name))
    fsdp = grid["replicate", "shard"] if mesh.replicate > 1 else grid["shard"]
    return World(rank, local_rank, mesh, device, tp, host, fsdp, group)


@contextmanager
def open_world(
    config: Config, rank: int = 0, size: int = 1, local_rank: int = 0, local_size: int = 1, store: Any = None
) -> Iterator[World]:
    """Collective. `store` is where the ranks meet; a lone rank needs none."""
    mesh = mesh_of(config, size)
    device = devices.claim(config.compute, local_rank, local_size)
    use_onednn(devices.wants_onednn(config.compute, device))
    kernels.enable(devices.wants_kernels(config.compute, device))
    mixed = devices.compute_dtype(config.compute, device) != torch.float32
    if size == 1 and not mixed and not config.parallel.cpu_offload:
        yield World(device=device)
        return
    if local_size == size:
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group(
        devices.BACKENDS[device.type],
        store=store or dist.HashStore(),
        rank=rank,
        world_size=size,
        timeout=timedelta(seconds=config.parallel.timeout),
    )
    try:
        yield arrange(mesh, device, local_rank, Channel(size))
    except BaseException:
        if size == 1:  # With peers, an orderly shutdown would wait for them; the process ends instead.
            dist.destroy_process_group()
        raise
    dist.destroy_process_group()
