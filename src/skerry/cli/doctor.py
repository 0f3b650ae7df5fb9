"""Check this machine for a run, and say how to fix what is wrong. Exits 1 if a check fails."""

import json

from skerry.cli.arguments import Parser
from skerry.text import table


def main(argv: list[str]) -> int:
    parser = Parser("doctor", __doc__, takes_config=True)
    parser.add_argument("--json", action="store_true", help="print JSON")
    args, config = parser.parse_with_config(argv)
    from skerry.doctor import examine

    findings = examine(config)
    healthy = all(finding["status"] != "fail" for finding in findings)
    if args.json:
        print(json.dumps({"ok": healthy, "checks": findings}, indent=2))
    else:
        print(table([[f["status"], f["check"], f["detail"] + f" Fix: {f['fix']}" * bool(f["fix"])] for f in findings]))
    return 0 if healthy else 1
