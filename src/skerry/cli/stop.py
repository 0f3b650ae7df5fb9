"""Tell every island of a store's run to save and exit, with status 75. Their own commands start them again."""

from skerry.cli.arguments import Parser
from skerry.cli.stores import open_store


def main(argv: list[str]) -> int:
    parser = Parser("stop", __doc__)
    parser.add_argument("url", metavar="URL", help="a run's store")
    args = parser.parse_args(argv)
    from skerry.diloco.owner import stop

    if stop(open_store(args.url)):
        print("Every island saves and exits after its next heartbeat. `skerry status` shows when they have.")
    else:
        print("The run has ended, so no island is training.")
    return 0
