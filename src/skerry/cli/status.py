"""Show whether a run is going, how far it is, and what each island does. Name its store, folder or coordinator."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from skerry.cli.arguments import Parser
from skerry.cli.coordinator import DEFAULT_ADDRESS
from skerry.cli.stores import is_store, open_store
from skerry.errors import InputError
from skerry.report import status
from skerry.text import duration, printable, table

_APART = ("done", "problem", "members", "samples")
"""What the first line leaves out."""


def _facts(where: str) -> Mapping[str, Any]:
    if is_store(where):
        from skerry.diloco.overview import status_of

        return status_of(open_store(where))
    if not Path(where).exists():
        raise InputError(f"there is no store or run folder at {where}. Check the path.")
    return status.from_ledger(Path(where))


def _shown(name: str, value: Any) -> str:
    if name == "state":
        return value
    return f"{duration(value)} left" if name == "remaining_s" else f"{name} {value}"


def _without_meaning(members: list[Mapping[str, Any]]) -> list[str]:
    """A run that learns from rewards has no loss to speak of, and most others have no rewards."""
    lacking = [name for name in ("reward", "val_reward") if all(member.get(name) is None for member in members)]
    return lacking if "reward" in lacking else ["loss", "val_loss", "best_val_loss"]


def main(argv: list[str]) -> int:
    parser = Parser("status", __doc__)
    parser.add_argument(
        "where", nargs="?", default=DEFAULT_ADDRESS, metavar="URL | DIR | HOST:PORT", help="default: %(default)s"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    args = parser.parse_args(argv)
    facts = _facts(args.where)
    if args.json:
        print(json.dumps(facts, indent=2))
        return 0
    hidden = _without_meaning(facts["members"])
    shown = {name: value for name, value in facts.items() if name not in (*_APART, *hidden) and value is not None}
    print("  ".join(_shown(name, value) for name, value in shown.items()))
    if problem := facts.get("problem"):
        print(printable(f"{problem[0].upper()}{problem[1:]}."))
    members = facts["members"]
    if members:
        header = [name for name in members[0] if name not in hidden]
        rows = [[value for name, value in member.items() if name not in hidden] for member in members]
        print(table([header, *rows]))
    else:
        print("No island has met here yet.")
    for sample in facts.get("samples", []):
        print(printable(f"{sample['prompt']!r} -> {sample['text']!r}"))
    return 0
