"""How much the inner optimizer keeps, from a model's shapes alone."""

import math

from skerry.config.optim import OptimConfig
from skerry.models.spec import ModelSpec


def moment_kinds(config: OptimConfig) -> list[str]:
    """What is kept for each weight, by the names that torch and checkpoints use."""
    if config.name != "sgd":
        return ["exp_avg", "exp_avg_sq"]
    return ["momentum"] if config.momentum else []


def state_values(optim: OptimConfig, spec: ModelSpec) -> int:
    values = 0
    for name, shape in spec.trained_shapes().items():
        moments = 1 if optim.name == "muon" and spec.matrices(name, shape) else len(moment_kinds(optim))
        values += moments * math.prod(shape)
    return values
