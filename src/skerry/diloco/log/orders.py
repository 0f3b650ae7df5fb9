"""The records that take no tensors to write: a rollback, and the owner's word to stop or to expel."""

from collections.abc import Callable
from dataclasses import replace

from skerry.diloco.log import length
from skerry.diloco.log.effects import Create, Pause, Steps
from skerry.diloco.log.header import Header
from skerry.diloco.log.reading import Reader, pause_after
from skerry.diloco.log.records import Member, Order, Record, Rollback, Run
from skerry.errors import InputError
from skerry.hashing import digest

_A_MOMENT = 0.001
"""Seconds. A rollback counts as later than every merge that it undoes, whatever the clocks say."""


def _following(last: Record, change: Rollback | Order, after: Header, members: list[Member]) -> Record:
    record_id = digest(last.after.record_id, repr(change))[:16]
    after = replace(after, records=last.after.records + 1, record_id=record_id)
    return Record("", change, after, members, last.uploaded)


def plan_rollback(last: Record, target: Header, rollback: Rollback, now: float, keep: int | None = None) -> Record:
    """Merges go on being counted, so that no object's key is used twice. The settings that were given stay.

    `keep` is the state for the store to hold on to, so that the owner can undo this.
    """
    header = last.after
    skipped_rounds = (header.merges - target.merges) // target.fragments + 1
    after = replace(
        header,
        tokens=target.tokens,
        leases=target.leases.renewed({}),
        pools=target.pools,
        first_step=target.first_step - skipped_rounds * target.in_force.inner_steps,
        first_round=target.first_round - skipped_rounds,
        merges=target.merges + skipped_rounds * target.fragments,
        merged_at=target.merged_at,
        spans=target.spans,
        chosen=target.chosen,
        steps=max(header.steps, target.steps),
        ledger=target.ledger,
        usual_norms=target.usual_norms,
        merged_time=target.merged_time,
        rolled_back_at=max(now, header.merged_time + _A_MOMENT),
        abandoned=[*target.abandoned, (target.records, header.records)],
        sound=header.records + 1,
        given_up=keep or header.given_up,
    )
    return _following(last, rollback, after, members=[])


def plan_order(last: Record, order: Order) -> Record:
    header = last.after
    members = last.members
    if order.kind == "stop":
        return _following(last, order, replace(header, stops=header.stops + 1), members)
    assert order.island
    header = replace(header, expelled=[name for name in header.expelled if name != order.island])
    if order.kind == "expel":
        others = {name: size for name, size in length.held(header).items() if name != order.island}
        header = replace(
            header,
            expelled=[*header.expelled, order.island],
            leases=header.leases.renewed(length.as_demands(header, others)),
        )
        members = [member for member in members if member.name != order.island]
    return _following(last, order, header, members)


def append(reader: Reader, run: Run, plan: Callable[[Record], Record]) -> Steps[Record]:
    """Puts a record at the log's end, which islands may be moving meanwhile. `plan` is given the last one."""
    while True:
        last = yield from reader.last_record(run)
        if last is None:
            raise InputError("no island has joined the run yet, so there is nothing to do.")
        record = plan(last)
        if (yield from reader.insist(Create(run.keys.record(record.number), record))):
            return record
        there = yield from reader.record(run, record.number)  # The answer to its own request may have been lost.
        if there and there.after.record_id == record.after.record_id:
            return record
        if there is None:
            yield Pause(pause_after(1))
