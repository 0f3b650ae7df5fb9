"""Starting an island: as one rank of another launcher's job, in this process, or as ranks that are started here."""

import os
from pathlib import Path

from skerry.config import Config
from skerry.data.sources.inputs import listing_once
from skerry.errors import EXIT_BAD_INPUT, InputError, RunError
from skerry.launch.island import Outcome, Ranks, local_commands
from skerry.launch.placement import Placement, find_placement
from skerry.launch.supervise import Policy, Supervisor
from skerry.launch.watch import Caller, Watch
from skerry.run.preflight import check, check_settings, gpus, ranks_here
from skerry.run.worker import run_rank


def status_of(outcome: Outcome) -> int:
    if outcome.error:
        raise (InputError if outcome.status == EXIT_BAD_INPUT else RunError)(outcome.error)
    return outcome.status


def train_island(config: Config, caller: Caller | None = None) -> int:
    """Returns the exit status."""
    watch = Watch(config.run.time_limit, caller=caller)
    place = find_placement()
    if place and (place.size > 1 or place.launcher == "torchrun"):
        check_settings(config, place.size)  # Rank 0 does the rest for all.
        has_address = os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT")
        note = None if has_address else Path(config.run.dir) / f".meet-{place.job}.json"
        return run_rank(config, place, note, watch)

    _, devices = gpus(config)
    ranks = ranks_here(config, len(devices))
    with listing_once():
        check(config, ranks, read_data=ranks > 1)
        if ranks == 1:
            return run_rank(config, Placement("", 0, 1, True, ""), None, watch)
    policy = Policy(retries=0, minutes=config.run.time_limit, caller=caller)

    def start(hosts: list[str], failed_at: float | None) -> Ranks:
        return Ranks(config, local_commands(ranks), ranks, direct=True, failed_at=failed_at)

    return status_of(Supervisor(start, policy, config.run.dir).run())
