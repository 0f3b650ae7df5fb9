"""From a header and what the islands offer to the next record."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

from skerry import ranges
from skerry.arithmetic import ceil_div
from skerry.config.changes import LENGTH
from skerry.config.diloco import DilocoConfig
from skerry.diloco.log import defaults, shares, snapshots
from skerry.diloco.log.header import Chosen, Contribution, Header, Ledger, LedgerLine, Participant
from skerry.diloco.log.leases import Demand, lease_size
from skerry.diloco.log.records import Join, Member, Merge, Offer, OuterStep, Record, Run, Shares, StoredOffer
from skerry.diloco.log.settings import Settings, merging_of
from skerry.hashing import digest
from skerry.optim.schedule import lr_at

CLIP = 4.0
"""An update may be this many times the size of the others' median."""
_TRIPS = 10
"""The requests of a merge that have to wait for each other."""
_TRIPS_FOR_SHARES = 5
_HURRY_SECONDS = 1.0
"""Until steps have been timed, a slow island learns that a merge is due only by polling."""


class ModelSize(NamedTuple):
    """What the planner has to know of the model."""

    layers: int
    lanes: list[shares.LaneSize]
    update_bytes: Mapping[str, int]
    """By codec."""
    state_bytes: int


def plan_join(
    run: Run, header: Header, last: Record | None, others: list[Member], me: Member, given: Settings, size: ModelSize
) -> Record:
    """`given` are the settings of the island that joins."""
    settings = header.settings | ({} if last else run.settings) | given
    members = sorted([*others, me], key=lambda member: member.name)
    leases = header.leases
    no_one_has_begun = last and not header.merges and all(own.min_islands > len(last.members) for own in last.members)
    if no_one_has_begun and not run.origin.founded:  # With the rows dealt afresh, it does not matter who came first.
        leases = leases.renewed({}, {})

    after = _next_header(header, settings, members, header.step, 0, size)
    held = {name: Demand(lease.data, ranges.count(lease.rows)) for name, lease in leases.by_island.items()}
    after = replace(after, leases=leases.renewed({}, held | _demands(after, members)))
    return Record(header.digest, Join(me.name), after, members, last.uploaded if last else 0)


def plan_merge(run: Run, header: Header, last: Record, offers: Mapping[str, StoredOffer], size: ModelSize) -> Record:
    """Members with no offer are out, and their rows are dealt again."""
    offers = dict(sorted(offers.items()))
    members = [own.member for own in offers.values()]
    staying = [own.member for own in offers.values() if not own.is_last]
    contributions = _contributions(offers)
    step = max(header.step, *(own.offer.step for own in offers.values()))
    new_tokens = sum(own.tokens for own in contributions.values())
    fragment = header.merges % header.fragments

    after = _next_header(header, header.settings, members, step, new_tokens, size)
    after = replace(
        after,
        record_id=digest(after.record_id, [own.offer.id for own in offers.values()])[:16],
        merges=header.merges + 1,
        merged_at=[step if number == fragment else at for number, at in enumerate(header.merged_at)],
        empty_merges=0 if contributions else header.empty_merges + 1,
        merged_time=max(header.merged_time, *(own.offer.time for own in offers.values())),
    )
    used = {name: ranges.count(own.rows) for name, own in contributions.items()}
    ledger = _with_merge(header.ledger, members, contributions)
    ends_round = after.done or after.round_of(after.merges) != header.round_of(header.merges)
    after = replace(
        after, leases=header.leases.renewed(used, _demands(after, staying)), ledger={} if ends_round else ledger
    )

    updates = {name: offers[name].update for name, own in contributions.items() if own.weight}
    uploaded = last.uploaded + sum(update.bytes for update in updates.values())
    dealt = None
    if (mean_codec := header.in_force.mean_codec) and updates:
        names = [member.name for member in staying or members]
        dealt = Shares(mean_codec, shares.deal(size.lanes, header, names))
    merge = Merge(
        fragment=fragment,
        outer_step=_outer_step(header, after, [own.offer for own in offers.values()]),
        contributions=contributions,
        left_out=[name for name in offers if name not in contributions],
        updates=updates,
        shares=dealt,
        ended_round=ledger if ends_round else None,
        snapshot=snapshots.is_due(run, last.uploaded, uploaded),
        news={name: own.news for name, own in offers.items()},
    )
    return Record(header.digest, merge, after, staying, uploaded)


def _next_header(
    header: Header, settings: Settings, members: Sequence[Member], step: int, new_tokens: int, size: ModelSize
) -> Header:
    """With what every record changes."""
    steps = _length(header, settings, members, step, new_tokens)
    chosen = _choose(header, merging_of(settings), members, size, steps)
    return replace(
        header,
        tokens=header.tokens + new_tokens,
        merged_at=header.merged_at or [step] * chosen.fragments,
        steps=steps,
        records=header.records + 1,
        record_id=digest(header.record_id, [member.id for member in members])[:16],
        settings=settings,
        chosen=chosen,
    )


def _demands(after: Header, members: Sequence[Member]) -> dict[str, Demand]:
    inner_steps = after.merging.inner_steps
    steps_left = after.steps - after.step
    return {
        member.name: Demand(member.workload.data, lease_size(inner_steps, steps_left, member.workload.batch))
        for member in members
    }


def _with_merge(ledger: Ledger, members: Sequence[Member], contributions: dict[str, Contribution]) -> Ledger:
    added = dict(ledger)
    for member in members:
        before = ledger[member.name].contributed if member.name in ledger else None
        now = contributions.get(member.name)
        if before and now:
            now = replace(
                now,
                tokens=before.tokens + now.tokens,
                rows=before.rows + now.rows,
                norm=math.hypot(before.norm, now.norm),
                clip=now.clip if now.clip < 1 else before.clip,
            )
        work = member.workload
        island = Participant(member.speed.ranks, work.batch, work.seq_len, work.data, member.speed.step_seconds)
        added[member.name] = LedgerLine(island, now or before)
    return added


def _contributions(offers: Mapping[str, StoredOffer]) -> dict[str, Contribution]:
    """Of each update that is finite, weighted by its targets."""
    finite = {name: own for name, own in offers.items() if own.offer.norm is not None}
    targets = sum(own.offer.targets for own in finite.values())
    return {
        name: Contribution(
            offer=own.offer.id,
            tokens=own.offer.rows * own.member.workload.seq_len,
            rows=own.rows,
            norm=own.offer.norm or 0.0,
            clip=_clip(own.offer, [other.offer for other in finite.values() if other is not own]),
            weight=own.offer.targets / max(1, targets),
        )
        for name, own in finite.items()
    }


def _clip(offer: Offer, others: list[Offer]) -> float:
    """The factor that brings an update within CLIP times the others' median."""
    # An island that took more steps than another may have moved that much further. One with far fewer is no guide.
    guides = [other for other in others if 2 * other.steps >= max(1, offer.steps)]
    norms = sorted(other.norm * max(1, offer.steps / other.steps) for other in guides if other.norm)
    if not norms or not offer.norm:
        return 1.0
    median = norms[(len(norms) - 1) // 2]
    return min(1.0, CLIP * median / offer.norm)


def _length(header: Header, settings: Settings, members: Sequence[Member], step: int, new_tokens: int) -> int:
    """The run's length in steps. One set in tokens follows the members, until two rounds before its end."""
    workloads = [member.workload for member in members]
    most_steps = cast(int, settings["run.steps"]) or math.inf
    token_limit = min((own.token_limit for own in workloads if own.token_limit), default=None)
    if token_limit is None:
        return max(step, int(most_steps))

    going_on = header.founded and all(header.settings.get(key) == settings[key] for key in LENGTH)
    # Islands may already have sent the fragments up to here, so the end cannot come sooner.
    soonest = step + 2 * merging_of(settings).inner_steps
    if going_on and header.steps <= soonest:
        return header.steps

    if new_tokens and step > header.step:
        tokens_a_step = max(1, new_tokens // (step - header.step))
    else:
        tokens_a_step = sum(own.batch * own.seq_len for own in workloads)
    tokens_left = token_limit - header.tokens - new_tokens
    steps = step + max(0, ceil_div(tokens_left, tokens_a_step))
    if going_on:
        steps = max(steps, soonest)
    return int(max(step, min(most_steps, steps)))


def _choose(header: Header, given: DilocoConfig, members: Sequence[Member], size: ModelSize, steps: int) -> Chosen:
    """The fragments are fixed when the first island joins. The rest follows the members."""
    before = header.chosen
    speeds = [member.speed for member in members]
    codec = defaults.codec(given.codec, given.coarseness, given.delay_rule)
    traffic = shares.traffic(size.update_bytes, codec, max(2, len(members)))  # A lone island reckons with a second.

    up = max(1.0, min(own.link.up for own in speeds))
    down = max(1.0, min(own.link.down for own in speeds))
    busy_seconds = traffic.sent / up + traffic.received / down + max(own.merge_seconds for own in speeds)
    trips = _TRIPS + (_TRIPS_FOR_SHARES if traffic.mean_codec else 0)
    latency = trips * max(own.link.round_trip for own in speeds)
    fragments = header.fragments or defaults.fragments(given, size.layers, busy_seconds, latency)
    merge_seconds = busy_seconds / fragments + latency

    timed_steps = [own.step_seconds for own in speeds if own.step_seconds]
    step_seconds = min(timed_steps, default=before.step_s if before else None)
    if not step_seconds and len(members) > 1 and any(member.paces for member in members):
        merge_seconds += _HURRY_SECONDS
    delay = defaults.delay(given, fragments, merge_seconds, step_seconds, len(members), before.delay if before else 0)
    outer = defaults.outer(given, len(members), rounds=steps / given.inner_steps, lateness=delay / given.inner_steps)
    return Chosen(
        codec=codec,
        mean_codec=traffic.mean_codec,
        fragments=fragments,
        delay=delay,
        outer_lr=outer.lr,
        outer_momentum=outer.momentum,
        outer_embedding_scale=outer.embedding_scale,
        islands=len(members),
        exchange_s=round(merge_seconds, 3),
        step_s=step_seconds,
    )


def _outer_step(before: Header, after: Header, offers: Sequence[Offer]) -> OuterStep:
    given = after.merging
    chosen = after.in_force
    lr = lr_at(
        chosen.outer_lr,
        given.outer_end_lr,
        before.round_of(before.merges) - 1,
        before.round_at(after.steps),
        given.outer_warmup_rounds,
        given.outer_decay_rounds,
        given.outer_decay,
    )
    return OuterStep(
        kind=given.outer,
        lr=lr,
        embedding_scale=chosen.outer_embedding_scale,
        momentum=chosen.outer_momentum,
        beta2=given.outer_beta2,
        weight_decay=given.outer_weight_decay,
        rescale=defaults.rescale(given, offers),
    )
