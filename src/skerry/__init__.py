"""Skerry trains one language model on islands of machines that come and go.

import skerry
skerry.train(skerry.Config(model={"name": "debug"}, run={"steps": 100}))
"""

from skerry.config import Config
from skerry.errors import InputError, RunError

__version__ = "0.1.0"
__all__ = ["Config", "InputError", "RunError", "train"]


def train(config: Config) -> int:
    """Train one island, as `skerry train` does, and return that command's exit status.

    Raises InputError for bad input and RunError for a run that cannot go on.
    """
    from skerry.rank import train_island

    return train_island(config)
