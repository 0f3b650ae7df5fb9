"""Work out a run's parameters, memory, FLOPs and traffic, and its best layouts, without allocating anything."""

import json
import re
from dataclasses import asdict
from typing import TYPE_CHECKING

from skerry.cli.arguments import Parser, amount, positive
from skerry.errors import InputError
from skerry.text import duration, size, table

if TYPE_CHECKING:
    from skerry.plan import HostVerdict, Plan

_UNITS = {"": 2**30, "g": 2**30, "gib": 2**30, "gb": 1e9, "m": 2**20, "mib": 2**20, "mb": 1e6}


def _size(count: float) -> str:
    """A count of bytes as text."""
    return size(count / 2**20)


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
    rows += [[f"  {use}", _size(used)] for use, used in found["memory"].items()]
    rows.append(["host memory a rank", ""])
    rows += [[f"  {use}", _size(used)] for use, used in found["host_memory"].items() if used]

    flops = f"{found['flops_per_step']:.3g} a step"
    if found["flops"]:
        flops += f", {found['flops']:.3g} in all"
    rows.append(["FLOPs", flops])

    traffic = found["round"]
    sent = f"{_size(traffic['bytes_sent'])} from each of {traffic['islands']} islands"
    rows.append(["a round", f"{sent}, {duration(traffic['seconds'])} at {traffic['mbit']:g} Mbit/s"])
    rows.append(["", f"{_size(traffic['bytes_received'])} to each"])
    if requests := traffic.get("requests"):
        rows.append(["", f"{requests['writes']} writes and {requests['reads']} reads of the store by each"])
        upkeep = f"{requests['writes_a_minute']} writes and up to {requests['reads_a_minute']} reads"
        rows.append(["a minute", f"{upkeep} more by each, to keep watch"])
    return rows


def _verdict(found: "Plan") -> str:
    device = _size(found["device_bytes"])
    if found["fits"]:
        return f"It fits in {device}."
    if other := found.get("would_fit"):
        flags = " ".join(f"--{key} {value}" for key, value in other["settings"].items())
        advice = f"It would, at {_size(other['peak'])}, on {other['ranks']} ranks with: {flags}"
    else:
        advice = "No layout of up to 16,384 times the ranks would. Shorten data.seq_len, or use larger devices."
    return f"It does not fit in {device}.\n{advice}"


def _best(found: "Plan", ranks: int) -> str:
    from skerry.training.room import as_flags

    if not found["layouts"]:
        return f"No layout of this batch fits on {ranks} ranks."
    rows = [["time", "peak", "flags"]]
    rows += [[f"{own['relative_time']:.2f}", _size(own["peak"]), as_flags(own["settings"])] for own in found["layouts"]]
    best = as_flags(found["layouts"][0]["settings"]) or "as it is"
    return f"\nLayouts that fit, by estimated step time:\n{table(rows)}\nThe best: {best}"


def _host_verdict(host: "HostVerdict") -> str:
    from skerry.training.room import as_flags

    need = f"A machine with {host['ranks']} of the ranks needs {_size(host['needed'])} of host memory"
    if host["fits"]:
        return f"{need}, which fits in {_size(host['bytes'])}."
    if other := host.get("would_fit"):
        advice = f"It would, at {_size(other['peak'])}, with: {as_flags(other['settings'])}"
    else:
        advice = "No setting would make it. Spread the island over more machines."
    return f"{need}, which does not fit in {_size(host['bytes'])}.\n{advice}"


def _bytes(flag: str, text: str) -> int:
    size = re.fullmatch(r"(?P<number>\d+\.?\d*) ?(?P<unit>[a-z]*)", text.lower())
    if not size or size["unit"] not in _UNITS:
        raise InputError(f"{flag} takes a size such as 80GiB or 500MB.")
    return int(float(size["number"]) * _UNITS[size["unit"]])


def main(argv: list[str]) -> int:
    parser = Parser("plan", __doc__, takes_config=True)
    parser.add_argument("--memory", "--device-memory", default="80GiB", metavar="SIZE", help="of one device [80GiB]")
    parser.add_argument("--host-memory", metavar="SIZE", help="of one machine, with parallel.nproc ranks or up to 8")
    parser.add_argument("--ranks", type=positive, metavar="N", help="in the island; unset, as the config says")
    parser.add_argument("--islands", type=positive, default=4, metavar="N", help="[4]")
    parser.add_argument(
        "--bandwidth",
        type=amount,
        default=100.0,
        metavar="MBIT",
        help="each island's uplink, in Mbit/s [100]",
    )
    rates = {
        "--tflops": (500.0, "that one device's large matmuls reach"),
        "--link": (300.0, "GB/s from one device to the others of its machine; about 20 for PCIe"),
        "--network": (25.0, "GB/s from one device to other machines"),
    }
    for flag, (default, meaning) in rates.items():
        parser.add_argument(flag, type=amount, default=default, metavar="N", help=f"{meaning} [{default:g}]")
    parser.add_argument("--json", action="store_true", help="print JSON")
    args, config = parser.parse_with_config(argv)
    device_bytes = _bytes("--memory", args.memory)
    host_bytes = _bytes("--host-memory", args.host_memory) if args.host_memory else None
    for flag in ("--bandwidth", *rates):
        if not getattr(args, flag.removeprefix("--")):
            raise InputError(f"{flag} takes a number above 0.")
    from skerry.config.changes import by_section
    from skerry.config.defaults import with_defaults_of_its_run
    from skerry.data.sources import tokens_to_hold
    from skerry.data.tokenizer import load_tokenizer
    from skerry.models.registry import model_spec, with_adapter_settings
    from skerry.parallel.mesh import Mesh
    from skerry.plan import host_verdict, layouts, plan
    from skerry.plan.search import Hardware
    from skerry.training.preflight import ranks_here
    from skerry.training.room import Machine

    # The data need not be on this machine, so only a tokenizer that is named outright sets the vocabulary.
    config = with_adapter_settings(config)
    tokenizer = None if config.model.vocab_size else config.data.tokenizer
    spec = model_spec(config, tokens_to_hold(config.model, load_tokenizer(tokenizer)) if tokenizer else None)
    config = with_defaults_of_its_run(config, None, spec.dim if spec.weights else None)
    ranks = args.ranks or ranks_here(config, 0)
    machine_ranks = min(ranks, config.parallel.nproc or 8)
    hardware = Hardware(machine_ranks, args.tflops * 1e12, args.link * 1e9, args.network * 1e9)
    best = layouts(config, spec, ranks, device_bytes, hardware)
    # The default layout needs a row for each rank. Without, the figures are those of the best one.
    has_default_layout = asdict(Mesh()).keys().isdisjoint(config.parallel.changed())
    if best and has_default_layout and config.data.batch_size < ranks:
        config = config.replace(**by_section(best[0]["settings"]))
    found = plan(config, spec, ranks, device_bytes, args.islands, args.bandwidth)
    found["layouts"] = best
    if host_bytes is not None:
        machine = Machine(machine_ranks, host_bytes, on_cpu=config.compute.device == "cpu")
        found["host"] = host_verdict(config, spec, ranks, args.islands, machine)
    if args.json:
        print(json.dumps(found, indent=2))
    else:
        print(table(_rows(found)))
        print(_verdict(found))
        if "host" in found:
            print(_host_verdict(found["host"]))
        print(_best(found, ranks))
    return 0
