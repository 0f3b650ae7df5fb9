"""Show a run's members, their rounds and their speeds, from its folder or from its coordinator."""

import json
from contextlib import suppress
from pathlib import Path

from skerry.cli.arguments import Parser
from skerry.cli.coordinator import DEFAULT_ADDRESS
from skerry.config.diloco import split_address
from skerry.report import status
from skerry.text import table


def main(argv: list[str]) -> int:
    parser = Parser("status", __doc__)
    parser.add_argument("where", nargs="?", metavar="DIR | HOST:PORT", help=f"default: {DEFAULT_ADDRESS}")
    parser.add_argument("--coordinator", metavar="HOST:PORT", help="the same as giving HOST:PORT")
    parser.add_argument("--json", action="store_true", help="print JSON")
    args = parser.parse_args(argv)
    if args.where and args.coordinator:
        parser.error("give a folder or a coordinator, not both")
    where, is_address = args.where or args.coordinator or DEFAULT_ADDRESS, False
    with suppress(ValueError):
        is_address = bool(split_address(where)) and not Path(where).exists()
    facts = status.from_coordinator(where) if is_address else status.from_ledger([Path(where)])
    if args.json:
        print(json.dumps(facts, indent=2))
        return 0
    members = facts.pop("members")
    print("  ".join(f"{name} {value}" for name, value in facts.items()))
    print(
        table([list(members[0]), *(list(member.values()) for member in members)])
        if members
        else "No island has met here yet."
    )
    return 0
