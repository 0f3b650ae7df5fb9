"""Who is in a run, from its islands' metrics."""

import time
from pathlib import Path
from typing import NotRequired, TypedDict

from skerry.errors import InputError
from skerry.metrics.events import Event
from skerry.report.page import read_runs


class LedgerMember(TypedDict):
    island: str
    state: str
    """Whether it is a "member" in the last round, or is "gone"."""
    round: int | None
    """The last one that it took part in."""
    rounds: int
    tokens: int
    ranks: NotRequired[int]
    tokens_per_s: NotRequired[int | None]


class LedgerStatus(TypedDict):
    round: int
    step: int
    tokens: int
    digest: str
    age_s: float
    members: list[LedgerMember]


def _rounds(folder: Path) -> list[Event]:
    """Of the history that would win, in order. Where its island was away, the others' records fill the gaps."""
    ledgers = [run.events["round"] for run in read_runs([folder]) if "round" in run.events]
    if not ledgers:
        return []
    ledgers.sort(key=lambda rounds: (rounds[-1].get("rolled_back_at", 0), rounds[-1]["run_tokens"]), reverse=True)
    by_number = {event["round"]: event for event in ledgers[0]}
    last = max(by_number)
    for rounds in ledgers[1:]:
        for event in rounds:
            if event["round"] < last:
                by_number.setdefault(event["round"], event)
    return [by_number[number] for number in sorted(by_number)]


def from_ledger(folder: Path) -> LedgerStatus:
    rounds = _rounds(folder)
    if not rounds:
        raise InputError(f"{folder} has no rounds yet. For a plain island's progress, use `skerry report`.")
    last = rounds[-1]
    members: dict[str, LedgerMember] = {}
    for event in rounds:
        for name, own in event["members"].items():
            if name not in members:
                members[name] = LedgerMember(island=name, state="", round=None, rounds=0, tokens=0)
            member = members[name]
            member["state"] = "member" if event is last else "gone"
            member["ranks"] = own["ranks"]
            member["tokens_per_s"] = round(own["batch"] * own["seq_len"] / own["step_s"]) if own["step_s"] else None
            if name in event["islands"]:
                member["round"] = event["round"]
                member["rounds"] += 1
                member["tokens"] += own["tokens"]
    return LedgerStatus(
        round=last["round"],
        step=last["step"],
        tokens=last["run_tokens"],
        digest=last["digest"],
        age_s=round(time.time() - last["time"], 1),
        members=[members[name] for name in sorted(members)],
    )
