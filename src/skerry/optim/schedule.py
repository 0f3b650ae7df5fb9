"""Learning rates as pure functions of progress."""

import math

from skerry.config.optim import Decay, OptimConfig

# How far the rate has fallen, from 0 to 1, at a fraction `r` of the decay.
_FALLEN = {
    "linear": lambda r: r,
    "cosine": lambda r: (1 - math.cos(math.pi * r)) / 2,
    "sqrt": math.sqrt,
    "quarter_sine": lambda r: math.sin(math.pi * r / 2),
    "none": lambda r: 0.0,
}


def rate(peak: float, end: float, done: float, total: float, warmup: float, decay: float, shape: Decay) -> float:
    """The rate of the update that follows `done` of `total`. Neither the first nor the last one is zero."""
    rising = min(1.0, (done + 1) / warmup) if warmup else 1.0
    through = min(1.0, max(0.0, (done - (total - decay)) / decay)) if decay else 0.0
    return min(peak * rising, peak - (peak - end) * _FALLEN[shape](through))


def inner_lr(optim: OptimConfig, progress: float, steps: int) -> float:
    warmup = min(2000, steps // 20) if optim.warmup_steps is None else optim.warmup_steps
    decay = steps * 2 // 5 if optim.decay_steps is None else optim.decay_steps
    return rate(optim.lr, optim.end_lr, progress, steps, warmup, decay, optim.decay)
