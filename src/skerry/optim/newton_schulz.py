"""Orthogonalising stacks of matrices, which is most of Muon's work.

One iteration is X <- (a + Z) X, where R = X X' is the Gram matrix and Z = b R + c R R. The next R is then
(a + Z) R (a + Z), so a wide X need not be touched in between: several iterations run on the small square R, and
their factors are applied to X at once. R, Z and the factors all commute, so every square product is symmetric.
"""

import math
from functools import partial
from typing import Protocol

import torch

from skerry.parallel.matmul import bmm
from skerry.parallel.mesh import Shape

_A, _B, _C = 3.4445, -4.7750, 2.0315


class SymmetricProduct(Protocol):
    def __call__(
        self,
        left: torch.Tensor,
        right: torch.Tensor,
        /,
        added: torch.Tensor | None = None,
        alpha: float = 1.0,
        beta: float = 1.0,
    ) -> torch.Tensor:
        """alpha * left @ right + beta * added, which the caller knows to be symmetric."""


plain_product: SymmetricProduct = partial(bmm, symmetric=True)


def stretches(shape: Shape, steps: int, dtype: torch.dtype) -> list[int]:
    """How many iterations each Gram matrix serves.

    Rounding gives R small negative eigenvalues, which grow twelvefold in an iteration, so R is formed afresh after
    two, and then after every three. bf16 rounds too coarsely even for that, and a near-square X saves nothing.
    """
    short, long = sorted(shape[-2:])
    if dtype == torch.bfloat16 or long <= 1.5 * short:
        return [1] * steps
    first = min(2, steps)
    return [first, *(min(3, steps - done) for done in range(first, steps, 3))]


def flops(shape: Shape, steps: int, dtype: torch.dtype) -> int:
    """Of `orthogonalise` with whole products."""
    short, long = sorted(shape[-2:])
    each = sum(4 * short * short * long + (8 * count - 6) * short**3 for count in stretches(shape, steps, dtype))
    return math.prod(shape[:-2]) * each


def _iterate(x: torch.Tensor, count: int, scale: float, product: SymmetricProduct) -> torch.Tensor:
    """`scale` times the result of `count` iterations. A tall `x` is treated as the transpose of a wide one."""
    is_tall = x.shape[1] > x.shape[2]
    gram = product(x.mT, x) if is_tall else product(x, x.mT)

    def applied(factor: torch.Tensor, added: torch.Tensor | None = None) -> torch.Tensor:
        operands = (x, factor.mT) if is_tall else (factor, x)
        return bmm(*operands, added, alpha=scale, beta=scale * _A)

    z = product(gram, gram, gram, alpha=_C, beta=_B)
    # `a` is added in the products' fp32 sums wherever it can be. On Z's diagonal it would cost Z its last bits.
    if count == 1:
        return applied(z, added=x)
    factor = z
    for iteration in range(count - 1):
        half = product(gram, z, gram, beta=_A)
        gram = product(z, half, half, beta=_A)
        if iteration == 0:
            # The first Z has been read for the last time, so it becomes a + Z without a copy.
            factor.diagonal(dim1=1, dim2=2).add_(_A)
        z = product(gram, gram, gram, alpha=_C, beta=_B)
        factor = product(factor, z, factor, beta=_A)
    return applied(factor)


def orthogonalise(
    stack: torch.Tensor, steps: int, scale: float, dtype: torch.dtype, product: SymmetricProduct = plain_product
) -> torch.Tensor:
    """The matrices of [count, rows, columns] with their singular values brought near `scale`, computed in `dtype`."""
    at_least_fp32 = torch.promote_types(stack.dtype, torch.float32)
    norms = torch.linalg.vector_norm(stack, dim=(1, 2), keepdim=True, dtype=at_least_fp32).clamp_(min=1e-7)
    x = torch.div(stack, norms, out=torch.empty_like(stack, dtype=dtype))
    *earlier, last = stretches(tuple(stack.shape), steps, dtype)
    for count in earlier:
        x = _iterate(x, count, 1.0, product)
    return _iterate(x, last, scale, product)
