"""From the manifest of any earlier format to today's. Nothing else in Skerry knows what those formats were like.

It works on plain JSON. Keys that today's types lack are ignored when the result is read.
"""

import json
from typing import Any

from skerry.arithmetic import ceil_div
from skerry.config import Config
from skerry.config.changes import sections_of
from skerry.config.optim import OptimConfig
from skerry.config.run import RunConfig
from skerry.models.registry import is_in_transformers
from skerry.optim.schedule import Schedule

_Json = dict[str, Any]
_CHOSEN_FOR_ISLANDS = {"momentum": 0.8, "betas": [0.9, 0.987], "weight_decay": 0.02}
"""Formats 2 and 3 gave Muon these, and did not record that no one had asked for them."""


def upgrade(old: _Json) -> _Json:
    config = {name: defaults | old["config"].get(name, {}) for name, defaults in sections_of(Config()).items()}
    if is_in_transformers(old["model"]):  # Its family may have become native since.
        config["model"]["implementation"] = "transformers"
    provenance = old.get("provenance", {})
    chosen = [f"optim.{key}" for key, value in _CHOSEN_FOR_ISLANDS.items() if config["optim"].get(key) == value]
    sync = _sync(old)
    return old | {
        "config": config,
        "provenance": provenance | {"chosen": provenance.get("chosen", []) + chosen},
        "sync": sync,
        "schedule": old.get("schedule") or _schedule(config, sync),
        "lineage": {"stretches": old.get("lineage", [])},
    }


def upgrade_header(old: _Json) -> _Json:
    """The islands' shared header, as old checkpoints and stores of format 1 have it."""
    inner_steps = old["terms"].get("diloco.inner_steps")
    return old | {
        "leases": old["book"] | {"by_island": old["book"]["leases"]},
        "settings": old["terms"],
        "merges": old["turn"],
        "records": old["commits"],
        "record_id": old["via"],
        "chosen": {"codec": "int4", "inner_steps": inner_steps} | old["chosen"] if old["chosen"] else None,
    }


def upgrade_offer(old: _Json) -> _Json:
    return old | {"lr_ratio": old.get("rate_ratio")}


def _header(text: str | None) -> _Json | None:
    return upgrade_header(json.loads(text)) if text else None


def _sync(old: _Json) -> _Json:
    sync = old["sync"]
    island = _island(old) if "diloco" in sync else None
    return sync | {"former_header": _header(sync.get("islands")), "diloco": island}


def _island(old: _Json) -> _Json:
    record = old["sync"]["diloco"]
    step, next_merge, unsent_rows, fragments = record["own"]
    merged = "change"
    if old["format"] == 1:
        merged = "base" if old["config"]["diloco"]["delay_rule"] == "zeroband" else "sent"
    in_flight = []
    flights = []
    for offer, fragment, lands_at, header, round in record["flights"]:
        offer = upgrade_offer(offer) | {"lands_at": lands_at}
        in_flight.append({"offer": offer, "fragment": fragment, "lands_at": lands_at})
        flights.append(
            {"settled": {"header": _header(header), "round": round}, "tensors": merged if header else "sent"}
        )

    schedule = {
        "header": _header(record["landed"]),
        "step": step,
        "next_merge": next_merge,
        "tokens": old["sync"]["tokens"],
        "unsent_rows": unsent_rows,
        "fragments": [
            dict(zip(("targets", "steps", "summed_lr", "lr_before"), own, strict=False)) for own in fragments
        ],
        "in_flight": in_flight,
        "warmup_left": record.get("warmup_left", 0),
    }
    latest = _header(record["latest"])
    return record | {"has_errors": record["errors"], "latest": latest, "schedule": schedule, "flights": flights}


def _schedule(config: dict[str, _Json], sync: _Json) -> Any:
    """Format 1 has none. It follows from the run's length, unless that is in epochs and has not been reached."""
    run = RunConfig(**config["run"])
    if sync["diloco"]:
        steps = sync["diloco"]["schedule"]["header"]["steps"]
    elif sync["done"]:
        steps = sync["step"]
    elif run.tokens and not run.epochs:
        tokens_a_step = config["data"]["batch_size"] * config["data"]["seq_len"]
        steps = sync["step"] + ceil_div(run.tokens - sync["run_tokens"], tokens_a_step)
        steps = min(steps, run.steps or steps)
    else:
        steps = None if run.epochs else run.step_limit
    if not steps:
        return None
    schedule = Schedule(OptimConfig(**config["optim"]), steps)
    schedule.lr(sync["step"] - 1, steps)
    return schedule.state()
