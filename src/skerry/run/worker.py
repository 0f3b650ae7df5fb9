"""One rank's entry. Under Skerry's own launcher a rank runs this as its main module."""

import logging
import os
import re
import sys
import traceback
from pathlib import Path
from typing import NoReturn

from skerry.config import Config, load_config
from skerry.errors import EXIT_BAD_INPUT, EXIT_FAILED, AtFault, InputError, RunError, StartOver
from skerry.launch.control import ControlFolder, Notes
from skerry.launch.placement import Placement, find_placement
from skerry.launch.watch import Watch, stop_signals

_PEER_GONE = re.compile(r"Connection (closed|reset)|Broken pipe|remote process exited|Socket closed|Failed to recv")


def run_rank(config: Config, place: Placement, note: Path | None, watch: Watch) -> int:
    """Returns the exit status. The ranks find each other through the file `note`, or else by MASTER_ADDR."""
    with stop_signals(watch.stop, watch.quit):
        # Importing torch takes seconds, so the handlers go in first.
        from skerry.parallel.rendezvous import meet
        from skerry.parallel.world import open_world
        from skerry.run.loop import run

        rendezvous = None
        local_rank = 0
        local_size = 1
        if place.size > 1:
            rendezvous, local_rank, local_size = meet(
                place.rank, place.size, note, place.one_machine, config.parallel.timeout
            )
        with open_world(config, place.rank, place.size, local_rank, local_size, rendezvous) as world:
            return run(config, world, watch)


def _bind(local_rank: int, local_size: int) -> None:
    """Gives each of a machine's ranks its own cores, with their sibling threads."""

    def core(cpu: int) -> int:
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        return int(re.split("[,-]", siblings.read_text())[0]) if siblings.exists() else cpu

    if not hasattr(os, "sched_getaffinity"):
        return
    cpus = sorted(os.sched_getaffinity(0), key=core)
    each = len(cpus) // local_size
    if not each:
        return
    os.sched_setaffinity(0, cpus[local_rank * each : (local_rank + 1) * each])
    own_cores = {core(cpu) for cpu in os.sched_getaffinity(0)}
    os.environ.setdefault("OMP_NUM_THREADS", str(len(own_cores)))


def _take_place(given: tuple[str, ...], notes: Notes) -> Placement:
    """`given` is the rank, the size and the ranks on this machine. Without it, srun or mpiexec says."""
    if not given:
        # PALS does not tell a rank the size, and the node file has the spares too.
        place = find_placement({**os.environ, "PALS_WORLD_SIZE": str(notes["size"])})
        assert place, "the launcher gave this process no rank"
        return place
    rank, size, local_size = map(int, given)
    if notes.get("bind"):
        _bind(rank % local_size, local_size)
    return Placement(launcher="", rank=rank, size=size, one_machine=size == local_size, job="")


def main(folder: Path, *given: str) -> NoReturn:
    """One rank under Skerry's own launcher. It leaves its error for the launcher, which shows the first real one."""
    control = ControlFolder(folder)
    notes = control.read_notes()
    os.chdir(notes["cwd"])
    watch = Watch(minutes=None, failed_at=notes.get("failed_at"))  # The launcher keeps the time limit.
    place = _take_place(given, notes)
    interval = 0.2 if place.size <= 16 else 3.0  # Many ranks would crowd a shared file system.
    watch.report_to(control, place.rank, interval, remote=not notes["direct"])
    status = EXIT_FAILED
    try:
        status = run_rank(load_config(control.config), place, control.rendezvous, watch)
        watch.finish(status)
    except (InputError, RunError) as error:
        status = EXIT_BAD_INPUT if isinstance(error, InputError) else EXIT_FAILED
        watch.finish(status, str(error), starts_over=isinstance(error, StartOver), is_final=isinstance(error, AtFault))
    except BaseException as error:
        peer_gone = bool(_PEER_GONE.search(str(error)))
        watch.finish(status, traceback.format_exc().rstrip(), secondary=peer_gone)
    logging.shutdown()
    sys.stdout.flush()
    if not notes["direct"] and status not in (EXIT_FAILED, EXIT_BAD_INPUT):
        status = 0  # mpiexec takes any other status for a crash. The launcher reads the real one in the record.
    os._exit(status)  # A failed rank's destructors would wait for its peers.


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
