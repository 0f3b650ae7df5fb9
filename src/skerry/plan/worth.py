"""How much sooner islands reach a loss than the largest of them alone. docs/bandwidth.md has the fit and its limits."""

import math
from collections.abc import Sequence
from typing import TypedDict

from skerry.config import Config
from skerry.diloco.log import defaults
from skerry.diloco.log.header import Chosen
from skerry.diloco.log.records import Link, Speed
from skerry.diloco.merge.footprint import model_size
from skerry.diloco.merge.state import CORE_SECONDS_A_VALUE
from skerry.diloco.transport.costs import totals
from skerry.fitting.planned import steps_by_config
from skerry.models.spec import ModelSpec

# Parts of the loss, for four islands.
_LEAST_GAP = 0.003
_GAP_A_STEP_OF_ROUND = 0.4
_GAP_A_STEP_OF_DELAY = 0.9
"""Both are divided by the run's steps."""
_GAP_A_DOUBLED_BATCH = 0.002
_GAIN_A_DOUBLING = 0.039
"""What twice the tokens take off the loss."""

_UNKNOWN_STEPS = 1000
_DOWN_OVER_UP = 4
_CORES_A_RANK = 4


class Worth(TypedDict):
    """What the islands gain. The settings are those that a run would choose."""

    step_s: float
    """The largest island's, as estimated or given."""
    steps: int
    is_length_assumed: bool
    inner_steps: int
    fragments: int
    delay: int
    bytes_sent: float
    """By each island, in the whole run."""
    bytes_from_store: float
    """To all of them."""
    compute: float
    """All the islands', over the largest one's."""
    loss_gap: float
    """As a part of the loss that the largest would reach alone, on as many tokens."""
    waiting: float
    """The part of the time in which they wait for merges."""
    times_sooner: float


def loss_gap(chosen: Chosen, steps: int, islands: float) -> float:
    """Against one island with their whole batch."""
    staleness = (_GAP_A_STEP_OF_ROUND * chosen.inner_steps + _GAP_A_STEP_OF_DELAY * chosen.delay) / steps
    return (_LEAST_GAP + staleness) * (math.log2(islands) / 2) ** 1.5


def _round_seconds(chosen: Chosen, step_seconds: float) -> float:
    """A merge holds training up for as long as it outlasts the delay, and merges take turns on the link."""
    overdue = max(0.0, chosen.exchange_s - chosen.delay * step_seconds)
    training = chosen.inner_steps * step_seconds + chosen.fragments * overdue
    return max(training, chosen.fragments * chosen.exchange_s)


def worth(
    config: Config, spec: ModelSpec, ranks: int, sizes: Sequence[float], mbit: float, round_trip: float, step_s: float
) -> Worth:
    """The config and the `ranks` are the largest island's. `sizes` are the islands' speeds, in any one unit."""
    size = model_size(config.diloco, spec)
    parts = [own / max(sizes) for own in sizes]
    tokens_a_step = config.data.batch_size * config.data.seq_len * sum(parts)
    known_steps = steps_by_config(config.run, round(tokens_a_step))
    steps = known_steps or _UNKNOWN_STEPS

    up = mbit * 1e6 / 8
    merge_seconds = CORE_SECONDS_A_VALUE * spec.counts.trained / (ranks * _CORES_A_RANK)
    speed = Speed(ranks, Link(up, _DOWN_OVER_UP * up, round_trip), step_s, merge_seconds)
    company = defaults.Company(
        [speed] * len(parts), parts, step_s, use_muon=config.optim.name == "muon", some_pace=False
    )
    chosen = defaults.choose(config.diloco, size, steps, company, before=None)

    gap = loss_gap(chosen, steps, company.islands) + _GAP_A_DOUBLED_BATCH * math.log2(sum(parts))
    working = chosen.inner_steps * step_s / _round_seconds(chosen, step_s)
    traffic = totals(chosen, size.update_bytes, steps)
    return Worth(
        step_s=step_s,
        steps=steps,
        is_length_assumed=known_steps is None,
        inner_steps=chosen.inner_steps,
        fragments=chosen.fragments,
        delay=chosen.delay,
        bytes_sent=traffic.uploaded,
        bytes_from_store=traffic.from_store,
        compute=sum(parts),
        loss_gap=gap,
        waiting=1 - working,
        times_sooner=sum(parts) * working * 0.5 ** (gap / _GAIN_A_DOUBLING),
    )
