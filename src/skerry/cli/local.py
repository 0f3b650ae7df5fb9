"""Run a coordinator and N islands on this machine, in DIR/island-0 and so on.

The islands share out the devices or cores, and start together.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

from skerry.cli.arguments import Parser, positive
from skerry.config import Config
from skerry.errors import EXIT_BAD_INPUT, InputError


def run_local(config: Config, count: int, nprocs: Sequence[int] | None = None) -> int:
    from skerry.launch.local import free_address, run_islands
    from skerry.training.preflight import check, gpus, ranks_here

    diloco, checkpoint = config.diloco, config.checkpoint
    for key in ("coordinator", "island"):
        if getattr(diloco, key):
            print(f"warning: `skerry local` replaces diloco.{key} with its own.", file=sys.stderr)
    least = diloco.min_islands if "min_islands" in diloco.model_fields_set else count
    if least > count:
        raise InputError(f"diloco.min_islands = {least} would wait for ever with {count} islands. Lower it.")
    kind, devices = gpus(config)
    ranks = nprocs or [ranks_here(config, len(devices) // count)] * count
    # Islands may share a device, but one island's ranks may not.
    if devices and max(ranks) > len(devices):
        raise InputError(f"an island of {max(ranks)} ranks needs as many devices, and there are {len(devices)}.")
    address, configs = free_address(), []
    for number, size in enumerate(ranks):
        name, first = f"island-{number}", sum(ranks[:number])
        own = ",".join(str(devices[(first + rank) % len(devices)]) for rank in range(size)) if devices else None
        named = config.log.name or Path(config.run.dir).resolve().name
        island = config.replace(
            run={"dir": str(Path(config.run.dir) / name)},
            diloco={
                "coordinator": address,
                "island": name,
                "min_islands": least,
                "port": diloco.port and diloco.port + first,
            },
            parallel={"nproc": size},
            compute={"device": f"{kind}:{own}"} if own else {},
            checkpoint={"remote": f"{checkpoint.remote}/{name}"} if checkpoint.remote else {},
            log={"name": f"{named}-{name}"},
        )
        configs.append(island)
    for size, island in dict(zip(ranks, configs, strict=True)).items():
        check(island, size, read_data=True)
    status = run_islands(configs, ranks)
    if status != EXIT_BAD_INPUT:
        from skerry.report.page import write_report_quietly

        write_report_quietly(Path(config.run.dir))
    return status


def main(argv: list[str]) -> int:
    parser = Parser("local", __doc__, takes_config=True)
    parser.add_argument("count", type=positive, metavar="N", help="how many islands")
    args, config = parser.parse_with_config(argv)
    return run_local(config, args.count)
