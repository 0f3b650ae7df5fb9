"""Which updates go into a merge and with what weight, and what the islands' verdicts on earlier merges add up to."""

import statistics
from collections.abc import Mapping
from typing import NamedTuple

from skerry.diloco.log.header import Contribution, Header
from skerry.diloco.log.records import NOT_FINITE, Merge, StoredOffer, Verdict

CLIP = 4.0
"""An update may be this many times the size of the others' median, or of the usual one."""
_FAR_TOO_LARGE = 12.0
"""Ten times the learning rate gives less than this."""
_LEAST_EFFORT = 0.1
"""An island that has trained less than this part as much as another is no guide to it."""
_LEAST_GAIN = 0.1
"""In nats. Less may be noise."""
_STANDS_OUT = 2.0
NOISE = "its data is noise, in which no token depends on those before it, and the run's other data is not"


class Weighed(NamedTuple):
    refused: dict[str, str]
    """Why not, for each update that is not to be merged."""
    clips: dict[str, float]
    """What each of the others is multiplied by."""
    usual_norm: float
    """For the next merge to go by: the largest update that was beyond doubt, or 0."""


def _faults(header: Header, offers: Mapping[str, StoredOffer]) -> dict[str, str]:
    """Those that show in an offer by itself."""
    faults = {}
    for name, own in offers.items():
        if own.member.workload.is_noise and header.has_real_data:
            faults[name] = NOISE
        elif own.offer.norm is None:
            faults[name] = own.offer.fault or NOT_FINITE
    return faults


def weigh(header: Header, offers: Mapping[str, StoredOffer]) -> Weighed:
    usual_norm = header.usual_norms.get(header.merges % header.fragments, 0.0)
    refused = _faults(header, offers)
    sound = {name: own for name, own in offers.items() if name not in refused}
    clips: dict[str, float] = {}
    undoubted = [0.0]
    is_undecided = False
    for name, own in sound.items():
        norm = own.offer.norm or 0.0
        others = [other for other in sound.values() if other is not own]
        excess = _excess(own, others, usual_norm)
        if excess is None:
            clips[name] = 1.0
            is_undecided |= norm > CLIP * usual_norm
        elif excess <= CLIP:
            clips[name] = 1.0
            undoubted.append(norm)
        elif _share_an_optimizer(own, others) and (excess <= _FAR_TOO_LARGE or _has_learnt_more(own, others)):
            clips[name] = CLIP / excess
        else:
            refused[name] = f"it is {excess:.0f} times the size of the others'"
    return Weighed(refused, clips, 0.0 if is_undecided else max(undoubted))


def _excess(own: StoredOffer, others: list[StoredOffer], usual_norm: float) -> float | None:
    """How many times larger an update is than the others' and the usual one. None if that cannot be told."""
    effort = own.offer.effort
    if not others or not own.offer.norm:
        return 0.0
    guides = [other for other in others if other.offer.norm and other.offer.effort >= _LEAST_EFFORT * effort > 0]
    if not guides:
        return None
    # An island that has trained more than another may have moved that much further.
    norms = [(other.offer.norm or 0) * max(1, effort / other.offer.effort) for other in guides]
    excess = own.offer.norm / max(statistics.median_high(norms), usual_norm)
    if excess <= CLIP or len(guides) > 1 or usual_norm:
        return excess
    if _has_learnt_more(own, guides):
        return 1.0
    return excess if _is_the_odd_one(own, guides[0], excess) else None


def _has_learnt_more(own: StoredOffer, others: list[StoredOffer]) -> bool:
    """Far more than any other, even had that trained as much."""
    gains = [other.offer.gain * max(1, own.offer.effort / other.offer.effort) for other in others if other.offer.effort]
    return own.offer.gain > _STANDS_OUT * max([_LEAST_GAIN, *gains])


def _share_an_optimizer(own: StoredOffer, others: list[StoredOffer]) -> bool:
    return not any(each.member.has_own_optimizer for each in [own, *others])


def _is_the_odd_one(large: StoredOffer, small: StoredOffer, excess: float) -> bool:
    """Of two updates, with no earlier merge to go by. The small one's learning rate may as well be the wrong one."""
    has_own_settings = large.member.has_own_optimizer and not small.member.has_own_optimizer
    small_one_suffices = excess > _FAR_TOO_LARGE and small.offer.gain > _LEAST_GAIN
    return has_own_settings or small_one_suffices or large.offer.gain < small.offer.gain - _LEAST_GAIN


def contributions(offers: Mapping[str, StoredOffer], clips: Mapping[str, float]) -> dict[str, Contribution]:
    """Each is weighted by its targets."""
    targets = sum(own.offer.targets for own in offers.values())
    return {
        name: Contribution(
            offer=own.offer.id,
            tokens=own.offer.rows * own.member.workload.seq_len,
            rows=own.rows,
            norm=own.offer.norm or 0.0,
            clip=clips[name],
            weight=own.offer.targets / max(1, targets),
        )
        for name, own in offers.items()
    }


def latest_sound(header: Header, offers: Mapping[str, StoredOffer]) -> int:
    """Where no island checks, every state passes for sound."""
    if not any(own.member.checks for own in offers.values()):
        return header.records
    return max([header.sound, *(own.offer.verdict.sound for own in offers.values() if own.offer.verdict)])


def harm_found(header: Header, offers: Mapping[str, StoredOffer]) -> Verdict | None:
    """Set if every island with a say finds the model harmed.

    One alone proves nothing, as the run may only have turned to other data than its own. One whose own update is at
    fault cannot clear a merge.
    """
    refused = weigh(header, offers).refused
    verdicts = {name: own.offer.verdict for name, own in offers.items() if own.offer.verdict}
    harmed = {name: verdict.harmed for name, verdict in verdicts.items() if verdict.harmed}
    if not harmed or verdicts.keys() - harmed.keys() - refused.keys():
        return None
    sound = latest_sound(header, {name: own for name, own in offers.items() if name not in refused or name in harmed})
    first_harmed = min(harmed.values())
    return Verdict(sound, first_harmed) if sound < first_harmed else None


def suspect_in(merges: list[Merge]) -> str | None:
    """The island whose update was much the largest in one of these, if just one island's was."""
    suspects = set()
    for merge in merges:
        norms = sorted((own.norm, name) for name, own in merge.contributions.items() if own.weight)
        if len(norms) > 1 and norms[-1][0] > _STANDS_OUT * norms[-2][0]:
            suspects.add(norms[-1][1])
    return suspects.pop() if len(suspects) == 1 else None
