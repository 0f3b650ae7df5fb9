"""The formats of quantised weights, and how a tensor is laid out in one. It imports no torch."""

from typing import NamedTuple

from skerry.arithmetic import ceil_div
from skerry.parallel.mesh import Shape

# Quantiles of a normal distribution, from the QLoRA paper (arXiv 2305.14314).
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)


def _with_sign_bit(*magnitudes: float) -> tuple[float, ...]:
    return (*magnitudes, *(-own for own in magnitudes))


class Format(NamedTuple):
    """A value is its code's level, times its block's scale."""

    levels: tuple[float, ...] | str
    """Those of the sixteen codes of four bits, or the name of the torch dtype that a code of eight bits has."""
    block: int | None
    """The values that share a scale. With None they are a row's."""
    scale_bytes: int = 4
    """The leading bytes of an fp32."""

    @property
    def bits(self) -> int:
        return 8 if isinstance(self.levels, str) else 4


# The first three are laid out as bitsandbytes does, and so round as it does.
FORMATS = {
    "nf4": Format(_NF4, block=64),
    "fp4": Format(_with_sign_bit(*(own / 12 for own in (0, 0.0625, 8, 12, 4, 6, 2, 3))), block=64),
    "int8": Format("int8", block=None),
    "fp8": Format("float8_e4m3fn", block=None),
    "mxfp4": Format(_with_sign_bit(0, 0.5, 1, 1.5, 2, 3, 4, 6), block=32, scale_bytes=2),
}


class Packing(NamedTuple):
    """A matrix, or a stack of them, as a row of bytes for each block: its codes, and then its scale.

    Blocks run through a matrix of [outputs, inputs] in order, and its last is padded. Any range of rows can be decoded
    alone, so FSDP shards these bytes as it would any tensor.
    """

    format: str
    block: int
    matrices: int
    outputs: int
    inputs: int
    is_transposed: bool = False
    """The canonical tensor has its inputs before its outputs."""

    @property
    def blocks_a_matrix(self) -> int:
        return ceil_div(self.outputs * self.inputs, self.block)

    @property
    def code_bytes(self) -> int:
        return self.block * FORMATS[self.format].bits // 8

    @property
    def shape(self) -> Shape:
        """Of the bytes."""
        return self.matrices * self.blocks_a_matrix, self.code_bytes + FORMATS[self.format].scale_bytes
