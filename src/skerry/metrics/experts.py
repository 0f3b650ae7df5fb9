"""How evenly the tokens are spread over the experts."""

import torch
import torch.distributed as dist

from skerry.metrics.fields import ExpertLoad
from skerry.models.balancing import Balancer
from skerry.parallel.world import World


def take_loads(balancer: Balancer, world: World) -> torch.Tensor:
    """[blocks, experts], over the island, as multiples of an even share. Collective."""
    counts = balancer.take_load()
    assert counts is not None, "a step comes first"
    if world.size > 1:
        dist.all_reduce(counts)
    counts = counts.cpu()
    return counts / counts.mean(1, keepdim=True).clamp(min=1e-9)


def summary(loads: torch.Tensor) -> ExpertLoad:
    return ExpertLoad(
        expert_load_max=round(loads.max().item(), 4),
        expert_load_min=round(loads.min().item(), 4),
        idle_experts=int((loads == 0).sum()),
    )
