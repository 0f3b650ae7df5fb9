"""The process that runs rewards, so that one which hangs or crashes does not take the run with it.

A reward has its main thread, which libraries that set alarms need. Requests and replies are JSON.
"""

import asyncio
import faulthandler
import inspect
import json
import math
import sys
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, partial
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from skerry.objectives import built_in_rewards


class _Unusable(Exception):
    """Its message follows the reward's name."""


@cache
def _module(file: str, source: str) -> ModuleType:
    """From the source that was hashed, whatever has become of the file since."""
    path = Path(file).absolute()
    sys.path.insert(0, str(path.parent))
    module = ModuleType(f"skerry_reward_{path.stem}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    exec(compile(source, str(path), "exec"), module.__dict__)
    return module


def _function(function: str, file: str | None, pattern: str | None, source: str) -> Callable[..., Any]:
    if file is None:
        built_in = getattr(built_in_rewards, function)
        return partial(built_in, pattern) if pattern else built_in
    module = _module(file, source)
    found = getattr(module, function, None)
    if not callable(found):
        own = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        raise _Unusable(f"is no function of {file}, which has {', '.join(own) or 'none'}")
    return found


def _taken(function: Callable[..., Any], arguments: dict[str, Any], columns: Iterable[str]) -> dict[str, Any]:
    """A function with no `**kwargs` gets only what it names."""
    parameters = inspect.signature(function).parameters
    for name, own in parameters.items():
        if own.default is own.empty and own.kind not in (own.VAR_KEYWORD, own.VAR_POSITIONAL) and name not in arguments:
            offered = ", ".join(["prompts", "completions", "completion_ids", "cut_off", *columns])
            problem = f"takes `{name}`, and the data has no such column. A reward can take {offered}"
            if name == "answer":
                problem += """. Another column can be the answer, as with data.columns = '{completion = "result"}'"""
            raise _Unusable(problem)
    if any(own.kind is own.VAR_KEYWORD for own in parameters.values()):
        return arguments
    return {name: value for name, value in arguments.items() if name in parameters}


def _score(value: Any) -> float | None:
    if value is None:
        return None
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, str | bytes) and math.isfinite(value):
            return float(value)
    raise _Unusable(f"returned {value!r:.80}, which is no finite number")


def _scores(returned: Any, count: int) -> list[float | None]:
    values = returned.tolist() if hasattr(returned, "tolist") else returned
    if not isinstance(values, list | tuple) or len(values) != count:
        raise _Unusable(f"returned {returned!r:.80}, and not a list with a number for each of {count} completions")
    return list(map(_score, values))


def _reply(request: dict[str, Any], runner: asyncio.Runner) -> dict[str, Any]:
    function = _function(*request["reward"])
    if "arguments" not in request:
        return {}
    metrics: dict[str, float | None] = {}
    notes: dict[str, list[Any]] = {}
    arguments = request["columns"] | request["arguments"]
    arguments |= {
        "trainer_state": SimpleNamespace(**request["state"]),
        "log_metric": lambda name, value: metrics.update({str(name): float(value)}),
        "log_extra": lambda name, values: notes.update({str(name): list(values)}),
    }
    returned = function(**_taken(function, arguments, request["columns"]))
    if inspect.iscoroutine(returned):
        returned = runner.run(returned)
    return {"scores": _scores(returned, len(request["arguments"]["prompts"])), "metrics": metrics, "notes": notes}


def _described(error: BaseException, file: str | None) -> str:
    if isinstance(error, _Unusable):
        return str(error)
    own = [
        frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.endswith(Path(file or "?").name)
    ]
    where = f" at line {own[-1].lineno} of {file}" if own else ""
    return f"raised {type(error).__name__}{where}: {str(error).rstrip('.')[:500]}"


def main(connection: Connection) -> None:
    with asyncio.Runner() as runner, suppress(EOFError, ConnectionError):
        while True:
            request = json.loads(connection.recv_bytes())
            # It shows where a reward hangs, and ends this process even if the run has been killed meanwhile.
            faulthandler.dump_traceback_later(request["timeout"], exit=True)
            try:
                reply = _reply(request, runner)
            except (Exception, SystemExit) as error:
                reply = {"failure": _described(error, file=request["reward"][1])}
            faulthandler.cancel_dump_traceback_later()
            sys.stdout.flush()
            connection.send_bytes(json.dumps(reply, default=str).encode())


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))
