"""Who is in a run, from its ledger or from its coordinator."""

import html
import re
import time
import urllib.request
from pathlib import Path
from typing import Any

from skerry.errors import InputError, RunError
from skerry.report.page import read_runs


def from_ledger(folders: list[Path]) -> dict[str, Any]:
    rounds = [event for run in read_runs(folders) for event in run.events.get("round", [])]
    if not rounds:
        raise InputError(f"{folders[0]} has no rounds yet. For a plain island's progress, use `skerry report`.")
    rounds = list({event["round"]: event for event in sorted(rounds, key=lambda e: (e["round"], e["time"]))}.values())
    members: dict[str, dict[str, Any]] = {}
    for event in rounds:
        for name, own in event["members"].items():
            known = members.setdefault(name, {"island": name, "state": "", "round": None, "rounds": 0, "tokens": 0})
            known |= {"ranks": own["ranks"], "state": "member" if event is rounds[-1] else "gone"}
            known["tokens_per_s"] = round(own["batch"] * own["seq_len"] / own["step_s"]) if own["step_s"] else None
            if name in event["islands"]:
                known |= {
                    "round": event["round"],
                    "rounds": known["rounds"] + 1,
                    "tokens": known["tokens"] + own["tokens"],
                }
    last = rounds[-1]
    facts = {
        "round": last["round"],
        "step": last["step"],
        "tokens": last["run_tokens"],
        "digest": last["digest"],
    }
    return facts | {
        "age_s": round(time.time() - last["time"], 1),
        "members": [members[name] for name in sorted(members)],
    }


def from_coordinator(address: str) -> dict[str, Any]:
    """The last quorum, read off the lighthouse's status page. Asking for a quorum would make this a member."""
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            f"http://{address}/status", timeout=10
        ) as answer:
            page = answer.read(1 << 22).decode(errors="replace")
    except (OSError, ValueError) as error:
        reason = getattr(error, "reason", error)
        raise RunError(f"no coordinator answers at {address}: {reason}. Start one with `skerry coordinator`.") from None
    text = html.unescape(re.sub(r"<[^>]*>", "\n", page))
    entry = r"([^\n]+#\w+)\s+Step: (\d+)\s.*?TCPStore: ranks=(\d+) tokens=(\d+) tokens_per_s=(\d+)"
    members = []
    for id, number, ranks, _, speed in (found := re.findall(entry, text, re.S)):
        beat = re.search(rf"{re.escape(id.strip())}: seen ([\d.e-]+)s ago", text)
        members.append(
            {
                "island": id.strip().rpartition("#")[0],
                "round": int(number),
                "ranks": int(ranks),
                "tokens_per_s": int(speed) or None,
            }
            | {"heard_s_ago": beat and round(float(beat[1]), 1)}
        )
    rounds, tokens = (max((int(row[column]) for row in found), default=0) for column in (1, 3))
    return {
        "round": rounds,
        "tokens": tokens,
        "members": sorted(members, key=lambda member: str(member["island"])),
    }
