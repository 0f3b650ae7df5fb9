"""Print the Skerry run file that does what a zeroband or ezpz run does.

    skerry convert zeroband OLD.toml [its flags] > run.toml
    skerry convert ezpz [--ranks N] -- FLAGS > run.toml

Comments at its top name each old setting that has no effect, and say why.
"""

from skerry.cli.arguments import Parser, positive
from skerry.convert import ezpz, zeroband


def main(argv: list[str]) -> int:
    parser = Parser("convert", __doc__)
    parser.add_argument("tool", choices=["zeroband", "ezpz"])
    parser.add_argument(
        "--ranks", type=positive, metavar="N", help="ranks of the ezpz job, whose batch size is per rank"
    )
    # What follows `--` is the old tool's, even where it looks like an option of this command.
    cut = argv.index("--") if "--" in argv else len(argv)
    args, rest = parser.parse_known_args(argv[:cut])
    if args.tool == "zeroband" and args.ranks:
        parser.error("--ranks is for ezpz")
    words = [*rest, *argv[cut + 1 :]]
    text = zeroband.convert(words) if args.tool == "zeroband" else ezpz.convert(words, args.ranks)
    print(text, end="")
    return 0
