"""Train one island. Running the same command again resumes it, and so does `skerry train RUN_DIR`.

Exit status: 0 done, 1 failed, 2 bad input, 75 stopped early and saved.
"""

from skerry.cli.arguments import Parser, run_folder_at
from skerry.cli.run_folder import islands_in, ranks_of
from skerry.config import Config
from skerry.launch.watch import Caller
from skerry.run.start import train_island


def train(where: str | None, config: Config, caller: Caller | None = None) -> int:
    """One island, or all of them if `where` is a folder that `skerry local` has made. Returns the exit status."""
    run_dir = run_folder_at(where)
    islands = islands_in(run_dir) if run_dir else []
    if not islands:
        return train_island(config, caller)
    from skerry.cli.local import run_local

    ranks = None if config.parallel.nproc else [ranks_of(island) for island in islands]
    return run_local(config, len(islands), ranks, caller)


def main(argv: list[str]) -> int:
    args, config = Parser("train", __doc__, takes_config=True).parse_with_config(argv)
    return train(args.file, config)
