"""Run N islands on this machine, in DIR/island-0 and so on.

The islands share out the devices or cores, and start together. If DIR holds a plain run, they go on from it.
They meet in diloco.store if that is set, or else in a temporary folder.
"""

import shutil
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from skerry.checkpoint.history.catalogue import survey
from skerry.checkpoint.history.folder import HOME, Folder
from skerry.cli.arguments import Parser, positive
from skerry.config import Config
from skerry.config.diloco import LOCAL_STORE, DilocoConfig
from skerry.errors import EXIT_BAD_INPUT, InputError
from skerry.fitting.host import check_memory
from skerry.launch.local import run_islands
from skerry.launch.watch import Caller
from skerry.parallel.mesh import mesh_of
from skerry.report.page import write_report_quietly
from skerry.run.preflight import check, gpus, ranks_here
from skerry.storage.locks import claim


def _island_config(shared: Config, number: int, ranks: Sequence[int], kind: str, devices: Sequence[int]) -> Config:
    """`shared` with one island's own name, folders, ports and devices. `ranks` has every island's count."""
    name = f"island-{number}"
    ranks_before = sum(ranks[:number])

    # Each rank takes a port of its own. With 0 it takes any free one.
    port = shared.diloco.port + ranks_before if shared.diloco.port else 0
    compute = {}
    if devices:
        own = [devices[(ranks_before + rank) % len(devices)] for rank in range(ranks[number])]
        compute["device"] = f"{kind}:{','.join(map(str, own))}"
    checkpoint = {}
    if shared.checkpoint.remote:
        checkpoint["remote"] = f"{shared.checkpoint.remote}/{name}"
    if (namesake := Path(shared.checkpoint.resume).expanduser() / name).is_dir():
        checkpoint["resume"] = str(namesake)

    return shared.replace(
        run={"dir": str(Path(shared.run.dir) / name)},
        diloco={"island": name, "port": port},
        parallel={"nproc": ranks[number]},
        compute=compute,
        checkpoint=checkpoint,
        log={"name": f"{shared.run_name}-{name}"},
    )


def _founding(config: Config) -> Config:
    """Has the islands start from a plain run in the same folder, until they have a history of their own."""
    run_dir = Path(config.run.dir)
    first_island = survey(Folder(run_dir / "island-0" / HOME))
    if config.checkpoint.resume != "auto" or first_island.lineage.head or first_island.manifests:
        return config
    plain = Folder(run_dir / HOME)
    found = survey(plain)
    living = found.living(found.lineage)
    return config.replace(checkpoint={"resume": str(plain.path(max(living)))}) if living else config


def run_local(config: Config, count: int, nprocs: Sequence[int] | None = None, caller: Caller | None = None) -> int:
    """Runs `count` islands, with `nprocs` ranks each if that is given, and returns the exit status."""
    diloco = config.diloco
    for key in ("coordinator", "island"):
        if getattr(diloco, key):
            print(f"warning: `skerry local` replaces diloco.{key} with its own.", file=sys.stderr)
    is_given = diloco.min_islands > 1 if diloco.store else "min_islands" in diloco.model_fields_set
    least = diloco.min_islands if is_given else count
    if least > count:
        raise InputError(f"diloco.min_islands = {least} would wait for ever with {count} islands. Lower it.")

    kind, devices = gpus(config)
    ranks = nprocs or [ranks_here(config, len(devices) // count)] * count
    # Islands may share a device, but one island's ranks may not.
    if devices and max(ranks) > len(devices):
        raise InputError(f"an island of {max(ranks)} ranks needs as many devices, and there are {len(devices)}.")

    own_store = Path(config.run.dir) / LOCAL_STORE
    meeting: dict[str, object] = {"min_islands": least}
    if not diloco.store:  # Its islands wait for each other, so that a run repeats exactly.
        meeting |= {"store": str(own_store), "coordinator": None, "pacing": diloco.pacing}
        meeting["coordinator_timeout"] = DilocoConfig().coordinator_timeout
    shared = _founding(config).replace(diloco=meeting)
    configs = [_island_config(shared, number, ranks, kind, devices) for number in range(len(ranks))]
    # Islands of one size would pass or fail alike, so one of each size is checked.
    by_size = dict(zip(ranks, configs, strict=True))
    for size, island in by_size.items():
        spec = check(island, size, read_data=True)
    # Each island will check for itself too, but does not know that it shares the machine.
    largest = max(ranks)
    check_memory(by_size[largest], spec, mesh_of(by_size[largest], largest), largest * count, on_cpu=not devices)

    with ExitStack() as stack:
        claim(Path(config.run.dir), "run.dir", stack)
        shutil.rmtree(own_store, ignore_errors=True)
        stack.callback(shutil.rmtree, own_store, ignore_errors=True)
        status = run_islands(configs, ranks, len(devices) or 1, caller)
    if status != EXIT_BAD_INPUT:
        write_report_quietly(Path(config.run.dir))
    return status


def main(argv: list[str]) -> int:
    parser = Parser("local", __doc__, takes_config=True)
    parser.add_argument("count", type=positive, metavar="N", help="how many islands")
    args, config = parser.parse_with_config(argv)
    return run_local(config, args.count)
