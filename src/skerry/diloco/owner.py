"""What a run's owner can do from anywhere: turn it back, expel an island, or stop them all."""

import time
from functools import partial

from skerry.diloco import past
from skerry.diloco.log import orders
from skerry.diloco.log.effects import List
from skerry.diloco.log.header import Header
from skerry.diloco.log.reading import Reader
from skerry.diloco.log.records import Order, Record, Rollback
from skerry.diloco.transport.store import Store
from skerry.errors import InputError


def roll_back(store: Store, step: int) -> tuple[Header, Header]:
    """Returns the run's headers before and after."""
    run = store.run()
    # The first record fixes the run's settings, and changes no weight.
    records = max(1, past.state_of_step(store, run, step).records)
    target = store.run_steps(Reader().header_after(run, records))
    replaced = []

    def plan(last: Record) -> Record:
        header = last.after
        if target is None or (header.descends_from(records) and header.tokens == target.tokens):
            raise InputError(f"the run has merged nothing since step {header.step}, so there is nothing to undo.")
        replaced.append(header)
        # One rollback straight after another gives up nothing that the first one's undoing would not bring back.
        earlier = store.run_steps(Reader().header_after(run, header.given_up)) if header.given_up else None
        is_kept = earlier and isinstance(last.change, Rollback) and earlier.descends_from(last.change.to)
        keep = header.given_up if is_kept else header.records
        return orders.plan_rollback(last, target, Rollback(records, target.step, by_owner=True), time.time(), keep)

    after = store.run_steps(orders.append(Reader(), run, plan)).after
    return replaced[-1], after


def expel(store: Store, island: str, undo: bool) -> None:
    run = store.run()
    expelled = past.latest_header(store, run).expelled
    heartbeats = store.run_steps(Reader().insist(List(run.keys.heartbeats)))
    if undo and island not in expelled:
        raise InputError(f"{island!r} is not expelled. Those that are: {', '.join(expelled) or 'none'}.")
    if not undo and run.keys.heartbeat(island) not in heartbeats:
        raise InputError(f"no island called {island!r} has been in this run. `skerry status` lists their names.")
    order = Order("admit" if undo else "expel", island)
    store.run_steps(orders.append(Reader(), run, partial(orders.plan_order, order=order)))


def stop(store: Store) -> bool:
    """False if the run had ended."""
    run = store.run()
    if past.latest_header(store, run).done:
        return False
    store.run_steps(orders.append(Reader(), run, partial(orders.plan_order, order=Order("stop"))))
    return True
