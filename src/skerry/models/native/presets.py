"""The named shapes: the Llamas of zeroband and ezpz, and Qwen3."""

import os
from typing import cast

from skerry.arithmetic import round_up
from skerry.models.native.shape import ShapeFields

_COLUMNS = ("dim", "layers", "heads", "kv_heads", "ffn_dim", "vocab_size", "rope_theta")
_SHAPES = {
    "llama2-debug": (256, 2, 8, 8, 768, 32000, 1e4),
    "llama2-70m": (512, 6, 8, 8, 1536, 32000, 1e4),
    "llama2-150m": (1024, 12, 16, 16, 2816, 32000, 1e4),
    "llama2-271m": (1024, 16, 8, 8, 2816, 32000, 1e4),
    "llama2-1b": (2048, 18, 16, 16, 5632, 32000, 1e4),
    "llama2-7b": (4096, 32, 32, 32, 11008, 32000, 1e4),
    "llama2-10b": (5120, 32, 40, 40, 13824, 32000, 1e4),
    "llama2-13b": (5120, 40, 40, 40, 13824, 32000, 1e4),
    "llama2-26b": (5120, 80, 40, 40, 13824, 32000, 1e4),
    "llama2-70b": (8192, 80, 64, 8, 28672, 32000, 1e4),
    "llama3-debug": (256, 8, 16, 16, 768, 128256, 5e5),
    "llama3-150m": (1024, 12, 16, 8, 3584, 128256, 5e5),
    "llama3-1b": (2048, 18, 16, 8, 7168, 128256, 5e5),
    "llama3-8b": (4096, 32, 32, 8, 14336, 128256, 5e5),
    "llama3-10b": (4096, 42, 32, 8, 14336, 128256, 5e5),
    "llama3-70b": (8192, 80, 64, 8, 28672, 128256, 5e5),
    "llama3-405b": (16384, 126, 128, 8, 53248, 128256, 5e5),
    "debug": (128, 4, 4, 2, 384, 32000, 1e4),
    "small": (768, 12, 12, 4, 2048, 32000, 1e4),
    "medium": (1024, 16, 16, 4, 2816, 32000, 1e4),
    "large": (1536, 16, 16, 4, 4096, 32000, 1e4),
    "xl": (2048, 24, 32, 8, 5632, 32000, 1e4),
    "xxl": (4096, 32, 32, 8, 11008, 32000, 1e4),
    "xxxl": (5120, 40, 40, 8, 13824, 32000, 1e4),
    "agpt-2b": (2048, 12, 16, 4, 11008, 256128, 5e4),
    "agpt-20b": (5120, 64, 40, 8, 14336, 256128, 5e5),
}
PRESETS = {name: cast(ShapeFields, dict(zip(_COLUMNS, row, strict=True))) for name, row in _SHAPES.items()}

BALANCE_LOSS = 0.01
"""For experts that are trained from scratch. docs/performance.md has the experiment behind it."""
_QWEN3 = ShapeFields(model_type="qwen3", vocab_size=151936, rope_theta=1e6, norm_eps=1e-6, positions=40960)
_QWEN3_COLUMNS = ("dim", "layers", "heads", "kv_heads", "head_dim", "ffn_dim", "tie_embeddings")
_QWEN3_SHAPES = {
    "qwen3-debug": (128, 4, 4, 2, 32, 384, True),
    "qwen3-0.6b": (1024, 28, 16, 8, 128, 3072, True),
    "qwen3-1.7b": (2048, 28, 16, 8, 128, 6144, True),
    "qwen3-4b": (2560, 36, 32, 8, 128, 9728, True),
    "qwen3-8b": (4096, 36, 32, 8, 128, 12288, False),
    "qwen3-14b": (5120, 40, 40, 8, 128, 17408, False),
    "qwen3-32b": (5120, 64, 64, 8, 128, 25600, False),
    "qwen3-moe-debug": (128, 4, 4, 2, 32, 192, False),
    "qwen3-30b-a3b": (2048, 48, 32, 4, 128, 768, False),
}
PRESETS |= {
    name: _QWEN3 | cast(ShapeFields, dict(zip(_QWEN3_COLUMNS, row, strict=True))) for name, row in _QWEN3_SHAPES.items()
}
_MOE = ShapeFields(model_type="qwen3_moe", balance_loss=BALANCE_LOSS)
PRESETS["qwen3-moe-debug"] |= _MOE | ShapeFields(experts=8, experts_per_token=2)
PRESETS["qwen3-30b-a3b"] |= _MOE | ShapeFields(experts=128, experts_per_token=8)

ALIASES = {
    "debugmodel": "llama3-debug",
    "llama2-debugmodel": "llama2-debug",
    "llama3-debugmodel": "llama3-debug",
    "intellect-1": "llama3-10b",
    # A bare size is zeroband's name. It means Llama 3, zeroband's default, where both families have it.
    **{name.partition("-")[2]: name for name in PRESETS if name.startswith("llama") and "debug" not in name},
    "s": "small",
    "m": "medium",
    "l": "large",
    "xlarge": "xl",
    "extra-large": "xl",
    "xxlarge": "xxl",
    "extra-extra-large": "xxl",
    "xxxlarge": "xxxl",
    "extra-extra-extra-large": "xxxl",
    "agpt2b": "agpt-2b",
    "agpt20b": "agpt-20b",
}


def preset_name(name: str) -> str | None:
    """The preset that a name or alias means, in any letter case, with `-` or `_`."""
    if os.path.isfile(os.path.join(name, "config.json")):
        return None  # Published weights are downloaded to folders of such names.
    spelt = name.lower().replace("_", "-")
    return spelt if spelt in PRESETS else ALIASES.get(spelt)


def ffn_width(dim: int, multiplier: float | None, multiple_of: int) -> int:
    """Llama's rule: at 8/3 of `dim`, a gated layer has as many weights as a plain one at 4 times."""
    width = int(8 * dim // 3 * (multiplier or 1))
    return round_up(width, multiple_of)
