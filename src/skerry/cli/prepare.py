"""Tokenise text or conversations ahead of time, for data.train or data.val.

After a kill, the same command carries on.
"""

import re
import sys

from skerry.cli.arguments import Parser, positive
from skerry.cli.messages import messages_shown
from skerry.config.data import DataConfig, Reading
from skerry.config.load import load_config
from skerry.errors import InputError
from skerry.storage.bucket import check_url, folder_of


def _parse_shard(text: str) -> tuple[int, int]:
    """The I and the N of `I/N`."""
    if match := re.fullmatch(r"(\d+)/(\d+)", text):
        part, parts = map(int, match.groups())
        if part < parts:
            return part, parts
    raise InputError(f"--shard {text!r} is not valid. Write I/N with I from 0 to N - 1, as in 0/4.")


@messages_shown()
def main(argv: list[str]) -> int:
    parser = Parser("prepare", __doc__)
    parser.add_argument("sources", nargs="+", metavar="SOURCE", help="a file, glob, folder, URL or Hub id")
    parser.add_argument("--tokenizer", required=True, help="a Hub id, a folder or `bytes`")
    parser.add_argument("--out", metavar="DIR | URL", help="a folder, or an s3://, gs:// or az:// URL")
    parser.add_argument("--shard", default="0/1", metavar="I/N", help="do only part I (from 0) of N, into a shared DIR")
    parser.add_argument(
        "--show",
        type=positive,
        nargs="?",
        const=1,
        metavar="N",
        help="print the first N documents, with targets marked",
    )
    parser.add_argument("--prompts", action="store_true", help="read each row as a prompt, for GRPO")
    # Each key for reading a source is an option too, but for the two that act only in training.
    keys = [*(key for key in Reading.model_fields if key not in ("limit", "stream")), "chat_template", "chat_date"]
    for key in keys:
        spellings = [f"--{key.replace('_', '-')}"]
        if "_" in key:
            spellings.append(f"--{key}")
        description = DataConfig.model_fields[key].description
        if key in ("skip_broken", "special_tokens"):
            parser.add_argument(*spellings, dest=key, help=description, nargs="?", const="true")
        else:
            parser.add_argument(*spellings, dest=key, help=description)

    args, dotted = parser.parse_with_flags(argv)
    shard = _parse_shard(args.shard)
    if not args.out and not args.show:
        parser.error("give --out, or --show to see what would be stored")
    try:
        check_url(args.out or ".")
    except ValueError as error:
        raise InputError(f"--out is not valid: {error}.") from None
    for key, _ in dotted:
        if key.replace("-", "_").removeprefix("data.") not in [*keys, "retries"]:
            raise InputError(f"--{key} has no effect on `skerry prepare`. Remove it.")
    given = [(f"data.{key}", getattr(args, key)) for key in keys if getattr(args, key) is not None]
    data = load_config(None, given + dotted, {"data": {"train": args.sources}}).data

    from skerry.data.chat.formats import Wanted
    from skerry.data.chat.marking import Chat, templates_named
    from skerry.data.preparing import prepare, publish
    from skerry.data.preparing.preview import shown, surveyed
    from skerry.data.preparing.warnings import tally_of, warn_of_doubts
    from skerry.data.sources import inputs
    from skerry.data.sources.lookups import Lookups
    from skerry.data.tokens.tokenizer import load_tokenizer

    tokenizer = load_tokenizer(args.tokenizer)
    if data.chat_template:
        tokenizer = tokenizer.with_templates(templates_named(data.chat_template))
    chat = Chat(tokenizer, data.chat_date)
    found = [inputs.locate(source, "train", data.retries, Lookups()) for source in data.sources("train")]
    inputs.check_keys(found)
    for source in found:
        if not source.files or any(file.format == "prepared" for file in source.files):
            raise InputError(f"{source.name} needs no preparing. Give it to data.train as it is.")
        if words := inputs.files_used(source):
            print(words, flush=True)
    wanted = Wanted.by("grpo" if args.prompts else None)
    units = [unit for source in found for unit in prepare.units_of(source, source.files, chat, data.retries, wanted)]
    name = ", ".join(source.name for source in found[:5])
    for text in shown(units, args.show or 0, in_colour=sys.stdout.isatty()):
        print(text, end="\n\n", flush=True)
    if not args.out:
        summary, tally = surveyed(units)
        print(summary)
        warn_of_doubts(name, found[0].settings, tally)
        return 0
    if folder := folder_of(args.out):
        counts, lacking = prepare.prepare_folder(units, tokenizer, folder, shard)
    else:
        counts, lacking = publish.prepare_bucket(units, tokenizer, args.out, shard, data.retries)
    print(prepare.describe(counts))
    warn_of_doubts(name, found[0].settings, tally_of(counts))
    print(f"{lacking} shards are left for the other parts." if lacking else f"{args.out} is ready.")
    return 0
