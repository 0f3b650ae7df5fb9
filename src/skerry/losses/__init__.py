"""Cross-entropy, from hidden states, a head and targets to a sum. Every form works under TP."""

from functools import partial

import torch

from skerry.config import Config
from skerry.losses.fused import fused_loss
from skerry.losses.plain import chunked_loss, plain_loss
from skerry.models.network import Loss
from skerry.parallel.budget import chunk_tokens


def choose_loss(config: Config, vocab_size: int, device: torch.device, compiled: bool) -> Loss:
    name = config.compute.loss
    z = config.optim.z_loss
    chunk = chunk_tokens(config, vocab_size, on_cpu=device.type == "cpu")
    if name in ("plain", "vocab-parallel"):
        return partial(plain_loss, z=z)
    if name == "compiled":
        return partial(torch.compile(plain_loss, dynamic=False), z=z)
    if name == "chunked":
        return partial(chunked_loss, z=z, chunk=chunk)
    return partial(fused_loss, z=z, chunk=chunk, use_triton=compiled and device.type != "cpu")
