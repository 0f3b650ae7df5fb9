"""What Python users call."""

from skerry.config import Config


def train(config: Config) -> int:
    """Train one island, as `skerry train` does, and return that command's exit status.

    Raises InputError for bad input and RunError for a run that cannot go on.
    """
    from skerry.training.start import train_island  # `import skerry` stays quick.

    return train_island(config)
