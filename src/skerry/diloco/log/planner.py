"""From a header and what the islands offer to the next record."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from skerry import ranges
from skerry.diloco.log import defaults, length, shares, snapshots, weighing
from skerry.diloco.log.admission import Wish
from skerry.diloco.log.defaults import Company, ModelSize
from skerry.diloco.log.header import Contribution, Header, Ledger, LedgerLine, Participant
from skerry.diloco.log.records import Join, Member, Merge, Offer, OuterStep, Record, Run, Shares, StoredOffer
from skerry.hashing import digest
from skerry.optim.schedule import lr_at


def plan_join(
    run: Run, header: Header, last: Record | None, others: list[Member], me: Member, wish: Wish, size: ModelSize
) -> Record:
    """It shortens no lease, as the others may have trained on all of theirs."""
    members = sorted([*others, me], key=lambda member: member.name)
    after = replace(
        header,
        settings=header.settings | ({} if last else run.settings) | wish.settings,
        has_real_data=header.has_real_data or me.workload.is_noise is False,
        is_encrypted=wish.has_secret,
    )
    after = length.with_pool(after, me, wish.pool)
    begun = length.held(header)
    reached = header.due(header.merges) + header.in_force.delay if header.founded else 0

    keeps_round = header.founded  # The others learn of this record only at the round's next merge.
    is_first_merge = header.merges == run.origin.merges
    if last and is_first_merge and all(own.min_islands > len(last.members) for own in last.members):
        # No one has begun in this log. With the rows dealt afresh, it does not matter who came first.
        begun = length.held(run.origin)
        after = replace(after, leases=after.leases.renewed(length.as_demands(run.origin, begun)))
        reached = reached if any(begun.values()) else 0
        keeps_round = run.origin.founded

    after = _next_header(after, members, min(reached, header.steps), size, keeps_round)
    leases = after.leases.renewed(length.demands(after, members, begun))
    after = replace(after, leases=leases, strides=length.strides_of(members))
    return Record(header.digest, Join(me.name), after, members, last.uploaded if last else 0)


def plan_merge(run: Run, header: Header, last: Record, offers: Mapping[str, StoredOffer], size: ModelSize) -> Record:
    """Members with no offer are out, and their rows are dealt again."""
    offers = dict(sorted(offers.items()))
    members = [own.member for own in offers.values()]
    staying = [own.member for own in offers.values() if not own.is_last]
    refused, clips, usual_norm = weighing.weigh(header, offers)
    taken = {name: own for name, own in offers.items() if name not in refused}
    # Steps count only if someone's training is merged. Without any, all go on from where the run stood.
    if length.steps_left(header, members) and not any(own.offer.steps for own in taken.values()):
        taken = {}
    fragment = header.merges % header.fragments
    contributions = weighing.contributions(taken, clips)

    taken_offers = [own.offer for own in taken.values()]
    after = _with_progress(header, taken_offers, contributions, members)
    reached = max((offer.lands_at for offer in taken_offers), default=0)
    after = _next_header(after, members, reached, size, keeps_round=False)
    if after.steps > after.step:  # The next merge has all its steps, even if this one came early or the round changes.
        after = replace(after, first_step=after.first_step + after.step - after.scheduled(header.merges))
    ledger = _with_merge(header.ledger, members, contributions, refused)
    ends_round = after.done or after.round_of(after.merges) != header.round_of(header.merges)
    held = length.held(after)
    begun = {
        name: min(held.get(name, 0), max(0, own.offer.lands_at - own.offer.step) * own.member.workload.batch)
        for name, own in taken.items()
        if not own.is_last
    }
    after = replace(
        after,
        record_id=digest(after.record_id, [own.offer.id for own in offers.values()])[:16],
        merged_time=max(header.merged_time, *(own.offer.time for own in offers.values())),
        sound=weighing.latest_sound(header, taken) if taken else header.sound,
        usual_norms=header.usual_norms | ({fragment: usual_norm} if usual_norm and taken else {}),
        leases=after.leases.renewed(length.demands(after, staying, begun)),
        strides=length.strides_of(staying),
        ledger={} if ends_round else ledger,
    )

    updates = {name: offers[name].update for name, own in contributions.items() if own.weight}
    uploaded = last.uploaded + sum(update.bytes for update in updates.values())
    dealt = None
    if (mean_codec := header.in_force.mean_codec) and updates:
        names = [member.name for member in staying or members]
        dealt = Shares(mean_codec, shares.deal(size.lanes, header, names))
    merge = Merge(
        fragment=fragment,
        outer_step=_outer_step(header, after, taken_offers),
        contributions=contributions,
        updates=updates,
        shares=dealt,
        ended_round=ledger if ends_round else None,
        snapshot=snapshots.is_due(run, last.uploaded, uploaded),
        news={name: own.news for name, own in offers.items()},
        refused=refused,
        bases=sorted({own.base for own in offers.values()}),
    )
    return Record(header.digest, merge, after, staying, uploaded)


def _with_progress(
    header: Header, offers: Sequence[Offer], contributions: Mapping[str, Contribution], members: Sequence[Member]
) -> Header:
    """With the steps, tokens and rows of a merge."""
    tokens = sum(own.tokens for own in contributions.values())
    step = max([header.step, *(offer.step for offer in offers)])
    if not offers and not length.steps_left(header, members):
        step = header.steps
    # The other fragments have yet to be merged with these rows, even if that is at the same step.
    merged_at = [min(at, step - 1) if tokens else at for at in header.merged_at]
    fragment = header.merges % header.fragments
    merged_at[fragment] = step
    span = _span_of(offers)
    return replace(
        header,
        tokens=header.tokens + tokens,
        leases=header.leases.struck_off({name: ranges.count(own.rows) for name, own in contributions.items()}),
        merges=header.merges + 1,
        merged_at=merged_at,
        spans=header.spans | ({fragment: span} if span else {}),
    )


def _span_of(offers: Sequence[Offer]) -> int:
    """The steps that were really taken. An island that is hurried counts more."""
    return max((offer.steps for offer in offers), default=0)


def _next_header(header: Header, members: Sequence[Member], reached: int, size: ModelSize, keeps_round: bool) -> Header:
    """With what every island's record changes."""
    header = length.estimated(header, members, reached)
    company = Company(
        speeds=[member.speed for member in members],
        tokens_a_step=length.tokens_a_step(members),
        step_seconds=length.pace(members),
        use_muon=all(member.uses_muon for member in members),
        some_pace=any(member.paces for member in members),
    )
    keeps_round |= header.founded and header.steps <= header.step
    chosen = defaults.choose(header.merging, size, header.steps, company, header.chosen, keeps_round)
    return replace(
        header,
        merged_at=header.merged_at or [header.step] * chosen.fragments,
        records=header.records + 1,
        record_id=digest(header.record_id, [member.id for member in members])[:16],
        chosen=chosen,
    )


def _with_merge(
    ledger: Ledger, members: Sequence[Member], contributions: Mapping[str, Contribution], refused: Mapping[str, str]
) -> Ledger:
    added = dict(ledger)
    for member in members:
        _, before, left_out = ledger.get(member.name, (None, None, None))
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
        added[member.name] = LedgerLine(island, now or before, refused.get(member.name, left_out))
    return added


def _outer_step(before: Header, after: Header, offers: Sequence[Offer]) -> OuterStep:
    given = after.merging
    chosen = after.in_force
    lr = lr_at(
        chosen.outer_lr,
        given.outer_end_lr,
        before.round_of(before.merges) - 1,
        after.round_at(after.steps),
        given.outer_warmup_rounds,
        given.outer_decay_rounds,
        given.outer_decay,
    )
    fragment = before.merges % before.fragments
    steps_ratio = _span_of(offers) / before.spans.get(fragment, before.in_force.inner_steps)
    return OuterStep(
        kind=given.outer,
        lr=lr,
        embedding_scale=chosen.outer_embedding_scale,
        vector_scale=defaults.vector_scale(given, chosen),
        momentum=chosen.outer_momentum,
        beta2=given.outer_beta2,
        weight_decay=given.outer_weight_decay,
        rescale=defaults.rescale(given, offers, steps_ratio),
    )
