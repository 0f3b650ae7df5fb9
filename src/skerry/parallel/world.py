"""Joining an island's ranks into one `torch.distributed` world."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from skerry import kernels
from skerry.config import Config
from skerry.parallel import device as devices
from skerry.parallel.channel import Channel
from skerry.parallel.matmul import use_onednn
from skerry.parallel.mesh import Mesh, mesh_of
from skerry.parallel.peers import Peers
from skerry.parallel.tensor import TensorParallel


@dataclass
class World:
    """One rank's place in its island. The default is a lone process on the CPU."""

    rank: int = 0
    local_rank: int = 0
    local_size: int = 1
    """The ranks on this machine."""
    mesh: Mesh = field(default_factory=Mesh)
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    tp: TensorParallel = field(default_factory=TensorParallel)
    cp: Peers = field(default_factory=Peers)
    ep: Peers = field(default_factory=Peers)
    host: Channel = field(default_factory=lambda: Channel(1))
    """The training thread's channel."""
    fsdp_mesh: Any = None
    """None for a lone rank on a CPU in fp32, which needs no process group."""
    expert_mesh: Any = None
    """The ranks that shard the same experts, where those are not `fsdp_mesh`'s."""

    @property
    def size(self) -> int:
        return self.mesh.size

    @property
    def dp_rank(self) -> int:
        """Which share of the rows this rank has."""
        return self.rank // (self.mesh.cp * self.mesh.tp)

    @property
    def dp_size(self) -> int:
        return self.mesh.data_size

    @property
    def speaks_for_its_rows(self) -> bool:
        """True for just one of the ranks that have the same rows, so that a sum over ranks counts each row once."""
        place = self.mesh.place(self.rank)
        return place.cp == place.tp == 0


def arrange(mesh: Mesh, device: torch.device, local_rank: int, host: Channel, timeout: timedelta) -> World:
    """A World over the process group that is already up. Collective."""
    from torch.distributed.device_mesh import DeviceMesh

    rank = dist.get_rank()

    def new_group(groups: list[list[int]]) -> Any:
        # `init_device_mesh` would give these torch's own timeout.
        own, _ = dist.new_subgroups_by_enumeration(groups, timeout=timeout)
        return own

    def own_group(groups: list[list[int]]) -> Any:
        return dist.group.WORLD if len(groups) == 1 else new_group(groups)

    def peers(groups: list[list[int]], group_of: Callable[[list[list[int]]], Any]) -> tuple[int, int, str]:
        (own,) = (ranks for ranks in groups if rank in ranks)
        return own.index(rank), len(own), str(group_of(groups).group_name) if len(own) > 1 else ""

    def sharded_over(groups: list[list[int]]) -> DeviceMesh:
        if mesh.replicate == 1:
            return DeviceMesh.from_group(own_group(groups), device.type, mesh_dim_names=("shard",))
        copies = mesh.groups("replicate")
        (own_copies,) = (ranks for ranks in copies if rank in ranks)
        grid = [ranks for ranks in groups if set(ranks) & set(own_copies)]
        both = [own_group(copies), own_group(groups)]
        return DeviceMesh.from_group(both, device.type, grid, mesh_dim_names=("replicate", "shard"))

    shards = mesh.groups("shard", "cp")
    expert_shards = mesh.expert_shard_groups()
    return World(
        rank=rank,
        local_rank=local_rank,
        mesh=mesh,
        device=device,
        host=host,
        fsdp_mesh=sharded_over(shards),
        expert_mesh=sharded_over(expert_shards) if expert_shards != shards else None,
        tp=TensorParallel(*peers(mesh.groups("tp"), own_group)),
        # These may have the ranks of FSDP's group, where they would queue behind the weights.
        cp=Peers(*peers(mesh.groups("cp"), new_group)),
        ep=Peers(*peers(mesh.expert_groups(), new_group)),
    )


@contextmanager
def open_world(
    config: Config, rank: int = 0, size: int = 1, local_rank: int = 0, local_size: int = 1, rendezvous: Any = None
) -> Iterator[World]:
    """Collective. `rendezvous` is where the ranks meet; a lone rank needs none."""
    mesh = mesh_of(config, size)
    device = devices.claim(config.compute, local_rank, local_size, rendezvous)
    use_onednn(devices.wants_onednn(config.compute, device))
    kernels.enable(devices.wants_kernels(config.compute, device))
    mixed = devices.compute_dtype(config.compute, device) != torch.float32
    if size == 1 and device.type == "cpu" and not mixed and not config.parallel.cpu_offload:
        yield World(device=device)
        return
    if local_size == size:
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, "lo0" if sys.platform == "darwin" else "lo")
    timeout = timedelta(seconds=config.parallel.timeout)
    dist.init_process_group(
        devices.BACKENDS[device.type],
        store=rendezvous or dist.HashStore(),
        rank=rank,
        world_size=size,
        timeout=timeout,
        # Unless it is told, NCCL guesses the device from the rank, which is wrong with `cuda:2,3`.
        device_id=device if device.type == "cuda" else None,
    )
    try:
        yield replace(arrange(mesh, device, local_rank, Channel(size), timeout), local_size=local_size)
    except BaseException:
        if size == 1:  # With peers, an orderly shutdown would wait for them; the process ends instead.
            dist.destroy_process_group()
        raise
    dist.destroy_process_group()
