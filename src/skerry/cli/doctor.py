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
        rows = []
        for finding in findings:
            detail = finding["detail"]
            if finding["fix"]:
                detail += f" Fix: {finding['fix']}"
            rows.append([finding["status"], finding["check"], detail])
        print(table(rows))
    return 0 if healthy else 1
