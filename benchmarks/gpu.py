"""On one GPU: the GPU tests, then Skerry beside torchtitan and transformers.

It needs no network, and Skerry need not be installed: `wheels.py` gathers what a PyTorch image lacks.
"""

import tempfile

from wheels import use_checkout

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as site:
        use_checkout(site)
        from gpu_parts import main

        main(__doc__)
