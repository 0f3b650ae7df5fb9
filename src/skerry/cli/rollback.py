"""Turn a store's run back to the last merge at or before a step. Every island follows, running or not.

The state that is given up stays in the store, so a rollback to its step undoes this one.
"""

from skerry.cli.arguments import Parser, whole
from skerry.cli.stores import open_store


def main(argv: list[str]) -> int:
    parser = Parser("rollback", __doc__)
    parser.add_argument("url", metavar="URL", help="a run's store")
    parser.add_argument("--to", type=whole, required=True, metavar="STEP")
    args = parser.parse_args(argv)
    from skerry.diloco.owner import roll_back

    before, after = roll_back(open_store(args.url), args.to)
    print(f"The run has gone from step {before.step} to step {after.step}. `--to {before.step}` undoes that.")
    print("Running islands follow at their next merge, and the others when they are started again.")
    return 0
