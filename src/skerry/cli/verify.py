"""Check a store's log for gaps, replay its recent merges, and check every digest and snapshot. Exits 1 at a fault."""

import os

from skerry.cli.arguments import Parser
from skerry.cli.stores import open_store


def main(argv: list[str]) -> int:
    parser = Parser("verify", __doc__)
    parser.add_argument("url", metavar="URL", help="a run's store")
    parser.add_argument("--trust-remote-code", action="store_true", help="run the code that the model came with")
    args = parser.parse_args(argv)
    store = open_store(args.url)
    run = store.run()
    from skerry.diloco.merge.lanes import lanes_of
    from skerry.diloco.replay import verify
    from skerry.models.registry import spec_from

    lanes = lanes_of(spec_from(store.invitation(run).model, args.trust_remote_code))
    start, header, records = verify(store, run, lanes, os.cpu_count() or 1)
    print(f"All {records:,} records from step {start.step:,} to step {header.step:,} agree. Digest: {header.digest}")
    return 0
