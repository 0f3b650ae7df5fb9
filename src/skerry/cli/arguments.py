"""Parsing a command's own options beside a run file and its dotted flags."""

import argparse
import json
import re
from collections import deque
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import NoReturn

from skerry.cli.stores import config_to_join, is_store
from skerry.config import Config, load_config
from skerry.config.reference import flag_help
from skerry.data.files import format_of
from skerry.errors import InputError
from skerry.storage.bucket import is_url

_DOTTED = re.compile(r"--[\w-]+\.[\w.-]+(=|$)")


def _belongs_with(first: PurePath, word: str) -> bool:
    """By the names alone. A run file, a run or a store, which the command itself may be waiting for, does not."""
    path = PurePath(word)
    if word.startswith("-") or is_url(word) or path.suffix == ".toml":
        return False
    is_beside = path.parent == first.parent and bool(first.parent.parts)
    return is_beside or format_of(word) is not None or path.suffix == first.suffix != ""


def _with_rest_of_glob(value: str, words: deque[str]) -> str:
    """The shell makes several words of a glob that has no quotes. Takes those from `words`, as one source."""
    paths = [value]
    while words and _belongs_with(PurePath(value), words[0]):
        paths.append(words.popleft())
    if len(paths) == 1:
        return value
    # Each shell has an order of its own, and this is the quoted glob's.
    return f"[{{path = {json.dumps(sorted(paths), ensure_ascii=False)}}}]"


class Parser(argparse.ArgumentParser):
    """An argument parser whose errors are InputErrors."""

    def __init__(self, command: str, description: str | None, *, takes_config: bool = False) -> None:
        super().__init__(
            prog=f"skerry {command}",
            description=description,
            epilog=flag_help() if takes_config else None,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. `{self.prog} --help` lists the options.")

    def parse_with_flags(self, argv: list[str]) -> tuple[argparse.Namespace, list[tuple[str, str]]]:
        """The command's own options, and the (key, text) of each `--section.key VALUE`."""
        own: list[str] = []
        flags: list[tuple[str, str]] = []
        words = deque(argv)
        while words:
            word = words.popleft()
            if not _DOTTED.match(word):
                own.append(word)
                continue
            key, equals, value = word[2:].partition("=")
            if not equals:
                value = words.popleft() if words else "--"  # The end of the line counts as another flag.
                if value.startswith("--"):
                    raise InputError(f"--{key} has no value. Write `--{key} VALUE`; booleans take true or false.")
            if key in ("data.train", "data.val"):
                value = _with_rest_of_glob(value, words)
            if key == "objective.rewards" and key in dict(flags):  # Both are meant, and the last alone would count.
                raise InputError(f"--{key} is given twice. List the rewards with commas, as in mine.py:correct,json.")
            flags.append((key, value))
        args, unknown = self.parse_known_args(own)
        for word in unknown:
            if word.startswith("--"):  # Most likely a key without its section: let the loader name it.
                key = word[2:].partition("=")[0]
                load_config(None, [(key, "")])
            self.error(f"unexpected argument {word!r}")
        return args, flags

    def parse_with_run(self, argv: list[str]) -> tuple[argparse.Namespace, list[tuple[str, str]]]:
        """Like `parse_with_flags`, with an optional RUN.toml argument as `file`."""
        self.add_argument("file", nargs="?", metavar="RUN.toml", help="a run file, a run folder or a store")
        return self.parse_with_flags(argv)

    def parse_with_config(
        self, argv: list[str], defaults: Mapping[str, object] | None = None
    ) -> tuple[argparse.Namespace, Config]:
        """The command's options, and the config of RUN.toml and the flags."""
        args, flags = self.parse_with_run(argv)
        return args, config_at(args.file, flags, defaults)


def config_at(where: str | None, flags: list[tuple[str, str]], defaults: Mapping[str, object] | None = None) -> Config:
    """Of a run file, a run folder or a store."""
    if where and is_store(where):
        return config_to_join(where, flags)
    if run_dir := run_folder_at(where):
        from skerry.cli.run_folder import config_in

        return config_in(run_dir, flags)
    return load_config(where, flags, defaults)


def run_folder_at(where: str | None) -> Path | None:
    """The folder that was given in place of a run file, if one was."""
    path = Path(where).expanduser() if where else None
    return path if path and path.is_dir() and not is_store(where) else None


def whole(text: str) -> int:
    """An argument of 0 or more. Up to 18 digits always fit in 64 bits."""
    if not text.isdecimal() or len(text) > 18:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def positive(text: str) -> int:
    if not whole(text):
        raise argparse.ArgumentTypeError("it must be 1 or more")
    return int(text)


def amount(text: str) -> float:
    """A finite argument of 0 or more."""
    if not 0 <= float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of 0 or more")
    return float(text)


def local_path(text: str) -> Path:
    """As a path, a URL would name a folder such as `s3:`."""
    if is_url(text):
        raise argparse.ArgumentTypeError("it takes a path on this machine, and not a URL")
    return Path(text)


def add_model_arguments(parser: Parser, takes_any_model: bool = True) -> None:
    others = "; or a model or an adapter, in a folder or on the Hub" if takes_any_model else ""
    parser.add_argument("dir", metavar="DIR", help="a run folder, one of its checkpoints, or a store" + others)
    parser.add_argument("--step", type=whole, metavar="N", help="take the run's checkpoint of that step")
    parser.add_argument("--best", action="store_true", help="take its checkpoint with the lowest validation loss")
    parser.add_argument("--base", metavar="DIR", help="the model that the run began with, if that has moved")
    parser.add_argument("--trust-remote-code", action="store_true", help="run the code that the model came with")
