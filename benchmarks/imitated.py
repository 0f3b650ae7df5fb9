"""`skerry`, with 16-bit matmuls as tensor cores do them, on any CPU: `imitated.py train ...`.

The factors have 16 bits, the sums 32, and the result is rounded to 16. torch's own emulation is a hundred times slower.
"""

import sys

import torch

from skerry.cli import main

NARROW = (torch.float16, torch.bfloat16)
library = torch.library.Library("aten", "IMPL")


def imitate(name, plain, in_place=False):
    """`plain` is the form of the operator that returns a new tensor."""
    own = torch.library.get_kernel(f"aten::{name}", "CPU")

    def kernel(keys, *factors, **options):
        if factors[0].dtype not in NARROW:
            return own.call_boxed(keys, *factors, **options)
        out = factors[0] if in_place else options.pop("out", None)
        result = plain(*(factor.float() for factor in factors), **options)
        return result.to(factors[0].dtype) if out is None else out.copy_(result)

    library.impl(name, kernel, "CPU", with_keyset=True)


for product in ("mm", "bmm", "addmm", "baddbmm"):
    imitate(product, getattr(torch, product))
    imitate(f"{product}.out", getattr(torch, product))
for product in ("addmm", "baddbmm"):
    imitate(f"{product}_", getattr(torch, product), in_place=True)
sys.exit(main(sys.argv[1:]))
