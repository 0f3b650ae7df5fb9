"""Train one island. Running the same command again resumes it.

Exit status: 0 done, 1 failed, 2 bad input, 75 stopped early and saved.
"""

from skerry.cli.arguments import Parser


def main(argv: list[str]) -> int:
    _, config = Parser("train", __doc__, takes_config=True).parse_with_config(argv)
    from skerry.training.start import train_island

    return train_island(config)
