"""One message as any tool writes it, in the form that templates expect."""

import ast
import json
import re
from dataclasses import dataclass, field
from typing import Any

JsonObject = dict[str, Any]
"""As a file has it, with whatever keys its writer chose."""
ToolCall = JsonObject
"""In OpenAI's form: a `function` with a `name` and `arguments`, and perhaps an `id`."""
Message = JsonObject
"""`role` and `content`, which are text; perhaps `tool_calls` and `reasoning`; and whatever else the row gave."""

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
"""Files and templates each have a reply's reasoning under one of these."""
_ROLE_KEYS = ("role", "from")
_CONTENT_KEYS = ("content", "value", "parts")
_CALLING_ROLES = ("function_call", "tool_call")
"""Their turn's content is a call."""
_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "model", "ai", "bot", "chatbot", "chatgpt", "bing", "bard", *_CALLING_ROLES), "assistant"),
    **dict.fromkeys(
        ("observation", "function", "ipython", "function_response", "tool_response", "tool_result"), "tool"
    ),
}
_TEXT_PARTS = (None, "text", "input_text", "output_text", "refusal")
_REASONING_PARTS = ("reasoning", "reasoning_text", "thinking")
_CALL_PARTS = ("tool_call", "tool_use", "function_call")
_WEIGHT_KEYS = ("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "train", "training")
_MASK_KEYS = ("mask", "masked")
_NUMPY_GAP = re.compile(r"\}\s*\n\s*\{")


class Malformed(ValueError):
    """A row that cannot be trained on. The message says why."""


class _WithoutArrays(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        is_array = isinstance(node.func, ast.Name) and node.func.id == "array" and len(node.args) == 1
        return self.visit(node.args[0]) if is_array else node


def parsed(value: Any, what: str) -> Any:
    """A cell of a table may hold JSON, or what pandas writes for a list or for an array, which has no commas."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value, strict=False)
    except (ValueError, RecursionError):
        try:
            tree = ast.parse(_NUMPY_GAP.sub("}, {", value.strip()), mode="eval")
            return ast.literal_eval(_WithoutArrays().visit(tree))
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            raise Malformed(f"{what} is text that is not valid JSON") from None


def of_kind(value: Any, kind: type, what: str) -> Any:
    value = parsed(value, what)
    if not isinstance(value, kind):
        raise Malformed(f"{what} holds a {type(value).__name__}, not {'a list' if kind is list else 'an object'}")
    return value


def is_missing(value: object) -> bool:
    return value is None or value != value  # pandas writes NaN.


def is_false(value: object) -> bool:
    """Also as a table spells it."""
    return value is False or (isinstance(value, str) and value.strip().lower() == "false")


def _first(values: JsonObject, keys: tuple[str, ...]) -> Any:
    return next((values[key] for key in keys if values.get(key) is not None), None)


def _take(values: JsonObject, keys: tuple[str, ...]) -> Any:
    key = next((key for key in keys if key in values), "")
    return values.pop(key, None)


def _tool_call(given: Any) -> ToolCall:
    call = {key: value for key, value in of_kind(given, dict, "a tool call").items() if value is not None}
    function = of_kind(call.get("function", call), dict, "a tool call's function")
    if not isinstance(function.get("name"), str):
        raise Malformed("a tool call has no name")
    arguments = parsed(_first(function, ("arguments", "parameters", "args", "input")) or {}, "a tool call's arguments")
    own_id = {"id": call["id"]} if "id" in call else {}
    return {**own_id, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _tool_calls(given: Any) -> list[ToolCall]:
    calls = parsed(given, "a tool call")
    return [_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]


def _text_of_part(part: object) -> str | None:
    if not isinstance(part, dict):
        return part if isinstance(part, str) else None
    text = _first(part, ("text", "value", "content", "thinking", "reasoning", "refusal"))
    return text if isinstance(text, str) and part.get("type") in (*_TEXT_PARTS, *_REASONING_PARTS) else None


def _is_text_part(part: object) -> bool:
    """As against a record of a tool's own, which may have a `text` or a `value` too."""
    return isinstance(part, dict) and part.get("type") == "text" and _text_of_part(part) is not None


def _result(content: Any) -> str:
    """What a tool gave. It may be any JSON."""
    if isinstance(content, list) and content and all(map(_is_text_part, content)):
        return text_of(content, "a tool's result")
    if isinstance(content, dict | list):
        return json.dumps(content, ensure_ascii=False, default=str)
    return text_of(content, "a tool's result")


@dataclass
class _Content:
    text: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)
    """Anthropic's and Google's formats have them in a user's turn."""

    def add(self, part: Any, what: str) -> None:
        if isinstance(part, dict):
            part = {key: value for key, value in part.items() if value is not None}
        details = part if isinstance(part, dict) else {}
        kind = details.get("type")
        if (text := _text_of_part(part)) is not None:
            if kind in _REASONING_PARTS or details.get("thought") is True:
                self.reasoning += text
            else:
                self.text += text
        elif kind in _CALL_PARTS or "functionCall" in details:
            self.calls += _tool_calls(_first(details, ("functionCall", "value")) or details)
        elif kind == "tool_result":
            own_id = {"tool_call_id": details["tool_use_id"]} if "tool_use_id" in details else {}
            self.results.append({"role": "tool", "content": _result(details.get("content")), **own_id})
        elif isinstance(result := details.get("functionResponse"), dict):
            self.results.append(
                {"role": "tool", "name": result.get("name"), "content": _result(result.get("response"))}
            )
        else:
            named = f", as it has one of type {kind!r:.40}" if kind else ""
            raise Malformed(f"{what} is neither text nor a list of text parts{named}")


def _content(given: Any, what: str) -> _Content:
    content = _Content()
    if isinstance(given, str | int | float) and not is_missing(given):
        content.text = str(given)
    elif isinstance(given, list):
        for part in given:
            content.add(part, what)
    elif not is_missing(given):
        raise Malformed(f"{what} is neither text nor a list of text parts")
    return content


def text_of(given: Any, what: str) -> str:
    content = _content(given, what)
    if content != _Content(text=content.text):
        raise Malformed(f"{what} is neither text nor a list of text parts")
    return content.text


def _weight(message: Message) -> float:
    """Takes the marks out, by which other trainers say how much of a reply to learn."""
    weight = 1.0
    for key in (*_WEIGHT_KEYS, *_MASK_KEYS):
        mark = message.get(key)
        if isinstance(mark, str) and mark.strip().lower() in ("true", "false", "0", "1"):
            mark = json.loads(mark.lower())
        if isinstance(mark, int | float) and not is_missing(mark):
            del message[key]
            weight *= (not mark) if key in _MASK_KEYS else mark
    return weight


def messages_of(given: Any) -> list[Message]:
    """Mostly one. A reply has a `weight`, unless that is 1."""
    given = of_kind(given, dict, "a message")
    message = {key: value for key, value in given.items() if value is not None}
    written_role = _take(message, _ROLE_KEYS)
    if not isinstance(written_role, str):
        raise Malformed("a message has no `role` or `from`")
    written_role = written_role.strip().lower()
    role = _ROLES.get(written_role, written_role)
    if not given.keys() & {*_CONTENT_KEYS, "tool_calls", "function_call"}:
        raise Malformed("a message has no `content` or `value`")

    written = _take(message, (*_CONTENT_KEYS, "refusal"))
    if written_role in _CALLING_ROLES:
        content = _Content(calls=_tool_calls(written))
    elif role == "tool" and "parts" not in given:
        content = _Content(text=_result(written))
    else:
        content = _content(written, "a message's content")
    for key in ("tool_calls", "function_call"):
        if calls := message.pop(key, None):
            content.calls += _tool_calls(calls)
    thoughts = [text_of(message.pop(key, None), key) for key in REASONING_KEYS]
    reasoning = "\n\n".join(dict.fromkeys(own for own in (*thoughts, content.reasoning) if own.strip()))

    weight = _weight(message)
    if content.calls:
        message["tool_calls"] = content.calls
    if reasoning:
        message["reasoning"] = reasoning
    if weight != 1 and role == "assistant":
        message["weight"] = weight
    if content.results and not content.text.strip():
        return content.results
    return [*content.results, {"role": role, "content": content.text, **message}]
