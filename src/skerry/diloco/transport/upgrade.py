"""The small objects of a store of format 1, as today's. Keys that today's types lack are ignored when they are read."""

from typing import Any

from skerry.checkpoint.format.upgrade import upgrade_header, upgrade_offer
from skerry.diloco.log.records import NOT_FINITE, Record, Run, Snapshot, StoredOffer

_Json = dict[str, Any]


def upgrade(kind: type, old: _Json) -> _Json:
    """Raises KeyError or TypeError if it is not of that kind."""
    if kind is Run:
        return old | {"number": 0, "has_prefix": False, "origin": upgrade_header(old["origin"])}
    if kind is Snapshot:
        return old | {"header": upgrade_header(old["header"])}
    if kind is StoredOffer:
        status = old["status"]
        offer = upgrade_offer(status["offer"])
        return {"rows": []} | old | {"member": _member(status), "offer": offer, "is_last": status["leaving"]}
    if kind is Record:
        members = [_member(status) for status in old["members"]]
        return old | {"change": _change(old), "after": upgrade_header(old["plan"]["after"]), "members": members}
    return old


def _member(status: _Json) -> _Json:
    speed = status | {"ranks": len(status["addresses"]), "link": status["store"]}
    return status | {"addresses": [], "workload": status, "speed": speed}


def _change(record: _Json) -> _Json:
    plan = record["plan"]
    if plan["fragment"] is None:
        return {"kind": "join", "island": max(record["members"], key=lambda status: status["started"])["name"]}
    renamed = {"outer_step": plan["recipe"], "contributions": plan["entries"]}
    refused = dict.fromkeys(plan["left_out"], NOT_FINITE)
    return record | plan | renamed | {"kind": "merge", "shares": None, "refused": refused}
