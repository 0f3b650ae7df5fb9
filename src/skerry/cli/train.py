"""Train one island. Running the same command again resumes it, and so does `skerry train RUN_DIR`.

Exit status: 0 done, 1 failed, 2 bad input, 75 stopped early and saved.
"""

from skerry.cli.arguments import Parser, run_folder_at
from skerry.config import Config
from skerry.launch.watch import Caller


def train_as_stored(where: str | None, config: Config, caller: Caller | None = None) -> int | None:
    """Goes on with all the islands in a folder that `skerry local` has made. None if `where` is no such folder."""
    if run_dir := run_folder_at(where):
        from skerry.cli.local import run_local
        from skerry.cli.run_folder import islands_in, ranks_of

        if islands := islands_in(run_dir):
            is_laid_out = config.parallel.nproc is not None
            return run_local(config, len(islands), None if is_laid_out else [ranks_of(own) for own in islands], caller)
    return None


def main(argv: list[str]) -> int:
    args, config = Parser("train", __doc__, takes_config=True).parse_with_config(argv)
    if (status := train_as_stored(args.file, config)) is not None:
        return status

    from skerry.run.start import train_island

    return train_island(config)
