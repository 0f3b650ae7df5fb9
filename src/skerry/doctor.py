"""The checks of `skerry doctor`. Run as a module, it is one rank of the small collective."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Literal, NamedTuple

from skerry.config import Config
from skerry.errors import InputError, RunError, Unavailable
from skerry.launch.hosts import SCHEDULERS_LAUNCHER, allocation
from skerry.launch.island import end_children, start_child
from skerry.launch.placement import find_placement, without_placement
from skerry.text import size_of


class Finding(NamedTuple):
    status: Literal["ok", "warn", "fail", "skip"]
    detail: str
    fix: str = ""


def _torch(config: Config) -> Finding:
    import torch

    if torch.__version__ < "2.11":  # It compares as a version, not as text.
        return Finding("fail", f"torch {torch.__version__} is too old.", "Install torch 2.11 or later.")
    return Finding("ok", f"torch {torch.__version__} on Python {sys.version.split()[0]}.")


def _devices(config: Config) -> Finding:
    from skerry.metrics.startup import device_name
    from skerry.parallel import device as devices

    kind, indices = devices.available(config.compute.device)
    first = devices.first_of(kind, indices)
    gib = devices.memory_bytes(first) / 2**30
    precision = devices.precision_on(first, config.compute)
    detail = f"{len(indices) or 1} x {device_name(first)}, {gib:.0f} GiB, {precision}."
    if not indices and config.compute.device == "auto" and os.path.exists("/dev/nvidia0"):
        return Finding("warn", f"{detail} torch cannot use the GPU.", "Install the torch build for your CUDA driver.")
    return Finding("ok", detail)


def _memory(config: Config) -> Finding:
    from skerry.fitting.machine import device_here, doubts_about
    from skerry.fitting.planned import footprint_of, likely_choice, planned_model
    from skerry.fitting.remedies import advice
    from skerry.metrics.lines import fit_summary
    from skerry.parallel.device import available, first_of
    from skerry.parallel.mesh import mesh_of
    from skerry.run.preflight import ranks_here

    kind, indices = available(config.compute.device)
    ranks = ranks_here(config, len(indices))
    config, spec = planned_model(config, ranks)
    if ranks > len(indices) > 0:
        return Finding("skip", "The run spans several machines. `skerry plan --ranks N` has its memory.")
    mesh = mesh_of(config, ranks)
    first = first_of(kind, indices)
    device = device_here(first, config, spec, mesh, ranks)
    footprint = footprint_of(config, spec, device, ranks)
    chosen = likely_choice(config, footprint, mesh)
    if chosen.peak > device.usable:  # It may be meant for several machines.
        detail = f"On this machine alone, {config.model.name} needs {size_of(chosen.peak)} of {size_of(device.free)}."
        return Finding("warn", detail, advice(config, footprint, ranks))
    if doubt := next(doubts_about(config, device, first), None):
        return Finding("warn", doubt, "Remove that setting.")
    return Finding("ok", f"{config.model.name} gets {fit_summary(chosen.fields(device))}.")


def _compiler(config: Config) -> Finding:
    from skerry.parallel.device import available, first_of
    from skerry.parallel.toolchain import missing_tool

    if missing := missing_tool(first_of(*available(config.compute.device))):
        return Finding("warn", "Runs will be eager, and slower.", f"Install {missing}.")
    return Finding("ok", "torch.compile has the compiler and the headers that it needs.")


def _scheduler(config: Config) -> Finding:
    scheduler, hosts = allocation(os.environ)
    place = find_placement()
    needed = SCHEDULERS_LAUNCHER.get(scheduler or "")
    if needed and not shutil.which(needed):
        return Finding("fail", f"This is a {scheduler} job, but {needed} is not on the PATH.", "Load its module.")
    tools = ", ".join(filter(shutil.which, ("sbatch", "srun", "qsub", "mpiexec", "ssh"))) or "none"
    job = f"A {scheduler} job on {len(hosts)} hosts" if scheduler else "No job"
    if place:
        job += f", rank {place.rank} of {place.size}"
    return Finding("ok", f"{job}. Tools: {tools}.")


def _disk(config: Config) -> Finding:
    from skerry.fitting.host import checkpoint_bytes
    from skerry.fitting.planned import planned_model

    run_dir = Path(config.run.dir).resolve()
    folder = next(path for path in (run_dir, *run_dir.parents) if path.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        return Finding("fail", f"{folder} is not a folder that can be written.", "Choose another run.dir.")
    free = shutil.disk_usage(folder).free
    each = checkpoint_bytes(*planned_model(config))
    detail = f"{free / 1e9:.1f} GB free in {folder}; a checkpoint takes about {each / 1e9:.2f} GB."
    if free < (config.checkpoint.keep + 1) * each:  # The oldest goes only once the newest is whole.
        return Finding("fail", detail, "Make room, lower checkpoint.keep, or choose another run.dir.")
    return Finding("ok", detail)


def _store(config: Config) -> Finding:
    from skerry.diloco.transport.probe import MOST_BYTES, probe
    from skerry.diloco.transport.store import Store
    from skerry.storage.folders import check_shared_folder

    if not config.diloco.has_islands:
        return Finding("skip", "Neither diloco.store nor diloco.coordinator is set.")
    if folder := config.diloco.store_folder:
        check_shared_folder(folder)
    store = Store(config.diloco)
    holds = "holds a run" if store.find_run() else "holds no run yet"
    link = store.retried(lambda: probe(store.bucket, MOST_BYTES))
    speeds = f"{link.up * 8e-6:,.1f} Mbit/s up, {link.down * 8e-6:,.1f} down, {link.round_trip * 1e3:.0f} ms a request"
    return Finding("ok", f"{store.where} settles races, and {holds}: {speeds}.")


def _reach(config: Config) -> Finding:
    """Dials the islands that serve their updates."""
    from skerry.diloco.overview import status_of
    from skerry.diloco.transport.client import Client
    from skerry.diloco.transport.peers import endpoint, measure
    from skerry.diloco.transport.store import Store

    if not config.diloco.has_islands:
        return Finding("skip", "The run has no other islands.")
    if config.diloco.serves:
        endpoint(config.diloco)
    try:
        store = Store(config.diloco)
        members = status_of(store)["members"]
    except (InputError, RunError):
        return Finding("skip", "There is no run to find the other islands in.")

    serving = {own["island"]: own["address"] for own in members if own["state"] in ("joining", "training", "merging")}
    reached = []
    for name, address in serving.items():
        try:
            if address:
                link = measure(Client(address, store.credentials, timeout=5), most_bytes=1 << 22)
                reached.append(f"{name} at {link.down * 8e-6:,.1f} Mbit/s")
        except Unavailable as error:
            fix = "Let connections in there, or set that island's diloco.advertise. The run works without."
            return Finding("warn", f"{name} is read through the store, as {address} gives {error}.", fix)
    if not reached:
        return Finding("skip", "No island serves.")
    return Finding("ok", f"This machine reaches {', '.join(reached)}.")


def _collective(config: Config) -> Finding:
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        command = [sys.executable, "-m", "skerry.doctor", folder, config.compute.device]
        ranks = [start_child([*command, str(rank)], without_placement(os.environ), stderr=output) for rank in (0, 1)]
        try:
            failed = any(rank.wait(120) for rank in ranks)
        except subprocess.TimeoutExpired:
            failed = True
        end_children(ranks)
        output.seek(0)
        lines = output.read().strip().splitlines()
    if failed:
        reason = lines[-1] if lines else "it hung"
        fix = "Run with NCCL_DEBUG=INFO, and check NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME."
        return Finding("fail", f"Two ranks could not sum a tensor: {reason}.", fix)
    return Finding("ok", "Two ranks on this machine summed a tensor.")


_CHECKS = {
    "torch": _torch,
    "devices": _devices,
    "memory": _memory,
    "compiler": _compiler,
    "scheduler": _scheduler,
    "disk": _disk,
    "store": _store,
    "reach": _reach,
    "collective": _collective,
}


def _failure(error: InputError | RunError) -> Finding:
    """The last sentence of an error's message is its fix."""
    detail, _, fix = str(error).rpartition(". ")
    if not detail:
        return Finding("fail", fix, "Correct that setting.")
    return Finding("fail", f"{detail}.", fix)


def examine(config: Config) -> list[dict[str, str]]:
    """For each check, its name and the fields of its `Finding`. Each imports what it needs, so that a broken
    library fails only the checks that use it."""
    findings = []
    for name, check in _CHECKS.items():
        try:
            finding = check(config)
        except ImportError as error:
            finding = Finding("fail", f"{error}.", "Install Skerry again, with its dependencies.")
        except (InputError, RunError) as error:
            finding = _failure(error)
        findings.append({"check": name, **finding._asdict()})
    return findings


def _sum_on_rank(folder: str, device: str, rank: int) -> None:
    import torch
    import torch.distributed as dist

    from skerry.parallel.device import available
    from skerry.parallel.world import open_world

    _, indices = available(device)
    if len(indices) < 2:  # Each rank needs a GPU of its own.
        device = "cpu"
    config = Config.model_validate({"compute": {"device": device}})
    with open_world(config, rank, 2, rank, 2, dist.FileStore(f"{folder}/store", 2)) as world:
        values = torch.full((1024,), rank + 1.0, device=world.device)
        dist.all_reduce(values)
        if values.sum().item() != 3 * 1024:
            sys.exit("the sum came out wrong")


if __name__ == "__main__":
    _sum_on_rank(sys.argv[1], sys.argv[2], int(sys.argv[3]))
