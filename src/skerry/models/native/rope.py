"""The rotary embedding, and the ways to stretch it to a longer context."""

import math
from typing import NamedTuple

import torch

from skerry.models.hub import HfConfig
from skerry.models.native.shape import DecoderShape


class Turns(NamedTuple):
    """Each is [tokens, 1, head_dim / 2]."""

    cos: torch.Tensor
    sin: torch.Tensor


def _llama3_kept(plain: torch.Tensor, scaling: HfConfig) -> torch.Tensor:
    low = scaling["low_freq_factor"]
    high = scaling["high_freq_factor"]
    turns = scaling["original_max_position_embeddings"] / (2 * math.pi / plain)
    return ((turns - low) / (high - low)).clamp(0, 1)


def _yarn_kept(shape: DecoderShape, scaling: HfConfig) -> torch.Tensor:
    def pair_that_turns(times: float) -> float:
        """So many times in the original context."""
        wavelength = scaling["original_max_position_embeddings"] / times
        return shape.head_dim / 2 * math.log(wavelength / (2 * math.pi), shape.rope_theta)

    last_kept = pair_that_turns(scaling.get("beta_fast") or 32)
    first_slowed = pair_that_turns(scaling.get("beta_slow") or 1)
    if scaling.get("truncate", True):
        last_kept = math.floor(last_kept)
        first_slowed = math.ceil(first_slowed)
    last_kept = max(last_kept, 0)
    first_slowed = min(first_slowed, shape.head_dim - 1)
    slowed = (torch.arange(shape.head_dim // 2) - last_kept) / (first_slowed - last_kept or 0.001)
    return 1 - slowed.clamp(0, 1)


def _frequencies(shape: DecoderShape) -> torch.Tensor:
    """The angle a position for each pair of features."""
    exponents = torch.arange(0, shape.head_dim, 2, dtype=torch.float32) / shape.head_dim
    plain = 1.0 / shape.rope_theta**exponents
    scaling = shape.rope_scaling
    if not scaling:
        return plain
    if scaling["rope_type"] == "linear":
        return plain / scaling["factor"]
    # Both slow the long waves, keep the short ones, and blend those in between.
    kept = _yarn_kept(shape, scaling) if scaling["rope_type"] == "yarn" else _llama3_kept(plain, scaling)
    return (1 - kept) * plain / scaling["factor"] + kept * plain


def _gain(scaling: HfConfig | None) -> float:
    """YaRN lengthens queries and keys, so that attention stays as sharp over more of them."""
    if not scaling or scaling["rope_type"] != "yarn":
        return 1.0
    if scaling.get("attention_factor") is not None:
        return float(scaling["attention_factor"])
    growth = 0.1 * math.log(max(scaling["factor"], 1))
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        return float((1 + growth * scaling["mscale"]) / (1 + growth * scaling["mscale_all_dim"]))
    return 1 + growth


class Rope:
    def __init__(self, shape: DecoderShape, device: torch.device) -> None:
        self._frequencies = _frequencies(shape).to(device)
        self._gain = _gain(shape.rope_scaling)

    def turns(self, positions: torch.Tensor) -> Turns:
        angles = positions[:, None, None] * self._frequencies
        return Turns(angles.cos() * self._gain, angles.sin() * self._gain)


def rotate(x: torch.Tensor, turns: Turns) -> torch.Tensor:
    """Rotates halves, as transformers does. `x` is [tokens, heads, width]."""
    cos, sin = turns
    first, second = x.float().chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)
