"""Context parallelism: a rank has a share of the tokens, and for attention trades them for a share of the heads.

Every rank then attends over the same documents, so the work is even however long those are, and any kernel serves.
"""

import math
from collections.abc import Callable

import torch
from torch.nn import functional as F

from skerry.parallel.peers import Peers


def attend_across(
    cp: Peers, attend: Callable[..., torch.Tensor], q: torch.Tensor, k: torch.Tensor, v: torch.Tensor
) -> torch.Tensor:
    """On this rank's [tokens, heads, width]. `attend` gets q, k and v for all the tokens. Collective."""
    if cp.size == 1:
        return attend(q, k, v)
    heads = q.shape[1]
    kv_heads = k.shape[1]
    padding = -heads % cp.size
    # A key head goes to every rank that gets one of its query heads.
    copies = heads // kv_heads if padding else cp.size // math.gcd(cp.size, kv_heads)
    if copies > 1:
        k, v = (t.repeat_interleave(copies, dim=1) for t in (k, v))
    if padding:
        q, k, v = (F.pad(t, (0, 0, 0, padding)) for t in (q, k, v))

    by_peer = [t.unflatten(1, (cp.size, -1)).transpose(0, 1) for t in (q, k, v)]  # [peers, tokens, heads, width]
    arrived = cp.swap(torch.cat(by_peer, dim=2).flatten(0, 1))
    attended = attend(*arrived.split([t.shape[2] for t in by_peer], dim=1))
    returned = cp.swap(attended).unflatten(0, (cp.size, -1))
    return returned.transpose(0, 1).flatten(1, 2)[:, :heads]
