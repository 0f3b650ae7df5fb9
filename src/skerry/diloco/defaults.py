"""The settings that Skerry chooses for itself. docs/bandwidth.md has the experiments behind them."""

import math
from typing import Any

from skerry.diloco.links import QUICK_SECONDS
from skerry.diloco.shared import Terms

_SHORT_RUN, _LONG_RUN = 50, 1000
"""In rounds. Short runs were tuned here; long ones get the papers' settings; those between, a blend."""


def fragments(terms: Terms, layers: int, transfer: float, latency: float) -> int:
    """Several only when bytes, not round trips, take the time: each fragment pays the round trips again."""
    most = min(4, layers, terms["diloco.inner_steps"] // 8, int(transfer / max(1.0, 2 * latency)))
    return terms.get("diloco.fragments", max(1, most))


def delay(terms: Terms, count: int, seconds: float, step_seconds: float | None, before: int) -> int:
    """Steps enough to hide a turn of `seconds`. It rises at once, and falls only when well above the need."""
    inner = terms["diloco.inner_steps"]
    if "diloco.delay" in terms:
        return terms["diloco.delay"]
    if terms["diloco.delay_rule"] == "zeroband":
        return inner
    if seconds < QUICK_SECONDS or (step_seconds and seconds * count < 0.005 * inner * step_seconds):
        return 0
    if not step_seconds:
        return -(-inner // count // 2)
    needed = min(inner, math.ceil(1.5 * seconds / step_seconds))
    return before if needed <= before <= needed * 1.5 else needed


def outer(terms: Terms, islands: int, rounds: float, lateness: float) -> dict[str, float]:
    """The outer optimizer's settings. `lateness` is the delay as a part of a round."""
    long = min(1.0, max(0.0, math.log(max(rounds, 1) / _SHORT_RUN) / math.log(_LONG_RUN / _SHORT_RUN)))
    # An embedding's row moves only on the islands that met its token, so a plain mean dilutes its update.
    scale = 1 + (math.sqrt(min(islands, 8)) - 1) * (1 - long)
    if terms["diloco.outer"] != "nesterov":
        lr, momentum = 1.0, 0.0 if terms["diloco.outer"] == "sgd" else 0.9
    elif terms["diloco.delay_rule"] == "zeroband":
        lr, momentum = 1.0, 0.0
    elif terms["diloco.codec"] == "topk":
        lr, momentum = 1.8, 0.0  # Error feedback is momentum enough.
    else:
        papers = 0.6 if islands <= 2 else 0.7 if islands <= 4 else 0.8
        lr = 0.9 + (papers - 0.9) * long
        momentum = (0.5 + 0.4 * long) * (1 - 0.2 * lateness)
    if "diloco.outer_lr" in terms or terms["diloco.outer"] != "nesterov" or terms["diloco.delay_rule"] == "zeroband":
        scale = 1.0
    chosen = {"outer_lr": lr, "outer_momentum": momentum, "outer_embedding_scale": scale}
    return {key: terms.get(f"diloco.{key}", round(value, 2)) for key, value in chosen.items()}


def inner_steps_to_keep_up(chosen: dict[str, Any], inner: int) -> int | None:
    """If a round's exchanges outlast its steps, the `inner_steps` at which they would not."""
    needed = chosen["exchange_s"] * chosen["fragments"] / (chosen["step_s"] or math.inf)
    return math.ceil(1.25 * needed) if needed > inner and chosen["exchange_s"] > QUICK_SECONDS else None
