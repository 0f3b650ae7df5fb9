"""The process that renders chat templates, as transformers does, and notes which message each piece of text is for.

A template is a stranger's program. Jinja's sandbox keeps it from reaching anything, and this process's limits keep it
from running or growing without end. It is started as a script, and imports nothing of Skerry's, to start quickly.
Requests and answers are lines of JSON.

Few templates mark their replies, but all have a loop over the messages. So each loop is made to report its item.
"""

import bisect
import datetime
import functools
import json
import resource
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

_TRACE = "skerry_trace"
_MOST_BYTES = 2 << 30
# Each limit has a fixed part, and one for each character of the request.
_SECONDS = (3.0, 1e-5)
_CHARACTERS = (1_000_000, 20)


class _LoopPosition:
    """Where a template has got to. The template itself calls the methods."""

    def __init__(self, messages: Sequence[dict[str, Any]]) -> None:
        self._numbers = {id(message): number for number, message in enumerate(messages)}
        self._by_role: dict[str, list[int]] = {}
        for number, message in enumerate(messages):
            self._by_role.setdefault(message["role"], []).append(number)
        self._loops: dict[int, int | None] = {}
        """For each loop that is running, outermost first, the message that it is at."""
        self._reached: dict[int, int] = {}
        """For each, the last one that it has been at."""
        self.is_generating = False

    def item(self, loop: int, value: object) -> None:
        number = self._numbers.get(id(value))
        if number is None and isinstance(value, dict) and isinstance(value.get("role"), str):
            # Mistral's templates copy the messages first. A copy stands for the next one of its role.
            of_role = self._by_role.get(value["role"], [])
            place = bisect.bisect_right(of_role, self._reached.get(loop, -1))
            number = of_role[place] if place < len(of_role) else None
        self._loops[loop] = number
        if number is not None:
            self._reached[loop] = number

    def assigned(self, loop: int, value: object) -> None:
        """A loop over indices is at the first message that it looks up."""
        if loop in self._loops and self._loops[loop] is None:
            self._loops[loop] = self._numbers.get(id(value))

    def ended(self, loop: int) -> None:
        self._loops.pop(loop, None)
        self._reached.pop(loop, None)

    def generating(self, is_generating: bool) -> None:
        self.is_generating = is_generating

    @property
    def message(self) -> int | None:
        return next((number for number in reversed(self._loops.values()) if number is not None), None)


def _report(method: str, *arguments: nodes.Expr) -> nodes.Stmt:
    function = nodes.Getattr(nodes.Name(_TRACE, "load"), method, "load")
    return nodes.ExprStmt(nodes.Call(function, list(arguments), [], None, None), lineno=0)


def _value_of(target: nodes.Node) -> nodes.Expr:
    return nodes.Name(target.name, "load") if isinstance(target, nodes.Name) else nodes.Const(None)


class _Reporting(NodeTransformer):
    def __init__(self) -> None:
        self._loops: list[nodes.Const] = []

    def visit_For(self, node: nodes.For) -> list[nodes.Node]:
        loop = nodes.Const(id(node))
        self._loops.append(loop)
        self.generic_visit(node)
        self._loops.pop()
        node.body.insert(0, _report("item", loop, _value_of(node.target)))
        return [node, _report("ended", loop)]

    def visit_Assign(self, node: nodes.Assign) -> list[nodes.Node]:
        return [node, _report("assigned", self._loops[-1], _value_of(node.target))] if self._loops else [node]


class _Generation(Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return [_report("generating", nodes.Const(True)), *body, _report("generating", nodes.Const(False))]


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@functools.lru_cache(maxsize=16)
def _compiled(source: str, date: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, "jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    today = datetime.date.fromisoformat(date)
    environment.globals |= {"raise_exception": _raise_exception, "strftime_now": lambda form: today.strftime(form)}
    tree = _Reporting().visit(environment.parse(source))
    return environment.from_string(tree.set_lineno(1).set_environment(environment))


def _rendered(request: dict[str, Any], most_characters: int) -> dict[str, Any]:
    variables = request["variables"]
    trace = _LoopPosition(variables["messages"])
    texts = []
    pieces: list[list[int]] = []  # The message, the first character, the end, and whether it is marked as generated.
    length = 0
    for text in _compiled(request["source"], request["date"]).generate(variables | {_TRACE: trace}):
        start = length
        length += len(text)
        if length > most_characters:
            return {"runaway": f"writes over {most_characters:,} characters"}
        texts.append(text)
        if text and (number := trace.message) is not None:
            pieces.append([number, start, length, trace.is_generating])
    return {"text": "".join(texts), "pieces": pieces}


def _answer(line: str) -> dict[str, Any]:
    # This signal ends the process even within one long call. It counts the time that it computes, and not a wait.
    signal.setitimer(signal.ITIMER_PROF, _SECONDS[0] + _SECONDS[1] * len(line))
    try:
        return _rendered(json.loads(line), _CHARACTERS[0] + _CHARACTERS[1] * len(line))
    except jinja2.TemplateSyntaxError as error:
        return {"invalid": f"at its line {error.lineno}: {error.message}"}
    except MemoryError:
        return {"runaway": "takes gigabytes of memory"}
    except Exception as error:  # A template may raise anything.
        return {"refusal": str(error)[:500]}
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def main() -> None:
    """Until its parent closes the pipe, or ends."""
    with suppress(ValueError):  # There is a lower limit already, or the system has none.
        resource.setrlimit(resource.RLIMIT_AS, (_MOST_BYTES, _MOST_BYTES))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    # A scheduler sends these to all of a job's processes, and the run may need this one until it has saved.
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    for line in sys.stdin:
        print(json.dumps(_answer(line)), flush=True)


if __name__ == "__main__":
    main()
