"""Rendering a chat template as transformers does, while noting which message each piece of the text is for.

Few templates mark their replies, but all have a loop over the messages. So each loop is made to report its item.
"""

import datetime
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from skerry.data.chat.formats import Message
from skerry.errors import InputError

_TRACE = "skerry_trace"


class Piece(NamedTuple):
    """Characters of the text that the template wrote for one message."""

    start: int
    stop: int
    is_generated: bool
    """It stood between `{% generation %}` and its end."""


class Rendered(NamedTuple):
    text: str
    pieces: dict[int, list[Piece]]
    """By the message's number."""


class _Trace:
    """Where a template has got to. The template itself calls the methods."""

    def __init__(self, messages: Sequence[Message]) -> None:
        self._numbers = {id(message): number for number, message in enumerate(messages)}
        self._loops: dict[int, int | None] = {}
        """For each loop that is running, outermost first, the message that it is at."""
        self.is_generating = False

    def item(self, loop: int, value: object) -> None:
        self._loops[loop] = self._numbers.get(id(value))

    def assigned(self, loop: int, value: object) -> None:
        """A loop over indices is at the first message that it looks up."""
        if loop in self._loops and self._loops[loop] is None:
            self.item(loop, value)

    def ended(self, loop: int) -> None:
        self._loops.pop(loop, None)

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


class Template:
    """It runs in Jinja's sandbox, which lets it change nothing and reach nothing but its variables."""

    def __init__(self, source: str, today: datetime.date) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, "jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _raise_exception, "strftime_now": lambda form: today.strftime(form)}
        try:
            tree = _Reporting().visit(environment.parse(source))
            self._compiled = environment.from_string(tree.set_lineno(1).set_environment(environment))
        except jinja2.TemplateSyntaxError as error:
            raise InputError(
                f"the chat template is not valid Jinja, at its line {error.lineno}: {error.message} "
                "Mend it, or set data.chat_template to another."
            ) from None

    def render(self, messages: Sequence[Message], variables: Mapping[str, object]) -> Rendered:
        """Raises whatever the template does."""
        trace = _Trace(messages)
        texts = []
        pieces: dict[int, list[Piece]] = {}
        length = 0
        for text in self._compiled.generate({**variables, "messages": messages, _TRACE: trace}):
            piece = Piece(length, length + len(text), trace.is_generating)
            texts.append(text)
            length = piece.stop
            if text and (number := trace.message) is not None:
                pieces.setdefault(number, []).append(piece)
        return Rendered("".join(texts), pieces)
