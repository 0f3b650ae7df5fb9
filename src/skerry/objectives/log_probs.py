"""Each target's log-probability, for an objective that weighs its tokens."""

from functools import partial

import torch

from skerry.config import Config
from skerry.models.network import Readout
from skerry.objectives.fused import fused_log_probs
from skerry.parallel.budget import chunk_tokens


def choose_log_probs(config: Config, vocab_size: int, device: torch.device, compiled: bool) -> Readout[torch.Tensor]:
    name = config.compute.loss
    chunk = chunk_tokens(config, vocab_size, on_cpu=device.type == "cpu")
    if name in ("plain", "vocab-parallel", "chunked"):
        own_chunk = chunk if name == "chunked" else None
        return lambda hidden, head, targets: head.log_probs(hidden, targets, own_chunk).of_targets
    return partial(fused_log_probs, chunk=chunk, use_triton=compiled and device.type != "cpu")
