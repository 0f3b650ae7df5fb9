"""Work out a run's parameters, memory, FLOPs and traffic, and its best layouts, without allocating anything."""

import json
import math
import re
from argparse import ArgumentTypeError, Namespace
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import asdict
from typing import TYPE_CHECKING

from skerry.cli.arguments import Parser, amount, config_at, positive
from skerry.cli.stores import Flags, config_to_plan, is_store
from skerry.config import Config
from skerry.config.changes import by_section
from skerry.errors import InputError
from skerry.fitting.host import Machine, as_flags, holds_offloaded, spare_bytes
from skerry.fitting.speed import USUAL_HARDWARE, Hardware
from skerry.metrics.lines import fit_settings
from skerry.parallel.mesh import Mesh
from skerry.run.preflight import gpus, ranks_here
from skerry.text import MIB, duration, size_of, table

if TYPE_CHECKING:
    from skerry.plan import HostVerdict, Plan
    from skerry.plan.worth import Worth

_USUAL_BYTES = 80 * 2**30
_MOST_ISLANDS = 100_000
_ON_HOST = ("cpu_offload", "host_blocks", "host_embedding")
_LARGEST_MEASURED_GAP = 0.06
_RATES = {
    "--tflops": (USUAL_HARDWARE.flops / 1e12, "that one device's large matmuls reach"),
    "--link": (USUAL_HARDWARE.inside / 1e9, "GB/s from one device to the others of its machine; about 20 for PCIe"),
    "--network": (USUAL_HARDWARE.between / 1e9, "GB/s from one device to other machines"),
}
_MERGING = ("inner_steps", "fragments", "delay")
_UNITS = {"": 2**30, "g": 2**30, "gib": 2**30, "gb": 1e9, "m": 2**20, "mib": 2**20, "mb": 1e6}


def _rows(found: "Plan") -> list[list[str]]:
    mesh = " x ".join(f"{axis} {ranks}" for axis, ranks in found["mesh"].items())
    rows = [
        ["parameters", f"{found['parameters']:,}"],
        ["mesh", f"{mesh}, {found['precision']}"],
    ]
    if found["trained_parameters"] < found["parameters"]:
        rows.insert(1, ["  trained", f"{found['trained_parameters']:,}"])
    if found["active_parameters"] < found["parameters"]:
        rows.insert(1, ["  active", f"{found['active_parameters']:,}"])
    rows.append(["memory a rank", ""])
    rows += [[f"  {use}", size_of(used)] for use, used in found["memory"].items()]
    rows.append(["host memory a rank", ""])
    rows += [[f"  {use}", size_of(used)] for use, used in found["host_memory"].items() if used]

    flops = f"{found['flops_per_step']:.3g} a step"
    if found["flops"]:
        flops += f", {found['flops']:.3g} in all"
    rows.append(["FLOPs", flops])

    traffic = found["round"]
    if traffic["islands"] == 1:
        return rows
    sent = f"{size_of(traffic['bytes_sent'])} from each of {traffic['islands']} islands"
    rows.append(["a round", f"{sent}, {duration(traffic['seconds'])} at {traffic['mbit']:g} Mbit/s"])
    rows.append(["", f"{size_of(traffic['bytes_received'])} to each"])
    if requests := traffic.get("requests"):
        rows.append(["", f"{requests['writes']} writes and {requests['reads']} reads of the store by each"])
        upkeep = f"{requests['writes_a_minute']} writes and up to {requests['reads_a_minute']} reads"
        rows.append(["a minute", f"{upkeep} more by each, to keep watch"])
    rows.append(["a month", f"{traffic['terabytes_a_month']:,g} TB out of the store in all, at a round a minute"])
    return rows


def _verdict(found: "Plan") -> str:
    device = size_of(found["fit"]["free_mib"] * MIB)
    device += f", on this machine's {found['device']}" if "device" in found else " of a device (--memory changes that)"
    if found["fits"]:
        return f"It fits in {device}, with {fit_settings(found['fit'])}."
    if other := found.get("would_fit"):
        flags = f" with: {as_flags(other['settings'])}" if other["settings"] else "."
        advice = f"It would, at {size_of(other['peak'])}, on {other['ranks']} ranks{flags}"
    else:
        advice = "No layout of up to 16,384 times the ranks would. Shorten data.seq_len, or use larger devices."
    return f"It does not fit in {device}.\n{advice}"


def _best(found: "Plan", ranks: int) -> str:
    if not found["layouts"]:
        verdict = f"No layout of this batch fits on {ranks} ranks"
        if not found["fits"]:
            return f"{verdict}."
        is_on_host = any(map(found["fit"].get, _ON_HOST))
        caveat = "without offload" if is_on_host else "with room for FSDP's buffers to spare"
        return f"{verdict} {caveat}."
    rows = [["time", "peak", "flags"]]
    rows += [
        [f"{own['relative_time']:.2f}", size_of(own["peak"]), as_flags(own["settings"])] for own in found["layouts"]
    ]
    best = as_flags(found["layouts"][0]["settings"]) or "as it is"
    return f"\nLayouts that fit, by estimated step time:\n{table(rows)}\nThe best: {best}"


def _worth(own: "Worth", islands: int, is_timed: bool) -> str:
    length = "(assumed, since only the data can tell)" if own["is_length_assumed"] else "in all"
    timing = "" if is_timed else ", by --tflops, which is an H100's unless given (--step-seconds gives a measured time)"
    gap = f"about {own['loss_gap']:.1%} higher on as many tokens, which more tokens make up for"
    if own["loss_gap"] > _LARGEST_MEASURED_GAP:
        gap = f"over {_LARGEST_MEASURED_GAP:.0%} higher on as many tokens, which is past what was measured"
    sent, from_store = size_of(own["bytes_sent"]), size_of(own["bytes_from_store"])
    rows = [
        ["  steps", f"{own['steps']:,} {length}, each of {own['step_s']:.2g} s{timing}"],
        ["  merging", ", ".join(f"{key} {value}" for key, value in own.items() if key in _MERGING)],
        ["  traffic", f"{sent} from each, and {from_store} out of the store"],
        ["  compute", f"{own['compute']:.3g} times the largest one's"],
        ["  waiting", f"{own['waiting']:.0%} of the time, with this --bandwidth and --latency"],
        ["  loss", gap],
    ]
    pace = f"{own['times_sooner']:.1f} times as fast as" if own["times_sooner"] > 1 else "no sooner than"
    return (
        f"\n{islands} islands should reach a given loss {pace} the largest alone:\n{table(rows)}\n"
        "That rests on runs of small models, with Muon and up to 8 islands. It holds only while their batches "
        "together are not too large for the model."
    )


def _host_verdict(host: "HostVerdict") -> str:
    need = f"A machine with {host['ranks']} of the ranks needs {size_of(host['needed'])} of host memory"
    if host["fits"]:
        return f"{need}, which fits in {size_of(host['bytes'])}."
    if other := host.get("would_fit"):
        advice = f"It would, at {size_of(other['peak'])}, with: {as_flags(other['settings'])}"
    else:
        advice = "No setting would make it. Spread the island over more machines."
    return f"{need}, which does not fit in {size_of(host['bytes'])}.\n{advice}"


def _bytes(flag: str, text: str) -> int:
    size = re.fullmatch(r"(?P<number>\d+\.?\d*) ?(?P<unit>[a-z]*)", text.lower())
    if not size or size["unit"] not in _UNITS:
        raise InputError(f"{flag} takes a size such as 80GiB or 500MB.")
    return int(float(size["number"]) * _UNITS[size["unit"]])


def _island_sizes(text: str) -> list[float]:
    with suppress(ValueError):
        sizes = [float(size) for size in text.split(",")] if "," in text else [1.0] * min(int(text), _MOST_ISLANDS + 1)
        if 0 < len(sizes) <= _MOST_ISLANDS and all(0 < size < math.inf for size in sizes):
            return sizes
    raise ArgumentTypeError(f"give a count of up to {_MOST_ISLANDS:,}, or speeds above 0, as in 8,8,2")


def _devices_here(config: Config) -> tuple[str, list[int]] | None:
    """The kind and the indices of those that a run would take. None if the run is for another machine."""
    try:
        kind, indices = gpus(config)
    except InputError:  # A login node has none of the devices that a config names.
        return None
    return (kind, indices) if indices or config.compute.device == "cpu" else None


def _config_for(where: str | None, flags: Flags) -> AbstractContextManager[Config]:
    return config_to_plan(where, flags) if where and is_store(where) else nullcontext(config_at(where, flags))


def main(argv: list[str]) -> int:
    parser = Parser("plan", __doc__, takes_config=True)
    parser.add_argument("--memory", "--device-memory", metavar="SIZE", help="of one device [the GPU here, or 80GiB]")
    parser.add_argument("--host-memory", metavar="SIZE", help="of one machine, with parallel.nproc ranks or up to 8")
    parser.add_argument("--ranks", type=positive, metavar="N", help="in the island; unset, as `skerry train` would")
    parser.add_argument(
        "--islands",
        type=_island_sizes,
        default="4",
        metavar="N",
        help="how many like this one, or each one's speed, as in 8,8,2. The plan is for the largest [4]",
    )
    parser.add_argument("--latency", type=amount, metavar="MS", help="of a request to the store [50, or 0 in a folder]")
    parser.add_argument("--step-seconds", type=amount, metavar="S", help="of the largest island [estimated]")
    parser.add_argument(
        "--bandwidth",
        type=amount,
        default=100.0,
        metavar="MBIT",
        help="each island's uplink, in Mbit/s [100]",
    )
    for flag, (default, meaning) in _RATES.items():
        parser.add_argument(flag, type=amount, default=default, metavar="N", help=f"{meaning} [{default:g}]")
    parser.add_argument("--json", action="store_true", help="print JSON")
    args, flags = parser.parse_with_run(argv)
    from skerry.data.sources.inputs import listing_once

    with listing_once(), _config_for(args.file, flags) as config:
        _print_plan(args, config)
    return 0


def _print_plan(args: Namespace, config: Config) -> None:
    device_bytes = _bytes("--memory", args.memory) if args.memory else None
    host_bytes = _bytes("--host-memory", args.host_memory) if args.host_memory else None
    for flag in ("--bandwidth", *_RATES):
        if not getattr(args, flag.removeprefix("--")):
            raise InputError(f"{flag} takes a number above 0.")
    if args.step_seconds == 0:
        raise InputError("--step-seconds takes a number above 0.")
    mbit = min(args.bandwidth, config.diloco.max_upload_mbit or math.inf)
    latency_ms = (0 if config.diloco.store_folder else 50) if args.latency is None else args.latency
    islands = len(args.islands)
    from skerry.fitting.planned import footprint_of, known_vocabulary, planned_model
    from skerry.plan import device_with, estimated_step_seconds, host_verdict, plan
    from skerry.plan.search import best_layouts
    from skerry.plan.worth import worth

    here = _devices_here(config) if device_bytes is None else None
    gpus_here = len(here[1]) if here else 0
    ranks = args.ranks or ranks_here(config, gpus_here)
    config, spec = planned_model(config, ranks)
    machine_ranks = min(ranks, config.parallel.nproc or gpus_here or 8)
    machine = None if host_bytes is None else Machine(machine_ranks, host_bytes, config.compute.device == "cpu")
    # Memory on a host hardly depends on the layout, which is yet to be chosen.
    sharded = Mesh(shard=ranks)
    name = None
    if here:
        from skerry.fitting.machine import device_here
        from skerry.metrics.startup import device_name
        from skerry.parallel.device import first_of

        first = first_of(*here)
        device = device_here(first, config, spec, sharded, machine_ranks)
        name = device_name(first)
    else:
        given = config.compute.device_memory_gb
        device = device_with(config, device_bytes or int(given * 1e9 if given else _USUAL_BYTES))
    if machine and not device.is_cpu:
        device = device._replace(
            may_offload=holds_offloaded(config, spec, sharded, machine),
            host_room=spare_bytes(config, spec, sharded, machine),
        )

    hardware = Hardware(machine_ranks, args.tflops * 1e12, args.link * 1e9, args.network * 1e9)
    best = best_layouts(config, footprint_of(config, spec, device, ranks), ranks, hardware)
    # The default layout needs a row for each rank. Without, the figures are those of the best one.
    has_default_layout = asdict(Mesh()).keys().isdisjoint(config.parallel.changed())
    if best and has_default_layout and config.data.batch_size < ranks:
        config = config.replace(**by_section(best[0]["settings"]))
    found = plan(config, spec, ranks, device, islands, mbit)
    found["layouts"] = best
    if islands > 1:
        seconds = args.step_seconds or estimated_step_seconds(config, spec, ranks, device, hardware)
        found["worth"] = worth(config, spec, ranks, args.islands, mbit, latency_ms / 1000, seconds)
    if name:
        found["device"] = name
    if machine:
        fitted = config.replace(parallel={key: found["fit"].get(key) for key in _ON_HOST})
        found["host"] = host_verdict(fitted, spec, ranks, islands, machine)
    if args.json:
        print(json.dumps(found, indent=2))
    else:
        print(table(_rows(found)))
        if not (spec.weights or config.model.vocab_size or known_vocabulary(config)):
            print(f"That is with the preset's {spec.vocab_size:,} tokens. Give data.tokenizer if the run has another.")
        print(_verdict(found))
        if smaller := found.get("smaller_training"):
            how = "with less on the host" if found["fits"] else "on these devices"
            print(f"It would fit {how} with {as_flags(smaller['settings'])}, which changes the result.")
        if "host" in found:
            print(_host_verdict(found["host"]))
        if "worth" in found:
            print(_worth(found["worth"], islands, is_timed=bool(args.step_seconds)))
        if ranks > 1 or best:
            print(_best(found, ranks))
