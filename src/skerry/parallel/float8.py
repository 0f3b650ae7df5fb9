"""The blocks' matmuls in float8, through torchao."""

import torch
from torch import nn

from skerry.config import Config
from skerry.errors import InputError
from skerry.parallel.device import has_float8

_MULTIPLE = 16  # Of every side of a float8 matmul.


def use_float8(blocks: list[nn.Module], config: Config, device: torch.device) -> None:
    """Replaces the blocks' linear layers in place."""
    if not has_float8(device):
        raise InputError("compute.float8 needs a GPU with float8 units (H100, L40S, MI300). Remove it.")
    multiple = _MULTIPLE * config.parallel.cp
    if config.data.seq_len % multiple:
        raise InputError(
            f"compute.float8 needs data.seq_len to be a multiple of {multiple}, and it is {config.data.seq_len}."
        )
    try:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    except ImportError:
        raise InputError("compute.float8 needs torchao. Run `pip install torchao`.") from None

    def fits(module: nn.Module, name: str = "") -> bool:
        return isinstance(module, nn.Linear) and all(size % _MULTIPLE == 0 for size in module.weight.shape)

    if not any(fits(module) for block in blocks for module in block.modules()):
        raise InputError(
            f"compute.float8 would change nothing: no linear layer of this model has both sides a multiple of "
            f"{_MULTIPLE}. Remove it."
        )
    recipe = Float8LinearConfig.from_recipe_name(config.compute.float8_scaling)
    for block in blocks:
        convert_to_float8_training(block, module_filter_fn=fits, config=recipe)
