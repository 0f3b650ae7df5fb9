"""How long a run is, and how many rows each island may take.

A length in epochs or tokens is a budget of merged rows, and no more than is left of it is ever leased. The length in
steps is then an estimate, which every record makes again.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast

from skerry import ranges
from skerry.arithmetic import ceil_div
from skerry.diloco.log.header import Header, Pool
from skerry.diloco.log.leases import Demand
from skerry.diloco.log.records import Member

_PACING_SLACK = 1.1
"""An island is not paced unless it is this many times slower than the fastest."""
_MINOR_BATCH = 0.25
"""Of the median one."""
_STRETCHED_BELOW = 0.8
"""Data that would last for less than this part of the run is spread out over it."""
_NAMES_A_POOL = 8


def _limit(header: Header, key: str) -> float:
    return cast(float, header.settings.get(key)) or math.inf


def _tokens_left(header: Header) -> float:
    return max(0, _limit(header, "run.tokens") - header.tokens)


def _rows_left(header: Header, data: str) -> float:
    epochs = _limit(header, "run.epochs")
    rows_per_epoch = header.pools.get(data, Pool()).rows_per_epoch
    if epochs == math.inf or not rows_per_epoch:
        return math.inf
    return max(0, math.ceil(epochs * rows_per_epoch) - header.leases.merged(data))


def unread(header: Header) -> dict[str, Pool]:
    """The data that has yet to be read for the epochs asked, unless another of its lengths has ended the run."""
    if header.step >= _limit(header, "run.steps") or not _tokens_left(header):
        return {}
    return {data: pool for data, pool in header.wanted_pools.items() if 0 < _rows_left(header, data) < math.inf}


def pace_setters(members: Sequence[Member]) -> list[Member]:
    """Not those with a far smaller batch. Their quick steps would use up the run's, and leave the others few."""
    batches = [own.workload.batch * own.workload.seq_len for own in members]
    minor = _MINOR_BATCH * statistics.median_high(batches or [0])
    return [own for own, batch in zip(members, batches, strict=True) if batch > minor]


def pace(members: Sequence[Member]) -> float | None:
    """The seconds of one of the run's steps, once they have been timed."""
    return min((own.speed.step_seconds for own in pace_setters(members) if own.speed.step_seconds), default=None)


def _stride(step_seconds: float | None, pace: float | None) -> float:
    slower = step_seconds / pace if step_seconds and pace else 1
    return slower if slower > _PACING_SLACK else 1


def strides_of(members: Sequence[Member]) -> dict[str, float]:
    """How many of the run's steps one of each island's stands for. For the fastest that is always 1."""
    seconds = pace(members)
    return {own.name: _stride(own.speed.step_seconds, seconds) if own.paces else 1 for own in members}


def tokens_a_step(members: Sequence[Member]) -> list[float]:
    """What each trains on in one of the run's steps."""
    strides = strides_of(members)
    return [own.workload.batch * own.workload.seq_len / strides[own.name] for own in members]


def _steps_to_read(header: Header, members: Sequence[Member]) -> dict[str, float]:
    """By the fingerprint of each data order that these members have, and that has a budget."""
    strides = strides_of(members)
    rows_a_step: dict[str, float] = {}
    for member in members:
        data = member.workload.data
        rows_a_step[data] = rows_a_step.get(data, 0) + member.workload.batch / strides[member.name]
    steps = {data: _rows_left(header, data) / rate for data, rate in rows_a_step.items()}
    return {data: own for data, own in steps.items() if own < math.inf}


def steps_left(header: Header, members: Sequence[Member]) -> int:
    """Until these members have done all that they can."""
    left = min(
        _limit(header, "run.steps") - header.step,
        _tokens_left(header) / sum(tokens_a_step(members)),
        max(_steps_to_read(header, members).values(), default=math.inf),
    )
    # Members from before the run had pools give no estimate.
    return max(0, math.ceil(left if left < math.inf else header.steps - header.step))


def estimated(header: Header, members: Sequence[Member], reached: int) -> Header:
    """With its length in steps. That is not below a step which some island may have `reached` before it is told."""
    soonest = int(min(reached, _limit(header, "run.steps")))
    return replace(header, steps=max(header.step + steps_left(header, members), soonest))


def _wanted_steps(header: Header, members: Sequence[Member]) -> dict[str, int]:
    """A lease lasts until the next one can be known: a round, and a round's delay."""
    left = header.steps - header.step
    to_read = _steps_to_read(header, members)
    wanted = {}
    for member in members:
        wanted[member.name] = min(2 * header.in_force.inner_steps, left)
        part = to_read.get(member.workload.data, math.inf) / max(1, left)
        if len(to_read) > 1 and part < _STRETCHED_BELOW:
            wanted[member.name] = math.ceil(part * (header.due(header.merges) - header.step))
    return wanted


def demands(header: Header, members: Sequence[Member], begun: Mapping[str, int]) -> dict[str, Demand]:
    """The next leases, in whole batches. `begun` has the rows of each present one that may have been trained on."""
    names = {member.name for member in members}
    kept = as_demands(header, begun)
    others = {name: own for name, own in kept.items() if name not in names}
    rows_left = {member.workload.data: _rows_left(header, member.workload.data) for member in members}
    tokens_left = _tokens_left(header)
    for data, size in others.values():
        rows_left[data] = rows_left.get(data, 0) - size
    steps = dict.fromkeys(names, 0)

    def give(member: Member, count: int) -> None:
        nonlocal tokens_left
        work = member.workload
        steps[member.name] += count
        rows_left[work.data] -= count * work.batch
        tokens_left -= count * work.batch * work.seq_len

    for member in members:
        if (own := kept.get(member.name)) and own.data == member.workload.data:
            give(member, ceil_div(own.size, member.workload.batch))

    # Each further step goes to the island that would take it first, so that all run out together.
    wanted = _wanted_steps(header, members)
    strides = strides_of(members)
    turns = [(step * strides[own.name], own) for own in members for step in range(steps[own.name], wanted[own.name])]
    for _, member in sorted(turns, key=lambda turn: (turn[0], turn[1].name)):
        if tokens_left > 0 and rows_left[member.workload.data] > 0:
            give(member, 1)
    return others | {own.name: Demand(own.workload.data, steps[own.name] * own.workload.batch) for own in members}


def held(header: Header) -> dict[str, int]:
    """The size of each island's lease."""
    return {name: ranges.count(lease.rows) for name, lease in header.leases.by_island.items()}


def as_demands(header: Header, sizes: Mapping[str, int]) -> dict[str, Demand]:
    """For the present leases of these islands to be kept, at these sizes."""
    return {name: Demand(own.data, sizes[name]) for name, own in header.leases.by_island.items() if name in sizes}


def _without_island(pools: Mapping[str, Pool], island: str) -> dict[str, Pool]:
    """Data that only this island had is no longer the run's."""
    left = {data: [name for name in pool.islands if name != island] for data, pool in pools.items()}
    return {data: replace(pools[data], islands=names) for data, names in left.items() if names}


def with_pool(header: Header, me: Member, own: Pool) -> Header:
    """Notes the data that an island joins with. If that is its earlier mix changed, each source goes on."""
    data = me.workload.data
    leases = header.leases
    pool = header.pools.get(data)
    if pool is None:
        pool = own
        position = own.mix.start if own.mix else 0
        for before, earlier in header.pools.items():
            if me.name in earlier.islands and earlier.mix and own.mix:
                dealt = ranges.without([(0, leases.cursors.get(before, 0))], leases.unmerged(before))
                mix = earlier.mix.followed_by(own.mix, dealt[-1][1] if dealt else 0)
                pool = replace(own, mix=mix or own.mix)
                position = mix.start if mix else position
        if position and all(lease.data != data for lease in leases.by_island.values()):
            leases = leases.starting_at(data, max(position, leases.cursors.get(data, 0)))
    names = [name for name in pool.islands if name != me.name][1 - _NAMES_A_POOL :]
    pools = _without_island(header.pools, me.name) | {data: replace(pool, islands=[*names, me.name])}
    return replace(header, pools=pools, leases=leases)
