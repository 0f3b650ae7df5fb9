"""One rank's entry. Under Skerry's own launcher a rank runs this as its main module."""

import json
import logging
import os
import re
import sys
import traceback
from pathlib import Path
from typing import NoReturn

from skerry.config import Config, load_config
from skerry.errors import EXIT_BAD_INPUT, EXIT_FAILED, InputError, RunError
from skerry.launch.placement import Placement, find_placement
from skerry.launch.watch import EXIT_INTERRUPTED, Watch, stop_signals

_PEER_GONE = re.compile(r"Connection (closed|reset)|Broken pipe|remote process exited|Socket closed|Failed to recv")


def run_rank(config: Config, place: Placement, note: Path | None, watch: Watch) -> int:
    with stop_signals(watch.stop, lambda: os._exit(EXIT_INTERRUPTED)):
        from skerry.parallel.rendezvous import meet
        from skerry.parallel.world import open_world
        from skerry.training.loop import run

        store, local_rank, local_size = None, 0, 1
        if place.size > 1:
            store, local_rank, local_size = meet(
                place.rank, place.size, note, place.one_machine, config.parallel.timeout
            )
        with open_world(config, place.rank, place.size, local_rank, local_size, store) as world:
            return run(config, world, watch)


def _bind(local_rank: int, local_size: int) -> None:
    """Gives each of a machine's ranks its own cores, with their sibling threads."""

    def core(cpu: int) -> int:
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        return int(re.split("[,-]", siblings.read_text())[0]) if siblings.exists() else cpu

    if hasattr(os, "sched_getaffinity"):
        cpus = sorted(os.sched_getaffinity(0), key=core)
        if each := len(cpus) // local_size:
            os.sched_setaffinity(0, cpus[local_rank * each : (local_rank + 1) * each])
            os.environ.setdefault("OMP_NUM_THREADS", str(len({core(cpu) for cpu in os.sched_getaffinity(0)})))


def main(control: Path, *given: str) -> NoReturn:
    """One rank under Skerry's own launcher. It leaves its error for the launcher, which shows the first real one."""
    notes = json.loads((control / "notes.json").read_text())
    os.chdir(notes["cwd"])
    watch, status = Watch(None, notes.get("failed_at")), EXIT_FAILED
    if given:
        rank, size, local_size = map(int, given)
        place: Placement | None = Placement("", rank, size, size == local_size, "")
        if notes.get("bind"):
            _bind(rank % local_size, local_size)
    else:
        place = find_placement()
    assert place, "the launcher gave this process no rank"
    watch.report_to(control, place.rank, 0.2 if place.size <= 16 else 3.0, not notes["direct"])
    try:
        status = run_rank(load_config(control / "config.toml"), place, control / "meet.json", watch)
        watch.finish(status)
    except (InputError, RunError) as error:
        status = EXIT_BAD_INPUT if isinstance(error, InputError) else EXIT_FAILED
        watch.finish(status, str(error))
    except BaseException as error:
        watch.finish(status, traceback.format_exc().rstrip(), bool(_PEER_GONE.search(str(error))))
    logging.shutdown()
    sys.stdout.flush()
    # mpiexec takes any other status for a crash, and a failed rank's destructors would wait for its peers.
    os._exit(status if notes["direct"] or status in (EXIT_FAILED, EXIT_BAD_INPUT) else 0)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
