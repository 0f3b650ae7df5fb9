"""Merge nothing more from an island. If it is running, it saves and exits at its next merge.

What has been merged stays: `skerry rollback` undoes that. To shut its site out for good, withdraw its credentials.
"""

from skerry.cli.arguments import Parser
from skerry.cli.stores import open_store
from skerry.text import printable


def main(argv: list[str]) -> int:
    parser = Parser("expel", __doc__)
    parser.add_argument("url", metavar="URL", help="a run's store")
    parser.add_argument("island", metavar="ISLAND", help="its name, as `skerry status` gives it")
    parser.add_argument("--undo", action="store_true", help="let it in again")
    args = parser.parse_args(argv)
    from skerry.diloco.owner import expel

    expel(open_store(args.url), args.island, args.undo)
    print(printable(args.island), "may join again." if args.undo else "is expelled. Nothing more of it is merged.")
    return 0
