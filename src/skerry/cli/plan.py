"""Work out a run's parameters, memory, FLOPs and traffic, without allocating anything."""

import json
import re

from skerry.cli.arguments import Parser, amount, positive
from skerry.errors import InputError
from skerry.text import duration, size, table

_UNITS = {"": 2**30, "g": 2**30, "gib": 2**30, "gb": 1e9, "m": 2**20, "mib": 2**20, "mb": 1e6}


def main(argv: list[str]) -> int:
    parser = Parser("plan", __doc__, takes_config=True)
    parser.add_argument("--memory", "--device-memory", default="80GiB", metavar="SIZE", help="of one device [80GiB]")
    parser.add_argument("--ranks", type=positive, metavar="N", help="in the island; unset, as the config says")
    parser.add_argument("--islands", type=positive, default=4, metavar="N", help="[4]")
    parser.add_argument(
        "--bandwidth",
        type=amount,
        default=100.0,
        metavar="MBIT",
        help="each island's uplink, in Mbit/s [100]",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    args, config = parser.parse_with_config(argv)
    given = re.fullmatch(r"(\d+\.?\d*) ?([a-z]*)", args.memory.lower())
    if not given or given[2] not in _UNITS or not args.bandwidth:
        raise InputError("--memory takes a size such as 80GiB or 500MB, and --bandwidth a number above 0.")
    from skerry.data.tokenizer import load_tokenizer
    from skerry.models.registry import model_spec
    from skerry.plan import plan
    from skerry.training.preflight import ranks_here

    # The data need not be on this machine, so only a tokenizer that is named outright sets the vocabulary.
    spec = model_spec(config, load_tokenizer(name).vocab_size if (name := config.data.tokenizer) else None)
    memory = int(float(given[1]) * _UNITS[given[2]])
    found = plan(config, spec, args.ranks or ranks_here(config, 0), memory, args.islands, args.bandwidth)
    if args.json:
        print(json.dumps(found, indent=2))
        return 0
    link = found["round"]
    rows = [
        ["parameters", f"{found['parameters']:,}"],
        [
            "mesh",
            " x ".join(f"{name} {ranks}" for name, ranks in found["mesh"].items()) + f", {found['precision']}",
        ],
        ["memory a rank", ""],
        *([f"  {kind}", size(used / 2**20)] for kind, used in found["memory"].items()),
        ["host memory a rank", ""],
        *([f"  {kind}", size(used / 2**20)] for kind, used in found["host_memory"].items() if used),
        [
            "FLOPs",
            f"{found['flops_per_step']:.3g} a step" + (f", {found['flops']:.3g} in all" if found["flops"] else ""),
        ],
        [
            "a round",
            f"{size(link['bytes_sent'] / 2**20)} from each of {link['islands']} islands, "
            f"{duration(link['seconds'])} at {link['mbit']:g} Mbit/s",
        ],
    ]
    print(table(rows))
    print(f"It {'fits' if found['fits'] else 'does not fit'} in {size(memory / 2**20)}.")
    if other := found.get("would_fit"):
        flags = " ".join(f"--{key} {value}" for key, value in other["settings"].items())
        print(f"It would, at {size(other['peak'] / 2**20)}, on {other['ranks']} ranks with: {flags}")
    elif not found["fits"]:
        print("No layout of up to 16,384 times the ranks would. Shorten data.seq_len, or use larger devices.")
    return 0
