"""Join the run in a store, with its own settings and tokenizer. Flags give what is this site's own.

The same command resumes. Exit status: 0 done, 1 failed, 2 bad input, 75 stopped early and saved.
"""

from skerry.cli.arguments import Parser
from skerry.cli.stores import config_to_join


def main(argv: list[str]) -> int:
    parser = Parser("join", __doc__, takes_config=True)
    parser.add_argument("url", metavar="URL", help="what the founder gave as diloco.store")
    args, flags = parser.parse_with_flags(argv)
    config = config_to_join(args.url, flags, patient=True)
    from skerry.run.start import train_island

    return train_island(config)
