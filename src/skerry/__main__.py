"""`python -m skerry` is the `skerry` command."""

import sys

from skerry.cli import main

if __name__ == "__main__":
    sys.exit(main())
