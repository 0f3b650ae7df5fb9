"""Cross-entropy, from hidden states, a head and targets to a sum. Every form works under TP."""

from functools import partial

import torch

from skerry.config import Config
from skerry.losses.fused import fused_loss
from skerry.losses.plain import chunked_loss, plain_loss
from skerry.models.network import Loss


def chunk_tokens(config: Config, vocab_size: int, on_cpu: bool) -> int:
    """Enough tokens for the head's matmuls to run at full speed, and few enough to keep the logits small."""
    logits, least = (1 << 24, 256) if on_cpu else (1 << 28, 1024)
    fitting = logits * config.parallel.tp // vocab_size
    return config.compute.loss_chunk or max(least, 1 << (max(fitting, 1).bit_length() - 1))


def choose_loss(config: Config, vocab_size: int, device: torch.device, compiled: bool) -> Loss:
    name, z = config.compute.loss, config.optim.z_loss
    chunk = chunk_tokens(config, vocab_size, device.type == "cpu")
    if name in ("plain", "vocab-parallel"):
        return partial(plain_loss, z=z)
    if name == "compiled":
        return partial(torch.compile(plain_loss, dynamic=False), z=z)
    if name == "chunked":
        return partial(chunked_loss, z=z, chunk=chunk)
    return partial(fused_loss, z=z, chunk=chunk, compiled=compiled and device.type != "cpu")
