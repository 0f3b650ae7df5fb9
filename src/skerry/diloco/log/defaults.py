"""The settings that Skerry chooses for itself. docs/bandwidth.md has the experiments behind them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from skerry.arithmetic import ceil_div
from skerry.config.diloco import DilocoConfig
from skerry.diloco.log.header import Chosen
from skerry.diloco.log.records import Offer

# In rounds. Short runs were tuned here; long ones get the papers' settings; those between, a blend.
_SHORT_RUN = 50
_LONG_RUN = 1000
_QUICK_SECONDS = 0.2
"""A merge this short is not worth adapting to. Runs on one machine stay below it, so they repeat exactly."""
_MOST_RESCALE = 3.0
"""What a linear warm-up gives in its second round."""


class Outer(NamedTuple):
    lr: float
    momentum: float
    embedding_scale: float


def codec(given: str | None, coarseness: float | None, delay_rule: str) -> str:
    return given or ("int4" if delay_rule == "zeroband" and not coarseness else "entropy")


def fragments(given: DilocoConfig, layers: int, busy_seconds: float, latency: float) -> int:
    """Several only when bytes and arithmetic, not round trips, take the time: each fragment pays those again."""
    if given.fragments is not None:
        return given.fragments
    worth_it = int(busy_seconds / max(1.0, 2 * latency))
    return max(1, min(4, layers, given.inner_steps // 8, worth_it))


def delay(
    given: DilocoConfig, fragments: int, merge_seconds: float, step_seconds: float | None, islands: int, before: int
) -> int:
    """Steps enough to hide a merge. It rises at once, and falls only when well above the need."""
    # Even equal islands end a round at different times, and without this slack all wait for the last.
    slack = given.inner_steps // 10 if islands > 1 else 0
    if given.delay is not None:
        return given.delay
    if given.delay_rule == "zeroband":
        return given.inner_steps
    if merge_seconds < _QUICK_SECONDS:
        return slack
    if not step_seconds:
        return ceil_div(given.inner_steps, 2 * fragments)
    if merge_seconds * fragments < 0.005 * given.inner_steps * step_seconds:
        return slack
    needed = min(given.inner_steps, math.ceil(1.5 * merge_seconds / step_seconds) + slack)
    return before if needed <= before <= min(needed * 1.5, given.inner_steps) else needed


def outer(given: DilocoConfig, islands: int, rounds: float, lateness: float) -> Outer:
    """The outer optimizer's settings. `lateness` is the delay as a part of a round."""
    # From 0 for a short run to 1 for a long one.
    length = math.log(max(rounds, 1) / _SHORT_RUN) / math.log(_LONG_RUN / _SHORT_RUN)
    length = min(1.0, max(0.0, length))

    if given.outer == "sgd":
        lr, momentum = 1.0, 0.0
    elif given.outer != "nesterov":
        lr, momentum = 1.0, 0.9
    elif given.delay_rule == "zeroband":
        lr, momentum = 1.0, 0.0
    elif given.codec == "topk":
        lr, momentum = 1.8, 0.0  # Error feedback is momentum enough.
    else:
        lr = 0.9 + (_papers_lr(islands) - 0.9) * length
        momentum = (0.5 + 0.4 * length) * (1 - 0.2 * lateness)

    embedding_scale = 1.0
    if given.outer_lr is None and given.outer == "nesterov" and given.delay_rule != "zeroband":
        # An embedding's row moves only on the islands that met its token, so a plain mean dilutes its update.
        embedding_scale += (math.sqrt(min(islands, 8)) - 1) * (1 - length)
    return Outer(
        lr=_unless_given(given.outer_lr, lr),
        momentum=_unless_given(given.outer_momentum, momentum),
        embedding_scale=_unless_given(given.outer_embedding_scale, embedding_scale),
    )


def rescale(given: DilocoConfig, offers: Sequence[Offer], part_of_a_round: float) -> float:
    """Updates shrink with the learning rate and the steps, and momentum from larger ones would carry too far."""
    ratios = sorted(offer.lr_ratio for offer in offers if offer.lr_ratio is not None)
    if not ratios or given.outer != "nesterov" or given.outer_momentum is not None:
        return 1.0
    return min(_MOST_RESCALE, max(0.0, ratios[len(ratios) // 2])) * min(1.0, part_of_a_round)


def _papers_lr(islands: int) -> float:
    if islands <= 2:
        return 0.6
    return 0.7 if islands <= 4 else 0.8


def _unless_given(given: float | None, default: float) -> float:
    return round(default, 2) if given is None else given


def inner_steps_to_keep_up(chosen: Chosen, inner_steps: int) -> int | None:
    """If a round's exchanges outlast its steps, the `inner_steps` at which they would not."""
    if not chosen.step_s or chosen.exchange_s <= _QUICK_SECONDS:
        return None
    needed = chosen.exchange_s * chosen.fragments / chosen.step_s
    return math.ceil(1.25 * needed) if needed > inner_steps else None
