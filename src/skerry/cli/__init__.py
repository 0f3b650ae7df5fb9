"""The `skerry` command: picks a subcommand and turns known errors into exit statuses.

Each subcommand is a module here with `main(argv) -> int`, imported only when it is asked for.
"""

import difflib
import importlib
import io
import os
import sys
from collections.abc import Sequence

from skerry.errors import EXIT_BAD_INPUT, EXIT_FAILED, InputError, RunError
from skerry.version import __version__

COMMANDS = {
    "demo": "train a small model on two islands here, on built-in text",
    "train": "train one island",
    "join": "join the run in a store, with its own settings",
    "local": "run N islands on this machine",
    "coordinator": "hold a run's log, for islands that have no bucket",
    "status": "show whether a run is going, how far it is, and what each island does",
    "verify": "replay a store's log, and check every digest",
    "rollback": "turn a store's run back to an earlier step",
    "expel": "merge nothing more from an island",
    "stop": "tell every island of a store's run to save and exit",
    "launch": "start and supervise an island on Slurm, PBS, a hostfile or this machine",
    "prepare": "tokenise data ahead of time",
    "plan": "work out a run's memory, FLOPs and traffic without starting it",
    "eval": "give a model's loss, perplexity and bits per byte",
    "generate": "sample text from a model",
    "export": "write a model that transformers loads",
    "report": "turn runs' metrics into a page",
    "convert": "turn a zeroband or ezpz run into a Skerry run file",
    "doctor": "check this machine and say how to fix what is wrong",
}


def _usage() -> str:
    rows = "\n".join(f"  {name:<12} {summary}" for name, summary in COMMANDS.items())
    return f"usage: skerry COMMAND [--help] ...\n\n{rows}"


def _dispatch(argv: list[str]) -> int:
    if not argv or argv[0] in ("-h", "--help", "help"):
        print(_usage())
        return 0
    if argv[0] == "--version":
        print(f"skerry {__version__}")
        return 0
    name = argv[0]
    if name not in COMMANDS:
        near = difflib.get_close_matches(name, COMMANDS, n=1)
        fix = f"Did you mean `skerry {near[0]}`?" if near else "`skerry --help` lists the commands."
        raise InputError(f"there is no command {name!r}. {fix}")
    command = importlib.import_module(f"skerry.cli.{name}")
    return int(command.main(argv[1:]))


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A batch job's locale may lack the letters of a sample or a name.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return _dispatch(list(sys.argv[1:] if argv is None else argv))
    except (InputError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        return EXIT_BAD_INPUT if isinstance(error, InputError) else EXIT_FAILED
    except KeyboardInterrupt:
        return 130  # As a shell reports SIGINT.
    except BrokenPipeError:  # Whatever read the output, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
