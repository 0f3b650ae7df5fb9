"""Which updates go into a merge and with what weight, and what the islands' verdicts on earlier merges add up to."""

import statistics
from collections.abc import Mapping

from skerry.diloco.log.header import Contribution, Header
from skerry.diloco.log.records import NOT_FINITE, Merge, Offer, StoredOffer, Verdict

CLIP = 4.0
"""An update may be this many times the size of the others' median, or of the largest in the merge before."""
_STANDS_OUT = 2.0
NOISE = "its data is noise, in which no token depends on those before it, and the run's other data is not"


def refusals(header: Header, offers: Mapping[str, StoredOffer]) -> dict[str, str]:
    """Why not, for each update that is not to be merged."""
    refused = {}
    for name, own in offers.items():
        if own.member.workload.is_noise and header.has_real_data:
            refused[name] = NOISE
        elif own.offer.norm is None:
            refused[name] = own.offer.fault or NOT_FINITE
    return refused


def contributions(offers: Mapping[str, StoredOffer], usual_norm: float | None) -> dict[str, Contribution]:
    """Each is weighted by its targets."""
    targets = sum(own.offer.targets for own in offers.values())
    return {
        name: Contribution(
            offer=own.offer.id,
            tokens=own.offer.rows * own.member.workload.seq_len,
            rows=own.rows,
            norm=own.offer.norm or 0.0,
            clip=_clip(own.offer, [other.offer for other in offers.values() if other is not own], usual_norm),
            weight=own.offer.targets / max(1, targets),
        )
        for name, own in offers.items()
    }


def _clip(offer: Offer, others: list[Offer], usual_norm: float | None) -> float:
    """The factor that brings an update within the limit."""
    # An island that took more steps than another may have moved that much further. One with far fewer is no guide.
    guides = [other for other in others if 2 * other.steps >= max(1, offer.steps)]
    norms = [other.norm * max(1, offer.steps / other.steps) for other in guides if other.norm]
    # Of two updates with nothing else to go by, the smaller may as well be the odd one.
    if not offer.norm or not norms or (len(norms) == 1 and not usual_norm):
        return 1.0
    return min(1.0, CLIP * max(statistics.median_high(norms), usual_norm or 0) / offer.norm)


def largest_unclipped(merged: Mapping[str, Contribution]) -> float:
    return max((own.norm for own in merged.values() if own.clip == 1 and own.weight), default=0.0)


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
    refused = refusals(header, offers)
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
