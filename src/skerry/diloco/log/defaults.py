"""The settings that Skerry chooses for itself. docs/bandwidth.md has the experiments behind them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from skerry.arithmetic import ceil_div
from skerry.config.diloco import USUAL_ROUND, DilocoConfig
from skerry.diloco.log import shares
from skerry.diloco.log.fragments import LaneSize, largest_part
from skerry.diloco.log.header import Chosen
from skerry.diloco.log.records import Offer, Speed
from skerry.diloco.log.snapshots import UPDATE_BYTES_A_SNAPSHOT_BYTE
from skerry.optim.merging import Merging

_ROUNDS = 72
"""Times the root of the number of islands. The loss follows the number of rounds, and hardly gains from more."""
_FEWEST_ROUNDS = 16
"""With fewer, making up for the loss would take longer than waiting for the link."""
_FIRST_ROUND = 5
"""At most, in steps. The islands time their steps in it, and one that starts a little late misses little."""
_NEAR_FOR_THE_LOSS = 1.35
_NEAR_FOR_THE_LINK = 1.12
"""A round stays as it is while it is within these factors of what each asks for."""
_TIMED_STEPS = 40
_TIMED_MERGES = 4
"""The round goes by a step's mean time over about this many of both, or it would follow every swing."""
_STEPS_FOR_A_SPARE_ONE = 1000
"""A step of delay costs a run of this length about 0.1% of its loss."""
_SHORT_WAIT = 0.1
"""Of a step. Waiting that long for each merge costs less than another step of delay."""
_DELAY_AGAINST_ROUND = 2.2
"""What a step of delay costs in loss, over what a step of a round does."""
_MOST_FRAGMENTS = 12
_QUICK_SECONDS = 0.2
"""A merge this short is not worth adapting to. Runs on one machine stay below it, so they repeat exactly."""
_TRIPS = 10
"""The requests of a merge that have to wait for each other."""
_TRIPS_FOR_SHARES = 5
_OFFER_BYTES = 1000
"""Also of each island's part in a record."""
_HURRY_SECONDS = 1.0
"""Until steps have been timed, a slow island learns that a merge is due only by polling."""
_MOST_RESCALE = 3.0
"""What a linear warm-up gives in its second round."""
_MUON_MEMORY = (5, 20)
"""The fewest and the most steps that its momentum averages over."""
_STEPS_FOR_A_REMEMBERED_ONE = 1000

# With Muon, by the number of islands. The more there are, the less noise their mean has, and the further it may go.
_OUTER_LRS = {1: 0.8, 2: 1.0, 4: 1.1, 8: 1.1}
_OUTER_MOMENTA = {1: 0.45, 2: 0.55, 4: 0.6, 8: 0.7}


class ModelSize(NamedTuple):
    """What the planner has to know of the model."""

    lanes: list[LaneSize]
    update_bytes: Mapping[str, int]
    """By codec."""
    state_bytes: int


class Company(NamedTuple):
    """The islands that the settings are for."""

    speeds: Sequence[Speed]
    tokens_a_step: Sequence[float]
    """What each trains on in one of the run's steps."""
    step_seconds: float | None
    """Of the island that sets the pace. None until its steps have been timed."""
    use_muon: bool
    some_pace: bool

    @property
    def islands(self) -> float:
        """The number of equal islands whose mean would have as little noise."""
        return round(sum(self.tokens_a_step) ** 2 / sum(own**2 for own in self.tokens_a_step), 1)


class Outer(NamedTuple):
    lr: float
    momentum: float
    embedding_scale: float


class _Pace(NamedTuple):
    step_seconds: float | None
    merge_seconds: float
    fragments: int

    @property
    def exchanging(self) -> float:
        """The steps that pass in a round's merges. 0 if those are quick, and until steps have been timed."""
        seconds = self.fragments * self.merge_seconds
        return seconds / self.step_seconds if self.step_seconds and seconds >= _QUICK_SECONDS else 0.0


def small_objects_bytes(islands: int) -> int:
    """Of an offer and a record. They count where the model is small and the link slow."""
    return _OFFER_BYTES * (1 + islands)


def choose(
    given: DilocoConfig, size: ModelSize, steps: int, company: Company, before: Chosen | None, keeps_round: bool = False
) -> Chosen:
    """For a run of so many steps. The fragments stay as they first were. The rest follows the islands."""
    speeds = company.speeds
    name = codec(given.codec, given.coarseness, given.delay_rule)
    traffic = shares.traffic(size.update_bytes, name, max(2, len(speeds)))  # A lone island reckons with a second.

    up = max(1.0, min(own.link.up for own in speeds))
    down = max(1.0, min(own.link.down for own in speeds))
    busy_seconds = traffic.sent / up + traffic.received / down + max(own.merge_seconds for own in speeds)
    trips = _TRIPS + (_TRIPS_FOR_SHARES if traffic.mean_codec else 0)
    latency = trips * max(own.link.round_trip for own in speeds) + small_objects_bytes(len(speeds)) / up
    fragments = before.fragments if before else _fragments(given, size.lanes, busy_seconds, latency)
    merge_seconds = busy_seconds / fragments + latency

    pace = _Pace(_usual_step_seconds(company.step_seconds, before), merge_seconds, fragments)
    if before and keeps_round:
        inner_steps = before.inner_steps
    else:
        inner_steps = _inner_steps(given, steps, company.islands, pace, before)

    if not pace.step_seconds and len(speeds) > 1 and company.some_pace:
        pace = pace._replace(merge_seconds=merge_seconds + _HURRY_SECONDS)
    delay = _delay(given, steps, inner_steps, len(speeds), pace, before)
    outer = _outer(given, company, lateness=delay / inner_steps)
    return Chosen(
        inner_steps=inner_steps,
        codec=name,
        mean_codec=traffic.mean_codec,
        fragments=fragments,
        delay=delay,
        outer_lr=outer.lr,
        outer_momentum=outer.momentum,
        outer_embedding_scale=outer.embedding_scale,
        islands=len(speeds),
        exchange_s=round(pace.merge_seconds, 3),
        step_s=pace.step_seconds,
    )


def _usual_step_seconds(latest: float | None, before: Chosen | None) -> float | None:
    if not (before and before.step_s):
        return latest
    weight = min(before.inner_steps / before.fragments / _TIMED_STEPS, 1 / _TIMED_MERGES)
    return round(before.step_s * math.pow((latest or before.step_s) / before.step_s, weight), 5)


def codec(given: str | None, coarseness: float | None, delay_rule: str) -> str:
    return given or ("int4" if delay_rule == "zeroband" and not coarseness else "entropy")


def _fragments(given: DilocoConfig, lanes: Sequence[LaneSize], busy_seconds: float, latency: float) -> int:
    """More of them shorten the delay. But each pays the `latency` again, which lengthens the round."""
    if given.fragments is not None:
        return given.fragments
    best = math.sqrt(_DELAY_AGAINST_ROUND * busy_seconds / latency) if latency else math.inf
    most = int(min(best, busy_seconds / _QUICK_SECONDS, _MOST_FRAGMENTS, len(lanes), given.inner_steps or math.inf))
    return min(range(1, max(1, most) + 1), key=lambda fragments: largest_part(lanes, fragments))


def round_for_the_loss(steps: int, islands: float) -> float:
    """The steps of a round where the link sets no limit."""
    rounds = _ROUNDS * math.sqrt(max(2, islands))
    return max(1, min(USUAL_ROUND, steps / rounds))


def after_the_first_round(given: DilocoConfig, chosen: Chosen, steps: int) -> Chosen:
    """With the round that follows the short first one, unless the link then asks for a longer one."""
    if chosen.step_s or given.inner_steps:
        return chosen
    return replace(chosen, inner_steps=max(chosen.inner_steps, round(round_for_the_loss(steps, chosen.islands))))


def _inner_steps(given: DilocoConfig, steps: int, islands: float, pace: _Pace, before: Chosen | None) -> int:
    if given.inner_steps is not None:
        return given.inner_steps
    if given.delay and given.delay_rule == "zeroband":
        return given.delay
    for_loss = round_for_the_loss(steps, islands)
    for_snapshots = min(pace.exchanging / UPDATE_BYTES_A_SNAPSHOT_BYTE, steps // _STEPS_FOR_A_SPARE_ONE)
    for_link = min(math.ceil(pace.exchanging + for_snapshots), steps // _FEWEST_ROUNDS)
    shortest = max(for_loss / _NEAR_FOR_THE_LOSS, for_link / _NEAR_FOR_THE_LINK)
    longest = max(for_loss * _NEAR_FOR_THE_LOSS, for_link * _NEAR_FOR_THE_LINK)
    wanted = max(round(for_loss), for_link)
    if before and shortest <= before.inner_steps <= longest:
        wanted = before.inner_steps
    if not pace.step_seconds:
        wanted = min(wanted, _FIRST_ROUND)
    return max(wanted, given.delay or 1)


def _delay(given: DilocoConfig, steps: int, inner_steps: int, islands: int, pace: _Pace, before: Chosen | None) -> int:
    """Steps enough to hide a merge. It rises at once, and falls only when well above the need."""
    if given.delay is not None:
        return min(given.delay, inner_steps)
    if given.delay_rule == "zeroband":
        return inner_steps
    if pace.merge_seconds >= _QUICK_SECONDS and not pace.step_seconds:
        return ceil_div(inner_steps, 2 * pace.fragments)

    merging = pace.exchanging / pace.fragments if pace.exchanging >= 0.005 * inner_steps else 0.0
    # Even equal islands end a round at different times, and without this slack all wait for the last.
    slack = inner_steps // 10 if islands > 1 else 0
    spare = merging / 2 + slack
    if given.inner_steps is None:  # One who sets the round has put speed first.
        spare = min(spare, steps // _STEPS_FOR_A_SPARE_ONE)
    needed = min(inner_steps, math.ceil(merging + spare - _SHORT_WAIT))
    if before and merging and needed <= before.delay <= min(needed + spare, inner_steps):
        return before.delay
    return needed


def _outer(given: DilocoConfig, company: Company, lateness: float) -> Outer:
    """The outer optimizer's settings. `lateness` is the delay as a part of a round."""
    islands = min(company.islands, max(_OUTER_LRS))
    if given.outer.startswith("adam"):
        lr, momentum = 1.0, 0.9
    elif given.outer == "sgd" or given.delay_rule == "zeroband":
        lr, momentum = 1.0, 0.0
    elif given.codec == "topk":
        lr, momentum = 1.8, 0.0  # Error feedback is momentum enough.
    elif not company.use_muon:
        lr, momentum = 1.0, 0.0  # Adam's steps are already as long as the steepest directions bear.
    else:
        lr = _interpolated(_OUTER_LRS, islands)
        momentum = _interpolated(_OUTER_MOMENTA, islands) * (1 - 0.2 * lateness)

    embedding_scale = 1.0
    if given.outer_lr is None and given.outer == "nesterov" and given.delay_rule != "zeroband":
        # An embedding's row moves only on the islands that met its token, so a plain mean dilutes its update.
        embedding_scale = math.sqrt(islands)
    return Outer(
        lr=_unless_given(given.outer_lr, lr),
        momentum=_unless_given(given.outer_momentum, momentum),
        embedding_scale=_unless_given(given.outer_embedding_scale, embedding_scale),
    )


def _interpolated(values: Mapping[int, float], at: float) -> float:
    low, high = next(pair for pair in pairwise(values) if at <= pair[1])
    return values[low] + (values[high] - values[low]) * (at - low) / (high - low)


def _unless_given(given: float | None, default: float) -> float:
    return round(default, 2) if given is None else given


def _is_outer_step_chosen(given: DilocoConfig) -> bool:
    return given.outer == "nesterov" and given.outer_lr is None and given.outer_momentum is None


def vector_scale(given: DilocoConfig, chosen: Chosen) -> float:
    """Vectors move only as far as the mean does. Their gradients have little noise, so that is not too short."""
    if not (_is_outer_step_chosen(given) and chosen.outer_momentum):
        return 1.0
    return round((1 - chosen.outer_momentum) / chosen.outer_lr, 2)


def muon_momentum(steps: int) -> float:
    """A small batch's orthogonalised gradient is biased, and a long run has the time to average more of them."""
    fewest, most = _MUON_MEMORY
    return 1 - 1 / min(max(steps / _STEPS_FOR_A_REMEMBERED_ONE, fewest), most)


def for_inner_optimizer(given: DilocoConfig, chosen: Chosen, steps: int) -> Merging:
    """An outer step that the user has set is taken as it is, with all that it does to the weight decay."""
    if not _is_outer_step_chosen(given):
        return Merging(muon_momentum=muon_momentum(steps))
    gain = chosen.outer_lr / (1 - chosen.outer_momentum)
    return Merging(gain, gain * chosen.outer_embedding_scale, muon_momentum(steps))


def rescale(given: DilocoConfig, offers: Sequence[Offer], steps_ratio: float) -> float:
    """Updates go with the learning rate and the steps, and momentum from larger ones would carry too far.

    `steps_ratio` is the steps that this merge covers, over those of its fragment's last.
    """
    ratios = sorted(offer.lr_ratio for offer in offers if offer.lr_ratio is not None)
    if not ratios or given.outer != "nesterov" or given.outer_momentum is not None:
        return 1.0
    return min(_MOST_RESCALE, max(0.0, ratios[len(ratios) // 2]) * steps_ratio)


def inner_steps_to_keep_up(chosen: Chosen) -> int | None:
    """If a round's exchanges clearly outlast its steps, the `inner_steps` at which they would not."""
    needed = math.ceil(_Pace(chosen.step_s, chosen.exchange_s, chosen.fragments).exchanging)
    return math.ceil(1.25 * needed) if chosen.inner_steps < needed / _NEAR_FOR_THE_LINK else None
